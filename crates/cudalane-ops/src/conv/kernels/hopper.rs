//! Plans and launches `hopper.cu`.

use std::fmt;
use std::sync::LazyLock;

use cudalane::{Grid, Result, Value};

use super::estimate::{Schedule, whole_call};
use super::geometry::Geometry;
use super::tensor_cores::{K_BLOCK, ROW_BYTES, counts_fit, expecting_packed, staged_bytes};
use super::tiling::{TWINS, Tiling};
use super::{Call, for_layout};
use crate::conv::problem::Problem;
use crate::jit::{self, Family, Unit, files};
use crate::plan::{Costs, Target};

const WARPGROUP: usize = 128;
const WARPGROUP_PIXELS: usize = 64;
const SWIZZLE_ALIGNMENT: usize = 1024;
/// The splits of a tile make up a cluster.
const MOST_SPLITS: usize = 8;
const SPLITS: &[usize] = &[1, 2, 4, MOST_SPLITS];
/// The persistent blocks fill the GPU up to this many times over.
const WAVES: [usize; 2] = [1, 4];

#[derive(Clone, Copy)]
struct Shape {
    channels: usize,
    warpgroups: usize,
    /// The k-blocks in a stage, and the stages in the ring.
    k_blocks: usize,
    stages: usize,
    /// The blocks that share a multiprocessor.
    blocks: usize,
    table_taps: usize,
}

const SHAPES: [Shape; 5] = [
    Shape { channels: 128, warpgroups: 2, k_blocks: 2, stages: 3, blocks: 1, table_taps: 2304 },
    Shape { channels: 128, warpgroups: 3, k_blocks: 1, stages: 5, blocks: 1, table_taps: 1152 },
    Shape { channels: 64, warpgroups: 2, k_blocks: 2, stages: 3, blocks: 2, table_taps: 1152 },
    Shape { channels: 32, warpgroups: 2, k_blocks: 2, stages: 4, blocks: 2, table_taps: 1152 },
    Shape { channels: 16, warpgroups: 2, k_blocks: 2, stages: 4, blocks: 2, table_taps: 1152 },
];

impl Shape {
    fn pixels(&self) -> usize {
        self.warpgroups * WARPGROUP_PIXELS
    }

    fn shared_bytes(&self) -> usize {
        let ring = self.stages * self.k_blocks * self.channels * ROW_BYTES + SWIZZLE_ALIGNMENT;
        self.warpgroups * staged_bytes(WARPGROUP_PIXELS, self.channels) + ring
    }

    /// The clusters of `splits` blocks that run at once.
    fn resident(&self, splits: usize, target: &Target) -> usize {
        (usable(splits, target) * self.blocks / splits).max(1)
    }
}

/// Large clusters cannot use every multiprocessor, because they keep to one group of them.
fn usable(splits: usize, target: &Target) -> usize {
    if splits > 2 { (target.multiprocessors * 10 / 11).max(1) } else { target.multiprocessors }
}

struct Variant {
    unit: Unit,
    shape: Shape,
    channels_last: bool,
}

static VARIANTS: LazyLock<Vec<Variant>> = LazyLock::new(|| {
    #[rustfmt::skip]
    let files = files![
        "hopper.cu", "epilogue.cuh", "fragments.cuh", "gather.cuh", "geometry.cuh",
        "packed.cuh", "ring.cuh", "staged.cuh", "tiling.cuh",
    ];
    let variant = |shape: Shape, channels_last| {
        let unit = expecting_packed(Unit::new(Family::Hopper, "conv-hopper", files).twins(TWINS))
            .expects("TILE_PIXELS", shape.pixels())
            .expects("MOST_SPLITS", MOST_SPLITS)
            .expects("sizeof(Shared)", shape.shared_bytes())
            .define("TILE_CHANNELS", shape.channels)
            .define("WARPGROUPS", shape.warpgroups)
            .define("STAGE_K_BLOCKS", shape.k_blocks)
            .define("STAGES", shape.stages)
            .define("BLOCKS", shape.blocks)
            .define("TABLE_TAPS", shape.table_taps);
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
    /// The most tiles that a block walks over.
    walk: usize,
}

/// For a layer with packed filters.
pub fn plans(problem: &Problem, target: &Target) -> impl Iterator<Item = Plan> {
    let (fits, channels_last) = (counts_fit(problem), problem.bank.channels_last);
    let variants = VARIANTS.iter().filter(move |one| fits && one.channels_last == channels_last);
    variants.flat_map(move |variant| {
        let shape = variant.shape;
        Tiling::all(problem, [shape.pixels(), shape.channels], SPLITS).flat_map(move |whole| {
            let resident = shape.resident(whole.split.splits, target);
            let [long, short] = WAVES.map(|waves| {
                let walkers = waves * resident / (whole.groups * whole.channel_tiles);
                whole.pixel_tiles.div_ceil(walkers.max(1))
            });
            [long].into_iter().chain((short < long).then_some(short)).map(move |walk| {
                let tiling = Tiling { pixel_tiles: whole.pixel_tiles.div_ceil(walk), ..whole };
                Plan { variant, tiling, walk }
            })
        })
    })
}

impl Plan {
    pub fn unit(&self) -> &'static Unit {
        &self.variant.unit
    }

    pub fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        let Self { variant: Variant { shape, .. }, tiling, walk } = *self;
        let schedule = Schedule {
            blocks: tiling.blocks().div_ceil(usable(tiling.split.splits, target)),
            resident: shape.blocks,
            walk,
            channels: shape.channels,
            k_step: shape.k_blocks * K_BLOCK,
        };
        let busy = schedule.busy(problem, &tiling, costs);
        whole_call(problem, (tiling.split, schedule.waves() * walk), busy, target, costs)
    }

    pub fn run(&self, call: Call) -> Result<()> {
        let (packed, shape) = (call.packed()?, self.variant.shape);
        let Call { stream, problem, input, filters, affine, residual, output, relu, .. } = call;
        let mut grid = Grid::new(self.tiling.blocks(), shape.warpgroups * WARPGROUP)
            .shared_memory(shape.shared_bytes())
            .overlap_previous(true);
        if self.tiling.split.splits > 1 {
            grid = grid.cluster(self.tiling.split.splits);
        }
        let kernel = jit::load(stream.device(), self.unit(), "conv_hopper")?;
        let (geometry, tiling) = (Value(Geometry::new(&problem)), Value(self.tiling.argument()));
        let arguments =
            (input, filters, packed, affine, residual, output, u32::from(relu), geometry, tiling);
        // SAFETY: the buffers have the problem's sizes, and `plans` checked the kernel's limits.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} walk {}", self.tiling.split, self.walk)
    }
}
