//! A layer's parameters, and the forms in which a prepared layer keeps them.

use cudalane::{Buffer, DeviceKind, Result, Stream, View};

use super::cpu;
use super::kernels::{half, prepare};
use super::problem::{Bank, OPERATION, invalid};
use crate::Float;
use crate::float::{ElementType, ViaF32};

/// Batch normalisation for inference: γ·(x − mean) / √(variance + ε) + β.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BatchNorm<'a, T: Float> {
    arrays: [View<'a, T>; 4],
    epsilon: f32,
}

impl<'a, T: Float> BatchNorm<'a, T> {
    /// Each array has one element for each output channel.
    pub fn new(
        gamma: impl Into<View<'a, T>>,
        beta: impl Into<View<'a, T>>,
        mean: impl Into<View<'a, T>>,
        variance: impl Into<View<'a, T>>,
    ) -> Self {
        Self { arrays: [gamma.into(), beta.into(), mean.into(), variance.into()], epsilon: 1e-5 }
    }

    /// Sets ε, which is 1e-5 by default. It has to be finite and not negative.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.epsilon = epsilon;
        self
    }
}

/// The parameters of one layer, for [`Conv::prepare`](super::Conv::prepare).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ConvWeights<'a, T: Float> {
    pub(super) filters: View<'a, T>,
    bias: Option<View<'a, T>>,
    norm: Option<BatchNorm<'a, T>>,
}

impl<'a, T: Float> ConvWeights<'a, T> {
    /// OIHW filters, with no bias and no batch norm.
    pub fn new(filters: impl Into<View<'a, T>>) -> Self {
        Self { filters: filters.into(), bias: None, norm: None }
    }

    /// Adds a bias, with one element for each output channel.
    pub fn bias(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.bias = Some(bias.into());
        self
    }

    /// Adds a batch norm, which follows the bias.
    pub fn norm(mut self, norm: BatchNorm<'a, T>) -> Self {
        self.norm = Some(norm);
        self
    }

    /// Checks the bias and the norm, and queues their folding into a pair for each channel.
    pub(super) fn fold(&self, stream: &Stream, channels: usize) -> Result<Buffer<f32>> {
        let checked = |name: &str, array: Option<View<'a, T>>| match array {
            Some(array) if array.len() != channels => Err(invalid(format!(
                "{name} has {} elements, but there are {channels} output channels",
                array.len()
            ))),
            _ => array.map(|array| Wide::new(stream, array)).transpose(),
        };
        let of_norm = |name, index: usize| checked(name, self.norm.map(|norm| norm.arrays[index]));
        let bias = checked("the bias", self.bias)?;
        let (gamma, beta) = (of_norm("gamma", 0)?, of_norm("beta", 1)?);
        let (mean, variance) = (of_norm("the mean", 2)?, of_norm("the variance", 3)?);
        let epsilon = self.norm.map_or(0.0, |norm| norm.epsilon);
        if !(epsilon.is_finite() && epsilon >= 0.0) {
            return Err(invalid(format!(
                "epsilon has to be finite and not negative, not {epsilon}"
            )));
        }

        let [bias, gamma, beta, mean, variance] =
            [&bias, &gamma, &beta, &mean, &variance].map(|array| array.as_ref().map(Wide::view));
        let mut affine = stream.zeros(2 * channels)?;
        if stream.device().kind() == DeviceKind::Cpu {
            let norm: Vec<_> = [gamma, beta, mean, variance].into_iter().flatten().collect();
            stream.compute(OPERATION, (bias, norm, &mut affine), move |(bias, norm, affine)| {
                cpu::fold(bias, norm.try_into().ok(), epsilon, affine);
                Ok(())
            })?;
        } else {
            let arrays = [bias, gamma, beta, mean, variance];
            // SAFETY: each array that is there has an element for each channel, and `affine` two.
            unsafe { prepare::fold(stream, arrays, epsilon, &mut affine)? };
        }
        Ok(affine)
    }
}

/// An array of parameters in f32, which holds every 16-bit value exactly.
pub(super) enum Wide<'a> {
    Given(View<'a, f32>),
    Made(Buffer<f32>),
}

impl<'a> Wide<'a> {
    pub fn new<T: Float>(stream: &Stream, array: View<'a, T>) -> Result<Self> {
        Ok(match (T::ELEMENT_TYPE, stream.device().kind()) {
            (ElementType::F32, _) => Self::Given(array.cast()?),
            (ElementType::Bf16 | ElementType::F16, DeviceKind::Cpu) => {
                let mut wide = stream.zeros(array.len())?;
                stream.compute(OPERATION, (array, &mut wide), |(array, wide)| {
                    T::widen_slice(array, wide);
                    Ok(())
                })?;
                Self::Made(wide)
            }
            (element @ (ElementType::Bf16 | ElementType::F16), _) => {
                Self::Made(half::filters::widen(stream, array.cast()?, element)?)
            }
        })
    }

    fn view(&self) -> View<'_, f32> {
        match self {
            Self::Given(view) => *view,
            Self::Made(buffer) => buffer.view(),
        }
    }
}

/// Queues a layer's own copy of the OIHW `filters` that `bank` describes. NHWC has them transposed.
pub(super) fn arrange(stream: &Stream, bank: Bank, wide: Wide) -> Result<Buffer<f32>> {
    let filters = wide.view();
    if !bank.channels_last || filters.is_empty() {
        if let Wide::Made(own) = wide {
            return Ok(own);
        }
        // SAFETY: the copy writes all of it.
        let mut copy = unsafe { stream.uninit(filters.len())? };
        stream.copy(filters, &mut copy)?;
        Ok(copy)
    } else if stream.device().kind() == DeviceKind::Cpu {
        let mut transposed = stream.zeros(filters.len())?;
        stream.compute(OPERATION, (filters, &mut transposed), move |(filters, transposed)| {
            cpu::transpose(&bank, filters, transposed);
            Ok(())
        })?;
        Ok(transposed)
    } else {
        prepare::transpose(stream, &bank, filters)
    }
}
