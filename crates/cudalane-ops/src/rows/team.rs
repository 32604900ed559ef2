//! The grids of `team.cuh` and `tile.cuh`.

use bytemuck::{Pod, Zeroable};
use cudalane::Grid;

use crate::jit::{Family, Twin, Unit, twin};

pub(super) const WARP: usize = 32;
/// The threads in a block of several rows.
const BLOCK: usize = 128;
const TILE_THREADS: usize = 256;
pub(super) const MOST_THREADS: usize = 1024;
/// The largest cluster that every Hopper GPU can run.
pub(super) const MOST_BLOCKS: usize = 8;

/// The threads that share a row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Team {
    /// In each block.
    pub threads: usize,
    pub blocks: usize,
}

impl Team {
    /// The smallest team in one block that has `threads`, or else the largest.
    pub fn in_block(threads: usize) -> Self {
        let threads = match threads {
            ..=WARP => threads.next_power_of_two(),
            _ => threads.min(MOST_THREADS).next_multiple_of(WARP),
        };
        Self { threads, blocks: 1 }
    }

    pub fn is_clustered(self) -> bool {
        self.blocks > 1
    }

    /// A grid with `parts` teams for each of `rows`.
    pub fn grid(self, rows: usize, parts: usize) -> Grid {
        self.grid_of(BLOCK, rows, parts)
    }

    /// Like [`grid`](Self::grid), where teams within a warp make up blocks of `block` threads.
    pub fn grid_of(self, block: usize, rows: usize, parts: usize) -> Grid {
        let teams = if self.threads <= WARP { block / self.threads } else { 1 };
        let grid = Grid::new((rows.div_ceil(teams) * self.blocks, parts), (self.threads, teams));
        if self.is_clustered() { grid.cluster(self.blocks) } else { grid }.overlap_previous(true)
    }
}

/// Makes a unit that includes `team.cuh`, given the function that makes it for a family.
pub(super) fn unit(is_clustered: bool, of_family: impl FnOnce(Family) -> Unit) -> Unit {
    let (family, blocks) =
        if is_clustered { (Family::Hopper, MOST_BLOCKS) } else { (Family::Portable, 1) };
    of_family(family).define("CLUSTERED", u8::from(is_clustered)).expects("MOST_BLOCKS", blocks)
}

/// How the blocks of `tile.cuh` cover a matrix.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tiling {
    rows: usize,
    chunks: usize,
    across: usize,
}

impl Tiling {
    pub const TWIN: Twin = twin!(Tiling { rows, chunks, across });

    /// For threads that each take `batch` of a row's `chunks`.
    pub fn new(rows: usize, chunks: usize, batch: usize) -> (Self, Grid) {
        // Neighbouring threads take neighbouring chunks, so that short rows still fill sectors.
        let lanes = chunks.div_ceil(batch).max(chunks.min(2)).min(TILE_THREADS).next_power_of_two();
        let (across, down) = (chunks.div_ceil(lanes * batch), TILE_THREADS / lanes);
        let grid = Grid::new(rows.div_ceil(down) * across, (lanes, down));
        (Self { rows, chunks, across }, grid.overlap_previous(true))
    }
}
