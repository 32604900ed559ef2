//! Split-K: the workspace for the partial results, and the launch of `reduce.cu`.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result, Value, View};

use super::{TWINS, Typed};
use crate::gemm::call::{Call, Resources};
use crate::gemm::problem::Problem;
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::plan::SplitK;

pub static UNITS: LazyLock<Typed> = LazyLock::new(|| {
    Typed::new(
        Unit::new(
            Family::Portable,
            "gemm-reduce",
            files!["reduce.cu", "epilogue.cuh", "problem.cuh"],
        )
        .twins(TWINS),
    )
});

const THREADS: usize = 256;
/// The reduction's threads share an element's splits until each has this few, or the GPU is full.
const SPLITS_PER_THREAD: usize = 8;
const THREADS_PER_MULTIPROCESSOR: usize = 1024;

/// A [`SplitK`] as the kernels take it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SplitArgument {
    k_per_split: usize,
    stride: usize,
}

impl SplitArgument {
    pub const TWIN: Twin = twin!(SplitArgument as SplitK { k_per_split, stride });
}

/// For each number that is `wanted`, at most so many splits, unless that is no more than before.
/// Their results fit in the workspace, and they start on whole k-blocks, which keeps loads aligned.
pub fn splits<const N: usize>(
    problem: &Problem,
    wanted: [usize; N],
    k_block: usize,
    resources: Resources,
) -> impl Iterator<Item = SplitK> {
    let room = resources.workspace_bytes / size_of::<f32>() / problem.outputs();
    let mut most = 0;
    wanted.into_iter().filter_map(move |wanted| {
        let split = SplitK::new(problem.k, wanted.min(room), k_block);
        let is_new = split.splits > most;
        most = most.max(split.splits);
        is_new.then_some(split)
    })
}

pub fn argument(problem: &Problem, split: SplitK) -> Value<SplitArgument> {
    Value(SplitArgument { k_per_split: split.k_per_split, stride: problem.outputs() })
}

/// Completes `call`, given a way to `multiply` each split into a matrix of its own.
pub fn run(
    call: Call,
    split: SplitK,
    resources: Resources,
    multiply: impl FnOnce(Call) -> Result<()>,
) -> Result<()> {
    if split.splits == 1 {
        return multiply(call);
    }
    let problem = Problem { alpha: 1.0, ..call.problem.to_workspace() };
    // SAFETY: with β = 0, `multiply` writes every element before anything reads it.
    let mut partials =
        unsafe { call.workspace(split.splits * problem.outputs(), size_of::<f32>())? };
    multiply(Call { problem, c: partials.view_mut(), bias: None, residual: None, ..call })?;
    finish(call, resources, Some(partials.view()), split.splits)
}

/// Applies the epilogue to the sum of `count` dense `partials`.
pub fn finish(
    call: Call,
    resources: Resources,
    partials: Option<View<u8>>,
    count: usize,
) -> Result<()> {
    let Call { stream, problem, element, c, bias, residual, .. } = call;
    let to_fill =
        (resources.target.multiprocessors * THREADS_PER_MULTIPROCESSOR).div_ceil(problem.outputs());
    let sharers = count.div_ceil(SPLITS_PER_THREAD).min(to_fill).min(THREADS).next_power_of_two();
    let elements = THREADS / sharers;
    let grid = Grid::new(problem.outputs().div_ceil(elements), (elements, sharers));
    let kernel = jit::load(stream.device(), UNITS.of(element), "gemm_reduce")?;
    let arguments = (partials, c, bias, residual, Value(problem), count as u32);
    // SAFETY: the problem stays within its buffers, and `partials` holds `count` results.
    unsafe { stream.launch(&kernel, grid.overlap_previous(true), arguments) }
}
