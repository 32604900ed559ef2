//! RMSNorm and LayerNorm.

mod backward;
mod cpu;
mod plan;

use cudalane::{Result, Stream, View, ViewMut};

pub use self::backward::NormGradients;
pub(crate) use self::plan::units;
use super::host;
use super::shape::{Checks, Shape};
use crate::plan::Target;
use crate::{Float, Kernels};

const CHECKS: Checks = Checks("norm");

/// Normalises each row: out = (x − μ) / √(mean((x − μ)²) + ε) · weight + bias.
///
/// μ is the row's mean in LayerNorm, and zero in RMSNorm. Arithmetic is in f32, and the result is
/// rounded once.
///
/// ```
/// use cudalane_ops::Norm;
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let (x, weight) = (stream.upload(&[2.0f32, -2.0])?, stream.upload(&[1.0, 10.0])?);
/// let mut out = stream.zeros(2)?;
/// Norm::rms(1, 2).epsilon(0.0).run(&stream, &x, &weight, &mut out)?;
/// assert_eq!(stream.download(&out)?, [1.0, -10.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "RMSNorm", alias = "LayerNorm", alias = "rms_norm", alias = "layer_norm")]
pub struct Norm {
    shape: Shape,
    is_centred: bool,
    epsilon: f32,
    strides: [Option<usize>; 2],
    kernels: Kernels,
}

/// What [`Norm::run_with`] applies. Each is optional.
#[derive(Debug)]
#[must_use]
pub struct NormTerms<'a, T: Float> {
    weight: Option<View<'a, T>>,
    bias: Option<View<'a, T>>,
    residual: Option<ViewMut<'a, T>>,
}

/// A checked call that is not empty.
#[derive(Clone, Copy)]
struct Problem {
    shape: Shape,
    x_stride: usize,
    /// The residual's too.
    out_stride: usize,
    epsilon: f32,
    is_centred: bool,
}

impl Norm {
    /// RMSNorm of each of `rows`.
    pub fn rms(rows: usize, columns: usize) -> Self {
        let shape = Shape { rows, columns };
        Self { shape, is_centred: false, epsilon: 1e-5, strides: [None; 2], kernels: Kernels::Auto }
    }

    /// LayerNorm of each of `rows`.
    pub fn layer(rows: usize, columns: usize) -> Self {
        Self { is_centred: true, ..Self::rms(rows, columns) }
    }

    /// Sets ε, which is finite and not negative. The default is 10⁻⁵.
    #[doc(alias = "eps")]
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the distances, in elements, from one row to the next. By default rows are adjacent.
    pub fn row_strides(self, x: usize, out: usize) -> Self {
        Self { strides: [Some(x), Some(out)], ..self }
    }

    /// Forces a family of GPU kernels. Only Hopper's differs: it spreads a long row over a cluster.
    pub fn kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// Queues the norm with a `weight` for each column, and no bias.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a matrix is too short, the rows of
    /// `out` overlap, the weight does not have one element a column, or ε is out of range.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if a matrix does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        weight: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run_with(stream, x, NormTerms::new().weight(weight), out)
    }

    /// Like [`run`](Self::run), with any of a weight, a bias and a residual.
    ///
    /// ```
    /// use cudalane_ops::{Norm, NormTerms};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let (x, mut residual) = (stream.upload(&[1.0f32, 2.0])?, stream.upload(&[0.0, 3.0])?);
    /// let mut out = stream.zeros(2)?;
    /// let terms = NormTerms::new().residual(&mut residual);
    /// Norm::layer(1, 2).epsilon(0.0).run_with(&stream, &x, terms, &mut out)?;
    /// assert_eq!(stream.download(&residual)?, [1.0, 5.0]);
    /// assert_eq!(stream.download(&out)?, [-1.0, 1.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `run`, where the bias is held to the weight's rule and the residual to `out`'s.
    pub fn run_with<'a, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        terms: NormTerms<'a, T>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (x, out) = (x.into(), out.into());
        let Self { shape, is_centred, epsilon, strides: [x_stride, out_stride], .. } = *self;
        self.check_epsilon()?;
        terms.check(shape, out_stride)?;
        let x_stride = CHECKS.input("x", shape, x_stride, x.len())?;
        let out_stride = CHECKS.output("the output", shape, out_stride, out.len())?;
        if shape.is_empty() {
            return Ok(());
        }
        let problem = Problem { shape, x_stride, out_stride, epsilon, is_centred };
        if host::takes::<T>(stream, out.len()) {
            let operands = (x, (terms.weight, terms.bias), terms.residual, out);
            return stream.compute(CHECKS.0, operands, move |(x, affine, residual, out)| {
                cpu::run(&problem, x, affine, residual, out);
                Ok(())
            });
        }
        let target = Target::new(CHECKS.0, stream.device(), T::ELEMENT_TYPE, self.kernels)?;
        plan::run(stream, &problem, &target, x, terms, out)
    }

    fn check_epsilon(&self) -> Result<()> {
        CHECKS.require((0.0..f32::INFINITY).contains(&self.epsilon), || {
            format!("epsilon is {}; it must be finite and not negative", self.epsilon)
        })
    }
}

/// Checks that an array, if there is one, has an element for each column.
fn check_columns(name: &str, len: Option<usize>, Shape { columns, .. }: Shape) -> Result<()> {
    let len = len.unwrap_or(columns);
    CHECKS.require(len == columns, || {
        format!("the {name} has {len} elements, but there are {columns} columns")
    })
}

impl<'a, T: Float> NormTerms<'a, T> {
    /// No weight, bias or residual.
    pub fn new() -> Self {
        Self { weight: None, bias: None, residual: None }
    }

    /// Multiplies each column by its weight.
    #[doc(alias = "gamma")]
    pub fn weight(self, weight: impl Into<View<'a, T>>) -> Self {
        Self { weight: Some(weight.into()), ..self }
    }

    /// Adds its bias to each column, after the weight.
    #[doc(alias = "beta")]
    pub fn bias(self, bias: impl Into<View<'a, T>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Adds x to `residual`, which has the output's layout, and normalises that sum as it is stored.
    #[doc(alias = "fused_add_rms_norm", alias = "skip")]
    pub fn residual(self, residual: impl Into<ViewMut<'a, T>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    fn check(&self, shape: Shape, stride: Option<usize>) -> Result<()> {
        for (name, term) in [("weight", self.weight), ("bias", self.bias)] {
            check_columns(name, term.map(|term| term.len()), shape)?;
        }
        match &self.residual {
            Some(residual) => CHECKS.input("the residual", shape, stride, residual.len()).map(drop),
            None => Ok(()),
        }
    }
}

impl<T: Float> Default for NormTerms<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}
