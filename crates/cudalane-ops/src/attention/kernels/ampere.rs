//! The variants of `ampere.cu`, and their launch.

use std::sync::LazyLock;

use cudalane::{Grid, Result};

use super::super::problem::Problem;
use super::argument::HEAD_BYTES;
use super::scope::Scope;
use super::work::{Work, elements, overlapped, ragged};
use super::{Call, MAX_BLOCKS, Output, merge};
use crate::jit::{self, Family, Unit, files};
use crate::plan::{Costs, SplitK, Target};

const WARPS: usize = 4;
const THREADS: usize = 32 * WARPS;
const MMA_M: usize = 16;
const MMA_K: usize = 16;

/// A variant, for the dimensions up to its `channels` that no narrower one of its scope covers.
pub struct Tile {
    pub unit: Unit,
    pub scope: Scope,
    channels: usize,
    block_rows: usize,
    tile_keys: usize,
    /// Blocks that fit in a multiprocessor's registers.
    resident: usize,
    shared_bytes: usize,
}

/// By rising width in each scope. Every width has one that needs no more than 99 KiB of shared
/// memory.
pub static TILES: LazyLock<[Tile; 11]> = LazyLock::new(|| {
    [
        Tile::new(Scope::Plain, 32, 1, 64, 4),
        Tile::new(Scope::Plain, 32, 2, 32, 3),
        Tile::new(Scope::Plain, 64, 1, 32, 4),
        Tile::new(Scope::Plain, 64, 2, 32, 2),
        Tile::new(Scope::Plain, 128, 1, 32, 2),
        Tile::new(Scope::Plain, 128, 2, 16, 2),
        Tile::new(Scope::Plain, 192, 1, 32, 2),
        Tile::new(Scope::Plain, 256, 1, 16, 2),
        Tile::new(Scope::FULL_F32, 64, 1, 32, 4),
        Tile::new(Scope::FULL_F32, 128, 1, 32, 2),
        Tile::new(Scope::FULL_F32, 256, 1, 16, 2),
    ]
});

impl Tile {
    fn new(
        scope: Scope,
        channels: usize,
        m_tiles: usize,
        tile_keys: usize,
        resident: usize,
    ) -> Self {
        let block_rows = WARPS * m_tiles * MMA_M;
        // Padded rows of Q, K and V, a scale for each channel of V, a word for each warp, and the
        // head.
        let rows = (block_rows + 2 * tile_keys) * (channels * 4 + 16);
        let shared_bytes = (rows + channels * 4 + WARPS * 4 + HEAD_BYTES).next_multiple_of(16);
        let files = files![
            "ampere.cu",
            "staging.cuh",
            "tensor_cores.cuh",
            "tiled.cuh",
            "channels.cuh",
            "query.cuh",
            "scores.cuh",
            "split_k.cuh",
            "problem.cuh"
        ];
        let unit = Unit::new(Family::Ampere, "attention-ampere", files)
            .twins(merge::TWINS)
            .define("CHANNELS", channels)
            .define("M_TILES", m_tiles)
            .define("KEY_STEPS", tile_keys / MMA_K)
            .define("RESIDENT_BLOCKS", resident)
            .expects("THREADS", THREADS)
            .expects("BLOCK_ROWS", block_rows)
            .expects("sizeof(Shared)", shared_bytes);
        Self {
            unit: scope.apply(unit),
            scope,
            channels,
            block_rows,
            tile_keys,
            resident,
            shared_bytes,
        }
    }

    pub fn serves(&self, problem: &Problem, target: &Target) -> bool {
        let scope = Scope::of(problem);
        let covers = |tile: &&Tile| tile.scope == scope && tile.channels >= problem.channels();
        self.scope == scope
            && TILES.iter().find(covers).is_some_and(|tile| tile.channels == self.channels)
            && self.shared_bytes <= target.shared_bytes
            && problem.row_blocks(self.block_rows) <= MAX_BLOCKS
    }

    pub fn splits(&self, problem: &Problem, target: &Target) -> impl Iterator<Item = SplitK> {
        merge::splits(problem, target, self.block_rows, [1, self.resident, 2 * self.resident])
    }

    pub fn estimate(
        &self,
        problem: &Problem,
        split: SplitK,
        target: &Target,
        costs: &Costs,
    ) -> f64 {
        let [launch, per_element, per_block, per_query, per_tile, per_warp, ref costs @ ..] =
            *costs;
        let [per_ragged, wait_per_block, wait_per_query, wait_per_tile, ref costs @ ..] = *costs;
        let [wait_per_warp, wait_per_ragged, merging @ ..] = *costs;
        let work = Work::new(problem, target, [self.block_rows, self.tile_keys], split);
        let row_blocks = problem.rows.div_ceil(self.block_rows) as f64;
        let warps = problem.rows.div_ceil(self.block_rows / WARPS) as f64 / row_blocks;
        let queries = (problem.rows * problem.dimension) as f64 / row_blocks;
        let ragged = ragged(problem) * problem.channels() as f64 / self.channels as f64;
        let busy = work.busy(
            per_block + queries * per_query,
            per_tile + warps * per_warp + ragged * per_ragged,
        );
        let waiting = work.waiting(
            self.resident,
            wait_per_block + queries * wait_per_query,
            wait_per_tile + warps * wait_per_warp + ragged * wait_per_ragged,
        );
        launch
            + overlapped([busy, waiting, elements(problem, target) * per_element])
            + merge::estimate(problem, split, target, merging)
    }

    pub fn run(&self, call: Call, split: SplitK, out: Output) -> Result<()> {
        let Call { stream, problem, argument, q, k, v, .. } = call;
        let kernel = jit::load(stream.device(), &self.unit, "attention_ampere")?;
        let section_heads = call.section_heads(2 * split.k_per_split * problem.channels() * 4)?;
        let blocks = (problem.row_blocks(self.block_rows), split.splits);
        let grid =
            Grid::new(blocks, THREADS).shared_memory(self.shared_bytes).overlap_previous(true);
        merge::run(call, split, out, |results| {
            let (splits, merge::Results { out, partials, .. }) = (results.splits(), results);
            let implicit = call.implicit(out.log_sum_exp);
            let arguments =
                (argument, q, k, v, out.values, partials, splits, section_heads, implicit);
            // SAFETY: the arguments match ampere.cu, which first waits for the previous kernel, and
            // stays within the arrays that `Problem` checked and the workspaces sized for this
            // split.
            unsafe { stream.launch(&kernel, grid, arguments) }
        })
    }
}
