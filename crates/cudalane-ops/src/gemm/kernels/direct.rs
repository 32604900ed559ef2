//! The ways to spread a product over the threads of `direct.cu`, and their launch.

use std::fmt;
use std::sync::LazyLock;

use cudalane::{Grid, Result, Value};

use super::{K_BLOCK, LINE, SECTOR, TWINS, Typed, WARP, moving, overlapped, reduce};
use crate::float::ElementType;
use crate::gemm::call::{Call, Resources};
use crate::gemm::problem::{Operand, Problem};
use crate::jit::{self, Family, Unit, files};
use crate::plan::{Costs, SplitK, Target};

pub static UNITS: LazyLock<Typed> = LazyLock::new(|| {
    Typed::new(
        Unit::new(
            Family::Portable,
            "gemm-direct",
            files!["direct.cu", "epilogue.cuh", "problem.cuh"],
        )
        .twins(TWINS),
    )
});

const THREADS: usize = 256;

/// The rows in an item's group, unless the grouped operand has only one or two.
const GROUP: usize = 4;
/// Rounding error grows with the length of a running sum, so no thread takes more steps.
const MOST_STEPS: usize = 2048;
/// A thread's loads go out in bursts of this many steps, or twice as many with a group of one, so
/// splits are not made shorter.
const BURST: usize = 8;

#[derive(Clone, Copy)]
pub struct Spread {
    pub unit: &'static Unit,
    streams_a: bool,
    streamed: Operand,
    grouped: Operand,
    /// The threads that share an item's k.
    sharers: usize,
}

/// The spreads that are worth an estimate.
pub fn spreads(problem: &Problem, element: ElementType) -> impl Iterator<Item = Spread> {
    let unit = UNITS.of(element);
    let Problem { a, b, k, .. } = *problem;
    let thin = a.rows.min(b.rows) <= 16 || problem.outputs().saturating_mul(k) < 1 << 25;
    [(false, b, a), (true, a, b)]
        .into_iter()
        .filter(move |(_, streamed, grouped)| {
            let both_k_major = streamed.is_k_major() && grouped.is_k_major();
            thin && (streamed.rows >= 16 || grouped.rows <= 32 || both_k_major)
        })
        .flat_map(move |(streams_a, streamed, grouped)| {
            [1, 2, 4, 8, 16, 32, 64, 256].map(|sharers| Spread {
                unit,
                streams_a,
                streamed,
                grouped,
                sharers,
            })
        })
        .filter(move |spread| spread.sharers <= k.div_ceil(2) && spread.coalesces(problem))
        // The kernel keeps a thread's steps in 32 bits.
        .filter(move |spread| a.k_stride.max(b.k_stride) <= u32::MAX as usize / spread.sharers)
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} by {}", if self.streams_a { "A" } else { "B" }, self.sharers)
    }
}

impl Spread {
    /// As many as the registers allow.
    fn blocks_per_multiprocessor(&self) -> usize {
        if self.group() == GROUP { 3 } else { 5 }
    }

    /// Whether the threads that read neighbouring values are enough to use what they fetch.
    fn coalesces(&self, problem: &Problem) -> bool {
        if self.streamed.is_k_major() {
            self.sharers * 32 >= problem.k.min(256)
        } else {
            THREADS / self.sharers >= SECTOR || self.items(problem) <= SECTOR
        }
    }

    fn group(&self) -> usize {
        if self.grouped.rows <= 2 { self.grouped.rows } else { GROUP }
    }

