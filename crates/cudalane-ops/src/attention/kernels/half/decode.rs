//! The variants of `decode.cu`, and their launch.

use std::fmt;
use std::sync::LazyLock;

use cudalane::{Grid, Result};

use super::super::super::problem::Problem;
use super::super::work::{elements, overlapped};
use super::super::{Call, MAX_BLOCKS, Output, merge};
use super::{WARP, Width, sources};
use crate::jit::{self, Family, Unit};
use crate::plan::{Costs, SplitK, Target};

const BLOCK_ROWS: usize = 8;
/// Each further block of rows reads K and V again.
const MOST_ROWS: usize = 4 * BLOCK_ROWS;
/// The keys that have to lie on one page.
const CHUNK: usize = 16;
/// The most blocks in a cluster on every GPU that has clusters.
const MOST_BLOCKS: usize = 8;
/// One for each of a multiprocessor's schedulers.
const USUAL_WARPS: usize = 4;
/// With so many steps for each warp, a block's start and end cost little.
const LONG_STEPS: usize = 8;
/// For each multiprocessor. It bounds the cost of blocks that find their entry short.
const MOST_QUEUED: usize = 16;

pub struct Tile {
    pub unit: Unit,
    width: Width,
    step_keys: usize,
    /// In a block, and in a multiprocessor's registers.
    most_warps: usize,
    part_bytes: usize,
}

pub static TILES: LazyLock<Vec<Tile>> = LazyLock::new(|| Width::all().map(Tile::new).collect());

/// How the keys of a block's rows are shared out.
#[derive(Clone, Copy)]
pub struct Spread {
    pub(super) split: SplitK,
    /// In the cluster that takes a split. It is a power of two.
    pub(super) blocks: usize,
    /// In each block.
    pub(super) warps: usize,
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {} x {} warps", self.split, self.blocks, self.warps)
    }
}

impl Tile {
    fn new(width: Width) -> Self {
        let (step_keys, most_warps) = match width.channels {
            64 => (2 * CHUNK, 12),
            128 => (CHUNK, 12),
            _ => (CHUNK, 8),
        };
        let part_bytes = (width.channels + 4) * size_of::<f32>();
        let unit =
            Unit::new(Family::Ampere, "attention-half-decode", sources!["decode.cu", "join.cuh"]);
        let unit = width
            .variant(unit)
            .twins(merge::TWINS)
            .define("MOST_WARPS", most_warps)
            .expects("BLOCK_ROWS", BLOCK_ROWS)
            .expects("CHUNK", CHUNK)
            .expects("STEP_KEYS", step_keys)
            .expects("sizeof(Part)", part_bytes);
        Self { unit, width, step_keys, most_warps, part_bytes }
    }

    pub(super) fn serves(&self, width: Width, problem: &Problem) -> bool {
        let key_stride = problem.k[2].max(problem.v[2]);
        width == self.width
            && problem.rows <= MOST_ROWS
            && problem.row_blocks(BLOCK_ROWS) <= MAX_BLOCKS
            && problem.pages.is_none_or(|pages| pages.size.is_multiple_of(CHUNK))
            && key_stride <= u32::MAX as usize / (2 * CHUNK)
    }

    pub fn spreads(&self, problem: &Problem, target: &Target) -> impl Iterator<Item = Spread> {
        let rising = [1, self.most_warps / USUAL_WARPS, MOST_QUEUED / 2];
        let splits = merge::splits(problem, target, BLOCK_ROWS, rising);
        splits.map(|split| self.spread(problem, split, target))
    }

    /// Clusters grow while multiprocessors would be idle. They also divide long runs of keys, so
    /// that the blocks end together even in a ragged batch.
    fn spread(&self, problem: &Problem, split: SplitK, target: &Target) -> Spread {
        let clusters = problem.row_blocks(BLOCK_ROWS) * split.splits;
        let steps = split.k_per_split.div_ceil(self.step_keys);
        let share = |blocks: usize| (clusters * blocks).div_ceil(target.multiprocessors);
        let pays = |&blocks: &usize| match share(blocks) {
            1 => steps >= 2 * blocks,
            share => share <= MOST_QUEUED && steps >= blocks * USUAL_WARPS * LONG_STEPS,
        };
        let most_blocks = if target.capability >= (9, 0) { MOST_BLOCKS } else { 1 };
        let blocks = (1..=most_blocks.ilog2()).map(|power| 1 << power).rfind(pays).unwrap_or(1);
        let steps = steps.div_ceil(blocks);
        let warps = match share(blocks) {
            1 => steps.div_ceil(steps.div_ceil(self.most_warps)),
            share => steps.min((self.most_warps / share).max(USUAL_WARPS)),
        };
        // A warp joins one row at a time.
        Spread { split, blocks, warps: warps.max(problem.rows.min(USUAL_WARPS)) }
    }

    pub fn estimate(
        &self,
        problem: &Problem,
        Spread { split, blocks, warps }: Spread,
        target: &Target,
        costs: &Costs,
    ) -> f64 {
        let [launch, per_element, per_warp, per_step, per_adjusted, ref costs @ ..] = *costs;
        let [wait_per_block, wait_per_cluster, wait_per_step, ref costs @ ..] = *costs;
        let [merging @ .., _, _, _, _] = *costs;
        let share = target.share(problem.row_blocks(BLOCK_ROWS) * split.splits * blocks).ceil();
        let steps = split.k_per_split.div_ceil(self.step_keys * blocks * warps) as f64;
        let adjusted = f64::from(problem.mask.is_some() || problem.softcap.is_some());
        let busy = share * warps as f64 * (per_warp + steps * (per_step + adjusted * per_adjusted));
        let waves = (share / (self.most_warps / warps) as f64).ceil();
        let joining = wait_per_block + f64::from(blocks > 1) * wait_per_cluster;
        let waiting = waves * (joining + steps * wait_per_step);
        launch
            + overlapped([busy, waiting, elements(problem, target) * per_element])
            + merge::estimate(problem, split, target, merging)
    }

    pub(super) fn shared_bytes(&self, rows: usize, Spread { blocks, warps, .. }: Spread) -> usize {
        let rows = rows.min(BLOCK_ROWS);
        let received = if blocks > 1 { rows.next_multiple_of(blocks) } else { 0 };
        (rows * warps + received) * self.part_bytes
    }

    pub fn run(&self, call: Call, spread: Spread, out: Output) -> Result<()> {
        let Call { stream, problem, argument, q, k, v, .. } = call;
        let Spread { split, blocks, warps } = spread;
        let kernel = jit::load(stream.device(), &self.unit, "attention_half_decode")?;
        let grid = Grid::new((problem.row_blocks(BLOCK_ROWS), split.splits, blocks), warps * WARP);
        let grid = grid.shared_memory(self.shared_bytes(problem.rows, spread));
        let grid = if blocks > 1 { grid.cluster((1usize, 1usize, blocks)) } else { grid };
        merge::run(call, split, out, |results| {
            let (splits, merge::Results { out, partials, .. }) = (results.splits(), results);
            let implicit = call.implicit(out.log_sum_exp);
            let arguments = (argument, q, k, v, out.values, partials, splits, implicit);
            // SAFETY: the arguments match decode.cu, which stays within the arrays that `Problem`
            // checked and the workspaces sized for this split. Before it waits for the previous
            // kernel it reads only the tables, and it keeps what it read only if it still holds.
            unsafe { stream.launch(&kernel, grid.overlap_previous(true), arguments) }
        })
    }
}
