//! Cuts the depth into slices where C alone cannot occupy the GPU, and adds their results up.

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result, Value, View};

use super::plan::{Call, Resources};
use super::problem::Problem;
use crate::kernels::{self, Unit, files};

pub(super) static UNIT: Unit =
    Unit::portable("gemm-reduce", files!["reduce.cu", "problem.cuh", "../cuda/base.cuh"]);

/// Slices start on a multiple of this, which keeps loads aligned.
const GRANULE: usize = 32;
/// The limit of a grid's y.
const MOST_SLICES: usize = 65535;
const THREADS: usize = 256;
/// The reduction's threads share an element's slices until each has this few, or the GPU is full.
const SLICES_PER_THREAD: usize = 8;
const THREADS_PER_MULTIPROCESSOR: usize = 1024;

const NS_PER_REDUCTION: f64 = 2320.0;
const NS_PER_PARTIAL_SUM: f64 = 0.277;

/// `count` slices of `depth`, of which the last may be shorter.
#[derive(Clone, Copy)]
pub(super) struct Slicing {
    pub count: usize,
    pub depth: usize,
}

/// The twin of `Slices` in `problem.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Slices {
    depth: usize,
    stride: usize,
}

impl Slicing {
    /// At most `wanted` slices, whose results fit in the workspace.
    pub fn new(problem: &Problem, wanted: usize, resources: Resources) -> Self {
        if wanted <= 1 || problem.depth <= GRANULE {
            return Self { count: 1, depth: problem.depth };
        }
        let room = resources.workspace_bytes / size_of::<f32>() / problem.outputs();
        let count = wanted.min(room).clamp(1, MOST_SLICES);
        let depth = problem.depth.div_ceil(count).next_multiple_of(GRANULE).min(problem.depth);
        Self { count: problem.depth.div_ceil(depth), depth }
    }

    /// The time that adding the slices up takes.
    pub fn estimate(self, problem: &Problem, resources: Resources) -> f64 {
        if self.count == 1 {
            return 0.0;
        }
        NS_PER_REDUCTION + resources.share(self.count * problem.outputs()) * NS_PER_PARTIAL_SUM
    }

    pub fn argument(self, problem: &Problem) -> Value<Slices> {
        Value(Slices { depth: self.depth, stride: problem.outputs() })
    }

    /// Completes `call`, given a way to `multiply` each slice into a matrix of its own.
    pub fn run(
        self,
        call: Call,
        resources: Resources,
        multiply: impl FnOnce(Call) -> Result<()>,
    ) -> Result<()> {
        if self.count == 1 {
            return multiply(call);
        }
        let problem = Problem {
            c_row_stride: call.problem.b.lines,
            c_batch_stride: call.problem.a.lines * call.problem.b.lines,
            alpha: 1.0,
            beta: 0.0,
            ..call.problem
        };
        // SAFETY: with β = 0, `multiply` writes every element before anything reads it.
        let mut partials = unsafe { call.stream.uninit::<f32>(self.count * problem.outputs())? };
        multiply(Call { problem, c: partials.view_mut(), ..call })?;
        reduce(call, resources, Some(partials.view()), self.count)
    }
}

/// Sets C to α · (the sum of `count` dense `partials`) + β · C.
pub(super) fn reduce(
    call: Call,
    resources: Resources,
    partials: Option<View<f32>>,
    count: usize,
) -> Result<()> {
    let Call { stream, problem, c, .. } = call;
    let to_fill =
        (resources.multiprocessors * THREADS_PER_MULTIPROCESSOR).div_ceil(problem.outputs());
    let sharers = count.div_ceil(SLICES_PER_THREAD).min(to_fill).min(THREADS).next_power_of_two();
    let elements = THREADS / sharers;
    let grid = Grid::new(problem.outputs().div_ceil(elements), (elements, sharers));
    let kernel = kernels::load(stream.device(), &UNIT, "gemm_reduce")?;
    // SAFETY: the problem addresses only C, and `partials` holds `count` results.
    unsafe {
        stream.launch(
            &kernel,
            grid.overlap_previous(true),
            (partials, c, Value(problem), count as u32),
        )
    }
}
