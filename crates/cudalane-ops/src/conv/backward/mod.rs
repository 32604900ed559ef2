//! The backward pass: its arrays and their checks.
//!
//! Each gradient is made of the forward operations and the copies of `maps`, so it runs on every
//! device and family, and has their accuracy. `hopper` makes the filters' in f32 without a copy of the windows.

mod hopper;
mod maps;
mod passes;

use cudalane::{Result, Stream, View, ViewMut};

use self::passes::Pass;
use super::Conv;
use super::problem::{check_len, invalid};
use crate::Float;
use crate::jit::Unit;

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    maps::UNITS.iter().chain(&*hopper::UNITS)
}

/// The gradient of a convolution's output, and the gradients that [`Conv::backward`] is to write.
/// Each has the shape and the layout of its array.
#[derive(Debug)]
#[must_use]
pub struct ConvGradients<'a, T: Float> {
    d_output: View<'a, T>,
    input: Option<ViewMut<'a, T>>,
    filters: Option<ViewMut<'a, T>>,
    bias: Option<ViewMut<'a, T>>,
}

impl<'a, T: Float> ConvGradients<'a, T> {
    /// No gradient is wanted yet.
    pub fn new(d_output: impl Into<View<'a, T>>) -> Self {
        Self { d_output: d_output.into(), input: None, filters: None, bias: None }
    }

    /// Writes the gradient of the input.
    #[doc(alias = "dgrad", alias = "conv_transpose2d", alias = "BackwardData")]
    pub fn input(self, d_input: impl Into<ViewMut<'a, T>>) -> Self {
        Self { input: Some(d_input.into()), ..self }
    }

    /// Writes the gradient of the filters.
    #[doc(alias = "wgrad", alias = "BackwardFilter")]
    pub fn filters(self, d_filters: impl Into<ViewMut<'a, T>>) -> Self {
        Self { filters: Some(d_filters.into()), ..self }
    }

    /// Writes the gradient of the bias.
    pub fn bias(self, d_bias: impl Into<ViewMut<'a, T>>) -> Self {
        Self { bias: Some(d_bias.into()), ..self }
    }
}

impl Conv {
    /// Queues the gradients of X ⋆ W + bias, for an `input` of this `shape`.
    ///
    /// The results repeat bit for bit. The workspace comes from the stream's pool. It is under 1 GiB
    /// beside a few copies of the filters, unless the windows of one image take more.
    ///
    /// ```
    /// use cudalane_ops::{Conv, ConvGradients};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let (x, w) = (stream.upload(&[1.0f32, 4.0, 2.0])?, stream.upload(&[-1.0, 1.0])?);
    /// let (d_y, mut d_x, mut d_w) = (stream.upload(&[1.0, 10.0])?, stream.zeros(3)?, stream.zeros(2)?);
    /// let gradients = ConvGradients::new(&d_y).input(&mut d_x).filters(&mut d_w);
    /// Conv::new([1, 1, 1, 2]).backward(&stream, [1, 1, 1, 3], &x, &w, gradients)?;
    /// assert_eq!(stream.download(&d_x)?, [-1.0, -9.0, 10.0]);
    /// assert_eq!(stream.download(&d_w)?, [41.0, 24.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`output_shape`](Self::output_shape), and
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a buffer is not exactly as long as its
    /// shape needs, or the layer has a [`relu`](Self::relu). Take the gradient through that first,
    /// with [`Unary::backward`](crate::Unary::backward) on the layer's output.
    #[doc(alias = "gradient", alias = "vjp", alias = "convolution_backward")]
    pub fn backward<'a, T: Float>(
        &self,
        stream: &Stream,
        shape: [usize; 4],
        input: impl Into<View<'a, T>>,
        filters: impl Into<View<'a, T>>,
        gradients: ConvGradients<'a, T>,
    ) -> Result<()> {
        if self.relu {
            let message = "a layer with a ReLU has no backward pass; take the gradient through it \
                           with `Unary::backward`, and use the layer without it";
            return Err(invalid(message.into()));
        }
        let (problem, input, filters) = (self.problem(shape)?, input.into(), filters.into());
        let ConvGradients { d_output, input: d_input, filters: d_filters, bias: d_bias } =
            gradients;
        check_len("input", input.len(), shape)?;
        check_len("filter bank", filters.len(), self.filters)?;
        check_len("gradient of the output", d_output.len(), problem.output())?;
        let mut wanted = [d_input, d_filters, d_bias];
        let shapes = [
            ("gradient of the input", shape),
            ("gradient of the filters", self.filters),
            ("gradient of the bias", [1, self.filters[0], 1, 1]),
        ];
        for (gradient, (name, shape)) in wanted.iter().zip(shapes) {
            gradient.iter().try_for_each(|gradient| check_len(name, gradient.len(), shape))?;
        }

        // Without terms, a sum is zero.
        let is_zero =
            [d_output.is_empty(), d_output.is_empty() || input.is_empty(), d_output.is_empty()];
        for (gradient, is_zero) in wanted.iter_mut().zip(is_zero) {
            if let Some(zeros) = gradient.take_if(|gradient| is_zero || gradient.is_empty()) {
                stream.fill(zeros, T::zeroed())?;
            }
        }
        let pass = Pass { stream, problem, kernels: self.kernels, d_output };
        let [d_input, d_filters, d_bias] = wanted;
        d_filters.map_or(Ok(()), |d_filters| pass.of_filters(input, d_filters))?;
        d_bias.map_or(Ok(()), |d_bias| pass.of_bias(d_bias))?;
        d_input.map_or(Ok(()), |d_input| pass.of_input(filters, d_input))
    }
}
