//! The CPU bodies. Each thread takes chunks that fit its cache.

use bytemuck::Zeroable;
use rayon::prelude::*;

use super::Pointwise;
use super::problem::Problem;
use crate::field::{FiniteField, vectorised};

const CHUNK: usize = 1 << 12;

pub(super) fn copy<E: Copy + Send + Sync>(input: Option<&[E]>, output: &mut [E]) {
    let chunks = output.par_chunks_mut(CHUNK).zip(input.unwrap_or_default().par_chunks(CHUNK));
    chunks.for_each(|(output, input)| output.copy_from_slice(input));
}

pub(super) fn pointwise<F: FiniteField>(
    problem: Problem<F>,
    operation: Pointwise,
    a: Option<&[F::Element]>,
    b: &[F::Element],
    output: &mut [F::Element],
) {
    let chunks = output.par_chunks_mut(CHUNK).zip(b.par_chunks(CHUNK)).enumerate();
    chunks.for_each(|(i, (output, b))| {
        if let Some(a) = a {
            output.copy_from_slice(&a[i * CHUNK..][..b.len()]);
        }
        vectorised(
            #[inline(always)]
            move || {
                let (field, pairs) = (problem.field, output.iter_mut().zip(b));
                let pairs = pairs.map(|(out, &b)| (field.admit(*out), b, out));
                match operation {
                    Pointwise::Add => {
                        pairs.for_each(|(a, b, out)| *out = field.sum(a, field.admit(b)))
                    }
                    Pointwise::Sub => {
                        pairs.for_each(|(a, b, out)| *out = field.difference(a, field.admit(b)));
                    }
                    Pointwise::Mul => {
                        pairs.for_each(|(a, b, out)| *out = field.product(a, problem.encode(b)));
                    }
                }
            },
        );
    });
}

/// `factor` is in Montgomery form.
pub(super) fn scale<F: FiniteField>(
    problem: Problem<F>,
    data: &mut [F::Element],
    factor: F::Element,
) {
    data.par_chunks_mut(CHUNK).for_each(|chunk| scale_chunk(problem.field, chunk, factor));
}

fn scale_chunk<F: FiniteField>(field: F, chunk: &mut [F::Element], factor: F::Element) {
    vectorised(
        #[inline(always)]
        move || chunk.iter_mut().for_each(|x| *x = field.product(*x, factor)),
    );
}

/// `first` is in the data's form, and `ratio` in Montgomery's.
pub(super) fn powers<F: FiniteField>(
    Problem { field, .. }: Problem<F>,
    first: F::Element,
    ratio: F::Element,
    output: &mut [F::Element],
) {
    output.par_chunks_mut(CHUNK).enumerate().for_each(|(i, chunk)| {
        chunk[0] = field.product(first, field.power(ratio, (i * CHUNK) as u64));
        // Each step doubles the known terms, with products that do not wait on each other.
        let (mut known, mut leap) = (1, ratio);
        while known < chunk.len() {
            let more = known.min(chunk.len() - known);
            chunk.copy_within(..more, known);
            scale_chunk(field, &mut chunk[known..][..more], leap);
            (known, leap) = (known + more, field.product(leap, leap));
        }
    });
}

/// Montgomery's trick: the inverse of a chunk's product gives each member's.
pub(super) fn invert<F: FiniteField>(problem: Problem<F>, data: &mut [F::Element]) {
    let (field, zero) = (problem.field, F::Element::zeroed());
    data.par_chunks_mut(CHUNK).for_each_init(Vec::new, |before, chunk| {
        chunk.iter_mut().for_each(|x| *x = field.admit(*x));
        let mut product = field.identity();
        before.clear();
        for &x in chunk.iter().filter(|&&x| x != zero) {
            before.push(product);
            product = field.product(product, x);
        }
        // A plain x is the Montgomery form of x/R, whose inverse has the form R²/x.
        let mut rest = problem.decode(problem.decode(field.reciprocal(product)));
        for (x, &before) in chunk.iter_mut().rev().filter(|x| **x != zero).zip(before.iter().rev())
        {
            (*x, rest) = (field.product(rest, before), field.product(rest, *x));
        }
    });
}

pub(super) fn prefix_product<F: FiniteField>(problem: Problem<F>, data: &mut [F::Element]) {
    let field = problem.field;
    let scan = |chunk: &mut [F::Element]| {
        chunk.iter_mut().fold(field.identity(), |product, x| {
            *x = field.product(product, problem.encode(*x));
            *x
        })
    };
    let mut carries: Vec<_> = data.par_chunks_mut(CHUNK).map(scan).collect();
    // The carries are in the data's form, which they pass on to each result.
    carries.iter_mut().fold(problem.decode(field.identity()), |carry, total| {
        field.product(carry, std::mem::replace(total, carry))
    });
    let chunks = data.par_chunks_mut(CHUNK).zip(carries);
    chunks.for_each(|(chunk, carry)| scale_chunk(field, chunk, carry));
}

pub(super) fn evaluate<F: FiniteField>(
    problem: Problem<F>,
    coefficients: &[F::Element],
    points: &[F::Element],
    output: &mut [F::Element],
) {
    let least = CHUNK / coefficients.len().max(1);
    output.par_iter_mut().zip(points).with_min_len(least).for_each(|(value, &z)| {
        *value = horner(problem.field, coefficients, problem.encode(z));
    });
}

/// `z` is in Montgomery form, and the value is in that of the coefficients.
fn horner<F: FiniteField>(field: F, coefficients: &[F::Element], z: F::Element) -> F::Element {
    if coefficients.len() <= CHUNK {
        let step = |sum, &x| field.sum(field.product(sum, z), field.admit(x));
        return coefficients.iter().rev().fold(Zeroable::zeroed(), step);
    }
    let values: Vec<_> =
        coefficients.par_chunks(CHUNK).map(|chunk| horner(field, chunk, z)).collect();
    horner(field, &values, field.power(z, CHUNK as u64))
}
