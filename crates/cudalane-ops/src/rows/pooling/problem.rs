//! A checked pooling, as `[images, height, width, channels]`. NCHW has one channel an image.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use cudalane::Result;

use super::Pooling;
use crate::jit::{Twin, twin};
use crate::rows::shape::Checks;

pub(super) const CHECKS: Checks = Checks("pooling");
/// The kernel holds coordinates in 32 bits.
const LONGEST_SIDE: usize = 1 << 30;

/// Each window has at least one element of the input.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Axis {
    pub input: u32,
    pub output: u32,
    pub window: u32,
    stride: u32,
    /// Before the first element.
    padding: u32,
}

impl Axis {
    pub const TWIN: Twin = twin!(Axis { input, output, window, stride, padding });

    fn new(name: &str, [input, window, stride]: [usize; 3], padding: [usize; 2]) -> Result<Self> {
        for (what, size) in [("image", input), ("window", window), ("stride", stride)] {
            CHECKS.require(size > 0, || format!("the {what}'s {name} is zero"))?;
        }
        CHECKS.require(padding[0].max(padding[1]) < window, || {
            format!("the padding {padding:?} is not less than the window's {name}, {window}")
        })?;
        let padded = input.saturating_add(padding[0]).saturating_add(padding[1]);
        CHECKS.at_most("a padded side", padded, LONGEST_SIDE)?;
        CHECKS.require(window <= padded, || {
            format!("the window's {name} is {window}, but the padded image's is {padded}")
        })?;
        let sizes = [input, (padded - window) / stride + 1, window, stride.min(padded), padding[0]];
        let [input, output, window, stride, padding] = sizes.map(|size| size as u32);
        Ok(Self { input, output, window, stride, padding })
    }

    /// Whether there is one window, which is the input.
    pub fn is_whole(&self) -> bool {
        self.output == 1 && self.window == self.input && self.padding == 0
    }

    /// The part of window `index` that lies within the input.
    pub fn clip(&self, index: usize) -> Range<usize> {
        let (start, padding) = (index * self.stride as usize, self.padding as usize);
        let end = start + self.window as usize - padding;
        start.saturating_sub(padding)..end.min(self.input as usize)
    }
}

/// The axes down and across.
pub(super) fn axes(pooling: &Pooling, [_, _, height, width]: [usize; 4]) -> Result<[Axis; 2]> {
    let window = pooling.window.unwrap_or([height, width]);
    let stride = pooling.stride.unwrap_or(window);
    Ok([
        Axis::new("height", [height, window[0], stride[0]], pooling.padding[0])?,
        Axis::new("width", [width, window[1], stride[1]], pooling.padding[1])?,
    ])
}

#[derive(Clone, Copy)]
pub(super) struct Problem {
    pub images: usize,
    pub channels: usize,
    pub y: Axis,
    pub x: Axis,
    pub averages: bool,
    pub counts_padding: bool,
}

impl Problem {
    /// Checks the call against the lengths of the input and the output. Gives `None` if those
    /// arrays are empty.
    pub fn check(
        pooling: &Pooling,
        shape: [usize; 4],
        lengths: [usize; 2],
    ) -> Result<Option<Self>> {
        let [y, x] = axes(pooling, shape)?;
        let [batch, channels, ..] = shape;
        let output = [batch, channels, y.output as usize, x.output as usize];
        for (name, sizes, len) in
            [("the input", shape, lengths[0]), ("the output", output, lengths[1])]
        {
            let plane = sizes[2] * sizes[3];
            CHECKS.fits(name, sizes, [plane.saturating_mul(channels), plane, sizes[3], 1], len)?;
        }
        let Pooling { averages, counts_padding, channels_last, .. } = *pooling;
        let (images, channels) =
            if channels_last { (batch, channels) } else { (batch * channels, 1) };
        let problem = Self { images, channels, y, x, averages, counts_padding };
        Ok((!shape.contains(&0)).then_some(problem))
    }

    /// The pixels of one image of the output.
    pub fn pixels(&self) -> usize {
        self.y.output as usize * self.x.output as usize
    }
}
