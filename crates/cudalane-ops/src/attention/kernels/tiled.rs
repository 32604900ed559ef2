//! The variants of `tiled.cu`, and their launch.

use std::sync::LazyLock;

use cudalane::{Grid, Result, View};

use super::super::problem::Problem;
use super::merge::{self, Results};
use super::scope::Scope;
use super::work::{Work, elements, overlapped, ragged};
use super::{Call, MAX_BLOCKS, Output, SUBTILE_CHANNELS};
use crate::jit::{self, Family, Unit, files};
use crate::plan::{Costs, SplitK, Target};

const THREADS: usize = 128;
const TILE_KEYS: usize = 64;

/// A variant, which covers every dimension up to its `channels`.
pub struct Tile {
    pub unit: Unit,
    pub scope: Scope,
    channels: usize,
    block_rows: usize,
    /// Blocks that fit in a multiprocessor's registers.
    resident: usize,
    pub shared_bytes: usize,
}

/// Subtiles, rows for each thread, and resident blocks.
type Shape = [usize; 3];

/// It covers every dimension, and its blocks divide the runs of rows that `Redo` lists.
const GENERAL: Shape = [4, 4, 2];

/// None needs more than the 64 KiB of shared memory that sm_75 has.
pub static TILES: LazyLock<Vec<Tile>> = LazyLock::new(|| {
    let in_each = |shape| Scope::ALL.map(|scope| Tile::new(scope, shape));
    let plain = [[4, 2, 4], [2, 4, 3]].map(|shape| Tile::new(Scope::Plain, shape));
    [GENERAL, [4, 1, 4], [2, 8, 2]].into_iter().flat_map(in_each).chain(plain).collect()
});

/// The variant that serves every problem of its scope.
pub fn general(problem: &Problem) -> &'static Tile {
    &TILES[Scope::of(problem).index()]
}

impl Tile {
    fn new(scope: Scope, [subtiles, thread_rows, resident]: Shape) -> Self {
        let (channels, block_rows) = (subtiles * SUBTILE_CHANNELS, 8 * thread_rows);
        // The queries, the weights and a subtile.
        let floats = block_rows * (channels + TILE_KEYS) + TILE_KEYS * SUBTILE_CHANNELS;
        let shared_bytes = floats * size_of::<f32>();
        let files = files![
            "tiled.cu",
            "tiled.cuh",
            "channels.cuh",
            "query.cuh",
            "redo.cuh",
            "scores.cuh",
            "split_k.cuh",
            "problem.cuh"
        ];
        let unit = Unit::new(Family::Portable, "attention-tiled", files)
            .element(scope.element())
            .twins(merge::TWINS)
            .define("SUBTILES", subtiles)
            .define("THREAD_ROWS", thread_rows)
            .define("RESIDENT_BLOCKS", resident)
            .expects("THREADS", THREADS)
            .expects("BLOCK_ROWS", block_rows)
            .expects("TILE_KEYS", merge::GRANULE)
            .expects("sizeof(Shared)", shared_bytes);
        Self { unit: scope.apply(unit), scope, channels, block_rows, resident, shared_bytes }
    }

    pub fn serves(&self, problem: &Problem) -> bool {
        Scope::of(problem) == self.scope && problem.channels() <= self.channels
    }

    pub fn splits(&self, problem: &Problem, target: &Target) -> impl Iterator<Item = SplitK> {
        merge::splits(problem, target, self.block_rows, [1, 2, 4, 8, 16])
    }

    pub fn estimate(
        &self,
        problem: &Problem,
        split: SplitK,
        target: &Target,
        costs: &Costs,
    ) -> f64 {
        let [launch, per_element, per_block, per_query_channel, per_subtile, ref costs @ ..] =
            *costs;
        let [per_product, per_ragged, wait_per_block, wait_per_query_channel, ref costs @ ..] =
            *costs;
        let [wait_per_subtile, wait_per_product, wait_per_ragged, merging @ ..] = *costs;
        let work = Work::new(problem, target, [self.block_rows, TILE_KEYS], split);
        let subtiles = problem.channels().div_ceil(SUBTILE_CHANNELS) as f64;
        let channels = problem.dimension.next_multiple_of(8) as f64;
        // A row's multiply-adds in one tile: K's stop at the dimension, and V's at the last key.
        let keys = problem.keys.next_multiple_of(8) as f64
            / problem.keys.div_ceil(TILE_KEYS).max(1) as f64;
        let products = channels + keys * subtiles;
        let warp_rows = self.block_rows / 4;
        let warps =
            problem.rows.div_ceil(warp_rows) as f64 / problem.rows.div_ceil(self.block_rows) as f64;
        let ragged = ragged(problem);
        let busy = work.busy(
            per_block + channels * per_query_channel,
            subtiles * (per_subtile + ragged * per_ragged) + warps * products * per_product,
        );
        let waiting = work.waiting(
            self.resident,
            wait_per_block + channels * wait_per_query_channel,
            subtiles * (wait_per_subtile + ragged * wait_per_ragged) + products * wait_per_product,
        );
        launch
            + overlapped([busy, waiting, elements(problem, target) * per_element])
            + merge::estimate(problem, split, target, merging)
    }

    pub fn run(&self, call: Call, split: SplitK, out: Output) -> Result<()> {
        merge::run(call, split, out, |results| self.launch(call, results, MAX_BLOCKS, None))
    }

    fn launch(
        &self,
        call: Call,
        results: Results,
        most_blocks: usize,
        redo: Option<View<'_, u32>>,
    ) -> Result<()> {
        let Call { stream, problem, argument, q, k, v, .. } = call;
        let kernel = jit::load(stream.device(), &self.unit, "attention_tiled")?;
        let blocks = (problem.row_blocks(self.block_rows).min(most_blocks), results.split.splits);
        let grid = Grid::new(blocks, THREADS).shared_memory(self.shared_bytes);
        let grid = grid.overlap_previous(true);
        let (splits, Results { out, partials, .. }) = (results.splits(), results);
        let implicit = call.implicit(out.log_sum_exp);
        let arguments = (argument, q, k, v, out.values, partials, splits, redo, implicit);
        // SAFETY: the arguments match tiled.cu, which first waits for the previous kernel, and
        // stays within the arrays that `Problem` checked and the workspaces sized for `results`.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}

/// Computes again the rows that `hopper.cu` listed.
pub(super) fn redo(call: Call, out: Output, listed: View<'_, u32>) -> Result<()> {
    let results = Results { split: SplitK::whole(call.problem.keys), out, partials: None };
    let tile = general(call.problem);
    tile.launch(call, results, call.target.multiprocessors * tile.resident, Some(listed))
}
