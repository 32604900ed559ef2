//! The 16-bit tensor-core kernels: their tiles, the ways to share out a product, and their times.

mod launch;
mod layout;

use std::fmt;
use std::sync::LazyLock;

use self::launch::Stores;
pub use self::layout::Alignment;
use super::{WARP, moving, overlapped, reduce};
use crate::float::ElementType;
use crate::gemm::call::Resources;
use crate::gemm::problem::Problem;
use crate::jit::{Family, Twin, Unit, files};
use crate::plan::{Costs, SplitK, Target};

const ELEMENT_BYTES: usize = 2;
/// The elements in a swizzled row of wgmma's tiles: a k-block, or the width of an MN-major panel.
const SWIZZLE_ROW: usize = 64;
/// The kernels finish this many columns of C at a time.
const PATCH_COLUMNS: usize = 32;
const WARPGROUP: usize = 128;
/// The driver keeps this much shared memory for each block.
const RESERVED_BYTES: usize = 1024;
/// The sizes of cluster that are weighed for split-K.
const SHARERS: [usize; 4] = [2, 3, 4, 8];
/// Clusters lie within a GPC, so those of more than two blocks leave some multiprocessors idle.
const REACH_OF_LARGE_CLUSTERS: f64 = 0.85;
/// A longer sum collects too much of the tensor cores' truncation.
const LONGEST_SPLIT: usize = 1 << 16;

pub struct Tile {
    pub unit: Unit,
    element: ElementType,
    rows: usize,
    columns: usize,
    k_block: usize,
    threads: usize,
    shared_bytes: usize,
    blocks_per_multiprocessor: usize,
}

static TILES: LazyLock<Vec<Tile>> = LazyLock::new(|| {
    let of_type = |element| {
        [
            Tile::hopper(element, [128, 256], 4, 1),
            Tile::hopper(element, [128, 128], 6, 1),
            Tile::hopper(element, [128, 96], 7, 1),
            Tile::hopper(element, [128, 64], 8, 1),
            Tile::hopper(element, [64, 64], 6, 2),
            Tile::ampere(element, [128, 128], 3, 2),
            Tile::ampere(element, [64, 64], 6, 4),
        ]
    };
    ElementType::HALVES.into_iter().flat_map(of_type).collect()
});

pub fn units() -> impl Iterator<Item = &'static Unit> {
    TILES.iter().map(|tile| &tile.unit)
}

/// What the blocks of a cluster share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cluster {
    /// Each block works alone.
    None,
    /// Two blocks, one above the other, share their loads of B.
    Pair,
    /// So many blocks share the k of one tile.
    SplitK(usize),
}

impl Cluster {
    /// The blocks in a pair, and those that share a k.
    fn sizes(self) -> [usize; 2] {
        match self {
            Self::None => [1, 1],
            Self::Pair => [2, 1],
            Self::SplitK(sharers) => [1, sharers],
        }
    }
}

/// One way to run a product on a tile.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub tile: &'static Tile,
    pub cluster: Cluster,
    /// Through the workspace.
    pub split: SplitK,
    alignment: Alignment,
}

/// The schedules that are worth an estimate.
pub fn schedules(
    problem: &Problem,
    alignment: Alignment,
    resources: Resources,
) -> impl Iterator<Item = Schedule> {
    let left = alignment.room_after_copies(problem, resources.workspace_bytes);
    let tiles =
        TILES.iter().filter(move |tile| left.is_some() && tile.serves(problem, &resources.target));
    let resources = Resources { workspace_bytes: left.unwrap_or(0), ..resources };
    tiles.flat_map(move |tile| {
        let whole = SplitK::whole(problem.k);
        let clusters = tile.clusters(problem, &resources.target).map(move |it| (it, whole));
        let splits = tile.splits(problem, resources).map(|split| (Cluster::None, split));
        let is_accurate = |&(cluster, split): &(Cluster, SplitK)| {
            split.k_per_split <= LONGEST_SPLIT * cluster.sizes()[1]
        };
        let all = splits.chain(clusters).filter(is_accurate);
        all.map(move |(cluster, split)| Schedule { tile, cluster, split, alignment })
    })
}

