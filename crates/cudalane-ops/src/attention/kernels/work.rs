//! What the kernels' estimates share.

use super::super::problem::Problem;
use crate::plan::{SplitK, Target};

/// The work of a grid whose blocks each take some rows of one head, and one split of its keys.
pub(super) struct Work {
    /// On the busiest multiprocessor.
    pub blocks: f64,
    /// The tiles of keys that a block takes, on average and at most.
    pub mean_tiles: f64,
    pub most_tiles: f64,
}

impl Work {
    pub fn new(
        problem: &Problem,
        target: &Target,
        [block_rows, tile_keys]: [usize; 2],
        split: SplitK,
    ) -> Self {
        // The first block of rows sees the fewest keys, and the last the most.
        let block_queries = block_rows.div_ceil(problem.group).min(problem.queries);
        let later_queries = if problem.causal { problem.queries - block_queries } else { 0 };
        let reach = problem.window.map_or(usize::MAX, |window| window + block_queries - 1);
        let [least, most] = [problem.keys.saturating_sub(later_queries), problem.keys]
            .map(|keys| keys.min(reach).div_ceil(tile_keys));
        let tiles = least + most;
        Self {
            blocks: target.share(problem.row_blocks(block_rows) * split.splits).ceil(),
            mean_tiles: tiles as f64 / (2 * split.splits) as f64,
            most_tiles: split.k_per_split.div_ceil(tile_keys).min(most) as f64,
        }
    }

    /// The time to issue the instructions of a multiprocessor's blocks.
    pub fn busy(&self, per_block: f64, per_tile: f64) -> f64 {
        self.blocks * (per_block + self.mean_tiles * per_tile)
    }

    /// The latency of a multiprocessor's blocks, which run `resident` at a time.
    pub fn waiting(&self, resident: usize, per_block: f64, per_tile: f64) -> f64 {
        let waves = (self.blocks / resident as f64).ceil();
        waves * per_block + (waves * self.mean_tiles).max(self.most_tiles) * per_tile
    }
}

/// A multiprocessor's share of the elements of Q, K, V and the output.
pub(super) fn elements(problem: &Problem, target: &Target) -> f64 {
    let channels = problem.dimension + problem.value_dimension;
    target.share(problem.heads) * ((problem.rows + problem.seen_keys()) * channels) as f64
}

/// One for a problem whose rows are read an element at a time, and otherwise zero.
pub(super) fn ragged(problem: &Problem) -> f64 {
    f64::from(!problem.has_aligned_rows())
}

/// The time of activities that overlap, but not perfectly.
pub(super) fn overlapped(times: [f64; 3]) -> f64 {
    times.iter().map(|time| time * time).sum::<f64>().sqrt()
}
