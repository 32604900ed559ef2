//! A task in NHWC. k runs over a filter's rows, then its columns, and last its channels. The filters
//! are `[k][output channel]`, and the sums are `[pixel][channel]`.

use std::ops::Range;

use rayon::prelude::*;

use super::{Aligned, Operands, Output, Place, pieces};
use crate::Float;
use crate::conv::problem::{Axis, Bank, Problem};
use crate::float::ViaF32;

/// Rearranges OIHW `filters`, which are not empty.
pub fn transpose(bank: &Bank, filters: &[f32], transposed: &mut [f32]) {
    let taps = bank.k / bank.inputs;
    transposed.par_chunks_exact_mut(bank.channels()).enumerate().for_each(|(k, row)| {
        let weights = filters[k % bank.inputs * taps + k / bank.inputs..].iter().step_by(bank.k);
        row.iter_mut().zip(weights).for_each(|(to, weight)| *to = *weight);
    });
}

/// Whether each output channel reads the input channel of its own number. Tasks then run across
/// the groups, and multiply whole vectors of channels.
pub(super) fn is_elementwise(bank: &Bank) -> bool {
    bank.channels_last && [bank.inputs, bank.outputs] == [1; 2]
}

/// Sets `sums` to those over the k in `run`.
pub(super) fn multiply<T: Float>(
    operands: &Operands<T>,
    place: &Place,
    run: Range<usize>,
    scratch: &mut Aligned,
    sums: &mut [f32],
) {
    let (problem, bank) = (&operands.problem, operands.problem.bank);
    let (channels, pixels) = (place.channels.len(), place.pixels.len());
    let windows: Vec<_> = place.pixels.clone().map(|pixel| Window::new(problem, pixel)).collect();
    let first_input = place.channels.start / bank.outputs * bank.inputs;
    // What each pixel sees under a tap, from the task's first input channel on.
    let under = |tap: usize| {
        let tap = [tap / problem.x.filter, tap % problem.x.filter];
        let offsets = windows.iter().map(move |window| window.offset(problem, tap));
        offsets.map(|offset| offset.map(|offset| &operands.input[offset + first_input..]))
    };
    let filters = &operands.filters[run.start * bank.channels() + place.channels.start..];

    if is_elementwise(&bank) {
        let padding: &[T] = bytemuck::cast_slice(scratch.zeros(channels));
        sums.fill(0.0);
        for (tap, weights) in run.zip(filters.chunks(bank.channels())) {
            for (sums, seen) in sums.chunks_exact_mut(channels).zip(under(tap)) {
                let (seen, weights) = (&seen.unwrap_or(padding)[..channels], &weights[..channels]);
                for channel in 0..channels {
                    sums[channel] += seen[channel].widen() * weights[channel];
                }
            }
        }
        return;
    }
    let unfolded = scratch.zeros(pixels * run.len());
    for (tap, inputs) in pieces(&run, bank.inputs) {
        let start = tap * bank.inputs + inputs.start - run.start;
        for (row, seen) in unfolded.chunks_exact_mut(run.len()).zip(under(tap)) {
            if let Some(seen) = seen {
                T::widen_slice(&seen[inputs.clone()], &mut row[start..][..inputs.len()]);
            }
        }
    }
    let (unfolded, filters) = ((&unfolded[..], [run.len(), 1]), (filters, [bank.channels(), 1]));
    operands.sums.product([pixels, channels, run.len()], unfolded, filters, sums, false);
}

/// A pixel's image, and its row and column in the output.
struct Window {
    image: usize,
    at: [usize; 2],
}

impl Window {
    fn new(Problem { y, x, .. }: &Problem, pixel: usize) -> Self {
        let row = pixel / x.output;
        Self { image: row / y.output, at: [row % y.output, pixel % x.output] }
    }

    /// Where the channels under `tap` start, unless it lies in the padding.
    fn offset(&self, Problem { bank, y, x, .. }: &Problem, tap: [usize; 2]) -> Option<usize> {
        let source = |axis: &Axis, i: usize| {
            let at = (self.at[i] * axis.stride + tap[i] * axis.dilation).wrapping_sub(axis.padding);
            (at < axis.input).then_some(at)
        };
        let (row, column) = (source(y, 0)?, source(x, 1)?);
        Some(((self.image * y.input + row) * x.input + column) * bank.groups * bank.inputs)
    }
}

pub(super) fn finish<T: Float>(
    operands: &Operands<T>,
    place: &Place,
    sums: &mut [f32],
    output: &Output<T>,
) {
    let (affine, _) = operands.affine[2 * place.channels.start..].as_chunks();
    for (pixel, sums) in place.pixels.clone().zip(sums.chunks_exact_mut(place.channels.len())) {
        sums.iter_mut().zip(affine).for_each(|(sum, [scale, shift])| *sum = *sum * scale + shift);
        let offset = pixel * operands.problem.bank.channels() + place.channels.start;
        // SAFETY: these channels of this pixel belong to no other task.
        unsafe { operands.store(output, offset, sums) };
    }
}
