//! The argument that describes a convolution to its kernels. `geometry.cuh` has its twin.

use bytemuck::{Pod, Zeroable};

use crate::conv::problem::{self, Problem};
use crate::divisor::Divisor;
use crate::jit::{Twin, twin};

pub(super) const AXIS: Twin = twin!(Axis { input, output, filter, stride, padding, dilation });

#[rustfmt::skip]
pub(super) const GEOMETRY: Twin = twin!(Geometry {
    y, x, groups, inputs, outputs, k, pixels, input_plane, output_plane, output_width,
    filter_height, filter_width, y_dilation, x_dilation, channel_block,
});

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Axis {
    input: u32,
    output: u32,
    filter: u32,
    stride: u32,
    padding: u32,
    dilation: u32,
}

impl From<problem::Axis> for Axis {
    fn from(axis: problem::Axis) -> Self {
        Self {
            input: axis.input as u32,
            output: axis.output as u32,
            filter: axis.filter as u32,
            stride: axis.stride as u32,
            padding: axis.padding as u32,
            dilation: axis.dilation as u32,
        }
    }
}

/// [`Problem`] keeps every 32-bit field within its limit.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Geometry {
    y: Axis,
    x: Axis,
    groups: u32,
    inputs: u32,
    outputs: u32,
    k: u32,
    pixels: u64,
    input_plane: u64,
    output_plane: Divisor,
    output_width: Divisor,
    filter_height: Divisor,
    filter_width: Divisor,
    y_dilation: Divisor,
    x_dilation: Divisor,
    channel_block: Divisor,
}

impl Geometry {
    pub fn new(problem: &Problem) -> Self {
        let Problem { bank, y, x, .. } = *problem;
        Self {
            y: y.into(),
            x: x.into(),
            groups: bank.groups as u32,
            inputs: bank.inputs as u32,
            outputs: bank.outputs as u32,
            k: bank.k as u32,
            pixels: problem.pixels() as u64,
            input_plane: problem.input_plane() as u64,
            output_plane: Divisor::new(problem.output_plane()),
            output_width: Divisor::new(x.output),
            filter_height: Divisor::new(y.filter),
            filter_width: Divisor::new(x.filter),
            y_dilation: Divisor::new(y.dilation),
            x_dilation: Divisor::new(x.dilation),
            channel_block: Divisor::new(channel_block(&bank)),
        }
    }
}

/// How many input channels follow one another along k. In NHWC that is a cache line of them, or
/// half of one, if that divides the group.
pub(super) fn channel_block(bank: &problem::Bank) -> usize {
    let dividing = [32, 16].into_iter().find(|&block| bank.inputs.is_multiple_of(block));
    if bank.channels_last { dividing.unwrap_or(bank.inputs) } else { 1 }
}
