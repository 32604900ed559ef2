//! Pooling on the CPU.

use rayon::prelude::*;

use super::problem::Problem;
use crate::Float;
use crate::float::ViaF32;
use crate::rows::host;

pub(super) fn run<T: Float>(problem: &Problem, input: &[T], output: &mut [T]) {
    if problem.averages {
        pool(problem, input, output, 0.0, |sum, x| sum + x);
    } else {
        pool(problem, input, output, f32::NEG_INFINITY, host::larger);
    }
}

/// For each line of the output, it merges the lines of its windows, and then their pixels.
fn pool<T: Float>(
    problem: &Problem,
    input: &[T],
    output: &mut [T],
    none: f32,
    merge: impl Fn(f32, f32) -> f32 + Sync,
) {
    let Problem { channels, y, x, .. } = *problem;
    let (pitch, height) = (x.input as usize * channels, y.output as usize);
    let lines = output[..problem.images * problem.pixels() * channels]
        .par_chunks_mut(x.output as usize * channels);
    host::for_each(lines, pitch, |merged, line, out| {
        let (image, ys) = (line / height, y.clip(line % height));
        merged.clear();
        merged.resize(pitch, none);
        for row in ys.clone() {
            let row = &input[(image * y.input as usize + row) * pitch..][..pitch];
            host::combine(merged, row, &merge);
        }
        for (column, out) in out.chunks_exact_mut(channels).enumerate() {
            let xs = x.clip(column);
            let divisor = match (problem.averages, problem.counts_padding) {
                (false, _) => 1.0,
                (true, true) => y.window as f32 * x.window as f32,
                (true, false) => ys.len() as f32 * xs.len() as f32,
            };
            for (channel, out) in out.iter_mut().enumerate() {
                let taps = xs.clone().map(|tap| merged[tap * channels + channel]);
                *out = T::narrow(taps.fold(none, &merge) / divisor);
            }
        }
    });
}
