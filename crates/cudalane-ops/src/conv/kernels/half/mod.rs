//! Plans and launches the 16-bit tensor-core kernels, `hopper.cu` and `ampere.cu`.

pub mod filters;
mod patches;
mod shapes;

use std::fmt;

use bytemuck::Zeroable;
use cudalane::{Grid, Result, Value};

use self::filters::{BLOCK_PIECES, PIECE, Packing};
use self::patches::{Patches, Rings, is_pointwise};
use self::shapes::{VARIANTS, Variant};
use super::estimate::whole_call;
use super::geometry::Geometry;
use super::reduce::{self, Epilogue};
use super::tiling::Tiling;
use super::{Call, splits};
use crate::conv::problem::{LIMIT, Problem};
use crate::float::ElementType;
use crate::jit::{self, Unit};
use crate::plan::{Costs, Target};
use crate::tensor_map::TensorMap;

const SPLITS: &[usize] = &[1, 2, 3, 4, 8, 16, 64];

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    [&*filters::UNIT].into_iter().chain(VARIANTS.iter().map(|variant| &variant.unit))
}

#[derive(Clone, Copy)]
pub struct Plan {
    variant: &'static Variant,
    patches: Patches,
    rings: Rings,
    /// Its k is counted in passes.
    tiling: Tiling,
    /// The most tiles that a block walks over.
    walk: usize,
}

/// For a layer with packed filters.
pub fn plans(problem: &Problem, target: &Target) -> impl Iterator<Item = Plan> {
    let last = problem.bank.channels_last;
    let variants = VARIANTS
        .iter()
        .filter(move |one| one.shape.channels_last == last && target.allows(one.shape.family));
    variants.flat_map(move |variant| {
        let (packing, shape) = (Packing::new(&problem.bank), variant.shape);
        let room = shape.patch_room(target);
        // Elsewhere, other blocks or the L1 cache have a better use for the memory.
        let spare = if shape.is_persistent() && last { room * 2 / 3 } else { 0 };
        let gathered = Patches::gathered(problem, packing, shape.pixels);
        let shared = Patches::shared(problem, packing, shape.pixels, [room, spare]);
        let all = shared.into_iter().chain(gathered.filter(|patches| patches.bytes <= room));
        all.flat_map(move |patches| tilings(problem, target, variant, patches))
    })
}

/// A plan for each number of splits whose blocks all run at once.
fn tilings(
    problem: &Problem,
    target: &Target,
    variant: &'static Variant,
    patches: Patches,
) -> impl Iterator<Item = Plan> {
    let (shape, groups) = (variant.shape, problem.bank.groups);
    let channel_tiles = problem.bank.outputs.div_ceil(shape.channels);
    let tiles = patches.pixels.div_ceil(shape.pixels);
    splits(patches.passes(), SPLITS, 1).filter_map(move |split| {
        let walkers = target.multiprocessors / (groups * channel_tiles * split.splits);
        let walk = if shape.is_persistent() { tiles.div_ceil(walkers.max(1)) } else { 1 };
        let tiling = Tiling { split, channel_tiles, pixel_tiles: tiles.div_ceil(walk), groups };
        let rings = shape.rings(&patches, [split.k_per_split, walk], target);
        let at_once = target.multiprocessors * shape.resident(patches.bytes, rings, target);
        let most_blocks = if split.splits > 1 { at_once } else { LIMIT };
        (tiling.blocks() <= most_blocks
            && (split.splits == 1 || walk == 1)
            && reduce::fits(problem, split, target))
        .then_some(Plan { variant, patches, rings, tiling, walk })
    })
}

