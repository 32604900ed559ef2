//! Reductions of rows, and argmax.

mod cpu;
mod plan;

use cudalane::{Result, Stream, View, ViewMut};

use self::plan::Output;
pub(crate) use self::plan::units;
use super::host;
use super::shape::{Checks, Shape};
use crate::Float;

/// One number from each row: its sum, mean, maximum or minimum.
///
/// A row with a NaN gives NaN. An empty row gives 0, NaN, −∞ and +∞, in that order. Arithmetic is
/// in f32, and the output may have another type than the input.
///
/// ```
/// let stream = cudalane::Device::auto()?.stream()?;
/// let (x, mut means) = (stream.upload(&[1.0f32, 2.0, 3.0, 5.0])?, stream.zeros::<f32>(2)?);
/// cudalane_ops::Reduce::mean(2, 2).run(&stream, &x, &mut means)?;
/// assert_eq!(stream.download(&means)?, [1.5, 4.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "reduction", alias = "amax", alias = "amin")]
pub struct Reduce {
    reduction: Reduction,
    shape: Shape,
    stride: Option<usize>,
}

/// The column of each row's largest element.
///
/// The first of equals wins, and a NaN is larger than any number, as in NumPy and PyTorch. An empty
/// row gives `u32::MAX`.
///
/// ```
/// let stream = cudalane::Device::auto()?.stream()?;
/// let (logits, mut token) = (stream.upload(&[1.0f32, 3.0, 3.0])?, stream.zeros(1)?);
/// cudalane_ops::Argmax::new(1, 3).run(&stream, &logits, &mut token)?;
/// assert_eq!(stream.download(&token)?, [1]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "greedy")]
pub struct Argmax(Reduce);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
}

/// A checked call. Its rows may be empty.
#[derive(Clone, Copy)]
struct Problem {
    reduction: Reduction,
    shape: Shape,
    stride: usize,
}

impl Problem {
    fn adds(&self) -> bool {
        matches!(self.reduction, Reduction::Sum | Reduction::Mean)
    }

    /// A sum is divided by this. An extreme is the largest of the elements times this.
    fn factor(&self) -> f32 {
        match self.reduction {
            Reduction::Sum | Reduction::Max => 1.0,
            Reduction::Mean => self.shape.columns as f32,
            Reduction::Min => -1.0,
        }
    }
}

impl Reduce {
    /// The sum of each of `rows`.
    pub fn sum(rows: usize, columns: usize) -> Self {
        Self { reduction: Reduction::Sum, shape: Shape { rows, columns }, stride: None }
    }

    /// The mean of each of `rows`.
    pub fn mean(rows: usize, columns: usize) -> Self {
        Self { reduction: Reduction::Mean, ..Self::sum(rows, columns) }
    }

    /// The largest element of each of `rows`.
    pub fn max(rows: usize, columns: usize) -> Self {
        Self { reduction: Reduction::Max, ..Self::sum(rows, columns) }
    }

    /// The smallest element of each of `rows`.
    pub fn min(rows: usize, columns: usize) -> Self {
        Self { reduction: Reduction::Min, ..Self::sum(rows, columns) }
    }

    /// Sets the distance, in elements, from one row to the next. By default rows are adjacent.
    pub fn row_stride(self, stride: usize) -> Self {
        Self { stride: Some(stride), ..self }
    }

    /// Queues the reduction, which writes one element of `out` for each row.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a buffer is too short.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if the matrix does not fit in the address space.
    pub fn run<'a, T: Float, U: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, U>>,
    ) -> Result<()> {
        const CHECKS: Checks = Checks("reduce");
        let (x, out) = (x.into(), out.into());
        let problem = self.problem(CHECKS, x.len(), out.len())?;
        if host::takes::<T>(stream, x.len()) || host::takes::<U>(stream, out.len()) {
            return stream.compute(CHECKS.0, (x, out), move |(x, out)| {
                cpu::reduce(&problem, x, out);
                Ok(())
            });
        }
        plan::run(stream, &problem, x, out, Output::Value(U::ELEMENT_TYPE))
    }

    fn problem(&self, checks: Checks, x_len: usize, out_len: usize) -> Result<Problem> {
        let Self { reduction, shape, stride } = *self;
        let stride = checks.input("x", shape, stride, x_len)?;
        checks.each_row("outputs", out_len, shape.rows)?;
        Ok(Problem { reduction, shape, stride })
    }
}

impl Argmax {
    /// The argmax of each of `rows`. There are fewer than 2³² `columns`.
    pub fn new(rows: usize, columns: usize) -> Self {
        Self(Reduce::max(rows, columns))
    }

    /// Sets the distance, in elements, from one row to the next. By default rows are adjacent.
    pub fn row_stride(self, stride: usize) -> Self {
        Self(self.0.row_stride(stride))
    }

    /// Queues the search, which writes one element of `out` for each row.
    ///
    /// # Errors
    /// Those of [`Reduce::run`], and [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if there
    /// are too many columns.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, u32>>,
    ) -> Result<()> {
        const CHECKS: Checks = Checks("argmax");
        let (x, out) = (x.into(), out.into());
        CHECKS.at_most("the number of columns", self.0.shape.columns, u32::MAX as usize)?;
        let problem = self.0.problem(CHECKS, x.len(), out.len())?;
        if host::takes::<T>(stream, x.len()) || host::takes::<u32>(stream, out.len()) {
            return stream.compute(CHECKS.0, (x, out), move |(x, out)| {
                cpu::argmax(&problem, x, out);
                Ok(())
            });
        }
        plan::run(stream, &problem, x, out, Output::Index)
    }
}
