//! The product on the CPU.
//!
//! C is halved until its blocks are small, and a long k is halved too, which keeps rounding
//! errors small. The halves run in parallel. The `gemm` crate multiplies the pieces, once they are
//! widened to f32, unless A has so few rows that `dots` is faster. The cuts depend only on the
//! shape, so the bits do not depend on the number of threads.

mod dots;

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;

use cudalane::{Result, View};
use half::{bf16, f16};

use super::OPERATION;
use super::call::Call;
use super::problem::{Operand, Problem};
use crate::cpu_product::Sums;
use crate::float::{ElementType, ViaF32};
use crate::{Activation, Float};

/// The most elements in a block of C.
const BLOCK: usize = 256 * 256;
/// A longer sum is cut into halves.
const LONGEST_RUN: usize = 2048;
/// Terms are first added in runs of this length, which sets the rounding error.
const INNER_RUN: usize = 128;
/// A task with more multiply-adds than this is worth sharing among threads.
const GRAIN: usize = 1 << 20;
/// m and n are not cut to less than half of this for the sake of more tasks.
const SHORT: usize = 256;
/// The same two for `dots`, which does not pack its operands, and waits for memory.
const DOTS_GRAIN: usize = 1 << 16;
const DOTS_SHORT: usize = 32;

/// C from some element on. Tasks share it, and each writes only the elements of its own problem.
#[derive(Clone, Copy)]
struct Output<'a, C> {
    start: *mut C,
    borrow: PhantomData<&'a mut [C]>,
}

// SAFETY: the halves of a problem have no element of C in common.
unsafe impl<C: Send> Send for Output<'_, C> {}

#[derive(Clone, Copy)]
struct Inputs<'a, T> {
    a: &'a [T],
    b: &'a [T],
    bias: Option<&'a [T]>,
    residual: Option<&'a [T]>,
    activation: Option<Activation>,
    /// How many rows of a gated B lie between a gate and its value.
    to_value: usize,
    /// Whether the whole product goes to `dots`.
    by_dots: bool,
    sums: Sums,
}

/// Queues a `call` that has no norm.
pub(super) fn run(call: Call, activation: Option<Activation>, sums: Sums) -> Result<()> {
    match (call.element, call.problem.c_is_f32()) {
        (ElementType::F32, _) => queue::<f32, f32>(call, activation, sums),
        (ElementType::Bf16, false) => queue::<bf16, bf16>(call, activation, sums),
        (ElementType::Bf16, true) => queue::<bf16, f32>(call, activation, sums),
        (ElementType::F16, false) => queue::<f16, f16>(call, activation, sums),
        (ElementType::F16, true) => queue::<f16, f32>(call, activation, sums),
    }
}

fn queue<T: Float, C: Float>(call: Call, activation: Option<Activation>, sums: Sums) -> Result<()> {
    let Call { stream, problem, a, b, bias, residual, c, .. } = call;
    let [bias, residual] = [bias, residual].map(|view| view.map(View::cast::<T>).transpose());
    let operands = (a.cast::<T>()?, b.cast::<T>()?, bias?, residual?, c.cast::<C>()?);
    let (to_value, by_dots) = (problem.b.rows, sums == Sums::F32 && dots::serves(&problem));
    stream.compute(OPERATION, operands, move |(a, b, bias, residual, c)| {
        let inputs = Inputs { a, b, bias, residual, activation, to_value, by_dots, sums };
        share(&problem, inputs, Output { start: c.as_mut_ptr(), borrow: PhantomData });
        Ok(())
    })
}

fn share<T: Float, C: Float>(problem: &Problem, inputs: Inputs<T>, c: Output<C>) {
    let Inputs { a, b, bias, residual, .. } = inputs;
    let (grain, short) = if inputs.by_dots { (DOTS_GRAIN, DOTS_SHORT) } else { (GRAIN, SHORT) };
    let heavy = problem.outputs().saturating_mul(problem.k) > grain;
    let long = problem.batches > 1 || problem.a.rows.max(problem.b.rows) > short;
    if problem.outputs() <= BLOCK && !(heavy && long) {
        return (0..problem.batches).for_each(|batch| compute(problem, inputs, batch, c));
    }
    let (first, second, [in_a, in_b, in_c, in_bias]) = problem.halves();
    let rest = Output { start: c.start.wrapping_add(in_c), ..c };
    let later = Inputs {
        a: &a[in_a..],
        b: &b[in_b..],
        bias: bias.map(|bias| &bias[in_bias..]),
        residual: residual.map(|residual| &residual[in_c..]),
        ..inputs
    };
    rayon::join(move || share(&first, inputs, c), move || share(&second, later, rest));
}

