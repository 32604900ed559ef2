//! The variants of `tiled.cu`, and their launch.

use std::sync::LazyLock;

use cudalane::{Grid, Result, Value};

use super::{K_BLOCK, TWINS, moving, overlapped, reduce, typed};
use crate::float::ElementType;
use crate::gemm::call::{Call, Resources};
use crate::gemm::problem::{Operand, Problem};
use crate::jit::{self, Family, Unit, files};
use crate::plan::{Costs, SplitK, Target};

/// The kernel sums no more than this at once, and a 16-bit C cannot hold a partial sum.
const LONGEST_HALF_SPLIT: usize = 1 << 17;

pub struct Tile {
    pub unit: Unit,
    element: ElementType,
    rows: usize,
    columns: usize,
    k_block: usize,
    /// How many elements of the tile a thread computes.
    sums: usize,
    blocks_per_multiprocessor: usize,
}

/// Only sm_75 has no faster 16-bit kernels, so those types have just the first two tiles.
static TILES: LazyLock<Vec<Tile>> = LazyLock::new(|| {
    let all = [
        ([128, 256, 8], [8, 16], 1),
        ([64, 64, 16], [8, 4], 4),
        ([32, 128, 16], [8, 4], 4),
        ([16, 128, 32], [4, 4], 4),
        ([128, 16, 32], [4, 4], 4),
        ([32, 32, 16], [4, 4], 10),
    ];
    let of_type = |element| {
        let count = if element == ElementType::F32 { all.len() } else { 2 };
        let tile = move |(sizes, sums, blocks)| Tile::new(element, sizes, sums, blocks);
        all.into_iter().take(count).map(tile)
    };
    ElementType::ALL.into_iter().flat_map(of_type).collect()
});

pub fn units() -> impl Iterator<Item = &'static Unit> {
    TILES.iter().map(|tile| &tile.unit)
}

pub fn tiles(element: ElementType) -> impl Iterator<Item = &'static Tile> {
    TILES.iter().filter(move |tile| tile.element == element)
}

impl Tile {
    fn new(
        element: ElementType,
        [rows, columns, k_block]: [usize; 3],
        [thread_rows, thread_columns]: [usize; 2],
        blocks_per_multiprocessor: usize,
    ) -> Self {
        let files = files!["tiled.cu", "tiled_input.cuh", "epilogue.cuh", "problem.cuh"];
        let unit = typed(Unit::new(Family::Portable, "gemm-tiled", files), element)
            .twins(TWINS)
            .define("TILE_ROWS", rows)
            .define("TILE_COLUMNS", columns)
            .define("TILE_K", k_block)
            .define("THREAD_ROWS", thread_rows)
            .define("THREAD_COLUMNS", thread_columns)
            .define("BLOCKS_PER_SM", blocks_per_multiprocessor);
        let unit = unit.expects("LONGEST_HALF_RUN", LONGEST_HALF_SPLIT);
        let sums = thread_rows * thread_columns;
        Self { unit, element, rows, columns, k_block, sums, blocks_per_multiprocessor }
    }

    fn threads(&self) -> usize {
        self.rows * self.columns / self.sums
    }

    fn count(&self, problem: &Problem) -> usize {
        problem.a.rows.div_ceil(self.rows) * problem.b.rows.div_ceil(self.columns) * problem.batches
    }

    /// As few splits as may be, and the splits that fill the GPU a quarter, half, once or twice.
    pub fn splits(&self, problem: &Problem, resources: Resources) -> impl Iterator<Item = SplitK> {
        let resident = resources.target.multiprocessors * self.blocks_per_multiprocessor;
        let most = 2 * resident / self.count(problem);
        let longest =
            if self.element == ElementType::F32 { usize::MAX } else { LONGEST_HALF_SPLIT };
        let wanted = [problem.k.div_ceil(longest), most / 8, most / 4, most / 2, most];
        reduce::splits(problem, wanted, K_BLOCK, resources)
            .filter(move |split| split.k_per_split <= longest)
    }

    pub fn estimate(
        &self,
        problem: &Problem,
        split: SplitK,
        target: &Target,
        costs: &Costs,
    ) -> f64 {
        let [per_call, per_input, per_output, per_reduction, per_partial_sum, ref costs @ ..] =
            *costs;
        let [
            per_k,
            per_tile,
            per_ragged,
            per_store,
            wait_per_k_block,
            wait_per_ragged,
            ref costs @ ..,
        ] = *costs;
        let [per_first_load, ..] = *costs;
        // The share of the loads that have to be single floats.
        let ragged =
            |operand: Operand, rows: usize| match operand.is_aligned() && operand.rows >= rows {
                true => 0.0,
                false => rows as f64 / (self.rows + self.columns) as f64,
            };
        let ragged = ragged(problem.a, self.rows) + ragged(problem.b, self.columns);
        let k_blocks = split.k_per_split.div_ceil(self.k_block) as f64;
        let stores = problem.outputs() as f64 / self.count(problem) as f64;
        let busy = per_tile
            + split.k_per_split as f64 * per_k
            + k_blocks * ragged * per_ragged
            + stores * per_store;
        let waiting = k_blocks * (wait_per_k_block + ragged * wait_per_ragged);

        let blocks = target.share(self.count(problem) * split.splits).ceil();
        let waves = (blocks / self.blocks_per_multiprocessor as f64).ceil();
        let moving = moving(problem, split.splits, target, [per_input, per_output]);
        // Nothing overlaps the loads of the first k-block.
        let resident = blocks.min(self.blocks_per_multiprocessor as f64);
        let first_loads =
            resident * ((self.rows + self.columns) * problem.k.min(self.k_block)) as f64;
        per_call
            + first_loads.min(target.share(problem.inputs())) * per_first_load
            + overlapped([blocks * busy, waves * waiting, moving])
            + split.reduction(problem.outputs(), target, [per_reduction, per_partial_sum])
    }

    pub fn run(&self, call: Call, split: SplitK) -> Result<()> {
        let Call { stream, problem, a, b, c, bias, residual, .. } = call;
        let kernel = jit::load(stream.device(), &self.unit, "gemm_tiled")?;
        let grid = Grid::new((self.count(&problem), split.splits), self.threads());
        let arguments =
            (a, b, c, bias, residual, Value(problem), reduce::argument(&problem, split));
        // SAFETY: the problem stays within its buffers, and `c` has room for each split.
        unsafe { stream.launch(&kernel, grid.overlap_previous(true), arguments) }
    }
}
