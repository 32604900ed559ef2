//! Arithmetic with scalars, and functions of one element.

use cudalane::{Result, Stream, View, ViewMut};

use super::problem::{Formula, Layout};
use super::{Function, backward, queue};
use crate::Float;

/// out = function(scale · x + offset), for each element.
///
/// ```
/// use cudalane_ops::{Function, Unary};
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let mut x = stream.upload(&[1.0f32, -3.0])?;
/// Unary::new(1, 2).scale(2.0).offset(1.0).function(Function::Relu).run_in_place(&stream, &mut x)?;
/// assert_eq!(stream.download(&x)?, [3.0, 0.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "elementwise", alias = "pointwise", alias = "map", alias = "affine")]
pub struct Unary {
    layout: Layout,
    formula: Formula,
}

impl Unary {
    /// out = x, for a matrix of `rows` × `columns`. Any dense array can be one row.
    pub fn new(rows: usize, columns: usize) -> Self {
        Self { layout: Layout::dense(rows, columns), formula: Formula::IDENTITY }
    }

    /// Multiplies by `scale` first.
    pub fn scale(mut self, scale: f32) -> Self {
        self.formula.scale = scale;
        self
    }

    /// Adds `offset`, after the scale.
    pub fn offset(mut self, offset: f32) -> Self {
        self.formula.offset = offset;
        self
    }

    /// Applies `function`, or an [`Activation`](crate::Activation), last.
    #[doc(alias = "activation")]
    pub fn function(mut self, function: impl Into<Function>) -> Self {
        self.formula.function = Some(function.into());
        self
    }

    /// Sets the distances, in elements, from one row to the next. By default rows are adjacent.
    pub fn row_strides(mut self, x: usize, out: usize) -> Self {
        self.layout.strides = [Some(x), Some(out)];
        self
    }

    /// Queues the operation.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a matrix is too short, or the rows of
    /// `out` overlap.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if a matrix does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        queue(stream, (&self.layout, self.formula), [Some(x.into()), None], out.into())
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
        queue(stream, (&self.layout, self.formula), [None; 2], x.into())
    }

    /// Queues the gradient of x, from `x` and the gradient of the output. Each gradient has the row
    /// stride of its array. At zero, ReLU and |x| have a slope of zero, as they do in PyTorch.
    ///
    /// ```
    /// use cudalane_ops::{Function, Unary};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let (x, d_out) = (stream.upload(&[1.0f32, -3.0])?, stream.upload(&[5.0, 5.0])?);
    /// let mut d_x = stream.zeros(2)?;
    /// Unary::new(1, 2).scale(2.0).function(Function::Relu).backward(&stream, &x, &d_out, &mut d_x)?;
    /// assert_eq!(stream.download(&d_x)?, [10.0, 0.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`run`](Self::run), where it is the rows of `d_x` that may not overlap.
    #[doc(alias = "gradient", alias = "vjp", alias = "derivative")]
    pub fn backward<'a, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        d_out: impl Into<View<'a, T>>,
        d_x: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        backward::queue(stream, (&self.layout, self.formula), [x.into(), d_out.into()], d_x.into())
    }
}
