//! The elementwise operations on the CPU.

use rayon::prelude::*;

use super::problem::{Formula, Problem};
use crate::Float;
use crate::float::ViaF32;
use crate::rows::host::{self, PIECE};

/// Without `a`, it works in place.
pub(super) fn run<T: Float, U: Float>(
    problem: &Problem,
    formula: &Formula,
    a: Option<&[T]>,
    b: Option<&[T]>,
    out: &mut [U],
) {
    let Problem { shape, a_stride, b_stride, out_stride } = *problem;
    let Formula { scale, offset, function, operator } = *formula;
    let do_piece = |scratch: &mut Vec<f32>, row: usize, column: usize, out: &mut [U]| {
        let values = match a {
            Some(a) => host::widened(&a[row * a_stride + column..][..out.len()], scratch),
            None => host::widened(out, scratch),
        };
        if scale != 1.0 || offset.to_bits() != Formula::IDENTITY.offset.to_bits() {
            // The product is exact in f64, as it is in a GPU's fused multiply-add.
            let (scale, offset) = (f64::from(scale), f64::from(offset));
            values.iter_mut().for_each(|x| *x = (scale * f64::from(*x) + offset) as f32);
        }
        if let Some(function) = function {
            function.apply(values);
        }
        if let Some(b) = b {
            operator.apply(values, &b[row * b_stride + column..][..out.len()]);
        }
        U::narrow_slice(values, out);
    };
    host::for_each(host::rows_mut(out, shape, out_stride), shape.columns, |scratch, row, out| {
        if out.len() <= PIECE {
            return do_piece(scratch, row, 0, out);
        }
        host::for_each(out.par_chunks_mut(PIECE), PIECE, |scratch, piece, out| {
            do_piece(scratch, row, piece * PIECE, out);
        });
    });
}
