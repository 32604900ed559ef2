//! Split-K through a workspace of partial sums, which `reduce.cu` adds up.

use std::sync::LazyLock;

use cudalane::{Grid, Result, Value, View, ViewMut};

use super::{Call, for_element};
use crate::conv::problem::Problem;
use crate::divisor::{DIVISOR, Divisor};
use crate::float::ElementType;
use crate::jit::{self, Family, Unit, files};
use crate::plan::{SplitK, Target};

/// The partial sums that a multiprocessor may have in the workspace.
const MOST_SUMS: usize = 32 << 10;

fn unit(element: ElementType) -> &'static Unit {
    static UNITS: LazyLock<[Unit; 3]> = LazyLock::new(|| {
        let files = files!["reduce.cu", "epilogue.cuh"];
        let unit = Unit::new(Family::Portable, "conv-reduce", files).twins(&[DIVISOR]);
        ElementType::ALL.map(|element| for_element(unit.clone(), element))
    });
    &UNITS[element as usize]
}

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    ElementType::ALL.into_iter().map(unit)
}

/// What a kernel does with its sums. Without `affine` it stores them in f32, split by split.
pub(super) struct Epilogue<'a> {
    pub affine: Option<View<'a, f32>>,
    pub residual: Option<View<'a, u8>>,
    pub output: ViewMut<'a, u8>,
    pub relu: u32,
}

/// Whether the workspace has room for the partial sums.
pub(super) fn fits(problem: &Problem, split: SplitK, target: &Target) -> bool {
    let sums = problem.outputs().saturating_mul(split.splits);
    split.splits == 1 || sums <= MOST_SUMS * target.multiprocessors
}

/// # Safety
/// `split` [`fits`], and `launch` writes all of its epilogue's output.
pub(super) unsafe fn run(
    call: Call,
    SplitK { splits, .. }: SplitK,
    launch: impl FnOnce(Epilogue) -> Result<()>,
) -> Result<()> {
    let Call { stream, problem, element, affine, residual, output, relu, .. } = call;
    let (relu, count) = (u32::from(relu), problem.outputs());
    if splits == 1 {
        return launch(Epilogue { affine: Some(affine), residual, output, relu });
    }
    let kernel = jit::load(stream.device(), unit(element), "conv_reduce")?;
    // SAFETY: `launch` writes it all, by the caller's promise.
    let mut sums = unsafe { stream.uninit::<f32>(splits * count) }?;
    launch(Epilogue { affine: None, residual: None, output: sums.view_mut().cast()?, relu: 0 })?;
    let [channel_stride, _] = problem.bank.strides(problem.bank.channels(), problem.output_plane());
    let [stride, channels] =
        [channel_stride, problem.bank.channels()].map(|size| Value(Divisor::new(size)));
    let arguments =
        (&sums, affine, residual, output, relu, splits as u32, count as u32, stride, channels);
    // SAFETY: the buffers have the problem's sizes, and `sums` has that many outputs a split. A
    // workspace that fits has far fewer than 2^31 elements.
    unsafe { stream.launch(&kernel, Grid::cover(count).overlap_previous(true), arguments) }
}