impl Tile {
    fn hopper(
        element: ElementType,
        [rows, columns]: [usize; 2],
        stages: usize,
        blocks: usize,
    ) -> Self {
        let files = files![
            "hopper.cu",
            "hopper_output.cuh",
            "output.cuh",
            "../epilogue.cuh",
            "../problem.cuh"
        ];
        let warps = rows / launch::PATCH_ROWS;
        let threads = warps * WARP + if columns > 128 { WARPGROUP } else { 2 * WARP };
        // The buffers for C, and the barriers.
        let others =
            rows * columns.min(128) * ELEMENT_BYTES + (2 * stages + warps) * size_of::<u64>();
        let unit = Unit::new(Family::Hopper, "gemm-hopper", files)
            .expects("PIECE_COLUMNS", launch::piece_columns(columns));
        Self::new(unit, element, [rows, columns, SWIZZLE_ROW], [stages, blocks, threads, others])
    }

    fn ampere(
        element: ElementType,
        [rows, columns]: [usize; 2],
        stages: usize,
        blocks: usize,
    ) -> Self {
        let files = files!["ampere.cu", "output.cuh", "../epilogue.cuh", "../problem.cuh"];
        let unit = Unit::new(Family::Ampere, "gemm-ampere", files);
        Self::new(unit, element, [rows, columns, 32], [stages, blocks, WARPGROUP, 0])
    }

    /// A block has `other_bytes` of shared memory beside its ring.
    fn new(
        unit: Unit,
        element: ElementType,
        [rows, columns, k_block]: [usize; 3],
        [stages, blocks_per_multiprocessor, threads, other_bytes]: [usize; 4],
    ) -> Self {
        const ALL_TWINS: &[Twin] =
            &[Problem::TWIN, reduce::SplitArgument::TWIN, launch::Tiling::TWIN];
        let shared_bytes = stages * (rows + columns) * k_block * ELEMENT_BYTES + other_bytes;
        let size = if unit.family == Family::Hopper { "sizeof(Shared)" } else { "SHARED_BYTES" };
        let unit = (unit.element(element).twins(ALL_TWINS))
            .define("TILE_ROWS", rows)
            .define("TILE_COLUMNS", columns)
            .define("STAGES", stages)
            .define("BLOCKS_PER_SM", blocks_per_multiprocessor)
            .expects("K_BLOCK", k_block)
            .expects("THREADS", threads)
            .expects(size, shared_bytes)
            .expects("PAIRS", Stores::Pairs as usize)
            .expects("TILES", Stores::Tiles as usize);
        Self {
            unit,
            element,
            rows,
            columns,
            k_block,
            threads,
            shared_bytes,
            blocks_per_multiprocessor,
        }
    }

    fn is_hopper(&self) -> bool {
        self.unit.family == Family::Hopper
    }

    fn serves(&self, problem: &Problem, target: &Target) -> bool {
        let width = self.columns >> problem.gated;
        // The values of an MN-major B start on a vector, and Hopper loads it in whole panels.
        let can_load_b = problem.b.is_k_major()
            || ((!problem.is_gated() || problem.b.rows.is_multiple_of(layout::VECTOR))
                && (!self.is_hopper() || width.is_multiple_of(SWIZZLE_ROW)));
        self.element == target.element
            && target.allows(self.unit.family)
            && self.shared_bytes <= target.shared_bytes
            && can_load_b
            && width.is_multiple_of(PATCH_COLUMNS)
            && self.count(problem, 1) <= i32::MAX as usize
    }

    /// The tiles down and across a matrix of C, where a `pair` counts as one.
    fn sides(&self, problem: &Problem, pair: usize) -> [usize; 2] {
        [
            problem.a.rows.div_ceil(self.rows * pair),
            problem.b.rows.div_ceil(self.columns >> problem.gated),
        ]
    }

    fn count(&self, problem: &Problem, pair: usize) -> usize {
        self.sides(problem, pair).iter().product::<usize>() * problem.batches
    }

    /// The blocks that the GPU holds at once.
    fn resident(&self, target: &Target) -> usize {
        let fitting = (target.shared_bytes + RESERVED_BYTES) / (self.shared_bytes + RESERVED_BYTES);
        target.multiprocessors * self.blocks_per_multiprocessor.min(fitting)
    }