impl Plan {
    pub fn unit(&self) -> &'static Unit {
        &self.variant.unit
    }

    /// The time to load a patch, given a cost for each way to do it. The `special` way is TMA
    /// in NHWC, and quads in NCHW.
    fn loading(&self, problem: &Problem, [wide, narrow, special]: [f64; 3]) -> f64 {
        let (bank, pieces) = (problem.bank, self.patches.packing.pieces());
        let has_quads = is_pointwise(problem) && problem.input_plane().is_multiple_of(4);
        let per_row = if self.variant.shape.is_persistent() && self.patches.suit_tma(problem) {
            special
        } else if bank.channels_last {
            // Locating a row takes about as long as copying a piece.
            let is_whole = bank.inputs.is_multiple_of(PIECE);
            if is_whole { wide * (pieces + 1) as f64 } else { narrow * pieces as f64 }
        } else {
            let chunk = BLOCK_PIECES * PIECE;
            let whole = (bank.inputs / chunk) as f64 / bank.inputs.div_ceil(chunk) as f64;
            pieces as f64
                * (whole * if has_quads { special } else { wide } + (1.0 - whole) * narrow)
        };
        self.patches.rows as f64 * per_row
    }

    pub fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        let [_, _, _, _, _, _, start, tile, vectors, scalars, k_block, wait, wide, narrow, ..] =
            *costs;
        let [.., special, pass] = *costs;
        let Self { variant: Variant { shape, .. }, patches, rings, tiling, walk } = self;
        let (bank, passes) = (problem.bank, tiling.split.k_per_split as f64);
        let k_blocks = passes * patches.pass_blocks() as f64;

        let has_vectors = match bank.channels_last {
            true => bank.outputs.is_multiple_of(PIECE),
            false => problem.output_plane().is_multiple_of(2),
        };
        let stores = if has_vectors && tiling.split.splits == 1 { vectors } else { scalars };
        let filled = bank.outputs as f64 / (tiling.channel_tiles * shape.channels) as f64;
        let (multiplying, writing) = (k_blocks * k_block, tile + filled * stores);
        let patch = pass + self.loading(problem, [wide, narrow, special]);

        let blocks = tiling.blocks().div_ceil(target.multiprocessors);
        let busy = if shape.is_persistent() {
            // Each patch but the first loads beside the products.
            let (tiles, loading) = (*walk as f64, (*walk as f64 * passes - 1.0) * patch);
            let streaming = if k_blocks > rings.stages as f64 { k_blocks * wait } else { 0.0 };
            let working = tiles * (multiplying + streaming + writing);
            blocks as f64 * (start + patch + (working.powi(3) + loading.powi(3)).cbrt())
        } else {
            // The blocks of a multiprocessor wait together, and work in turn.
            let waves = blocks.div_ceil(shape.resident(patches.bytes, *rings, target)) as f64;
            waves * (start + k_blocks * wait)
                + blocks as f64 * (multiplying + writing + passes * patch)
        };
        whole_call(problem, (tiling.split, 1), busy, target, costs)
    }

    pub fn run(&self, call: Call) -> Result<()> {
        let (Call { stream, problem, input, .. }, packed) = (&call, call.packed()?);
        let (stream, input, shape) = (*stream, *input, self.variant.shape);
        let kernel = jit::load(stream.device(), self.unit(), "conv_half")?;
        let grid = Grid::new(self.tiling.blocks(), shape.threads)
            .shared_memory(shape.shared_bytes(self.patches.bytes, self.rings))
            .overlap_previous(true);
        let (geometry, tiling) = (Value(Geometry::new(problem)), Value(self.tiling.argument()));
        let is_f16 = u32::from(call.element == ElementType::F16);
        let map = match shape.is_persistent() {
            true => self.patches.map(problem, input.cast()?)?,
            false => None,
        };
        let patches = Value(self.patches.argument(problem, self.rings, map.is_some()));
        // SAFETY: the buffers have the problem's sizes, `Patches` checked the kernel's limits and
        // bounds what a tile puts in shared memory, and each split writes all of its part.
        unsafe {
            reduce::run(call, self.tiling.split, |Epilogue { affine, residual, output, relu }| {
                if shape.is_persistent() {
                    let map = Value(map.unwrap_or(TensorMap::zeroed()));
                    let arguments = (
                        input, packed, affine, residual, output, relu, is_f16, geometry, tiling,
                        patches, map,
                    );
                    return stream.launch(&kernel, grid, arguments);
                }
                let arguments = (
                    input, packed, affine, residual, output, relu, is_f16, geometry, tiling,
                    patches,
                );
                stream.launch(&kernel, grid, arguments)
            })
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let patches = if self.patches.gathered { "gathered" } else { "shared" };
        write!(f, "{} {patches}", self.tiling.split)
    }
}
