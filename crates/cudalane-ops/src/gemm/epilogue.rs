//! What a product applies to C as it writes it.

use cudalane::{Error, ErrorKind, Result, View};

use super::OPERATION;
use super::problem::Problem;
use crate::{Activation, Float};

/// The rest of a layer, fused into a product: C = activation(α·op(A)·op(B) + β·C + bias +
/// residual).
///
/// Each part is optional. See [`Gemm::run_with`](crate::Gemm::run_with), and
/// [`Gemm::gated`](crate::Gemm::gated) for what the parts mean there.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "fused", alias = "addmm", alias = "linear")]
pub struct Epilogue<'a, T: Float> {
    pub(super) bias: Option<View<'a, T>>,
    pub(super) residual: Option<View<'a, T>>,
    pub(super) activation: Option<Activation>,
    pub(super) rms_norm: Option<(View<'a, T>, f32)>,
}

impl<T: Float> Default for Epilogue<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T: Float> Epilogue<'a, T> {
    /// An epilogue that changes nothing.
    pub fn new() -> Self {
        Self { bias: None, residual: None, activation: None, rms_norm: None }
    }

    /// Adds `bias`, which has an element for each column of op(B), to each row of each batch.
    pub fn bias(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.bias = Some(bias.into());
        self
    }

    /// Adds `residual`, which has the shape, the leading dimension and the batch stride of C. To
    /// add C itself, use [`beta`](crate::Gemm::beta).
    pub fn residual(mut self, residual: impl Into<View<'a, T>>) -> Self {
        self.residual = Some(residual.into());
        self
    }

    /// Applies `activation` last.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.activation = Some(activation);
        self
    }

    /// Replaces each row x of op(A) with x / √(mean(x²) + `epsilon`) · `weight` before the product.
    /// `weight` has exactly k elements, and A itself does not change.
    #[doc(alias = "RMSNorm", alias = "pre-norm")]
    pub fn rms_norm(mut self, weight: impl Into<View<'a, T>>, epsilon: f32) -> Self {
        self.rms_norm = Some((weight.into(), epsilon));
        self
    }

    pub(super) fn check(&self, problem: &Problem) -> Result<()> {
        let (columns, k, extent) = (problem.ungated().b.rows, problem.k, problem.c_extent());
        let message = match (self.bias, self.residual, self.rms_norm) {
            (Some(bias), ..) if bias.len() != columns => {
                let owner = if problem.is_gated() { "the gated op(B)" } else { "C" };
                format!("the bias has {} elements, but {owner} has {columns} columns", bias.len())
            }
            (_, Some(residual), _) if residual.len() < extent => format!(
                "the residual needs {extent} elements, as C does, and its buffer holds {}",
                residual.len()
            ),
            (.., Some((weight, _))) if weight.len() != k => {
                format!("the norm's weight has {} elements, but k is {k}", weight.len())
            }
            (.., Some((_, epsilon))) if !(0.0..f32::INFINITY).contains(&epsilon) => {
                format!("the norm's epsilon is {epsilon}, but has to be finite and not negative")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::InvalidInput, OPERATION, message))
    }
}
