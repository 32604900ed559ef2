//! Convolution on the CPU, as a matrix product over small blocks of unfolded input.
//!
//! A task makes up to [`CHANNELS`] channels of one group at [`PIXELS`] positions, which run on from
//! one image into the next. It unfolds [`DEPTH`] taps at a time into a block that stays in the cache.

use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

use super::shape::{Axis, Bank, Shape};
use crate::cpu_product::product;

const PIXELS: usize = 192;
const CHANNELS: usize = 256;
/// Also the length of a running sum, which bounds its rounding error.
const DEPTH: usize = 256;

/// Folds a bias and a norm's γ, β, mean and variance into each channel's scale and shift.
/// `fold.cu` has its twin.
pub(super) fn fold(
    bias: Option<&[f32]>,
    norm: Option<[&[f32]; 4]>,
    epsilon: f32,
    affine: &mut [f32],
) {
    for (channel, line) in affine.chunks_exact_mut(2).enumerate() {
        let mut scale = 1.0;
        let mut shift = bias.map_or(0.0, |bias| f64::from(bias[channel]));
        if let Some(norm) = norm {
            let [gamma, beta, mean, variance] = norm.map(|values| f64::from(values[channel]));
            scale = gamma / (variance + f64::from(epsilon)).sqrt();
            shift = (shift - mean) * scale + beta;
        }
        line.copy_from_slice(&[scale as f32, shift as f32]);
    }
}

/// Everything that a convolution reads. The lengths agree with `shape`.
pub(super) struct Operands<'a> {
    pub shape: Shape,
    pub input: &'a [f32],
    pub filters: &'a [f32],
    pub affine: &'a [f32],
    pub residual: Option<&'a [f32]>,
    pub relu: bool,
}

#[derive(Default)]
struct Scratch {
    unfolded: Vec<f32>,
    product: Vec<f32>,
    sums: Vec<f32>,
}

/// Where a task's outputs lie.
struct Place {
    group: usize,
    /// Among the output channels of all groups.
    channels: Range<usize>,
    /// Among the output positions of all images.
    pixels: Range<usize>,
}

/// The part of one output row that a task makes.
struct Line {
    image: usize,
    row: usize,
    columns: Range<usize>,
}

/// The output. Tasks share it, and each writes only the elements of its own [`Place`].
struct Output<'a> {
    start: *mut f32,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: no two tasks have an element in common.
unsafe impl Sync for Output<'_> {}

/// Writes all of `output`, which is not empty.
pub(super) fn convolve(operands: &Operands, output: &mut [f32]) {
    let (bank, pixels) = (operands.shape.bank, operands.shape.pixels());
    assert_eq!(output.len(), bank.channels() * pixels);
    let output = Output { start: output.as_mut_ptr(), borrow: PhantomData };
    let (channel_blocks, pixel_blocks) = (bank.outputs.div_ceil(CHANNELS), pixels.div_ceil(PIXELS));
    let tasks = (0..bank.groups * channel_blocks * pixel_blocks).into_par_iter();
    tasks.for_each_init(Scratch::default, |scratch, task| {
        let (block, first_pixel) = (task / pixel_blocks, task % pixel_blocks * PIXELS);
        let group = block / channel_blocks;
        let first_channel = group * bank.outputs + block % channel_blocks * CHANNELS;
        let place = Place {
            group,
            channels: first_channel..(first_channel + CHANNELS).min((group + 1) * bank.outputs),
            pixels: first_pixel..pixels.min(first_pixel + PIXELS),
        };
        operands.accumulate(&place, scratch);
        operands.finish(&place, &scratch.sums, &output);
    });
}

/// Cuts `range` at the multiples of `period`. Gives each piece's period, and its place within that.
fn pieces(range: &Range<usize>, period: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / period..range.end.div_ceil(period)).map(move |index| {
        let origin = index * period;
        (index, range.start.saturating_sub(origin)..period.min(range.end - origin))
    })
}

