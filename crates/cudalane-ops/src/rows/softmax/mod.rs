//! Softmax and log-softmax.

mod backward;
mod cpu;
mod plan;

use cudalane::{Result, Stream, View, ViewMut};

pub(crate) use self::plan::units;
use super::host;
use super::shape::{Checks, Shape};
use crate::plan::Target;
use crate::{Float, Kernels};

const CHECKS: Checks = Checks("softmax");

/// The softmax of each row: out = exp(scale · x) / Σ exp(scale · x).
///
/// An element of −∞ gives zero. A row with a NaN or +∞, or with nothing but −∞, gives NaNs.
///
/// ```
/// let stream = cudalane::Device::auto()?.stream()?;
/// let mut x = stream.upload(&[7.0f32, f32::NEG_INFINITY, 7.0])?;
/// cudalane_ops::Softmax::new(1, 3).run_in_place(&stream, &mut x)?;
/// assert_eq!(stream.download(&x)?, [0.5, 0.0, 0.5]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "nothing happens until `run` is called"]
pub struct Softmax {
    shape: Shape,
    scale: f32,
    is_log: bool,
    strides: [Option<usize>; 2],
    kernels: Kernels,
}

/// A checked call that is not empty.
#[derive(Clone, Copy)]
struct Problem {
    shape: Shape,
    x_stride: usize,
    out_stride: usize,
    scale: f32,
    is_log: bool,
}

impl Softmax {
    /// The softmax of each of `rows`.
    pub fn new(rows: usize, columns: usize) -> Self {
        let shape = Shape { rows, columns };
        Self { shape, scale: 1.0, is_log: false, strides: [None; 2], kernels: Kernels::Auto }
    }

    /// Sets the scale, which is finite and positive. The default is 1.
    #[doc(alias = "temperature")]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Whether to give the natural logarithm of the softmax.
    #[doc(alias = "log_softmax", alias = "logprobs")]
    pub fn log(self, log: bool) -> Self {
        Self { is_log: log, ..self }
    }

    /// Sets the distances, in elements, from one row to the next. By default rows are adjacent.
    pub fn row_strides(self, x: usize, out: usize) -> Self {
        Self { strides: [Some(x), Some(out)], ..self }
    }

    /// Forces a family of GPU kernels, as [`Norm::kernels`](crate::Norm::kernels) does.
    pub fn kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// Queues the softmax of `x`.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a matrix is too short, the rows of
    /// `out` overlap, or the scale is out of range.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if a matrix does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.queue(stream, Some(x.into()), out.into())
    }

    /// Like [`run`](Self::run), and overwrites `x`.
    ///
    /// # Errors
    /// Those of `run`, and [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if the two row
    /// strides differ.
    pub fn run_in_place<'a, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.queue(stream, None, x.into())
    }

    fn check_scale(&self) -> Result<()> {
        CHECKS.require(self.scale > 0.0 && self.scale.is_finite(), || {
            format!("the scale is {}; it must be finite and positive", self.scale)
        })
    }

    fn queue<T: Float>(&self, stream: &Stream, x: Option<View<T>>, out: ViewMut<T>) -> Result<()> {
        let Self { shape, scale, is_log, strides, .. } = *self;
        self.check_scale()?;
        let lengths = (x.map(|x| x.len()), out.len());
        let [x_stride, out_stride] = CHECKS.input_and_output("x", shape, strides, lengths)?;
        if shape.is_empty() {
            return Ok(());
        }
        let problem = Problem { shape, x_stride, out_stride, scale, is_log };
        if host::takes::<T>(stream, out.len()) {
            return stream.compute(CHECKS.0, (x, out), move |(x, out)| {
                cpu::run(&problem, x, out);
                Ok(())
            });
        }
        let target = Target::new(CHECKS.0, stream.device(), T::ELEMENT_TYPE, self.kernels)?;
        plan::run(stream, &problem, &target, x, out)
    }
}
