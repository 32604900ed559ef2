//! The variants of `tiled.cu`, and their launch.

use std::sync::LazyLock;

use cudalane::{Grid, Result, Value, View};

use super::plan::{Call, Resources};
use super::problem::{Operand, Problem};
use super::slices::Slicing;
use crate::kernels::{self, Unit, files};

/// The fixed cost of a tile, for each of its threads and of its elements.
const NS_PER_THREAD: f64 = 3.77;
const NS_PER_OUTPUT: f64 = 0.0317;
/// The extra cost of loading a value singly.
const NS_PER_RAGGED_LOAD: f64 = 0.0126;
/// How long a block waits for each step's loads, and to write each of a thread's sums.
const NS_WAIT_PER_STEP: f64 = 514.0;
const NS_WAIT_PER_SUM: f64 = 24.9;

pub(super) struct Tile {
    unit: Unit,
    rows: usize,
    columns: usize,
    depth: usize,
    /// How many elements of the tile a thread computes.
    sums: usize,
    blocks_per_multiprocessor: usize,
    ns_per_depth: f64,
}

pub(super) static TILES: LazyLock<[Tile; 6]> = LazyLock::new(|| {
    [
        Tile::new([128, 256, 8], [8, 16], 1, 174.0),
        Tile::new([64, 64, 16], [8, 4], 4, 24.2),
        Tile::new([32, 128, 16], [8, 4], 4, 26.9),
        Tile::new([16, 128, 32], [4, 4], 4, 18.9),
        Tile::new([128, 16, 32], [4, 4], 4, 20.7),
        Tile::new([32, 32, 16], [4, 4], 10, 8.66),
    ]
});

/// The tile that computes what the tensor-core kernel rejects. Its panes have to divide a patch,
/// and it is small so that a few rejected patches cost little.
const REPAIR: usize = 1;

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    TILES.iter().map(|tile| &tile.unit)
}

impl Tile {
    fn new(
        [rows, columns, depth]: [usize; 3],
        [thread_rows, thread_columns]: [usize; 2],
        blocks_per_multiprocessor: usize,
        ns_per_depth: f64,
    ) -> Self {
        let files = files!["tiled.cu", "tiled_input.cuh", "problem.cuh", "../cuda/base.cuh"];
        let unit = Unit::portable("gemm-tiled", files)
            .define("TILE_ROWS", rows)
            .define("TILE_COLUMNS", columns)
            .define("TILE_DEPTH", depth)
            .define("THREAD_ROWS", thread_rows)
            .define("THREAD_COLUMNS", thread_columns)
            .define("BLOCKS_PER_SM", blocks_per_multiprocessor);
        let sums = thread_rows * thread_columns;
        Self { unit, rows, columns, depth, sums, blocks_per_multiprocessor, ns_per_depth }
    }

    fn threads(&self) -> usize {
        self.rows * self.columns / self.sums
    }

    fn count(&self, problem: &Problem) -> usize {
        problem.a.lines.div_ceil(self.rows)
            * problem.b.lines.div_ceil(self.columns)
            * problem.batches
    }

    /// The whole depth, and the slicings that fill the GPU a quarter, half, once or twice.
    pub fn slicings(
        &self,
        problem: &Problem,
        resources: Resources,
    ) -> impl Iterator<Item = Slicing> {
        let resident = resources.multiprocessors * self.blocks_per_multiprocessor;
        let most = 2 * resident / self.count(problem);
        let wanted = [most / 8, most / 4, most / 2, most].into_iter().filter(|&wanted| wanted > 1);
        [1].into_iter().chain(wanted).map(move |wanted| Slicing::new(problem, wanted, resources))
    }

    pub fn estimate(&self, problem: &Problem, cut: Slicing, resources: Resources) -> f64 {
        let ragged = |operand: Operand, lines: usize| {
            let aligned = operand.line_stride.max(operand.depth_stride).is_multiple_of(4);
            if aligned && operand.lines >= lines { 0.0 } else { lines as f64 * NS_PER_RAGGED_LOAD }
        };
        let per_depth =
            self.ns_per_depth + ragged(problem.a, self.rows) + ragged(problem.b, self.columns);
        let busy = self.threads() as f64 * (NS_PER_THREAD + self.sums as f64 * NS_PER_OUTPUT)
            + cut.depth as f64 * per_depth;
        let waiting = cut.depth.div_ceil(self.depth) as f64 * NS_WAIT_PER_STEP
            + self.sums as f64 * NS_WAIT_PER_SUM;

        let blocks = resources.share(self.count(problem) * cut.count).ceil();
        let waves = (blocks / self.blocks_per_multiprocessor as f64).ceil();
        resources.overlapped(problem, blocks * busy, waves * waiting)
            + cut.estimate(problem, resources)
    }

    pub fn run(&self, call: Call, cut: Slicing) -> Result<()> {
        let blocks = self.count(&call.problem);
        self.launch(call, blocks, cut, None)
    }

    fn launch(
        &self,
        call: Call,
        blocks: usize,
        cut: Slicing,
        verdicts: Option<View<u8>>,
    ) -> Result<()> {
        let Call { stream, problem, a, b, c } = call;
        let kernel = kernels::load(stream.device(), &self.unit, "gemm_tiled")?;
        let grid = Grid::new((blocks, cut.count), self.threads()).overlap_previous(true);
        let arguments = (a, b, c, Value(problem), cut.argument(&problem), verdicts);
        // SAFETY: the problem stays within its buffers, `c` has room for each slice, and any
        // verdicts are those of the same problem.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}

/// Computes the patches that `verdicts` reject. Usually there are none, so the grid is small.
pub(super) fn repair(call: Call, resources: Resources, verdicts: View<u8>) -> Result<()> {
    let tile = &TILES[REPAIR];
    let resident = resources.multiprocessors * tile.blocks_per_multiprocessor;
    let blocks = tile.count(&call.problem).min(resident);
    let whole = Slicing::new(&call.problem, 1, resources);
    tile.launch(call, blocks, whole, Some(verdicts))
}
