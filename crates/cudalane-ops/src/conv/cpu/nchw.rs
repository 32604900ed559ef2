//! A task in NCHW. k runs as in an OIHW filter, and the sums are `[channel][pixel]`.

use std::ops::Range;

use super::{Aligned, Operands, Output, Place, pieces};
use crate::Float;
use crate::conv::problem::{Axis, Problem};
use crate::float::ViaF32;

/// Sets `sums` to those over the k in `run`.
pub(super) fn multiply<T: Float>(
    operands: &Operands<T>,
    place: &Place,
    run: Range<usize>,
    scratch: &mut Aligned,
    sums: &mut [f32],
) {
    let Problem { bank, y, x, .. } = operands.problem;
    let (channels, pixels) = (place.channels.len(), place.pixels.len());
    let row = |(row, columns)| Row { image: row / y.output, row: row % y.output, columns };
    let rows: Vec<_> = pieces(&place.pixels, x.output).map(row).collect();
    let unfolded = scratch.zeros(run.len() * pixels);
    for (k, seen) in run.clone().zip(unfolded.chunks_exact_mut(pixels)) {
        unfold(operands, place.channels.start / bank.outputs, &rows, k, seen);
    }
    let filters = (&operands.filters[place.channels.start * bank.k + run.start..], [bank.k, 1]);
    let unfolded = (&unfolded[..], [pixels, 1]);
    operands.sums.product([channels, pixels, run.len()], filters, unfolded, sums, false);
}

/// The part of one output row that a task makes.
struct Row {
    image: usize,
    row: usize,
    columns: Range<usize>,
}

/// Copies what each pixel sees at one `k` into `seen`, which holds the padding's zeros.
fn unfold<T: Float>(
    operands: &Operands<T>,
    group: usize,
    rows: &[Row],
    k: usize,
    mut seen: &mut [f32],
) {
    let Problem { bank, y, x, .. } = &operands.problem;
    let (channel, down, across) = (k / x.filter / y.filter, k / x.filter % y.filter, k % x.filter);
    let (rows_inside, columns_inside) = (inside(y, down), inside(x, across));

    for Row { image, row, columns } in rows {
        let (part, rest) = seen.split_at_mut(columns.len());
        let start = columns_inside.start.max(columns.start);
        let end = columns_inside.end.min(columns.end);
        if rows_inside.contains(row) && start < end {
            let plane = (image * bank.groups + group) * bank.inputs + channel;
            let first = source(y, *row, down) * x.input + source(x, start, across);
            let from = &operands.input[plane * operands.problem.input_plane() + first..];
            let to = &mut part[start - columns.start..end - columns.start];
            if x.stride == 1 {
                T::widen_slice(&from[..to.len()], to);
            } else {
                to.iter_mut()
                    .zip(from.iter().step_by(x.stride))
                    .for_each(|(to, v)| *to = v.widen());
            }
        }
        seen = rest;
    }
}

/// The output positions at which `tap` lies in the image rather than the padding.
fn inside(axis: &Axis, tap: usize) -> Range<usize> {
    let reaching = |edge: usize| edge.saturating_sub(tap * axis.dilation).div_ceil(axis.stride);
    reaching(axis.padding)..reaching(axis.padding + axis.input)
}

/// The input position under `tap` at an output position for which it is [`inside`].
fn source(axis: &Axis, output: usize, tap: usize) -> usize {
    output * axis.stride + tap * axis.dilation - axis.padding
}

pub(super) fn finish<T: Float>(
    operands: &Operands<T>,
    place: &Place,
    sums: &mut [f32],
    output: &Output<T>,
) {
    let (plane, channels) = (operands.problem.output_plane(), operands.problem.bank.channels());
    for (image, positions) in pieces(&place.pixels, plane) {
        let in_sums = image * plane + positions.start - place.pixels.start;
        for (channel, sums) in place.channels.clone().zip(sums.chunks_exact_mut(place.pixels.len()))
        {
            let (scale, shift) = (operands.affine[2 * channel], operands.affine[2 * channel + 1]);
            let values = &mut sums[in_sums..][..positions.len()];
            values.iter_mut().for_each(|sum| *sum = *sum * scale + shift);
            let offset = (image * channels + channel) * plane + positions.start;
            // SAFETY: these positions lie within one plane of the output, and in this channel they
            // belong to no other task.
            unsafe { operands.store(output, offset, values) };
        }
    }
}
