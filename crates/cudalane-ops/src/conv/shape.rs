//! The sizes of a convolution, checked once so that the backends can rely on them.

use cudalane::{Error, ErrorKind, Result};

pub(super) const OPERATION: &str = "conv";
/// The largest number of channels, padded image side, or weights in one filter.
pub(super) const LIMIT: usize = 1 << 30;

pub(super) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, OPERATION, message)
}

/// The number of elements in an array of this shape, if its bytes can be counted.
pub(super) fn elements(name: &str, shape: [usize; 4]) -> Result<usize> {
    if shape.contains(&0) {
        return Ok(0);
    }
    shape
        .into_iter()
        .try_fold(1, usize::checked_mul)
        .filter(|&count| count <= isize::MAX as usize / size_of::<f32>())
        .ok_or_else(|| {
            let message =
                format!("the {name} of shape {shape:?} does not fit in the address space");
            Error::new(ErrorKind::Overflow, OPERATION, message)
        })
}

/// Checks that a buffer of `len` elements is exactly an array of this shape.
pub(super) fn check_len(name: &str, len: usize, shape: [usize; 4]) -> Result<()> {
    match elements(name, shape)? {
        needed if needed == len => Ok(()),
        needed => Err(invalid(format!(
            "the {name} has {len} elements, but its shape {shape:?} needs {needed}"
        ))),
    }
}

/// The checked shape of the filters. The channel counts are those of one group.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bank {
    pub groups: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// The number of weights in one filter.
    pub depth: usize,
    pub sides: [usize; 2],
}

impl Bank {
    pub fn new(shape: [usize; 4], groups: usize) -> Result<Self> {
        let [channels, inputs, height, width] = shape;
        if groups == 0 || !channels.is_multiple_of(groups) {
            return Err(invalid(format!(
                "{channels} output channels do not divide into {groups} groups"
            )));
        }
        if height == 0 || width == 0 {
            return Err(invalid(format!("a filter of {height} x {width} has no taps")));
        }
        let depth = inputs.saturating_mul(height).saturating_mul(width);
        let sizes = [channels, groups, inputs.saturating_mul(groups), depth, height, width];
        if sizes.iter().any(|&size| size > LIMIT) {
            return Err(invalid(format!(
                "filters of shape {shape:?} in {groups} groups are past the limit of {LIMIT} \
                 channels, or weights in one filter"
            )));
        }
        Ok(Self { groups, inputs, outputs: channels / groups, depth, sides: [height, width] })
    }

    /// The output channels of all groups.
    pub fn channels(&self) -> usize {
        self.groups * self.outputs
    }
}

/// How the filter moves along one side of the image.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub input: usize,
    pub output: usize,
    pub filter: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Axis {
    /// `filter`, `stride` and `dilation` are not zero.
    pub fn new(
        name: &str,
        input: usize,
        filter: usize,
        [stride, padding, dilation]: [usize; 3],
    ) -> Result<Self> {
        let padded = padding.saturating_mul(2).saturating_add(input);
        if padded > LIMIT {
            return Err(invalid(format!(
                "an image {name} of {input} with padding {padding} is past the limit of {LIMIT}"
            )));
        }
        let span = (filter - 1).saturating_mul(dilation).saturating_add(1);
        let Some(room) = padded.checked_sub(span) else {
            return Err(invalid(format!(
                "a filter {name} of {filter} with dilation {dilation} is larger than an image \
                 {name} of {input} with padding {padding}"
            )));
        };
        // A step that is never taken may be of any size. Making it one keeps all within the limit.
        let output = room / stride + 1;
        let stride = if output == 1 { 1 } else { stride };
        let dilation = if filter == 1 { 1 } else { dilation };
        Ok(Self { input, output, filter, stride, padding, dilation })
    }
}

/// A whole convolution whose input and output can be addressed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub batch: usize,
    pub bank: Bank,
    pub y: Axis,
    pub x: Axis,
}

impl Shape {
    pub fn output(&self) -> [usize; 4] {
        [self.batch, self.bank.channels(), self.y.output, self.x.output]
    }

    pub fn input_plane(&self) -> usize {
        self.y.input * self.x.input
    }

    pub fn output_plane(&self) -> usize {
        self.y.output * self.x.output
    }

    /// The output positions of all images. Call this only if the output is not empty.
    pub fn pixels(&self) -> usize {
        self.batch * self.output_plane()
    }
}
