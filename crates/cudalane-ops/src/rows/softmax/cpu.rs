//! Softmax on the CPU.

use super::Problem;
use crate::Float;
use crate::float::ViaF32;
use crate::rows::host;

/// Without `x`, it works in place.
pub(super) fn run<T: Float>(problem: &Problem, x: Option<&[T]>, out: &mut [T]) {
    let Problem { shape, x_stride, out_stride, scale, is_log } = *problem;
    host::for_each(host::rows_mut(out, shape, out_stride), shape.columns, |scratch, row, out| {
        let from = x.map_or(&*out, |x| &x[row * x_stride..][..shape.columns]);
        let values = host::widened(from, scratch);
        let peak = values.iter().fold(f32::NEG_INFINITY, |peak, &x| peak.max(x));
        values.iter_mut().for_each(|x| *x = (*x - peak) * scale);
        if is_log {
            let shift = host::sum(values, f32::exp).ln() as f32;
            values.iter_mut().for_each(|x| *x -= shift);
        } else {
            values.iter_mut().for_each(|x| *x = x.exp());
            let sum = host::sum(values, |x| x) as f32;
            values.iter_mut().for_each(|x| *x /= sum);
        }
        T::narrow_slice(values, out);
    });
}
