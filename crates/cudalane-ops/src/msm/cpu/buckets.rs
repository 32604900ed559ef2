//! Pippenger's bucket method on the host. A task is one window of some of the scalars.

use bytemuck::{cast_slice, cast_slice_mut};
use cudalane::{Error, ErrorKind, Result};
use rayon::prelude::*;

use super::coordinates::Coordinate;
use super::point::{Affine, Point, read};
use crate::field::Form;
use crate::field::limbs::shift_right;
use crate::msm::Scalar;
use crate::msm::problem::Problem;
use crate::msm::windows::Windows;

/// Wider windows have more buckets than a core's cache holds.
const WIDEST: u32 = 16;

/// A checked call, with at least one base.
pub(in crate::msm) struct Sum<'a> {
    pub problem: &'a Problem,
    pub bases: &'a [u64],
    /// That of the bases.
    pub form: Form,
    pub scalars: &'a [Scalar],
    /// The most bases and scalars to convert at a time.
    pub piece: usize,
    /// Whether to add to the output.
    pub adds: bool,
}

pub(super) fn sum<F: Coordinate>(sum: Sum<'_>, output: &mut [u64]) -> Result<()> {
    let (problem, bases) = (sum.problem, cast_slice::<_, Affine<F>>(sum.bases));
    let (output, mut encoded) = (cast_slice_mut::<_, Affine<F>>(output), Vec::new());
    let mut plain = with_room(sum.piece.min(bases.len()))?;
    for (i, mut piece) in bases.chunks(sum.piece).enumerate() {
        if sum.form == Form::Plain {
            drop(encoded);
            encoded = with_room(piece.len())?;
            encoded.resize(piece.len(), [F::zeroed(); 2]);
            super::encode::<F>(cast_slice(piece), sum.form, cast_slice_mut(&mut encoded));
            piece = &encoded;
        }
        for (output, vector) in output.iter_mut().zip(sum.scalars.chunks(bases.len())) {
            make_plain(problem, &vector[i * sum.piece..][..piece.len()], &mut plain);
            let mut total = one_sum(problem.bits(), piece, &plain)?;
            if sum.adds || i > 0 {
                total.add_affine(read(*output, problem.point_form));
            }
            *output = total.to_affine(problem.point_form);
        }
    }
    Ok(())
}

fn make_plain(problem: &Problem, scalars: &[Scalar], plain: &mut Vec<Scalar>) {
    scalars.par_iter().map(|&scalar| problem.plain(scalar)).collect_into_vec(plain);
}

fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    let refused =
        |cause| Error::new(ErrorKind::OutOfMemory, "msm", format!("no scratch memory: {cause}"));
    vector.try_reserve_exact(len).map(|()| vector).map_err(refused)
}

/// The windows, and the bases in a task, with which the busiest thread finishes first.
fn plan(bits: u32, len: usize) -> (Windows, usize) {
    let threads = rayon::current_num_threads();
    let plans =
        (1..=threads).flat_map(|parts| Windows::all(bits, 1, WIDEST).map(move |w| (w, parts)));
    let time = |&(windows, parts): &(Windows, usize)| {
        let sets = windows.sets as usize;
        (sets * parts).div_ceil(threads) * windows.cost(len.div_ceil(parts)) / sets
    };
    let (windows, parts) = plans.min_by_key(time).expect("there are several widths");
    (windows, len.div_ceil(parts))
}

fn one_sum<F: Coordinate>(bits: u32, bases: &[Affine<F>], scalars: &[Scalar]) -> Result<Point<F>> {
    let (windows, part_len) = plan(bits, bases.len());
    let parts = bases.len().div_ceil(part_len);
    let mut sums =
        Vec::from_iter((0..windows.sets as usize * parts).map(|_| Ok(Point::infinity())));
    sums.par_iter_mut().enumerate().with_max_len(1).for_each(|(task, sum)| {
        let (window, start) = (windows.window((task / parts) as u32), task % parts * part_len);
        *sum =
            window_sum(window, &bases[start..bases.len().min(start + part_len)], &scalars[start..]);
    });
    let mut total = Point::infinity();
    for (task, sum) in sums.into_iter().enumerate().rev() {
        if task % parts == parts - 1 {
            (0..windows.window((task / parts) as u32).1).for_each(|_| total.double());
        }
        total.add(&sum?);
    }
    Ok(total)
}

/// Booth's recoding: the window as a signed number, plus the bit below it.
fn digit(scalar: Scalar, (start, width): (u32, u32)) -> i64 {
    let bits = start.checked_sub(1).map_or(scalar[0] << 1, |below| shift_right(scalar, below)[0]);
    ((((bits << (63 - width)) as i64) >> (63 - width)) + 1) >> 1
}

fn window_sum<F: Coordinate>(
    window: (u32, u32),
    bases: &[Affine<F>],
    scalars: &[Scalar],
) -> Result<Point<F>> {
    let mut buckets = with_room(1 << (window.1 - 1))?;
    buckets.resize(1 << (window.1 - 1), Point::infinity());
    for (&[x, y], &scalar) in bases.iter().zip(scalars) {
        let digit = digit(scalar, window);
        if digit != 0 {
            let y = std::hint::select_unpredictable(digit < 0, F::zeroed() - y, y);
            buckets[digit.unsigned_abs() as usize - 1].add_affine([x, y]);
        }
    }
    let (mut running, mut weighted) = (Point::infinity(), Point::infinity());
    for bucket in buckets.iter().rev() {
        running.add(bucket);
        weighted.add(&running);
    }
    Ok(weighted)
}
