//! Max and average pooling of images.

mod cpu;
mod plan;
mod problem;

use cudalane::{Result, Stream, View, ViewMut};

pub(crate) use self::plan::units;
use self::problem::{CHECKS, Problem};
use super::host;
use crate::{Float, Reduce};

/// The maximum or the average of each window of an image, for each channel.
///
/// Padding never wins a maximum, and a NaN always does.
///
/// ```
/// use cudalane_ops::Pooling;
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let (shape, pooling) = ([1, 1, 2, 4], Pooling::max([2, 2]));
/// assert_eq!(pooling.output_shape(shape)?, [1, 1, 1, 2]);
/// let image = stream.upload(&[1.0f32, 2.0, 8.0, 3.0, 5.0, 4.0, 6.0, 7.0])?;
/// let mut out = stream.zeros(2)?;
/// pooling.run(&stream, shape, &image, &mut out)?;
/// assert_eq!(stream.download(&out)?, [5.0, 8.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "max_pool2d", alias = "avg_pool2d", alias = "MaxPool", alias = "AveragePool")]
pub struct Pooling {
    averages: bool,
    /// By default, the whole image.
    window: Option<[usize; 2]>,
    stride: Option<[usize; 2]>,
    padding: [[usize; 2]; 2],
    counts_padding: bool,
    channels_last: bool,
}

impl Pooling {
    /// The maximum of each window of `[height, width]`.
    pub fn max(window: [usize; 2]) -> Self {
        Self { window: Some(window), ..Self::global_max() }
    }

    /// The average of each window of `[height, width]`.
    pub fn average(window: [usize; 2]) -> Self {
        Self { averages: true, ..Self::max(window) }
    }

    /// The maximum of the whole image.
    pub fn global_max() -> Self {
        Self {
            averages: false,
            window: None,
            stride: None,
            padding: [[0; 2]; 2],
            counts_padding: true,
            channels_last: false,
        }
    }

    /// The average of the whole image.
    #[doc(alias = "GlobalAveragePool", alias = "adaptive_avg_pool2d")]
    pub fn global_average() -> Self {
        Self { averages: true, ..Self::global_max() }
    }

    /// Sets the steps from one window to the next, down and across. By default they are the
    /// window's sides, as in PyTorch.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride: Some(stride), ..self }
    }

    /// Pads above and below, and left and right. Each amount is less than the window's side.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding: padding.map(|amount| [amount; 2]), ..self }
    }

    /// Pads each edge by its own amount.
    #[doc(alias = "ceil_mode", alias = "pads", alias = "SAME")]
    pub fn uneven_padding(self, [top, bottom, left, right]: [usize; 4]) -> Self {
        Self { padding: [[top, bottom], [left, right]], ..self }
    }

    /// Whether an average counts padding as zeros, which it does by default, or leaves it out.
    #[doc(alias = "count_include_pad")]
    pub fn count_padding(self, count: bool) -> Self {
        Self { counts_padding: count, ..self }
    }

    /// Whether both arrays are stored as NHWC, and not as NCHW. Shapes are still given as
    /// `[batch, channels, height, width]`.
    #[doc(alias = "NHWC", alias = "layout", alias = "memory_format")]
    pub fn channels_last(self, channels_last: bool) -> Self {
        Self { channels_last, ..self }
    }

    /// The shape of the output for an input of `[batch, channels, height, width]`.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a stride or a side of the image or of
    /// the window is zero, the padding is not less than the window, the window is larger than the
    /// padded image, or a padded side is above 2³⁰.
    pub fn output_shape(&self, input: [usize; 4]) -> Result<[usize; 4]> {
        let [y, x] = problem::axes(self, input)?;
        Ok([input[0], input[1], y.output as usize, x.output as usize])
    }

    /// Queues the pooling of an `input` of this `shape`.
    ///
    /// # Errors
    /// Those of [`output_shape`](Self::output_shape), and
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a buffer is too short.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if an array does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        shape: [usize; 4],
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        let Some(problem) = Problem::check(self, shape, [input.len(), output.len()])? else {
            return Ok(());
        };
        if problem.channels == 1 && problem.y.is_whole() && problem.x.is_whole() {
            let reduce = if self.averages { Reduce::mean } else { Reduce::max };
            return reduce(problem.images, shape[2] * shape[3]).run(stream, input, output);
        }
        if host::takes::<T>(stream, input.len().max(output.len())) {
            return stream.compute(CHECKS.0, (input, output), move |(input, output)| {
                cpu::run(&problem, input, output);
                Ok(())
            });
        }
        plan::run(stream, &problem, input, output)
    }
}
