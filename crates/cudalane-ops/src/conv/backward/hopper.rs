//! Plans and launches `hopper.cu`.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Buffer, Grid, Result, Stream, Value, View};

use super::super::problem::{Axis, Problem};
use crate::divisor::{DIVISOR, Divisor};
use crate::float::ElementType;
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::plan::{SplitK, Target};

const THREADS: usize = 384;
const TILE_WEIGHTS: usize = 128;
const TILE_OUTPUTS: [usize; 2] = [64, 128];
const STAGES: usize = 4;
const STAGE_PIXELS: usize = 32;
const MASK_COLUMNS: usize = 16;
/// Groups with fewer weights would leave nearly all of a tile empty.
const FEWEST_WEIGHTS: usize = 512;
/// A block's start and end, and the later sum of its tile, take about as long as so many stages.
const STAGES_OF_OVERHEAD: usize = 8;
/// A longer running sum in f32 would lose more than the products do.
const MOST_STAGES: usize = 256;
const MOST_SPLITS: usize = u16::MAX as usize;
/// Of the split gradient, and of the partial sums.
const MOST_BYTES: usize = 512 << 20;
const MOST_SUMS: usize = 64 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Side {
    input: u32,
    filter: u32,
    stride: u32,
    padding: u32,
    dilation: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Layer {
    plane: Divisor,
    width: Divisor,
    taps: Divisor,
    filter_width: Divisor,
    inputs: Divisor,
    y: Side,
    x: Side,
    groups: u32,
    outputs: u32,
    k: u32,
    pixels: u32,
    split_stages: u32,
    channels_last: u32,
}

fn stage_bytes(outputs: usize) -> usize {
    STAGE_PIXELS * (2 * outputs * size_of::<f32>() + 8)
}

fn shared_bytes(outputs: usize) -> usize {
    STAGES * (stage_bytes(outputs) + 16)
}

pub static UNITS: LazyLock<[Unit; 2]> = LazyLock::new(|| {
    #[rustfmt::skip]
    const TWINS: &[Twin] = &[
        DIVISOR,
        twin!(Side { input, filter, stride, padding, dilation }),
        twin!(Layer {
            plane, width, taps, filter_width, inputs, y, x, groups, outputs, k, pixels,
            split_stages, channels_last,
        }),
    ];
    TILE_OUTPUTS.map(|outputs| {
        Unit::new(Family::Hopper, "conv-backward-hopper", files!["hopper.cu"])
            .twins(TWINS)
            .define("TILE_OUTPUTS", outputs)
            .expects("THREADS", THREADS)
            .expects("TILE_WEIGHTS", TILE_WEIGHTS)
            .expects("STAGE_PIXELS", STAGE_PIXELS)
            .expects("MASK_COLUMNS", MASK_COLUMNS)
            .expects("sizeof(Stage)", stage_bytes(outputs))
            .expects("sizeof(Shared)", shared_bytes(outputs))
    })
});

/// A way to run a problem that the kernel can index.
pub struct Plan {
    problem: Problem,
    variant: usize,
    /// Of filters.
    output_tiles: usize,
    split: SplitK,
}

impl Plan {
    /// Neither the input nor the output of `problem` is empty.
    pub fn new(problem: Problem, target: &Target) -> Option<Self> {
        let Problem { batch, bank, y, x } = problem;
        let padded = |axis: Axis| {
            let reach = (axis.output - 1) * axis.stride + (axis.filter - 1) * axis.dilation + 1;
            reach.max(axis.input + axis.padding)
        };
        let inputs = (batch * bank.groups * bank.inputs).saturating_mul(padded(y) * padded(x));
        let is_served = target.element == ElementType::F32
            && target.allows(Family::Hopper)
            && y.filter.max(x.filter) < MASK_COLUMNS
            && inputs.max(problem.outputs()) < (1 << 31) - (1 << 16)
            && (bank.outputs * bank.k >= FEWEST_WEIGHTS || target.forced().is_some());
        if !is_served {
            return None;
        }
        let [narrow, wide] = TILE_OUTPUTS.map(|tile| bank.outputs.next_multiple_of(tile));
        let variant = usize::from(2 * wide < 3 * narrow);
        let output_tiles = bank.groups * bank.outputs.div_ceil(TILE_OUTPUTS[variant]);
        let tiles = output_tiles * bank.k.div_ceil(TILE_WEIGHTS);
        let stages = problem.pixels().div_ceil(STAGE_PIXELS);
        let most = (MOST_SUMS / (bank.channels() * bank.k)).clamp(1, MOST_SPLITS);
        let fewest = stages.div_ceil(MOST_STAGES);
        let time = |splits: &usize| {
            let waves = (tiles * splits).div_ceil(target.multiprocessors);
            waves * (stages.div_ceil(*splits) + STAGES_OF_OVERHEAD)
        };
        let splits = (fewest..=most.min(fewest + target.multiprocessors)).min_by_key(time)?;
        let split = SplitK::new(stages, splits, 1);
        let fits = stages * output_tiles * stage_bytes(TILE_OUTPUTS[variant]) <= MOST_BYTES
            && tiles <= i32::MAX as usize;
        fits.then_some(Self { problem, variant, output_tiles, split })
    }

    /// Queues the partial sums, which are `[split][filter][weight]`.
    ///
    /// # Panics
    /// If an array is not as long as the problem's, which is a bug in the caller.
    pub fn run(
        self,
        stream: &Stream,
        input: View<f32>,
        d_output: View<f32>,
    ) -> Result<Buffer<f32>> {
        let Self { problem: problem @ Problem { batch, bank, y, x }, variant, output_tiles, split } =
            self;
        let inputs = batch * bank.groups * bank.inputs * problem.input_plane();
        assert_eq!([input.len(), d_output.len()], [inputs, problem.outputs()]);
        let side = |Axis { input, filter, stride, padding, dilation, .. }| {
            bytemuck::cast([input, filter, stride, padding, dilation].map(|size| size as u32))
        };
        let layer = Layer {
            plane: Divisor::new(problem.output_plane()),
            width: Divisor::new(x.output),
            taps: Divisor::new(y.filter * x.filter),
            filter_width: Divisor::new(x.filter),
            inputs: Divisor::new(bank.inputs),
            y: side(y),
            x: side(x),
            groups: bank.groups as u32,
            outputs: bank.outputs as u32,
            k: bank.k as u32,
            pixels: problem.pixels() as u32,
            split_stages: split.k_per_split as u32,
            channels_last: bank.channels_last.into(),
        };
        let load = |entry| jit::load(stream.device(), &UNITS[variant], entry);
        let (tile, count) =
            (TILE_OUTPUTS[variant], problem.pixels().div_ceil(STAGE_PIXELS) * output_tiles);
        let grid = Grid::new((output_tiles * bank.k.div_ceil(TILE_WEIGHTS), split.splits), THREADS);
        let grid = grid.shared_memory(shared_bytes(tile)).overlap_previous(true);
        // SAFETY: the arrays have the problem's sizes, which `new` held to the kernels' limits. Each
        // kernel writes all of its workspace, and the second first waits.
        unsafe {
            let mut stages = stream.uninit::<u8>(count * stage_bytes(tile))?;
            let mut sums = stream.uninit(split.splits * bank.channels() * bank.k)?;
            stream.launch(
                &load("conv_split_gradient")?,
                Grid::new(count, tile),
                (d_output, &mut stages, Value(layer)),
            )?;
            stream.launch(
                &load("conv_filter_gradient")?,
                grid,
                (input, &stages, &mut sums, Value(layer)),
            )?;
            Ok(sums)
        }
    }
}
