//! The variants of the 3xTF32 kernels, and their launch.

use std::sync::LazyLock;

use cudalane::{Result, Value, View};

use super::tensor_tile::{TensorTile, tensor_files};
use super::{K_BLOCK, SECTOR, moving, overlapped, reduce};
use crate::gemm::call::{Call, Resources};
use crate::gemm::problem::Problem;
use crate::jit::{self, Family, Unit};
use crate::plan::{Costs, SplitK, Target};

/// A longer run of k collects too much rounding error in a single register.
const LONGEST_SPLIT: usize = 1 << 16;

pub struct Tile(pub TensorTile);

pub static TILES: LazyLock<[Tile; 5]> = LazyLock::new(|| {
    [
        Tile::hopper(128, 4, 3),
        Tile::hopper(64, 6, 4),
        Tile::hopper(32, 8, 4),
        Tile::ampere([128, 128], 3, 1),
        Tile::ampere([64, 64], 4, 2),
    ]
});

pub fn units() -> impl Iterator<Item = &'static Unit> {
    TILES.iter().map(|tile| &tile.0.unit)
}

impl Tile {
    fn hopper(columns: usize, raw_stages: usize, split_stages: usize) -> Self {
        let files = tensor_files!["tf32x3_hopper.cu", "tf32x3_input.cuh", "tf32x3_output.cuh"];
        let unit = Unit::new(Family::Hopper, "gemm-tf32x3-hopper", files)
            .define("TILE_COLUMNS", columns)
            .define("RAW_STAGES", raw_stages)
            .define("SPLIT_STAGES", split_stages);
        let rows = raw_stages * (TensorTile::HOPPER_ROWS + columns) + split_stages * 2 * columns;
        Self(TensorTile::hopper(unit, columns, rows))
    }

    fn ampere(sides: [usize; 2], stages: usize, blocks: usize) -> Self {
        let files = tensor_files![
            "tf32x3_ampere.cu",
            "tf32x3_input.cuh",
            "tf32x3_output.cuh",
            "warp_tile.cuh"
        ];
        let unit = Unit::new(Family::Ampere, "gemm-tf32x3-ampere", files);
        Self(TensorTile::ampere(unit, sides, stages, blocks))
    }

    /// A shorter sum leaves the error bound no room for the tensor cores' truncation, which is
    /// coarser on the A100.
    pub fn serves(&self, problem: &Problem, target: &Target) -> bool {
        let least_k = if self.0.family() == Family::Hopper { 16 } else { 64 };
        problem.k >= least_k && self.0.runs_on(target)
    }

    /// Whether A and B are worth swapping. A Hopper tile is tall, and takes its rows from
    /// registers.
    pub fn swaps(&self, problem: &Problem) -> impl Iterator<Item = bool> {
        let helps = self.0.family() == Family::Hopper && problem.a.rows < problem.b.rows;
        [false].into_iter().chain(helps.then_some(true))
    }

    /// The fewest splits that are accurate, and those that fill half of the GPU or all of it.
    pub fn splits(
        &self,
        problem: &Problem,
        swaps: bool,
        resources: Resources,
    ) -> impl Iterator<Item = SplitK> {
        let count = self.0.count(&problem.oriented(swaps));
        let resident = self.0.resident(&resources.target);
        let fewest = problem.k.div_ceil(LONGEST_SPLIT);
        // Each block takes `turns` tiles.
        let filling = |turns: usize| resident / count.div_ceil(turns);
        let wanted = match count < 2 * resident {
            true => [fewest, filling(1) / 2, filling(1), filling(2), filling(3)],
            false => [fewest; 5],
        };
        reduce::splits(problem, wanted, K_BLOCK, resources)
            .filter(|split| split.k_per_split <= LONGEST_SPLIT)
    }

    pub fn estimate(
        &self,
        problem: &Problem,
        (swaps, split): (bool, SplitK),
        target: &Target,
        costs: &Costs,
    ) -> f64 {
        let [per_call, per_input, per_output, per_reduction, per_partial_sum, ref costs @ ..] =
            *costs;
        let [per_tile, per_k_block, per_unaligned_a, per_unaligned_b, ref costs @ ..] = *costs;
        let [per_store, per_shifted_store, per_split_sector, per_first_row, ..] = *costs;
        let is_shifted = !swaps && problem.c_row_stride % 2 == 1;
        let per_store = if is_shifted { per_shifted_store } else { per_store }
            + f64::from(!problem.c_row_stride.is_multiple_of(SECTOR)) * per_split_sector;
        let problem = &problem.oriented(swaps);
        let [a, b] = [problem.a, problem.b].map(|operand| f64::from(!operand.is_aligned()));
        let per_k_block = per_k_block + a * per_unaligned_a + b * per_unaligned_b;
        let (count, blocks) = (self.0.count(problem), self.0.blocks(problem, split.splits, target));
        let tile = per_tile
            + split.k_per_split.div_ceil(K_BLOCK) as f64 * per_k_block
            + problem.outputs() as f64 / count as f64 * per_store;
        let turns = count.div_ceil(blocks) as f64 * target.share(blocks * split.splits).ceil();
        let moving = moving(problem, split.splits, target, [per_input, per_output]);
        // Nothing overlaps the loads of the first k-block.
        let first_rows = problem.a.rows.min(self.0.rows) + problem.b.rows.min(self.0.columns);
        let first_rows = first_rows as f64 * target.share(blocks * split.splits).min(1.0);
        per_call
            + first_rows * per_first_row
            + overlapped([turns * tile, moving])
            + split.reduction(problem.outputs(), target, [per_reduction, per_partial_sum])
    }

    /// Given the `fallback` of a 3xF16 kernel with the same tiles, computes only what that has
    /// left.
    pub fn run(
        &self,
        call: Call,
        split: SplitK,
        fallback: Option<View<u8>>,
        target: &Target,
    ) -> Result<()> {
        let Call { stream, problem, a, b, c, bias, residual, .. } = call;
        let kernel = jit::load(stream.device(), &self.0.unit, "gemm_tf32x3")?;
        let grid = self.0.grid(&problem, split.splits, target);
        let split = reduce::argument(&problem, split);
        // SAFETY: the problem stays within its buffers, `c` has room for each split, and any
        // fallback is that of the same problem and tiles.
        unsafe {
            stream.launch(&kernel, grid, (a, b, c, bias, residual, Value(problem), split, fallback))
        }
    }
}
