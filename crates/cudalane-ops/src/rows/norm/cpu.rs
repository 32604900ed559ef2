//! The norms on the CPU.

use rayon::iter::Either;
use rayon::prelude::*;

use super::Problem;
use crate::Float;
use crate::float::ViaF32;
use crate::rows::host;

/// The mean and the scale of a row.
pub(super) fn statistics(values: &[f32], is_centred: bool, epsilon: f32) -> [f32; 2] {
    // The sum overflows where a GPU's does.
    let mean_of = |sum: f64| sum as f32 / values.len() as f32;
    let mean = if is_centred { mean_of(host::sum(values, |x| x)) } else { 0.0 };
    let variance = mean_of(host::sum(values, |x| (x - mean) * (x - mean)));
    [mean, (variance + epsilon).sqrt().recip()]
}

pub(super) fn run<T: Float>(
    problem: &Problem,
    x: &[T],
    (weight, bias): (Option<&[T]>, Option<&[T]>),
    residual: Option<&mut [T]>,
    out: &mut [T],
) {
    let Problem { shape, x_stride, out_stride, epsilon, is_centred } = *problem;
    let residuals = match residual {
        Some(residual) => Either::Left(host::rows_mut(residual, shape, out_stride).map(Some)),
        None => Either::Right((0..shape.rows).into_par_iter().map(|_| None)),
    };
    let rows = host::rows_mut(out, shape, out_stride).zip(residuals);
    host::for_each(rows, shape.columns, |scratch, row, (out, residual)| {
        let values = host::widened(&x[row * x_stride..][..shape.columns], scratch);
        if let Some(residual) = residual {
            host::combine(values, residual, |x, residual| x + residual);
            T::narrow_slice(values, residual);
            T::widen_slice(residual, values);
        }
        let [mean, scale] = statistics(values, is_centred, epsilon);
        values.iter_mut().for_each(|x| *x = (*x - mean) * scale);
        if let Some(weight) = weight {
            host::combine(values, weight, |x, weight| x * weight);
        }
        if let Some(bias) = bias {
            host::combine(values, bias, |x, bias| x + bias);
        }
        T::narrow_slice(values, out);
    });
}
