//! The sizes of one piece of a sum.

use cudalane::{Attribute, Result, Stream};

use super::units::{MERGED, SHORTEST_CHUNK, THREADS};
use crate::msm::problem::{Bases, Problem, SHORTEST_PIECE};
use crate::msm::windows::Windows;

/// Entries and buckets are numbered in 32 bits, with room to spare.
const MOST_ENTRIES: usize = 1 << 30;
const MOST_BUCKETS: usize = 1 << 28;
/// The sets of all vectors lie along a grid's y.
const MOST_ROWS: usize = 65_535;
/// The sort takes up to this many bits of a bucket's number in one pass.
const MOST_LONE_PASS_BITS: u32 = 9;
/// A chunk of this many entries repays its carry. Up to `MOST_WAVES` of threads even out the end.
const USUAL_CHUNK: usize = 64;
const MOST_WAVES: usize = 16;
const MOST_RUN_BITS: u32 = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub problem: Problem,
    pub windows: Windows,
    pub len: usize,
    pub vectors: usize,
    /// Whether the bases are copied into scratch memory.
    pub converts: bool,
    /// The threads that the GPU runs at once.
    pub resident: usize,
}

impl Plan {
    /// The piece with the most bases, and then the most vectors, that is within every limit.
    pub fn largest(
        problem: &Problem,
        stream: &Stream,
        bases: Bases<'_>,
        vectors: usize,
        converts: bool,
    ) -> Result<Self> {
        let multiprocessors = stream.device().attribute(Attribute::MULTIPROCESSOR_COUNT)? as usize;
        let resident = multiprocessors * problem.group.resident_blocks * THREADS;
        let windows = Windows::best(problem.bits(), bases.len, bases.copies);
        let mut plan =
            Self { problem: *problem, windows, len: bases.len, vectors, converts, resident };
        let limit = problem.scratch_limit(stream);
        let fits = |plan: &Self| {
            plan.rows() <= MOST_ROWS
                && plan.entries() <= MOST_ENTRIES
                && plan.buckets() <= MOST_BUCKETS
                && plan.bytes() <= limit
        };
        while let Some(half) = plan.halved().filter(|_| !fits(&plan)) {
            plan = half;
        }
        Ok(plan)
    }

    /// Half of the vectors, or with one left, half of the bases.
    pub fn halved(self) -> Option<Self> {
        if self.vectors > 1 {
            return Some(Self { vectors: self.vectors.div_ceil(2), ..self });
        }
        let len = self.len.div_ceil(2);
        let windows = Windows::best(self.problem.bits(), len, self.windows.copies as usize);
        (len >= SHORTEST_PIECE).then_some(Self { len, windows, ..self })
    }

    /// The sets of buckets.
    pub fn rows(&self) -> usize {
        self.vectors * self.windows.sets as usize
    }

    /// The digits of one set.
    pub fn row_len(&self) -> usize {
        self.len * self.windows.copies as usize
    }

    pub fn entries(&self) -> usize {
        self.rows() * self.row_len()
    }

    pub fn buckets(&self) -> usize {
        self.rows() << self.windows.bucket_bits
    }

    /// The low bits of a key that the sort leaves to a second pass.
    pub fn fine_bits(&self) -> u32 {
        let bits = self.windows.bucket_bits;
        if bits <= MOST_LONE_PASS_BITS { 0 } else { bits.div_ceil(2) }
    }

    /// The threads that sum entries, in whole blocks. Fewer entries never take more.
    pub fn threads(&self) -> usize {
        let waves = (self.entries() / (self.resident * USUAL_CHUNK)).clamp(1, MOST_WAVES);
        (waves * self.resident)
            .min(self.entries().div_ceil(SHORTEST_CHUNK))
            .next_multiple_of(THREADS)
    }

    /// The carries of those threads, and then those of the first merge.
    pub fn carries(&self) -> [usize; 2] {
        [self.threads(), self.threads().div_ceil(MERGED)]
    }

    /// A thread reduces 2 to this power of buckets: as many as still fill the GPU.
    pub fn run_bits(&self) -> u32 {
        let filling = self.buckets().div_ceil(self.resident).next_power_of_two().ilog2();
        filling.clamp(1, MOST_RUN_BITS).min(self.windows.bucket_bits)
    }

    /// The limbs of a point in XYZZ coordinates.
    pub fn sum_limbs(&self) -> usize {
        2 * self.problem.group.limbs()
    }

    /// The scratch memory.
    fn bytes(&self) -> usize {
        let carries: usize = self.carries().iter().sum();
        let sums = self.buckets() + 2 * (self.buckets() >> self.run_bits()) + carries;
        let converted = usize::from(self.converts) * self.len * self.problem.group.limbs();
        let words = self.buckets() + (self.buckets() >> self.fine_bits()) + carries;
        8 * (2 * self.entries() + sums * self.sum_limbs() + converted) + 4 * words
    }
}
