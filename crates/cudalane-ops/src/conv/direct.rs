//! Plans and launches `direct.cu`, which can run any convolution.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result, Value};

use super::plan::{Call, Estimate, fastest};
use super::problem::{Divisor, Problem};
use super::shape::Shape;
use crate::kernels::{self, Unit, files};

const THREADS: usize = 128;
/// The instructions that a multiprocessor runs in a microsecond over all its threads, and in one.
const RATE: f64 = 108_000.0;
const THREAD_RATE: f64 = 250.0;

#[derive(Clone, Copy)]
struct Variant {
    sliding: bool,
    length: usize,
    channels: usize,
}

const VARIANTS: [Variant; 4] = [
    Variant { sliding: false, length: 4, channels: 1 },
    Variant { sliding: false, length: 4, channels: 4 },
    Variant { sliding: true, length: 8, channels: 1 },
    Variant { sliding: true, length: 8, channels: 4 },
];

static UNITS: LazyLock<[Unit; 4]> = LazyLock::new(|| {
    let files = files!["direct.cu", "output.cuh", "problem.cuh", "../cuda/base.cuh"];
    VARIANTS.map(|variant| {
        Unit::portable("conv-direct", files)
            .define("SLIDING", u8::from(variant.sliding))
            .define("STRIP_LENGTH", variant.length)
            .define("STRIP_CHANNELS", variant.channels)
    })
});

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    UNITS.iter()
}

/// Its twin is in `direct.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Strips {
    digits: [Divisor; 4],
    count: u64,
}

pub(super) struct Plan {
    variant: usize,
    /// The spacing, bands, channel sets and groups that make up a thread's index.
    digits: [usize; 4],
    threads: usize,
}

impl Variant {
    /// Roughly how many instructions a thread runs.
    fn instructions(self, shape: &Shape) -> f64 {
        let (Self { sliding, length, channels }, Shape { bank, y, x, .. }) = (self, shape);
        let products = length * channels + 3 * channels;
        let taps = if sliding {
            let columns = bank.inputs * x.filter;
            columns * y.stride.min(y.filter) * (5 * length + 10)
                + bank.depth * (products + length + 10)
        } else {
            40 * length + bank.inputs * y.filter * 30 + bank.depth * (products + 7 * length)
        };
        (150 + 10 * length * channels + taps) as f64
    }
}

pub(super) fn estimate(shape: &Shape, processors: usize) -> Estimate<Plan> {
    let estimate = |index: usize| {
        let (variant, plane) = (VARIANTS[index], shape.output_plane());
        let spacing = match variant.sliding {
            true => shape.y.dilation.min(shape.y.output) * shape.x.output,
            false => plane.div_ceil(variant.length),
        };
        let bands = plane.div_ceil(spacing * variant.length);
        let sets = shape.bank.outputs.div_ceil(variant.channels);
        let digits = [spacing, bands, sets, shape.bank.groups];
        let threads = digits.into_iter().fold(shape.batch, usize::saturating_mul);
        let per_instruction = threads as f64 / (RATE * processors as f64) + 1.0 / THREAD_RATE;
        let microseconds = variant.instructions(shape) * per_instruction;
        Estimate { plan: Plan { variant: index, digits, threads }, microseconds }
    };
    fastest((0..VARIANTS.len()).map(estimate)).unwrap_or_else(|| estimate(0))
}

impl Plan {
    pub fn run(&self, call: Call) -> Result<()> {
        let Call { stream, shape, input, filters, affine, residual, output, relu } = call;
        let kernel = kernels::load(stream.device(), &UNITS[self.variant], "conv_direct")?;
        let grid = Grid::new(self.threads.div_ceil(THREADS), THREADS).overlap_previous(true);
        let strips = Strips { digits: self.digits.map(Divisor::new), count: self.threads as u64 };
        let (problem, strips) = (Value(Problem::new(&shape)), Value(strips));
        let arguments =
            (input, filters, affine, residual, output, u32::from(relu), problem, strips);
        // SAFETY: the buffers have the problem's sizes, and the strips cover exactly its outputs.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}
