//! Launches the kernels of sort.cu.

use bytemuck::{Pod, Zeroable};
use cudalane::{Buffer, Grid, Result, Stream, Value, View, ViewMut};

use super::Plan;
use super::units::{self, DIGIT_THREADS, Order, SORT_THREADS, TILE};
use crate::jit::{self, Twin, twin};
use crate::msm::Scalar;

/// One pass of the sort. Its twin is in `sort.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Pass {
    row_len: u32,
    bucket_bits: u32,
    /// A bin is a key without this many low bits.
    shift: u32,
    previous_shift: u32,
}

impl Pass {
    pub const TWIN: Twin = twin!(Pass { row_len, bucket_bits, shift, previous_shift });
}

/// The non-zero digits of a piece, in the order of their buckets.
pub(super) struct Sorted<'a> {
    pub entries: View<'a, u64>,
    /// Where each bucket's entries end.
    pub ends: View<'a, u32>,
}

impl Sorted<'_> {
    /// The number of entries, which only the device knows.
    pub fn total(&self) -> Result<View<'_, u32>> {
        self.ends.slice(self.ends.len() - 1..)
    }
}

pub(super) struct Sorter {
    /// What each pass writes. The second has the digits until then.
    entries: [Buffer<u64>; 2],
    /// The ends of the first pass's bins, and then of the second's.
    ends: Buffer<u32>,
}

/// The bins of each pass.
fn bins(plan: &Plan) -> [usize; 2] {
    [plan.buckets() >> plan.fine_bits(), if plan.fine_bits() > 0 { plan.buckets() } else { 0 }]
}

impl Sorter {
    pub fn new(stream: &Stream, plan: &Plan) -> Result<Self> {
        // SAFETY: `sort` fills the ends and the digits. Entries are read only up to their total.
        unsafe {
            let entries = [stream.uninit(plan.entries())?, stream.uninit(plan.entries())?];
            Ok(Self { entries, ends: stream.uninit(bins(plan).iter().sum())? })
        }
    }

    /// `plan` is no larger than this sorter's. `points` has its bases, and `scalars` its vectors,
    /// `stride` apart.
    pub fn sort(
        &mut self,
        stream: &Stream,
        plan: &Plan,
        points: View<'_, u64>,
        (scalars, stride): (View<'_, Scalar>, usize),
    ) -> Result<Sorted<'_>> {
        let ([first, second], [coarse, fine]) = (&mut self.entries, bins(plan));
        stream.fill(self.ends.slice_mut(..coarse + fine)?, 0)?;

        let kernel = jit::load(stream.device(), &units::sort(), "msm_digits")?;
        let grid = Grid::new([plan.len.div_ceil(DIGIT_THREADS), plan.vectors], DIGIT_THREADS);
        let (limbs, order) = (plan.problem.group.limbs() as u32, Value(Order::of(&plan.problem)));
        let arguments = (
            scalars,
            stride,
            plan.len as u32,
            points,
            limbs,
            order,
            Value(plan.windows),
            &mut *second,
        );
        // SAFETY: it reads the piece's scalars and bases, and writes a word for each entry.
        unsafe { stream.launch(&kernel, grid, arguments) }?;

        let (mut coarse_ends, fine_ends) =
            self.ends.slice_mut(..coarse + fine)?.split_at(coarse)?;
        run_pass(stream, plan, second.view(), None, coarse_ends.view_mut(), first.view_mut())?;
        if fine == 0 {
            return Ok(Sorted { entries: first.view(), ends: self.ends.slice(..coarse)? });
        }
        run_pass(
            stream,
            plan,
            first.view(),
            Some(coarse_ends.view()),
            fine_ends,
            second.view_mut(),
        )?;
        Ok(Sorted { entries: second.view(), ends: self.ends.slice(coarse..coarse + fine)? })
    }
}

/// The second pass has the `previous` one's ends. `ends` has a zero for each bin.
fn run_pass(
    stream: &Stream,
    plan: &Plan,
    source: View<'_, u64>,
    previous: Option<View<'_, u32>>,
    mut ends: ViewMut<'_, u32>,
    destination: ViewMut<'_, u64>,
) -> Result<()> {
    let unit = units::sort();
    let load = |entry| jit::load(stream.device(), &unit, entry);
    let (tiles, shift, groups) = match previous {
        None => ([plan.row_len().div_ceil(TILE), plan.rows()], plan.fine_bits(), 1),
        Some(previous) => ([plan.entries().div_ceil(TILE), 1], 0, previous.len()),
    };
    let total = previous.map(|ends| ends.slice(groups - 1..)).transpose()?;
    let (row_len, bucket_bits) = (plan.row_len() as u32, plan.windows.bucket_bits);
    let pass = Pass { row_len, bucket_bits, shift, previous_shift: plan.fine_bits() };
    let (grid, group_len) = (Grid::new(tiles, SORT_THREADS), ends.len() / groups);
    let scan = Grid::new(groups, group_len.next_multiple_of(32).min(1024));
    // SAFETY: every digit is within its set's buckets, so each key has a bin. The bins' sizes add up
    // to at most the plan's entries, and the scatter fills each with exactly what was counted.
    unsafe {
        stream.launch(&load("msm_count")?, grid, (source, total, Value(pass), &mut ends))?;
        stream.launch(&load("msm_scan")?, scan, (&mut ends, group_len as u32, previous))?;
        stream.launch(&load("msm_scatter")?, grid, (source, total, Value(pass), ends, destination))
    }
}