impl Operands<'_> {
    /// Leaves a task's sums in `scratch.sums`, as `[channel][pixel]`.
    fn accumulate(&self, place: &Place, scratch: &mut Scratch) {
        let Shape { bank: Bank { depth, .. }, y, x, .. } = self.shape;
        let (channels, pixels) = (place.channels.len(), place.pixels.len());
        let line = |(row, columns)| Line { image: row / y.output, row: row % y.output, columns };
        let lines: Vec<_> = pieces(&place.pixels, x.output).map(line).collect();
        scratch.sums.clear();
        scratch.sums.resize(channels * pixels, 0.0);
        scratch.product.resize(channels * pixels, 0.0);
        for first in (0..depth).step_by(DEPTH) {
            let taps = DEPTH.min(depth - first);
            scratch.unfolded.clear();
            scratch.unfolded.resize(taps * pixels, 0.0);
            for (tap, row) in (first..).zip(scratch.unfolded.chunks_exact_mut(pixels)) {
                self.unfold(place.group, &lines, tap, row);
            }
            let filters = &self.filters[place.channels.start * depth + first..];
            let (filters, unfolded) = ((filters, [depth, 1]), (&scratch.unfolded[..], [pixels, 1]));
            product([channels, pixels, taps], filters, unfolded, &mut scratch.product, false);
            scratch.sums.iter_mut().zip(&scratch.product).for_each(|(sum, part)| *sum += part);
        }
    }

    /// Copies what each pixel sees under one tap into `seen`, which holds the padding's zeros.
    fn unfold(&self, group: usize, lines: &[Line], tap: usize, mut seen: &mut [f32]) {
        let Shape { bank, y, x, .. } = &self.shape;
        let (channel, down, across) =
            (tap / x.filter / y.filter, tap / x.filter % y.filter, tap % x.filter);
        let (rows_inside, columns_inside) = (inside(y, down), inside(x, across));

        for Line { image, row, columns } in lines {
            let (line, rest) = seen.split_at_mut(columns.len());
            let start = columns_inside.start.max(columns.start);
            let end = columns_inside.end.min(columns.end);
            if rows_inside.contains(row) && start < end {
                let plane = (image * bank.groups + group) * bank.inputs + channel;
                let first = source(y, *row, down) * x.input + source(x, start, across);
                let from = &self.input[plane * self.shape.input_plane() + first..];
                let to = &mut line[start - columns.start..end - columns.start];
                if x.stride == 1 {
                    to.copy_from_slice(&from[..to.len()]);
                } else {
                    to.iter_mut().zip(from.iter().step_by(x.stride)).for_each(|(to, v)| *to = *v);
                }
            }
            seen = rest;
        }
    }

    fn finish(&self, place: &Place, sums: &[f32], output: &Output) {
        let (plane, channels) = (self.shape.output_plane(), self.shape.bank.channels());
        for (image, positions) in pieces(&place.pixels, plane) {
            let in_sums = image * plane + positions.start - place.pixels.start;
            for (channel, sums) in place.channels.clone().zip(sums.chunks_exact(place.pixels.len()))
            {
                let offset = (image * channels + channel) * plane + positions.start;
                // SAFETY: these positions lie within one plane of the output, and in this channel
                // they belong to no other task.
                let row = unsafe {
                    std::slice::from_raw_parts_mut(output.start.add(offset), positions.len())
                };
                let (scale, shift) = (self.affine[2 * channel], self.affine[2 * channel + 1]);
                let sums = &sums[in_sums..];
                row.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum * scale + shift);
                if let Some(residual) = self.residual {
                    let added = &residual[offset..];
                    row.iter_mut().zip(added).for_each(|(value, added)| *value += added);
                }
                if self.relu {
                    // Unlike `max`, this keeps a NaN.
                    row.iter_mut()
                        .for_each(|value| *value = if *value < 0.0 { 0.0 } else { *value });
                }
            }
        }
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
