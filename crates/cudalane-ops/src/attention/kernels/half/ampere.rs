//! The variants of `ampere.cu`, and their launch.

use std::sync::LazyLock;

use cudalane::{Grid, Result};

use super::super::super::problem::Problem;
use super::super::work::{Work, elements, overlapped};
use super::super::{Call, MAX_BLOCKS, Output, merge};
use super::{BYTES, WARP, Width, head_bytes, sources};
use crate::jit::{self, Family, Unit};
use crate::plan::{Costs, SplitK, Target};

const WARPS: usize = 4;
const WARP_ROWS: usize = 16;
const BLOCK_ROWS: usize = WARPS * WARP_ROWS;

pub struct Tile {
    pub unit: Unit,
    width: Width,
    tile_keys: usize,
    /// Blocks that fit in a multiprocessor's registers.
    resident: usize,
    pub(super) shared_bytes: usize,
}

pub static TILES: LazyLock<Vec<Tile>> = LazyLock::new(|| Width::all().map(Tile::new).collect());

impl Tile {
    fn new(width: Width) -> Self {
        let (tile_keys, resident) = match width.channels {
            64 => (64, 3),
            128 => (64, 2),
            _ => (32, 2),
        };
        // Q, and two tiles each of K and V.
        let shared_bytes = (BLOCK_ROWS + 4 * tile_keys) * width.channels * BYTES;
        let files = sources!["ampere.cu", "row_tile.cuh"];
        let unit = width
            .variant(Unit::new(Family::Ampere, "attention-half-ampere", files))
            .twins(merge::TWINS)
            .define("TILE_KEYS", tile_keys)
            .define("RESIDENT_BLOCKS", resident)
            .expects("THREADS", WARPS * WARP)
            .expects("BLOCK_ROWS", BLOCK_ROWS)
            .expects("sizeof(Shared)", shared_bytes);
        Self { unit, width, tile_keys, resident, shared_bytes }
    }

    pub(super) fn serves(&self, width: Width, problem: &Problem) -> bool {
        width == self.width && problem.row_blocks(BLOCK_ROWS) <= MAX_BLOCKS
    }

    pub fn splits(&self, problem: &Problem, target: &Target) -> impl Iterator<Item = SplitK> {
        merge::splits(problem, target, BLOCK_ROWS, [1, self.resident, 2 * self.resident])
    }

    pub fn estimate(
        &self,
        problem: &Problem,
        split: SplitK,
        target: &Target,
        costs: &Costs,
    ) -> f64 {
        let [launch, per_element, per_block, per_row, per_tile, per_warp, ref costs @ ..] = *costs;
        let [per_adjusted, wait_per_block, wait_per_tile, wait_per_adjusted, ref costs @ ..] =
            *costs;
        let [merging @ .., _, _] = *costs;
        let work = Work::new(problem, target, [BLOCK_ROWS, self.tile_keys], split);
        let row_blocks = problem.rows.div_ceil(BLOCK_ROWS) as f64;
        let warps = problem.rows.div_ceil(WARP_ROWS) as f64 / row_blocks;
        let adjusted = f64::from(problem.mask.is_some() || problem.softcap.is_some());
        let busy = work.busy(
            per_block + problem.rows as f64 / row_blocks * per_row,
            per_tile + warps * (per_warp + adjusted * per_adjusted),
        );
        let wait_per_tile = wait_per_tile + adjusted * wait_per_adjusted;
        let waiting = work.waiting(self.resident, wait_per_block, wait_per_tile);
        launch
            + overlapped([busy, waiting, elements(problem, target) * per_element])
            + merge::estimate(problem, split, target, merging)
    }

    pub fn run(&self, call: Call, split: SplitK, out: Output) -> Result<()> {
        let Call { stream, problem, argument, q, k, v, .. } = call;
        let kernel = jit::load(stream.device(), &self.unit, "attention_half_ampere")?;
        let section_heads = call.section_heads(head_bytes(problem) / split.splits)?;
        let grid = Grid::new((problem.row_blocks(BLOCK_ROWS), split.splits), WARPS * WARP);
        let grid = grid.shared_memory(self.shared_bytes).overlap_previous(true);
        merge::run(call, split, out, |results| {
            let (splits, merge::Results { out, partials, .. }) = (results.splits(), results);
            let implicit = call.implicit(out.log_sum_exp);
            let arguments =
                (argument, q, k, v, out.values, partials, splits, section_heads, implicit);
            // SAFETY: the arguments match ampere.cu, which first waits for the previous kernel, and
            // stays within the arrays that `Problem` checked and the workspaces sized for this split.
            unsafe { stream.launch(&kernel, grid, arguments) }
        })
    }
}
