//! The product on the CPU.
//!
//! C is halved until its blocks are small, and a long depth is halved too, which keeps rounding
//! errors small. The halves run in parallel, and the `gemm` crate multiplies the pieces. The cuts
//! depend only on the shape, so the bits do not depend on the number of threads.

use std::marker::PhantomData;
use std::ops::Range;

use super::problem::Problem;
use crate::cpu_product;

/// The most elements in a block of C.
const BLOCK: usize = 256 * 256;
/// The longest running sum.
const LONGEST_RUN: usize = 2048;
/// A task with more multiply-adds than this is worth sharing among threads.
const GRAIN: usize = 1 << 20;
/// Lines are not cut to fewer than half of this for the sake of more tasks.
const SHORT: usize = 256;

/// C from some element on. Tasks share it, and each writes only the elements of its own problem.
#[derive(Clone, Copy)]
struct Output<'a> {
    start: *mut f32,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the halves of a problem have no element of C in common.
unsafe impl Send for Output<'_> {}

pub(super) fn multiply(problem: &Problem, a: &[f32], b: &[f32], c: &mut [f32]) {
    share(problem, a, b, Output { start: c.as_mut_ptr(), borrow: PhantomData });
}

fn share(problem: &Problem, a: &[f32], b: &[f32], c: Output) {
    let (rows, columns) = (problem.a.lines, problem.b.lines);
    let heavy = problem.outputs().saturating_mul(problem.depth) > GRAIN;
    if problem.outputs() > BLOCK || (heavy && (problem.batches > 1 || rows.max(columns) > SHORT)) {
        let (first, second, [in_a, in_b, in_c]) = problem.halves();
        let rest = Output { start: c.start.wrapping_add(in_c), ..c };
        rayon::join(
            move || share(&first, a, b, c),
            move || share(&second, &a[in_a..], &b[in_b..], rest),
        );
        return;
    }

    let Problem { alpha, beta, .. } = *problem;
    for batch in 0..problem.batches {
        let (a, b) = (&a[batch * problem.a.batch_stride..], &b[batch * problem.b.batch_stride..]);
        let sums = product(problem, a, b, 0..problem.depth);
        for (row, sums) in sums.chunks_exact(columns).enumerate() {
            let offset = batch * problem.c_batch_stride + row * problem.c_row_stride;
            // SAFETY: this row lies within C, and belongs to no other task.
            let out = unsafe { std::slice::from_raw_parts_mut(c.start.add(offset), columns) };
            if beta == 0.0 {
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = alpha * sum);
            } else {
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = alpha * sum + beta * *out);
            }
        }
    }
}

/// One batch's product over `depths`, as a dense matrix.
fn product(problem: &Problem, a: &[f32], b: &[f32], depths: Range<usize>) -> Vec<f32> {
    if depths.len() > LONGEST_RUN {
        let middle = depths.start.midpoint(depths.end);
        let (mut sums, rest) = rayon::join(
            || product(problem, a, b, depths.start..middle),
            || product(problem, a, b, middle..depths.end),
        );
        sums.iter_mut().zip(rest).for_each(|(sum, rest)| *sum += rest);
        return sums;
    }

    let (rows, columns) = (problem.a.lines, problem.b.lines);
    let mut sums = vec![0.0; rows * columns];
    if !depths.is_empty() {
        let (of_a, of_b) = (problem.a, problem.b);
        let a = (&a[depths.start * of_a.depth_stride..], [of_a.line_stride, of_a.depth_stride]);
        let b = (&b[depths.start * of_b.depth_stride..], [of_b.depth_stride, of_b.line_stride]);
        cpu_product::product([rows, columns, depths.len()], a, b, &mut sums, false);
    }
    sums
}
