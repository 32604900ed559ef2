//! Conversion between element types.

use cudalane::{Result, Stream, View, ViewMut};

use super::problem::{Formula, Layout};
use super::{cpu, plan};
use crate::Float;
use crate::rows::host;
use crate::rows::shape::Checks;

const CHECKS: Checks = Checks("convert");

/// Converts a matrix from any element type to any other.
///
/// It rounds to nearest, with ties to even. What is too large becomes infinite, and a NaN stays a
/// NaN.
///
/// ```
/// use cudalane_ops::{Convert, bf16};
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let (x, mut out) = (stream.upload(&[1.0f32, 257.0])?, stream.zeros::<bf16>(2)?);
/// Convert::new(1, 2).run(&stream, &x, &mut out)?;
/// assert_eq!(stream.download(&out)?, [1.0, 256.0].map(bf16::from_f32));
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "cast", alias = "astype", alias = "to_dtype")]
pub struct Convert(Layout);

impl Convert {
    /// For a matrix of `rows` × `columns`. Any dense array can be one row.
    pub fn new(rows: usize, columns: usize) -> Self {
        Self(Layout::dense(rows, columns))
    }

    /// Sets the distances, in elements, from one row to the next. By default rows are adjacent.
    pub fn row_strides(self, x: usize, out: usize) -> Self {
        Self(Layout { strides: [Some(x), Some(out)], ..self.0 })
    }

    /// Queues the conversion.
    ///
    /// # Errors
    /// Those of [`Unary::run`](crate::Unary::run).
    pub fn run<'a, T: Float, U: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, U>>,
    ) -> Result<()> {
        let (x, out) = (x.into(), out.into());
        let problem = self.0.check(CHECKS, [Some(x.len()), None], out.len())?;
        if problem.shape.is_empty() {
            Ok(())
        } else if host::takes::<U>(stream, out.len()) {
            stream.compute(CHECKS.0, (x, out), move |(x, out)| {
                cpu::run(&problem, &Formula::IDENTITY, Some(x), None, out);
                Ok(())
            })
        } else if T::ELEMENT_TYPE == U::ELEMENT_TYPE {
            plan::run(stream, &problem, &Formula::IDENTITY, [Some(x.cast()?), None], out)
        } else {
            plan::convert(stream, &problem, x, out)
        }
    }
}
