//! Plans and launches `tiled.cu`.

use std::fmt;
use std::sync::LazyLock;

use cudalane::{Grid, Result, Value};

use super::estimate::{Schedule, whole_call};
use super::geometry::Geometry;
use super::reduce::{self, Epilogue};
use super::tiling::{TWINS, Tiling};
use super::{Call, for_images};
use crate::conv::problem::Problem;
use crate::float::ElementType;
use crate::jit::{self, Family, Unit, files};
use crate::plan::{Costs, Target};

const THREADS: usize = 256;
const TILE_PIXELS: usize = 128;
const K_BLOCK: usize = 16;
/// The blocks that share a multiprocessor.
const RESIDENT: usize = 2;
const SPLITS: &[usize] = &[1, 2, 3, 5, 8, 16, 32, 128];
/// Split-K may fill the GPU this many times over.
const MOST_SPLIT_WAVES: usize = 2;

struct Variant {
    unit: Unit,
    channels: usize,
    /// The element type, and whether it is NHWC.
    images: (ElementType, bool),
}

static VARIANTS: LazyLock<Vec<Variant>> = LazyLock::new(|| {
    #[rustfmt::skip]
    let files = files![
        "tiled.cu", "epilogue.cuh", "geometry.cuh", "staged.cuh", "tiling.cuh",
    ];
    let variant = |(channels, element), channels_last| {
        let unit = Unit::new(Family::Portable, "conv-tiled", files).twins(TWINS);
        let unit = unit.expects("THREADS", THREADS).expects("TILE_PIXELS", TILE_PIXELS);
        let images = (element, channels_last);
        Variant {
            unit: for_images(unit.define("TILE_CHANNELS", channels), images),
            channels,
            images,
        }
    };
    let kinds = ElementType::ALL.map(|element| (64, element));
    let kinds = kinds.into_iter().chain([(16, ElementType::F32)]);
    kinds.flat_map(|kind| [false, true].map(|last| variant(kind, last))).collect()
});

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    VARIANTS.iter().map(|variant| &variant.unit)
}

#[derive(Clone, Copy)]
pub struct Plan {
    variant: &'static Variant,
    tiling: Tiling,
}

pub fn plans(problem: &Problem, target: &Target) -> impl Iterator<Item = Plan> {
    let variants =
        VARIANTS.iter().filter(|one| one.images == (target.element, problem.bank.channels_last));
    let plans = variants.flat_map(|variant| {
        let tilings = Tiling::all(problem, [TILE_PIXELS, variant.channels], SPLITS);
        tilings.map(move |tiling| Plan { variant, tiling })
    });
    let most_blocks = MOST_SPLIT_WAVES * RESIDENT * target.multiprocessors;
    plans.filter(move |Plan { tiling, .. }| {
        (tiling.split.splits == 1 || tiling.blocks() <= most_blocks)
            && reduce::fits(problem, tiling.split, target)
    })
}

impl Plan {
    pub fn unit(&self) -> &'static Unit {
        &self.variant.unit
    }

    pub fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        let (blocks, channels) =
            (self.tiling.blocks().div_ceil(target.multiprocessors), self.variant.channels);
        let schedule = Schedule { blocks, resident: RESIDENT, walk: 1, channels, k_step: K_BLOCK };
        let busy = schedule.busy(problem, &self.tiling, costs);
        whole_call(problem, (self.tiling.split, 1), busy, target, costs)
    }

    pub fn run(&self, call: Call) -> Result<()> {
        let Call { stream, problem, input, filters, .. } = call;
        let kernel = jit::load(stream.device(), self.unit(), "conv_tiled")?;
        let grid = Grid::new(self.tiling.blocks(), THREADS).overlap_previous(true);
        let (geometry, tiling) = (Value(Geometry::new(&problem)), Value(self.tiling.argument()));
        // SAFETY: the buffers have the problem's sizes, and each split writes all of its part.
        unsafe {
            reduce::run(call, self.tiling.split, |Epilogue { affine, residual, output, relu }| {
                let arguments = (input, filters, affine, residual, output, relu, geometry, tiling);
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
