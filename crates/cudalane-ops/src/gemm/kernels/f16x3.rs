//! The 3xF16 path: `pack.cu` packs the operands, a 3xF16 kernel multiplies them, and the 3xTF32
//! kernel with the same tiles computes whatever that leaves.

use std::sync::LazyLock;

use cudalane::{Buffer, Result, Stream, Value, View};

use super::tensor_tile::{TensorTile, tensor_files};
use super::{K_BLOCK, moving, overlapped, pack, tf32x3};
use crate::gemm::call::{Call, Resources};
use crate::gemm::problem::Problem;
use crate::jit::{self, Family, Unit};
use crate::plan::{Costs, SplitK, Target};

// The sizes of the structs in `fallback.cuh`.
const FALLBACK_BYTES: usize = 144;
const TILE_FLAGS_BYTES: usize = 16;

pub struct Tile {
    pub tile: TensorTile,
    fallback: &'static tf32x3::Tile,
}

pub static TILES: LazyLock<[Tile; 3]> =
    LazyLock::new(|| [Tile::hopper(128, 6), Tile::hopper(64, 8), Tile::ampere([128, 128], 3, 1)]);

pub fn units() -> impl Iterator<Item = &'static Unit> {
    TILES.iter().map(|tile| &tile.tile.unit)
}

/// Queues the packing of B for later calls, if the target has a kernel that could use it.
pub fn prepare(
    stream: &Stream,
    problem: &Problem,
    b: View<u8>,
    target: &Target,
) -> Result<Option<Buffer<u8>>> {
    let Some(tile) = TILES.iter().find(|tile| tile.serves(problem, target)) else {
        return Ok(None);
    };
    // SAFETY: the kernel writes all that reaches a result.
    let mut packed = unsafe { stream.uninit(pack::bytes(problem, &problem.b))? };
    let to = pack::Outputs { b: Some(packed.view_mut()), ..Default::default() };
    // SAFETY: B has been checked, A is not read, and `packed` has its size.
    unsafe { pack::run(stream, (tile.tile.family(), target), problem, [b, b], to)? };
    Ok(Some(packed))
}

impl Tile {
    fn hopper(columns: usize, stages: usize) -> Self {
        let files = tensor_files!["f16x3_hopper.cu", "f16x3_output.cuh", "packed.cuh"];
        let unit = Unit::new(Family::Hopper, "gemm-f16x3-hopper", files)
            .define("TILE_COLUMNS", columns)
            .define("STAGES", stages);
        Self::new(TensorTile::hopper(unit, columns, stages * (TensorTile::HOPPER_ROWS + columns)))
    }

    fn ampere(sides: [usize; 2], stages: usize, blocks: usize) -> Self {
        let files =
            tensor_files!["f16x3_ampere.cu", "f16x3_output.cuh", "packed.cuh", "warp_tile.cuh"];
        let unit = Unit::new(Family::Ampere, "gemm-f16x3-ampere", files);
        Self::new(TensorTile::ampere(unit, sides, stages, blocks))
    }

    fn new(mut tile: TensorTile) -> Self {
        tile.unit = (tile.unit.expects("sizeof(Fallback)", FALLBACK_BYTES))
            .expects("sizeof(TileFlags)", TILE_FLAGS_BYTES);
        let shape = |tile: &TensorTile| (tile.family(), tile.rows, tile.columns);
        let fallback = tf32x3::TILES.iter().find(|other| shape(&other.0) == shape(&tile));
        Self { tile, fallback: fallback.expect("each 3xF16 tile has its like in 3xTF32") }
    }

    /// A shorter sum leaves the error bound no room for the split, and a longer one collects too
    /// much rounding error in a single register. The mma.sync kernel adds to that twice as often.
    pub fn serves(&self, problem: &Problem, target: &Target) -> bool {
        let most_k = if self.tile.family() == Family::Hopper { 1 << 18 } else { 1 << 17 };
        (128..=most_k).contains(&problem.k)
            && self.tile.runs_on(target)
            && self.fallback.0.runs_on(target)
    }

    /// The bytes of the workspace for A, for B and for the fallback.
    fn workspace(&self, problem: &Problem, packs_b: bool) -> [usize; 3] {
        let b = if packs_b { pack::bytes(problem, &problem.b) } else { 0 };
        let fallback = FALLBACK_BYTES + self.tile.count(problem) * TILE_FLAGS_BYTES;
        [pack::bytes(problem, &problem.a), b, fallback]
    }

    pub fn fits(&self, problem: &Problem, packs_b: bool, resources: Resources) -> bool {
        self.workspace(problem, packs_b).iter().sum::<usize>() <= resources.workspace_bytes
    }

    pub fn estimate(
        &self,
        problem: &Problem,
        packs_b: bool,
        target: &Target,
        costs: &Costs,
    ) -> f64 {
        let [per_call, per_input, per_output, per_packed, wait_per_k, ref costs @ ..] = *costs;
        let [per_tile, per_k_block, per_store, per_shifted_store, ..] = *costs;
        let b_panels = if packs_b { pack::panels(problem, &problem.b) } else { 0 };
        let rows = (pack::panels(problem, &problem.a) + b_panels) * pack::PANEL;
        let packing = [target.share(rows * problem.k) * per_packed, problem.k as f64 * wait_per_k];
        let per_store = if problem.c_row_stride % 2 == 1 { per_shifted_store } else { per_store };
        let count = self.tile.count(problem);
        let tile = per_tile
            + problem.k.div_ceil(K_BLOCK) as f64 * per_k_block
            + problem.outputs() as f64 / count as f64 * per_store;
        let moving = moving(problem, 1, target, [per_input, per_output]);
        per_call + overlapped(packing) + overlapped([target.share(count).ceil() * tile, moving])
    }

    pub fn run(&self, mut call: Call, target: &Target) -> Result<()> {
        let Call { stream, problem, a, b, bias, residual, packed_b: prepared, .. } = call;
        let sizes = self.workspace(&problem, prepared.is_none());
        // SAFETY: each kernel writes what the next one uses. Overhanging tiles read more, but only
        // into sums that are dropped.
        let mut workspace = unsafe { stream.uninit::<u8>(sizes.iter().sum())? };
        let (mut packed_a, rest) = workspace.view_mut().split_at(sizes[0])?;
        let (mut packed_b, mut fallback) = rest.split_at(sizes[1])?;

        let to = pack::Outputs {
            a: Some(packed_a.view_mut()),
            b: prepared.is_none().then(|| packed_b.view_mut()),
            fallback: Some(fallback.view_mut()),
        };
        // SAFETY: the problem stays within its buffers, and the workspace is laid out for it.
        unsafe { pack::run(stream, (self.tile.family(), target), &problem, [a, b], to)? };

        let kernel = jit::load(stream.device(), &self.tile.unit, "gemm_f16x3")?;
        let (packed_a, packed_b) = (packed_a.view(), prepared.unwrap_or(packed_b.view()));
        let arguments =
            (a, b, &mut call.c, bias, residual, Value(problem), packed_a, packed_b, &mut fallback);
        // SAFETY: as above, and a prepared B was packed from the same operand.
        unsafe { stream.launch(&kernel, self.tile.grid(&problem, 1, target), arguments)? };
        self.fallback.run(call, SplitK::whole(problem.k), Some(fallback.view()), target)
    }
}
