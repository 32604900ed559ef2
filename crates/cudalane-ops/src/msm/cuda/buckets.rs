//! Launches the kernels of sum.cu.

use std::mem::swap;

use cudalane::{Buffer, Grid, Result, Stream, Value, View, ViewMut};

use super::Plan;
use super::sort::Sorted;
use super::units::{self, MERGED, TEAM, THREADS};
use crate::field::Form;
use crate::jit::{self, Unit};

const WARP: usize = 32;

/// Points in XYZZ coordinates.
pub(super) struct Buckets {
    unit: Unit,
    buckets: Buffer<u64>,
    /// Each merge reads one list of carries and their keys, and writes the other.
    carries: [(Buffer<u64>, Buffer<u32>); 2],
    nodes: Buffer<u64>,
    run_bits: u32,
}

fn grid(threads: usize) -> Grid {
    Grid::new(threads.div_ceil(THREADS), THREADS)
}

/// For one level of a tree. Its kernel waits for the previous one.
fn level(teams: usize) -> Grid {
    grid(teams * TEAM).overlap_previous(true)
}

impl Buckets {
    pub fn new(stream: &Stream, plan: &Plan) -> Result<Self> {
        // SAFETY: the sort's ends tell which buckets are written, and the keys which carries. Every
        // key and node is written by the kernel before the one that reads it.
        let (points, keys) =
            unsafe { (|len| stream.uninit(len * plan.sum_limbs()), |len| stream.uninit(len)) };
        let ([long, short], run_bits) = (plan.carries(), plan.run_bits());
        Ok(Self {
            unit: units::sum(plan.problem.group),
            buckets: points(plan.buckets())?,
            carries: [(points(long)?, keys(long)?), (points(short)?, keys(short)?)],
            nodes: points(2 * (plan.buckets() >> run_bits))?,
            run_bits,
        })
    }

    /// Sums each bucket that has entries. `plan` is no larger than the one that this was made for,
    /// and `points` has its bases, aligned.
    pub fn fill(
        &mut self,
        stream: &Stream,
        plan: &Plan,
        sorted: &Sorted<'_>,
        points: View<'_, u64>,
    ) -> Result<()> {
        let load = |entry| jit::load(stream.device(), &self.unit, entry);
        let ([from, to], mut len) = (&mut self.carries, plan.threads());
        let (mut from, mut to) = (from, to);
        let arguments =
            (sorted.entries, sorted.total()?, points, &mut self.buckets, &mut from.0, &mut from.1);
        // SAFETY: the entries name the piece's points and buckets, and each thread has a carry.
        unsafe { stream.launch(&load("msm_accumulate")?, grid(len), arguments) }?;
        let merge = load("msm_merge")?;
        while len > 1 {
            let arguments = (&from.0, &from.1, len as u32, &mut self.buckets, &mut to.0, &mut to.1);
            len = len.div_ceil(MERGED);
            // SAFETY: the keys name buckets, and either list has room for the shorter one.
            unsafe { stream.launch(&merge, level(len), arguments) }?;
            swap(&mut from, &mut to);
        }
        Ok(())
    }

    /// Writes each vector's sum at the start of `results`, or adds it there.
    pub fn weigh(
        &mut self,
        stream: &Stream,
        plan: &Plan,
        sorted: &Sorted<'_>,
        results: ViewMut<'_, u64>,
        adds: bool,
    ) -> Result<()> {
        let load = |entry| jit::load(stream.device(), &self.unit, entry);
        let (run_bits, mut planes) = (self.run_bits, 2u32);
        let mut count = plan.buckets() >> run_bits;
        let arguments = (&self.buckets, sorted.ends, run_bits, count as u32, &mut self.nodes);
        // SAFETY: it reads the buckets that have entries, and writes two planes of `count` nodes.
        unsafe { stream.launch(&load("msm_reduce")?, grid(count), arguments) }?;

        let (mut nodes, mut spare, join) = (&mut self.nodes, &mut self.buckets, load("msm_join")?);
        while count > plan.rows() {
            count /= 2;
            let arguments = (&*nodes, planes, count as u32, &mut *spare);
            // SAFETY: each level has fewer points than the first, which both buffers have room for.
            unsafe { stream.launch(&join, level(count * planes as usize), arguments) }?;
            swap(&mut nodes, &mut spare);
            planes += 1;
        }

        let teams = Grid::new((count * (planes as usize - 1) * TEAM).div_ceil(WARP), WARP);
        let arguments = (&mut *nodes, planes, count as u32, run_bits, Value(plan.windows));
        // SAFETY: it stays within the planes of `count` nodes.
        unsafe { stream.launch(&load("msm_weigh")?, teams, arguments) }?;
        let is_plain = u32::from(plan.problem.point_form == Form::Plain);
        let arguments = (nodes, planes, plan.windows.sets, u32::from(adds), is_plain, results);
        // SAFETY: so does this, and there is a result for each vector.
        unsafe { stream.launch(&load("msm_finish")?, Grid::new(plan.vectors, THREADS), arguments) }
    }
}
