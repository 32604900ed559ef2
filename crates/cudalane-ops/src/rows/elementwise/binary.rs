//! Arithmetic on two matrices, and gated activations.

use cudalane::{Result, Stream, View, ViewMut};

use super::function::Operator;
use super::problem::{Formula, Layout};
use super::{Function, queue};
use crate::Float;

/// out = function(a) ∘ b, for each element, where ∘ is one of six operators.
///
/// With a function, the product is a gated activation. This is SwiGLU, on rows that hold the gate
/// and then the value:
///
/// ```
/// use cudalane_ops::{Binary, Function};
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let (x, mut out) = (stream.upload(&[0.0f32, 5.0, 100.0, 2.0])?, stream.zeros(2)?);
/// let swiglu = Binary::mul(2, 1).function(Function::Silu).row_strides(2, 2, 1);
/// swiglu.run(&stream, &x, x.slice(1..)?, &mut out)?;
/// assert_eq!(stream.download(&out)?, [0.0, 200.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "elementwise", alias = "pointwise", alias = "SwiGLU", alias = "GeGLU", alias = "GLU")]
pub struct Binary {
    layout: Layout,
    formula: Formula,
    broadcasts: bool,
}

impl Binary {
    /// a + b, for matrices of `rows` × `columns`. Any dense array can be one row.
    pub fn add(rows: usize, columns: usize) -> Self {
        Self::new(Operator::Add, rows, columns)
    }

    /// a − b.
    pub fn sub(rows: usize, columns: usize) -> Self {
        Self::new(Operator::Subtract, rows, columns)
    }

    /// a · b.
    pub fn mul(rows: usize, columns: usize) -> Self {
        Self::new(Operator::Multiply, rows, columns)
    }

    /// a / b.
    pub fn div(rows: usize, columns: usize) -> Self {
        Self::new(Operator::Divide, rows, columns)
    }

    /// The larger of a and b, or NaN if either is.
    #[doc(alias = "maximum")]
    pub fn max(rows: usize, columns: usize) -> Self {
        Self::new(Operator::Max, rows, columns)
    }

    /// The smaller of a and b, or NaN if either is.
    #[doc(alias = "minimum")]
    pub fn min(rows: usize, columns: usize) -> Self {
        Self::new(Operator::Min, rows, columns)
    }

    fn new(operator: Operator, rows: usize, columns: usize) -> Self {
        let formula = Formula { operator, ..Formula::IDENTITY };
        Self { layout: Layout::dense(rows, columns), formula, broadcasts: false }
    }

    /// Applies `function`, or an [`Activation`](crate::Activation), to a before the operator.
    #[doc(alias = "activation", alias = "gated", alias = "silu_and_mul")]
    pub fn function(mut self, function: impl Into<Function>) -> Self {
        self.formula.function = Some(function.into());
        self
    }

    /// Whether b is a single row that serves every row of a, as a row stride of zero also makes it.
    #[doc(alias = "bias")]
    pub fn broadcast(self, broadcast: bool) -> Self {
        Self { broadcasts: broadcast, ..self }
    }

    /// Sets the distances, in elements, from one row to the next. By default rows are adjacent.
    pub fn row_strides(mut self, a: usize, b: usize, out: usize) -> Self {
        self.layout = Layout { strides: [Some(a), Some(out)], b_stride: Some(b), ..self.layout };
        self
    }

    /// Queues the operation.
    ///
    /// # Errors
    /// Those of [`Unary::run`](crate::Unary::run).
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        queue(stream, (&self.layout(), self.formula), [Some(a.into()), Some(b.into())], out.into())
    }

    /// Like [`run`](Self::run), and overwrites `a`.
    ///
    /// # Errors
    /// Those of `run`, and [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if the row strides
    /// of a and of the output differ.
    pub fn run_in_place<'a, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<ViewMut<'a, T>>,
        b: impl Into<View<'a, T>>,
    ) -> Result<()> {
        queue(stream, (&self.layout(), self.formula), [None, Some(b.into())], a.into())
    }

    fn layout(&self) -> Layout {
        if self.broadcasts { Layout { b_stride: Some(0), ..self.layout } } else { self.layout }
    }
}