    pub fn entry(&self) -> &'static str {
        match self.group() {
            1 => "gemm_direct_1",
            2 => "gemm_direct_2",
            _ => "gemm_direct_4",
        }
    }

    fn items(&self, problem: &Problem) -> usize {
        self.streamed.rows * self.grouped.rows.div_ceil(GROUP) * problem.batches
    }

    fn blocks(&self, problem: &Problem) -> usize {
        (self.items(problem) * self.sharers).div_ceil(THREADS)
    }

    /// The fewest splits that are accurate, and those that fill half of the GPU, all of it, or
    /// twice that.
    pub fn splits(self, problem: &Problem, resources: Resources) -> impl Iterator<Item = SplitK> {
        let fewest = problem.k.div_ceil(self.sharers * MOST_STEPS);
        let most = problem.k / (self.sharers * BURST);
        let resident = resources.target.multiprocessors * self.blocks_per_multiprocessor();
        let blocks = self.blocks(problem);
        let [half, all, twice] =
            [resident / 2, resident, 2 * resident].map(|room| most.min(room / blocks));
        reduce::splits(problem, [fewest, half, all, twice], K_BLOCK, resources)
            .filter(move |split| split.k_per_split <= self.sharers * MOST_STEPS)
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
        // A block's time for each load, each cache line of either operand, and each level of its
        // tree.
        let [per_block, per_load, per_streamed_line, per_grouped_line, per_level, ref costs @ ..] =
            *costs;
        let [per_store, per_reread, wait_per_burst, wait_per_level, ..] = *costs;
        let (streamed, grouped, group) = (self.streamed, self.grouped, self.group() as f64);
        // A warp covers `ks` x `items`.
        let ks = match streamed.is_k_major() {
            true => self.sharers.min(WARP),
            false => self.sharers.div_ceil(THREADS / WARP),
        };
        let items = WARP / ks;
        let cache_lines = |operand: Operand, rows: usize| {
            let floats = match operand.k_stride {
                1 => rows.min(operand.rows * problem.batches) * operand.row_stride.min(LINE),
                stride => ks * stride.min(LINE),
            };
            floats.max(LINE) as f64 / LINE as f64
        };
        let per_step = cache_lines(streamed, items) * per_streamed_line
            + group * cache_lines(grouped, items.div_ceil(streamed.rows)) * per_grouped_line;
        let scatter = if self.streams_a { items * problem.b.rows.min(SECTOR) / SECTOR } else { 1 };
        let stores = grouped.rows.min(GROUP) * scatter.max(1) * ks;

        let (steps, levels) =
            (split.k_per_split.div_ceil(self.sharers), f64::from(self.sharers.ilog2()));
        let burst = if self.group() == 1 { 2 * BURST } else { BURST };
        let loads = steps.next_multiple_of(burst) as f64 * (group + 1.0);
        let active = ((self.items(problem) * self.sharers) as f64 / THREADS as f64).min(1.0);
        let busy = per_block
            + active * (loads * per_load + steps as f64 * per_step)
            + levels * group * per_level
            + stores as f64 / self.sharers as f64 * per_store;
        let waiting = steps.div_ceil(burst) as f64 * wait_per_burst + levels * wait_per_level;
        let blocks = target.share(self.blocks(problem) * split.splits).ceil();
        let waves = (blocks / self.blocks_per_multiprocessor() as f64).ceil();
        // Each group after the first reads the streamed operand again.
        let reread = target.share(self.items(problem) - streamed.rows * problem.batches);
        let moving = moving(problem, split.splits, target, [per_input, per_output])
            + reread * problem.k as f64 * per_reread;
        per_call
            + overlapped([blocks * busy, waves * waiting, moving])
            + split.reduction(problem.outputs(), target, [per_reduction, per_partial_sum])
    }

    pub fn run(&self, call: Call, split: SplitK) -> Result<()> {
        let Call { stream, problem, a, b, c, bias, residual, .. } = call;
        let kernel = jit::load(stream.device(), self.unit, self.entry())?;
        let items = THREADS / self.sharers;
        let threads =
            if self.streamed.is_k_major() { (self.sharers, items) } else { (items, self.sharers) };
        let grid = Grid::new((self.blocks(&problem), split.splits), threads).overlap_previous(true);
        let arguments = (
            a,
            b,
            c,
            bias,
            residual,
            Value(problem),
            reduce::argument(&problem, split),
            u32::from(self.streams_a),
        );
        // SAFETY: the problem stays within its buffers, and `c` has room for each split.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}
