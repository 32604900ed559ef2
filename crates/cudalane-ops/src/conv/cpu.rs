//! Convolution on the CPU, as a matrix product over small blocks of unfolded input.
//!
//! A task makes up to [`CHANNELS`] channels of [`PIXELS`] positions in one image. It unfolds
//! [`DEPTH`] taps at a time into a block that stays in the cache.

use std::ops::Range;

use rayon::prelude::*;

use super::shape::{Axis, Shape};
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

/// Where a task's outputs lie. `image_group` counts the groups of all images.
struct Place {
    image_group: usize,
    first_channel: usize,
    pixels: Range<usize>,
}

/// Writes all of `output`, which is not empty.
pub(super) fn convolve(operands: &Operands, output: &mut [f32]) {
    let (plane, outputs) = (operands.shape.output_plane(), operands.shape.bank.outputs);
    let channel_blocks =
        output.par_chunks_mut(outputs * plane).enumerate().flat_map(|(image_group, group)| {
            let blocks = group.par_chunks_mut(CHANNELS * plane).enumerate();
            blocks.map(move |(block, planes)| (image_group, block * CHANNELS, planes))
        });
    let tasks = channel_blocks.flat_map(|(image_group, first_channel, planes)| {
        cut_planes(planes, plane).into_par_iter().enumerate().map(move |(block, rows)| {
            let pixels = block * PIXELS..block * PIXELS + rows[0].len();
            (Place { image_group, first_channel, pixels }, rows)
        })
    });
    tasks.for_each_init(Scratch::default, |scratch, (place, mut rows)| {
        operands.accumulate(&place, rows.len(), scratch);
        operands.finish(&place, &scratch.sums, &mut rows);
    });
}

/// Cuts consecutive planes into blocks, each with the same [`PIXELS`] positions of every plane.
fn cut_planes(planes: &mut [f32], plane: usize) -> Vec<Vec<&mut [f32]>> {
    let mut blocks: Vec<_> = (0..plane.div_ceil(PIXELS)).map(|_| Vec::new()).collect();
    for values in planes.chunks_exact_mut(plane) {
        for (block, row) in blocks.iter_mut().zip(values.chunks_mut(PIXELS)) {
            block.push(row);
        }
    }
    blocks
}

impl Operands<'_> {
    /// The index of a task's first filter, among those of all groups.
    fn first_filter(&self, place: &Place) -> usize {
        let bank = &self.shape.bank;
        place.image_group % bank.groups * bank.outputs + place.first_channel
    }

    /// Leaves a task's sums in `scratch.sums`, as `[channel][pixel]`.
    fn accumulate(&self, place: &Place, channels: usize, scratch: &mut Scratch) {
        let (depth, pixels) = (self.shape.bank.depth, place.pixels.len());
        scratch.sums.clear();
        scratch.sums.resize(channels * pixels, 0.0);
        scratch.product.resize(channels * pixels, 0.0);
        for first in (0..depth).step_by(DEPTH) {
            let taps = DEPTH.min(depth - first);
            scratch.unfolded.clear();
            scratch.unfolded.resize(taps * pixels, 0.0);
            for (tap, row) in (first..).zip(scratch.unfolded.chunks_exact_mut(pixels)) {
                self.unfold(place, tap, row);
            }
            let filters = &self.filters[self.first_filter(place) * depth + first..];
            let (filters, unfolded) = ((filters, [depth, 1]), (&scratch.unfolded[..], [pixels, 1]));
            product([channels, pixels, taps], filters, unfolded, &mut scratch.product, false);
            scratch.sums.iter_mut().zip(&scratch.product).for_each(|(sum, part)| *sum += part);
        }
    }

    /// Copies what each pixel sees under one tap into `row`, which holds the padding's zeros.
    fn unfold(&self, place: &Place, tap: usize, mut row: &mut [f32]) {
        let Shape { bank, y, x, .. } = &self.shape;
        let (channel, down, across) =
            (tap / x.filter / y.filter, tap / x.filter % y.filter, tap % x.filter);
        let plane = (place.image_group * bank.inputs + channel) * self.shape.input_plane();
        let (rows_inside, columns_inside) = (inside(y, down), inside(x, across));

        let (mut output_row, mut column) =
            (place.pixels.start / x.output, place.pixels.start % x.output);
        while !row.is_empty() {
            let (line, rest) = row.split_at_mut(row.len().min(x.output - column));
            let start = columns_inside.start.max(column);
            let end = columns_inside.end.min(column + line.len());
            if rows_inside.contains(&output_row) && start < end {
                let first = source(y, output_row, down) * x.input + source(x, start, across);
                let from = &self.input[plane + first..];
                let to = &mut line[start - column..end - column];
                if x.stride == 1 {
                    to.copy_from_slice(&from[..to.len()]);
                } else {
                    to.iter_mut().zip(from.iter().step_by(x.stride)).for_each(|(to, v)| *to = *v);
                }
            }
            (row, output_row, column) = (rest, output_row + 1, 0);
        }
    }

    fn finish(&self, place: &Place, sums: &[f32], rows: &mut [&mut [f32]]) {
        let lines = self.affine[2 * self.first_filter(place)..].chunks_exact(2);
        let first_plane = place.image_group * self.shape.bank.outputs + place.first_channel;
        let channels = rows.iter_mut().zip(sums.chunks_exact(place.pixels.len())).zip(lines);
        for (plane, ((row, sums), line)) in (first_plane..).zip(channels) {
            row.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum * line[0] + line[1]);
            if let Some(residual) = self.residual {
                let added = &residual[plane * self.shape.output_plane() + place.pixels.start..];
                row.iter_mut().zip(added).for_each(|(value, added)| *value += added);
            }
            if self.relu {
                // Unlike `max`, this keeps a NaN.
                row.iter_mut().for_each(|value| *value = if *value < 0.0 { 0.0 } else { *value });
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
