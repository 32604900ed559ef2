//! The arguments that describe a convolution to its kernels. `problem.cuh` has their twins.

use bytemuck::{Pod, Zeroable};

use super::shape::{Axis, Shape};

/// Lets a kernel divide by `value` with one multiplication.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Divisor {
    value: u64,
    /// 2^(64 + shift) / value, rounded up and without its leading bit.
    multiplier: u64,
    shift: u64,
}

impl Divisor {
    /// `value` is from 1 to 2^63.
    pub fn new(value: usize) -> Self {
        let (value, power) = (value as u64, (value as u64).next_power_of_two());
        let multiplier = (u128::from(power - value) << 64) / u128::from(value) + 1;
        Self { value, multiplier: multiplier as u64, shift: power.ilog2().into() }
    }
}

/// [`Shape`] keeps every 32-bit field within its limit.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Problem {
    y: [u32; 6],
    x: [u32; 6],
    groups: u32,
    inputs: u32,
    outputs: u32,
    depth: u32,
    pixels: u64,
    input_plane: u64,
    output_plane: Divisor,
    output_width: Divisor,
    filter_height: Divisor,
    filter_width: Divisor,
    y_dilation: Divisor,
    x_dilation: Divisor,
}

impl Problem {
    pub fn new(shape: &Shape) -> Self {
        let Shape { bank, y, x, .. } = *shape;
        let fields = |Axis { input, output, filter, stride, padding, dilation }| {
            [input, output, filter, stride, padding, dilation].map(|size| size as u32)
        };
        Self {
            y: fields(y),
            x: fields(x),
            groups: bank.groups as u32,
            inputs: bank.inputs as u32,
            outputs: bank.outputs as u32,
            depth: bank.depth as u32,
            pixels: shape.pixels() as u64,
            input_plane: shape.input_plane() as u64,
            output_plane: Divisor::new(shape.output_plane()),
            output_width: Divisor::new(x.output),
            filter_height: Divisor::new(y.filter),
            filter_width: Divisor::new(x.filter),
            y_dilation: Divisor::new(y.dilation),
            x_dilation: Divisor::new(x.dilation),
        }
    }
}

/// Slices of the depth start on a multiple of this, which is `PACKED_DEPTH` in `packed.cuh`.
pub(super) const DEPTH_STEP: usize = 32;

/// How an implicit product is cut among blocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub slices: usize,
    pub slice_depth: usize,
    pub channel_tiles: usize,
    /// The blocks that share out the pixels of one group, channel tile and slice.
    pub pixel_tiles: usize,
    pub groups: usize,
}

impl Tiling {
    /// A block for each tile, in at most `slices` slices. The depth is not zero.
    pub fn new(shape: &Shape, [pixels, channels]: [usize; 2], slices: usize) -> Self {
        let slice_depth = shape.bank.depth.div_ceil(slices).next_multiple_of(DEPTH_STEP);
        Self {
            slices: shape.bank.depth.div_ceil(slice_depth),
            slice_depth,
            channel_tiles: shape.bank.outputs.div_ceil(channels),
            pixel_tiles: shape.pixels().div_ceil(pixels),
            groups: shape.bank.groups,
        }
    }

    pub fn tiles(&self) -> usize {
        self.groups * self.channel_tiles * self.pixel_tiles
    }

    pub fn blocks(&self) -> usize {
        self.tiles() * self.slices
    }

    pub fn argument(&self) -> TilingArgument {
        let divisors = [self.slices, self.channel_tiles, self.pixel_tiles].map(Divisor::new);
        TilingArgument { divisors, slice_depth: self.slice_depth as u64 }
    }
}

/// `Tiling` in `problem.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct TilingArgument {
    divisors: [Divisor; 3],
    slice_depth: u64,
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    /// Repeats both forms of `Divisor::divide` in `problem.cuh`, at the edges of their ranges.
    #[test]
    fn divisors_are_exact() {
        let near_powers = |bits: u32| (1..bits).flat_map(|b| [(1 << b) - 1, 1 << b, (1 << b) + 1]);
        for value in near_powers(62).chain(1..2000u64) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value as usize);
            let around_last_multiple = |top: u64| {
                let multiple = top / value * value;
                [0, value - 1, multiple.saturating_sub(1), multiple, top]
            };
            for n in around_last_multiple(i64::MAX as u64) {
                let high = ((u128::from(n) * u128::from(multiplier)) >> 64) as u64;
                assert_eq!((high + n) >> shift, n / value, "{n} / {value}");
            }
            for n in around_last_multiple(i32::MAX as u64).into_iter().filter(|_| value < 1 << 31) {
                let rounded_up = u32::try_from((multiplier >> 32) + 1).unwrap();
                let high = (n * u64::from(rounded_up)) >> 32;
                assert_eq!((high + n) >> shift, n / value, "{n} / {value} in 32 bits");
            }
        }
    }
}
