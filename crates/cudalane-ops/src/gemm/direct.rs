//! The ways to spread a product over the threads of `direct.cu`, and their launch.

use cudalane::{Grid, Result, Value};

use super::plan::{Call, Resources};
use super::problem::{Operand, Problem};
use super::slices::Slicing;
use crate::kernels::{self, Unit, files};

pub(super) static UNIT: Unit =
    Unit::portable("gemm-direct", files!["direct.cu", "problem.cuh", "../cuda/base.cuh"]);

const THREADS: usize = 256;
const WARP: usize = 32;
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;
/// The lines in an item's group, unless the grouped operand has only one or two.
const GROUP: usize = 4;
/// Rounding error grows with the length of a running sum, so no thread takes more steps.
const MOST_STEPS: usize = 2048;
/// A thread's loads go out in bursts of this many steps, so slices are not made shorter.
const BURST: usize = 8;
/// The floats in a cache line, and in a sector of one.
const LINE: usize = 32;
const SECTOR: usize = 8;

const NS_PER_BLOCK: f64 = 185.0;
/// What a block spends on each line of the group, and each cache line that a warp touches, a step.
const NS_PER_PRODUCT: f64 = 6.39;
const NS_PER_CACHE_LINE: f64 = 0.813;
/// The same for each level of the tree that adds the shares, and for each store.
const NS_PER_LEVEL: f64 = 36.4;
const NS_PER_STORE: f64 = 7.4;
const NS_WAIT_PER_STEP: f64 = 44.4;

#[derive(Clone, Copy)]
pub(super) struct Spread {
    streams_a: bool,
    streamed: Operand,
    grouped: Operand,
    /// The threads that share an item's depth.
    sharers: usize,
}

/// The spreads that are worth an estimate.
pub(super) fn spreads(problem: &Problem) -> impl Iterator<Item = Spread> {
    let Problem { a, b, depth, .. } = *problem;
    let thin = a.lines.min(b.lines) <= 16 || problem.outputs().saturating_mul(depth) < 1 << 25;
    [(false, b, a), (true, a, b)]
        .into_iter()
        .filter(move |(_, streamed, grouped)| thin && (streamed.lines >= 16 || grouped.lines <= 32))
        .flat_map(|(streams_a, streamed, grouped)| {
            [1, 2, 8, 32, 256].map(|sharers| Spread { streams_a, streamed, grouped, sharers })
        })
        .filter(move |spread| spread.sharers <= depth && spread.coalesces(problem))
}

impl Spread {
    fn along_depth(&self) -> bool {
        self.streamed.depth_stride == 1
    }

    /// Whether the threads that read neighbouring values are enough to use what they fetch.
    fn coalesces(&self, problem: &Problem) -> bool {
        if self.along_depth() {
            self.sharers * 128 >= problem.depth.min(1024)
        } else {
            THREADS / self.sharers >= SECTOR || self.items(problem) <= SECTOR
        }
    }

    fn group(&self) -> usize {
        if self.grouped.lines <= 2 { self.grouped.lines } else { GROUP }
    }

    pub fn entry(&self) -> &'static str {
        match self.group() {
            1 => "gemm_direct_1",
            2 => "gemm_direct_2",
            _ => "gemm_direct_4",
        }
    }

    fn items(&self, problem: &Problem) -> usize {
        self.streamed.lines * self.grouped.lines.div_ceil(GROUP) * problem.batches
    }

    fn blocks(&self, problem: &Problem) -> usize {
        (self.items(problem) * self.sharers).div_ceil(THREADS)
    }

    /// The fewest slices that are accurate, and the slicings that fill the GPU half and over.
    pub fn slicings(
        self,
        problem: &Problem,
        resources: Resources,
    ) -> impl Iterator<Item = Slicing> {
        let fewest = problem.depth.div_ceil(self.sharers * MOST_STEPS);
        let most = problem.depth / (self.sharers * BURST);
        let half_full = resources.multiprocessors * BLOCKS_PER_MULTIPROCESSOR / 2;
        let blocks = self.blocks(problem);
        let wanted = [half_full, 3 * half_full].map(|room| most.min(room / blocks));
        [fewest]
            .into_iter()
            .chain(wanted.into_iter().filter(move |&wanted| wanted > fewest))
            .map(move |wanted| Slicing::new(problem, wanted, resources))
            .filter(move |cut| cut.depth <= self.sharers * MOST_STEPS)
    }

    pub fn estimate(&self, problem: &Problem, cut: Slicing, resources: Resources) -> f64 {
        // A warp covers `depths` x `items`.
        let depths = match self.along_depth() {
            true => self.sharers.min(WARP),
            false => self.sharers.div_ceil(THREADS / WARP),
        };
        let items = WARP / depths;
        let cache_lines = |operand: Operand, lines: usize| {
            let floats = match operand.depth_stride {
                1 => lines.min(operand.lines * problem.batches) * operand.line_stride.min(LINE),
                stride => depths * stride.min(LINE),
            };
            floats.max(LINE) as f64 / LINE as f64
        };
        let group = self.group() as f64;
        // The streamed operand misses the cache, which counts double.
        let touched = 2.0 * cache_lines(self.streamed, items)
            + group * cache_lines(self.grouped, items.div_ceil(self.streamed.lines));
        let scatter = if self.streams_a { items * problem.b.lines.min(SECTOR) / SECTOR } else { 1 };
        let stores = self.grouped.lines.min(GROUP) * scatter.max(1) * depths;

        let steps = cut.depth.div_ceil(self.sharers) as f64;
        let busy = NS_PER_BLOCK
            + steps * (group * NS_PER_PRODUCT + touched * NS_PER_CACHE_LINE)
            + f64::from(self.sharers.ilog2()) * NS_PER_LEVEL
            + stores as f64 / self.sharers as f64 * NS_PER_STORE;
        let blocks = resources.share(self.blocks(problem) * cut.count).ceil();
        let waves = (blocks / BLOCKS_PER_MULTIPROCESSOR as f64).ceil();
        resources.overlapped(problem, blocks * busy, waves * steps * NS_WAIT_PER_STEP)
            + cut.estimate(problem, resources)
    }

    pub fn run(&self, call: Call, cut: Slicing) -> Result<()> {
        let Call { stream, problem, a, b, c } = call;
        let kernel = kernels::load(stream.device(), &UNIT, self.entry())?;
        let items = THREADS / self.sharers;
        let threads =
            if self.along_depth() { (self.sharers, items) } else { (items, self.sharers) };
        let grid = Grid::new((self.blocks(&problem), cut.count), threads).overlap_previous(true);
        let arguments =
            (a, b, c, Value(problem), cut.argument(&problem), u32::from(self.streams_a));
        // SAFETY: the problem stays within its buffers, and `c` has room for each slice.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}