/// One batch of a block of C.
fn compute<T: Float, C: Float>(problem: &Problem, inputs: Inputs<T>, batch: usize, c: Output<C>) {
    let Problem { alpha, beta, b: Operand { rows: columns, .. }, .. } = *problem;
    // α·op(A)·op(B) + bias, for the columns that start `first` after the block's.
    let affine = |first: usize| {
        let a = &inputs.a[batch * problem.a.batch_stride..];
        let b = &inputs.b[batch * problem.b.batch_stride + first * problem.b.row_stride..];
        let mut sums = product(problem, Inputs { a, b, ..inputs }, 0..problem.k);
        sums.iter_mut().for_each(|sum| *sum *= alpha);
        if let Some(bias) = inputs.bias {
            sums.chunks_exact_mut(columns).for_each(|row| add(row, 1.0, &bias[first..]));
        }
        sums
    };
    let activate = |sums: &mut [f32]| {
        if let Some(activation) = inputs.activation {
            sums.iter_mut().for_each(|sum| *sum = activation.apply(*sum));
        }
    };

    let mut sums = affine(0);
    if problem.is_gated() {
        activate(&mut sums);
        sums.iter_mut().zip(affine(inputs.to_value)).for_each(|(gate, value)| *gate *= value);
    }
    for (row, sums) in sums.chunks_exact_mut(columns).enumerate() {
        let offset = batch * problem.c_batch_stride + row * problem.c_row_stride;
        // SAFETY: this row lies within C, and belongs to no other task.
        let out = unsafe { std::slice::from_raw_parts_mut(c.start.add(offset), columns) };
        if beta != 0.0 {
            add(sums, beta, out);
        }
        if let Some(residual) = inputs.residual {
            add(sums, 1.0, &residual[offset..]);
        }
        if !problem.is_gated() {
            activate(sums);
        }
        C::narrow_slice(sums, out);
    }
}

fn add<T: Float>(sums: &mut [f32], factor: f32, terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term.widen());
}

/// The product of the first batch of A and B over `ks`, as a dense matrix.
fn product<T: Float>(problem: &Problem, inputs: Inputs<T>, ks: Range<usize>) -> Vec<f32> {
    if ks.len() > LONGEST_RUN {
        let middle = ks.start.midpoint(ks.end);
        let (mut sums, rest) = rayon::join(
            || product(problem, inputs, ks.start..middle),
            || product(problem, inputs, middle..ks.end),
        );
        add(&mut sums, 1.0, &rest);
        return sums;
    }

    let (rows, columns, k) = (problem.a.rows, problem.b.rows, ks.len());
    let mut sums = vec![0.0; rows * columns];
    if k == 0 {
        return sums;
    }
    let (a, b) =
        (&inputs.a[ks.start * problem.a.k_stride..], &inputs.b[ks.start * problem.b.k_stride..]);
    let (a, [a_row, a_k]) = widened(a, &problem.a, k);
    if inputs.by_dots {
        dots::multiply([rows, k], (&a, a_row), (b, problem.b.row_stride), &mut sums);
    } else {
        let (b, [b_row, b_k]) = widened(b, &problem.b, k);
        for first in (0..k).step_by(INNER_RUN) {
            let (a, b) = ((&a[first * a_k..], [a_row, a_k]), (&b[first * b_k..], [b_k, b_row]));
            let size = [rows, columns, INNER_RUN.min(k - first)];
            inputs.sums.product(size, a, b, &mut sums, first > 0);
        }
    }
    sums
}

/// The first `k` of each row of a block of an operand in f32, with its strides for rows and for k.
fn widened<'a, T: Float>(
    values: &'a [T],
    operand: &Operand,
    k: usize,
) -> (Cow<'a, [f32]>, [usize; 2]) {
    let Operand { rows, row_stride, k_stride, .. } = *operand;
    if T::ELEMENT_TYPE == ElementType::F32 {
        return (Cow::Borrowed(bytemuck::cast_slice(values)), [row_stride, k_stride]);
    }
    let (length, stride, strides) = match operand.is_k_major() {
        true => (k, row_stride, [k, 1]),
        false => (rows, k_stride, [1, rows]),
    };
    let mut wide = vec![0.0; rows * k];
    for (line, to) in wide.chunks_exact_mut(length).enumerate() {
        T::widen_slice(&values[line * stride..][..length], to);
    }
    (Cow::Owned(wide), strides)
}
