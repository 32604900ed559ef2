//! The launch of `sample.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Result, Stream, Value, View, ViewMut};

use super::Problem;
use crate::Float;
use crate::float::ElementType;
use crate::jit::{self, Family, Twin, Unit, twin};
use crate::plan::Target;
use crate::rows::sources;
use crate::rows::team::{self, MOST_BLOCKS, Team};

const THREADS: usize = 512;
/// The logits that a thread loads at a time.
const BATCH: usize = 16;
/// The blocks that a multiprocessor holds.
const RESIDENT: usize = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    stride: usize,
    top_p: f64,
    columns: u32,
    top_k: u32,
    rate: f32,
    unused: u32,
}

const TWINS: &[Twin] =
    &[twin!(Argument as Problem { stride, top_p, columns, top_k, rate, unused })];

fn unit(element: ElementType, is_clustered: bool) -> Unit {
    team::unit(is_clustered, |family| {
        let unit =
            Unit::new(family, "rows-sample", sources!["sample.cu", "weight.cuh"]).twins(TWINS);
        unit.element(element).expects("THREADS", THREADS).expects("BATCH", BATCH)
    })
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    ElementType::ALL.into_iter().flat_map(|element| [unit(element, false), unit(element, true)])
}

pub(super) fn run<T: Float>(
    stream: &Stream,
    problem: &Problem,
    target: &Target,
    (logits, seeds, counters, tokens): (View<T>, View<u64>, View<u32>, ViewMut<u32>),
) -> Result<()> {
    let Problem { shape, stride, rate, top_k, top_p } = *problem;
    let most = if target.allows(Family::Hopper) { MOST_BLOCKS } else { 1 };
    // A cluster lies within one group of multiprocessors, so clusters cannot fill all of them.
    let spare = RESIDENT * target.multiprocessors * 3 / 4 / shape.rows;
    let blocks = shape.columns.div_ceil(THREADS * BATCH).min(spare).clamp(1, most);
    let team = Team { threads: THREADS, blocks };
    let unit = unit(T::ELEMENT_TYPE, team.is_clustered());
    let kernel = jit::load(stream.device(), &unit, "sample_rows")?;
    let (columns, top_k) = (shape.columns as u32, top_k as u32);
    let argument = Value(Argument { stride, top_p, columns, top_k, rate, unused: 0 });
    let grid = team.grid(shape.rows, 1);
    // SAFETY: each team's row lies within the logits, and has a seed, a counter and a token.
    unsafe { stream.launch(&kernel, grid, (logits, seeds, counters, tokens, argument)) }
}
