//! Plans and launches `tiled.cu`, and `combine.cu` after it if the depth was cut into slices.

use std::sync::LazyLock;

use cudalane::{Grid, Result, Value, View};

use super::plan::{Call, Estimate, fastest};
use super::problem::{DEPTH_STEP, Problem, Tiling};
use super::shape::Shape;
use crate::kernels::{self, Unit, files};

const THREADS: usize = 256;
const TILE_PIXELS: usize = 128;
const BLOCKS_PER_PROCESSOR: usize = 2;
/// Slices may fill the GPU this many times over, which bounds their workspace.
const MOST_SLICED_WAVES: usize = 2;

/// Each variant's channels, and its microseconds for [`DEPTH_STEP`] of the depth: alone, and on a
/// full multiprocessor.
const VARIANTS: [(usize, [f64; 2]); 2] = [(64, [2.5, 4.1]), (16, [2.0, 3.2])];
/// Microseconds to start and finish a tile, and to launch the pass that adds up slices.
const TILE_COST: f64 = 3.5;
const COMBINE_COST: f64 = 2.5;
/// The sums that a multiprocessor writes and reads back in a microsecond.
const COMBINE_RATE: f64 = 2500.0;

static UNITS: LazyLock<[Unit; 2]> = LazyLock::new(|| {
    let files = files!["tiled.cu", "output.cuh", "problem.cuh", "../cuda/base.cuh"];
    VARIANTS
        .map(|(channels, _)| Unit::portable("conv-tiled", files).define("TILE_CHANNELS", channels))
});
static COMBINE: Unit = Unit::portable(
    "conv-combine",
    files!["combine.cu", "output.cuh", "problem.cuh", "../cuda/base.cuh"],
);

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    UNITS.iter().chain([&COMBINE])
}

pub(super) struct Plan {
    variant: usize,
    tiling: Tiling,
}

pub(super) fn estimate(shape: &Shape, processors: usize) -> Option<Estimate<Plan>> {
    let resident = processors * BLOCKS_PER_PROCESSOR;
    let outputs = (shape.pixels() * shape.bank.channels()) as f64;
    let choices = [0, 1].into_iter().flat_map(|v| [1, 2, 3, 5, 8, 16, 32, 128].map(|s| (v, s)));
    fastest(choices.filter(|_| shape.bank.depth > 0).filter_map(|(variant, slices)| {
        let (channels, step_cost) = VARIANTS[variant];
        let tiling = Tiling::new(shape, [TILE_PIXELS, channels], slices);
        let sliced = tiling.slices > 1;
        if sliced && tiling.tiles() > MOST_SLICED_WAVES * resident / tiling.slices {
            return None;
        }
        let wave = |cost| TILE_COST + (tiling.slice_depth / DEPTH_STEP) as f64 * cost;
        // A last wave that leaves each multiprocessor one block runs faster.
        let halves = tiling.blocks().div_ceil(processors);
        let mut microseconds =
            (halves / 2) as f64 * wave(step_cost[1]) + (halves % 2) as f64 * wave(step_cost[0]);
        if sliced {
            microseconds +=
                COMBINE_COST + outputs * tiling.slices as f64 / (COMBINE_RATE * processors as f64);
        }
        Some(Estimate { plan: Plan { variant, tiling }, microseconds })
    }))
}

impl Plan {
    pub fn run(&self, call: Call) -> Result<()> {
        let Call { stream, shape, input, filters, affine, residual, output, relu } = call;
        let kernel = kernels::load(stream.device(), &UNITS[self.variant], "conv_tiled")?;
        let grid = Grid::new(self.tiling.blocks(), THREADS).overlap_previous(true);
        let (problem, tiling) = (Value(Problem::new(&shape)), Value(self.tiling.argument()));
        let (slices, relu) = (self.tiling.slices, u32::from(relu));
        if slices == 1 {
            let arguments = (input, filters, affine, residual, output, relu, problem, tiling);
            // SAFETY: the buffers have the problem's sizes.
            return unsafe { stream.launch(&kernel, grid, arguments) };
        }

        let combine = kernels::load(stream.device(), &COMBINE, "conv_combine")?;
        let none = None::<View<f32>>;
        // SAFETY: the buffers have the problem's sizes, and each slice writes all of its part of
        // `sums` before the second kernel reads it.
        unsafe {
            let mut sums = stream.uninit::<f32>(slices * output.len())?;
            let arguments = (input, filters, none, none, &mut sums, 0u32, problem, tiling);
            stream.launch(&kernel, grid, arguments)?;
            let grid = Grid::cover(output.len()).overlap_previous(true);
            let arguments = (&sums, affine, residual, output, relu, slices as u32, problem);
            stream.launch(&combine, grid, arguments)
        }
    }
}