    fn clusters(
        &self,
        problem: &Problem,
        target: &Target,
    ) -> impl Iterator<Item = Cluster> + use<> {
        let pair =
            (problem.a.rows > self.rows && self.resident(target) > 1).then_some(Cluster::Pair);
        let most =
            (self.resident(target) / self.count(problem, 1)).min(problem.k / self.k_block / 2);
        let sharers = SHARERS.into_iter().filter(move |&sharers| sharers <= most);
        let is_hopper = self.is_hopper();
        pair.into_iter().chain(sharers.map(Cluster::SplitK)).filter(move |_| is_hopper)
    }

    /// The fewest splits that are accurate, and those that fill a quarter of the GPU, half or all.
    fn splits(&self, problem: &Problem, resources: Resources) -> impl Iterator<Item = SplitK> {
        let most = self.resident(&resources.target) / self.count(problem, 1);
        let most = most.min(problem.k / self.k_block / 4);
        let wanted = match problem.is_gated() {
            true => [1; 4],
            false => [problem.k.div_ceil(LONGEST_SPLIT), most / 4, most / 2, most],
        };
        reduce::splits(problem, wanted, self.k_block, resources)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.cluster {
            Cluster::None => write!(f, "{}", self.split),
            Cluster::Pair => write!(f, "paired"),
            Cluster::SplitK(sharers) => write!(f, "clustered split-K {sharers}"),
        }
    }
}

impl Schedule {
    /// The clusters along the grid's x. Hopper's are persistent, unless they split k.
    fn clusters(&self, problem: &Problem, target: &Target) -> usize {
        let [pair, sharers] = self.cluster.sizes();
        let count = self.tile.count(problem, pair);
        match self.tile.is_hopper() && sharers == 1 {
            true => count.min(self.tile.resident(target) / pair / self.split.splits).max(1),
            false => count,
        }
    }

    pub fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        let [per_call, per_input, per_output, per_reduction, per_partial_sum, ref costs @ ..] =
            *costs;
        // A k-block takes the tensor cores' time, and its loads take longer on a busier GPU.
        let [per_k_block, per_load, per_straddle, wait_per_k_block, ref costs @ ..] = *costs;
        let [per_tile, per_pair_store, per_single_store, ref costs @ ..] = *costs;
        let [per_cluster, per_sharer, per_copy, per_copied] = *costs;
        let Self { tile, cluster, split, alignment } = *self;
        let [pair, sharers] = cluster.sizes();
        let blocks = tile.count(problem, pair) * pair * sharers * split.splits;
        let reach = if sharers > 2 { REACH_OF_LARGE_CLUSTERS } else { 1.0 };
        let turns = (target.share(blocks) / reach).ceil();
        let waves = (turns * target.multiprocessors as f64 / tile.resident(target) as f64).ceil();
        let k_blocks = split.k_per_split.div_ceil(tile.k_block * sharers) as f64;

        let per_store = match alignment.stores(tile) {
            Stores::Singles => per_single_store,
            Stores::Tiles if split.splits == 1 => 0.0,
            Stores::Tiles | Stores::Pairs => per_pair_store,
        };
        let filled = problem.a.rows.min(tile.rows) as f64 / tile.rows as f64;
        let busy = turns * k_blocks * per_k_block;
        let loaded = [
            problem.a.rows.min(tile.rows),
            problem.ungated().b.rows.min(tile.columns).div_ceil(pair),
        ];
        let loads = loaded
            .into_iter()
            .zip(alignment.straddling(problem))
            .map(|(rows, straddling)| rows as f64 * (per_load + straddling * per_straddle));
        let loading = target.share(blocks) * k_blocks * loads.sum::<f64>();
        let moving = moving(problem, split.splits, target, [per_input, per_output]);
        let copies = alignment.copies(problem).into_iter().flatten();
        let copying: f64 =
            copies.map(|copy| per_copy + target.share(copy.elements()) * per_copied).sum();
        per_call
            + copying
            + f64::from(cluster != Cluster::None) * per_cluster
            + f64::from(sharers > 1) * sharers as f64 * per_sharer
            + turns * (per_tile + filled * per_store)
            + overlapped([busy, loading, waves * k_blocks * wait_per_k_block, moving])
            + split.reduction(problem.outputs(), target, [per_reduction, per_partial_sum])
    }
}
