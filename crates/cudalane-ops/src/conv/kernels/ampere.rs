//! Plans and launches `ampere.cu`.

use std::fmt;
use std::sync::LazyLock;

use cudalane::{Grid, Result, Value};

use super::estimate::{Schedule, whole_call};
use super::geometry::Geometry;
use super::reduce::{self, Epilogue};
use super::tensor_cores::{K_BLOCK, ROW_BYTES, counts_fit, expecting_packed, staged_bytes};
use super::tiling::{TWINS, Tiling};
use super::{Call, for_layout};
use crate::conv::problem::Problem;
use crate::jit::{self, Family, Unit, files};
use crate::plan::{Costs, Target};

const WARPS: usize = 4;
const THREADS: usize = WARPS * 32;
const WARP_PIXELS: usize = 32;
const TILE_PIXELS: usize = WARPS * WARP_PIXELS;
const STAGES: usize = 3;
const TABLE_BYTES: usize = 1152 * 8;
const SPLITS: &[usize] = &[1, 2, 3, 4, 6, 8, 16, 32, 128];
/// Split-K may fill the GPU this many times over.
const MOST_SPLIT_WAVES: usize = 2;

#[derive(Clone, Copy)]
struct Shape {
    channels: usize,
    /// The blocks whose registers fit in a multiprocessor.
    blocks: usize,
}

const SHAPES: [Shape; 4] = [
    Shape { channels: 64, blocks: 3 },
    Shape { channels: 32, blocks: 4 },
    Shape { channels: 16, blocks: 5 },
    Shape { channels: 8, blocks: 5 },
];

impl Shape {
    fn shared_bytes(&self) -> usize {
        let ring = STAGES * self.channels * ROW_BYTES;
        let sums = WARPS * staged_bytes(WARP_PIXELS, self.channels);
        sums.max(ring + TABLE_BYTES) + self.channels * size_of::<[f32; 2]>()
    }

    /// The blocks that share a multiprocessor.
    fn resident(&self, target: &Target) -> usize {
        self.blocks.min(target.shared_bytes / self.shared_bytes())
    }
}

struct Variant {
    unit: Unit,
    shape: Shape,
    channels_last: bool,
}

static VARIANTS: LazyLock<Vec<Variant>> = LazyLock::new(|| {
    #[rustfmt::skip]
    let files = files![
        "ampere.cu", "epilogue.cuh", "fragments.cuh", "gather.cuh", "geometry.cuh",
        "packed.cuh", "staged.cuh", "tiling.cuh",
    ];
    let variant = |shape: Shape, channels_last| {
        let unit = expecting_packed(Unit::new(Family::Ampere, "conv-ampere", files).twins(TWINS))
            .expects("THREADS", THREADS)
            .expects("TILE_PIXELS", TILE_PIXELS)
            .expects("sizeof(Shared)", shape.shared_bytes())
            .define("TILE_CHANNELS", shape.channels)
            .define("BLOCKS", shape.blocks);
        Variant { unit: for_layout(unit, channels_last), shape, channels_last }
    };
    SHAPES.into_iter().flat_map(|shape| [false, true].map(|last| variant(shape, last))).collect()
});

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    VARIANTS.iter().map(|variant| &variant.unit)
}

#[derive(Clone, Copy)]
pub struct Plan {
    variant: &'static Variant,
    tiling: Tiling,
}

/// For a layer with packed filters.
pub fn plans(problem: &Problem, target: &Target) -> impl Iterator<Item = Plan> {
    let fits = counts_fit(problem);
    let variants = VARIANTS.iter().filter(move |Variant { shape, channels_last, .. }| {
        fits && *channels_last == problem.bank.channels_last && shape.resident(target) > 0
    });
    variants.flat_map(move |variant| {
        let shape = variant.shape;
        let most_blocks = MOST_SPLIT_WAVES * shape.resident(target) * target.multiprocessors;
        let tilings = Tiling::all(problem, [TILE_PIXELS, shape.channels], SPLITS);
        let tilings = tilings.filter(move |tiling| {
            (tiling.split.splits == 1 || tiling.blocks() <= most_blocks)
                && reduce::fits(problem, tiling.split, target)
        });
        tilings.map(move |tiling| Plan { variant, tiling })
    })
}

impl Plan {
    pub fn unit(&self) -> &'static Unit {
        &self.variant.unit
    }

    pub fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        let Self { variant: Variant { shape, .. }, tiling } = self;
        let schedule = Schedule {
            blocks: tiling.blocks().div_ceil(target.multiprocessors),
            resident: shape.resident(target),
            walk: 1,
            channels: shape.channels,
            k_step: K_BLOCK,
        };
        whole_call(problem, (tiling.split, 1), schedule.busy(problem, tiling, costs), target, costs)
    }

    pub fn run(&self, call: Call) -> Result<()> {
        let Call { stream, problem, input, filters, .. } = call;
        let (packed, shape) = (call.packed()?, self.variant.shape);
        let kernel = jit::load(stream.device(), self.unit(), "conv_ampere")?;
        let grid = Grid::new(self.tiling.blocks(), THREADS)
            .shared_memory(shape.shared_bytes())
            .overlap_previous(true);
        let (geometry, tiling) = (Value(Geometry::new(&problem)), Value(self.tiling.argument()));
        // SAFETY: the buffers have the problem's sizes, `plans` checked the kernel's limits, and
        // each split writes all of its part.
        unsafe {
            reduce::run(call, self.tiling.split, |Epilogue { affine, residual, output, relu }| {
                let arguments =
                    (input, filters, packed, affine, residual, output, relu, geometry, tiling);
                stream.launch(&kernel, grid, arguments)
            })
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.tiling.split.fmt(f)
    }
}
