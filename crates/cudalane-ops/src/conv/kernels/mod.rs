//! The GPU kernels. Each launcher lies beside its `.cu` file, and lists and estimates its plans.

pub mod ampere;
pub mod direct;
mod estimate;
mod geometry;
pub mod half;
pub mod hopper;
pub mod prepare;
mod reduce;
mod tensor_cores;
pub mod tiled;
mod tiling;

use cudalane::{Result, Stream, View, ViewMut};

use super::problem::{Problem, invalid};
use crate::float::ElementType;
use crate::jit::Unit;
use crate::plan::SplitK;

/// A problem whose output is not empty, with its memory. The images are given as their bytes.
pub(super) struct Call<'a> {
    pub stream: &'a Stream,
    pub problem: Problem,
    pub element: ElementType,
    pub input: View<'a, u8>,
    /// As `geometry.cuh` lays them out.
    pub filters: View<'a, f32>,
    /// As `packed.cuh` or `half/filters.cuh` lays them out. Only the tensor cores' plans need them.
    pub packed: Option<View<'a, u8>>,
    /// Each output channel's scale and shift.
    pub affine: View<'a, f32>,
    pub residual: Option<View<'a, u8>>,
    pub output: ViewMut<'a, u8>,
    pub relu: bool,
}

impl<'a> Call<'a> {
    fn packed(&self) -> Result<View<'a, u8>> {
        self.packed
            .ok_or_else(|| invalid("the filters were not packed for the tensor cores".into()))
    }
}

/// The different ways to split `k` in up to each of the ascending `wanted` numbers of runs.
fn splits(k: usize, wanted: &'static [usize], granule: usize) -> impl Iterator<Item = SplitK> {
    let mut previous = 0;
    let all = wanted.iter().map(move |&wanted| SplitK::new(k, wanted, granule));
    all.filter(move |split| std::mem::replace(&mut previous, split.splits) != split.splits)
}

/// The macro of a unit's id that says what layout it serves.
fn for_layout(unit: Unit, channels_last: bool) -> Unit {
    unit.define("CHANNELS_LAST", u8::from(channels_last))
}

/// The last macro of a 16-bit unit's id. One without it serves f32.
fn for_element(unit: Unit, element: ElementType) -> Unit {
    match element {
        ElementType::F32 => unit,
        ElementType::Bf16 | ElementType::F16 => unit.element(element),
    }
}

fn for_images(unit: Unit, (element, channels_last): (ElementType, bool)) -> Unit {
    for_element(for_layout(unit, channels_last), element)
}

/// Every compilation that a forward pass can need.
pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    let portable = [&*prepare::UNIT].into_iter().chain(reduce::units()).chain(direct::units());
    portable
        .chain(tiled::units())
        .chain(ampere::units())
        .chain(hopper::units())
        .chain(half::units())
}
