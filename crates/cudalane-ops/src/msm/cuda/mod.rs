//! Launches the kernels, or plans them in a dry run.
//!
//! A sum is cut into pieces that fit in scratch memory. For each:
//! 1. `sort` cuts the scalars into digits, and lists the non-zero ones by bucket;
//! 2. `buckets` adds up equal chunks of that list, and merges the chunks that share a bucket;
//! 3. it then weighs the buckets, and adds them to the result.

mod buckets;
mod plan;
mod points;
mod sort;
#[cfg(test)]
mod tests;
mod units;

use cudalane::{Buffer, ErrorKind, Result, Stream, View, ViewMut};
pub(super) use points::{check, multiples, prepare};
pub(crate) use units::units;

use self::buckets::Buckets;
use self::plan::Plan;
use self::sort::Sorter;
use super::Scalar;
use super::problem::{Bases, Problem};
use crate::field::Form;

/// The kernels read a table's points in pieces of this many bytes.
const ALIGNMENT: u64 = 16;

/// There is at least one base and one output. If `adds`, the sums are added to the output.
pub(super) fn sum(
    problem: &Problem,
    stream: &Stream,
    bases: Bases<'_>,
    scalars: View<'_, Scalar>,
    output: ViewMut<'_, u64>,
    adds: bool,
) -> Result<()> {
    let converts = bases.form == Form::Plain || !bases.points.address().is_multiple_of(ALIGNMENT);
    let mut plan = Plan::largest(problem, stream, bases, scalars.len() / bases.len, converts)?;
    loop {
        match (Scratch::new(stream, plan), plan.halved()) {
            (Err(error), Some(half)) if error.kind() == ErrorKind::OutOfMemory => plan = half,
            (scratch, _) => return scratch?.sum(stream, bases, scalars, output, adds),
        }
    }
}

/// All the memory that the pieces of one sum use in turn.
struct Scratch {
    plan: Plan,
    /// Aligned bases in Montgomery form, if the given ones are not.
    converted: Option<Buffer<u64>>,
    sorter: Sorter,
    buckets: Buckets,
}

impl Scratch {
    fn new(stream: &Stream, plan: Plan) -> Result<Self> {
        let limbs = plan.len * plan.problem.group.limbs();
        // SAFETY: each piece converts the bases that it then reads.
        let converted = plan.converts.then(|| unsafe { stream.uninit(limbs) }).transpose()?;
        let (sorter, buckets) = (Sorter::new(stream, &plan)?, Buckets::new(stream, &plan)?);
        Ok(Self { plan, converted, sorter, buckets })
    }

    fn sum(
        mut self,
        stream: &Stream,
        bases: Bases<'_>,
        scalars: View<'_, Scalar>,
        mut output: ViewMut<'_, u64>,
        adds: bool,
    ) -> Result<()> {
        let Plan { problem, len: most_len, vectors: most_vectors, .. } = self.plan;
        let (limbs, all_vectors) = (problem.group.limbs(), scalars.len() / bases.len);
        for start in (0..bases.len).step_by(most_len) {
            let (len, row) = (most_len.min(bases.len - start), bases.copies * limbs);
            let mut points = bases.points.slice(start * row..(start + len) * row)?;
            if let Some(table) = &mut self.converted {
                prepare(&problem, stream, Bases { points, len, ..bases }, 1, table.view_mut())?;
                points = table.view();
            }
            for first in (0..all_vectors).step_by(most_vectors) {
                let piece =
                    Plan { len, vectors: most_vectors.min(all_vectors - first), ..self.plan };
                let scalars = (scalars.slice(first * bases.len + start..)?, bases.len);
                let sorted = self.sorter.sort(stream, &piece, points, scalars)?;
                self.buckets.fill(stream, &piece, &sorted, points)?;
                let results = output.slice_mut(first * limbs..)?;
                self.buckets.weigh(stream, &piece, &sorted, results, adds || start > 0)?;
            }
        }
        Ok(())
    }
}
