//! Reductions on the CPU. A long row is halved, and the halves run in parallel.

use rayon::prelude::*;

use super::Problem;
use crate::Float;
use crate::float::ViaF32;
use crate::rows::host;

/// The longest part of a row that one task takes.
const LONGEST: usize = 1 << 16;

pub(super) fn reduce<T: Float, U: Float>(problem: &Problem, x: &[T], out: &mut [U]) {
    let factor = problem.factor();
    for_rows(problem, x, out, |row, scratch| {
        U::narrow(if problem.adds() {
            sum(row, scratch) as f32 / factor
        } else {
            factor * largest(row, 0, factor, scratch).map_or(f32::NEG_INFINITY, |(_, value)| value)
        })
    });
}

pub(super) fn argmax<T: Float>(problem: &Problem, x: &[T], out: &mut [u32]) {
    for_rows(problem, x, out, |row, scratch| {
        largest(row, 0, 1.0, scratch).map_or(u32::MAX, |(index, _)| index as u32)
    });
}

fn for_rows<T: Float, U: Send>(
    &Problem { shape, stride, .. }: &Problem,
    x: &[T],
    out: &mut [U],
    result: impl Fn(&[T], &mut Vec<f32>) -> U + Sync,
) {
    host::for_each(out[..shape.rows].par_iter_mut(), shape.columns, |scratch, row, out| {
        *out = result(&x[row * stride..][..shape.columns], scratch);
    });
}

fn sum<T: Float>(part: &[T], scratch: &mut Vec<f32>) -> f64 {
    if part.len() <= LONGEST {
        return host::sum(host::widened(part, scratch), |x| x);
    }
    let (first, second) = part.split_at(part.len() / 2);
    let sums = rayon::join(|| sum(first, scratch), || sum(second, &mut Vec::new()));
    sums.0 + sums.1
}

/// The largest of `sign` times the elements of a `part` that begins at column `start`.
fn largest<T: Float>(
    part: &[T],
    start: usize,
    sign: f32,
    scratch: &mut Vec<f32>,
) -> Option<(usize, f32)> {
    if part.len() <= LONGEST {
        return host::largest((start..).zip(host::widened(part, scratch).iter().map(|x| sign * x)));
    }
    let (first, second) = part.split_at(part.len() / 2);
    let (first, second) = rayon::join(
        || largest(first, start, sign, scratch),
        || largest(second, start + first.len(), sign, &mut Vec::new()),
    );
    host::largest(first.into_iter().chain(second))
}
