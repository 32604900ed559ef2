//! Seeded sampling of tokens.

mod cpu;
mod plan;
mod weight;

use std::f64::consts::LOG2_E;

use cudalane::{Result, Stream, View, ViewMut};

pub(crate) use self::plan::units;
use super::host;
use super::shape::{Checks, Shape};
use crate::plan::Target;
use crate::{Argmax, Float, Kernels};

const CHECKS: Checks = Checks("sample");

/// Draws a token from softmax(logits / temperature) of each row, after top-k and then top-p.
///
/// A row's token depends only on the options, its logits, its seed and its counter. It is the same
/// on every device and at every place in a batch. Seeds and counters are read from the device, so a
/// replayed graph draws afresh when they change: a token's position makes a good counter.
///
/// Equal logits are kept or dropped together. A row with a NaN or +∞, or with nothing but −∞, gives
/// its [`Argmax`].
///
/// ```
/// use cudalane_ops::Sample;
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let logits = stream.upload(&[0.0f32, 5.0, 1.0, 4.0])?;
/// let (seeds, counters) = (stream.upload(&[42u64])?, stream.upload(&[0u32])?);
/// let mut token = stream.zeros(1)?;
/// let sample = Sample::new(1, 4).temperature(0.8).top_k(2);
/// sample.run(&stream, &logits, &seeds, &counters, &mut token)?;
/// assert!(matches!(stream.download(&token)?[..], [1 | 3]));
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "multinomial", alias = "categorical", alias = "sampler", alias = "Philox")]
pub struct Sample {
    shape: Shape,
    stride: Option<usize>,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    kernels: Kernels,
}

/// A checked call that is not empty.
#[derive(Clone, Copy)]
struct Problem {
    shape: Shape,
    stride: usize,
    /// log₂e over the temperature. It is finite and positive.
    rate: f32,
    /// Less than the number of columns. 0 keeps all.
    top_k: usize,
    top_p: f64,
}

impl Sample {
    /// A draw from each row. There are fewer than 2³¹ `rows` and 2³² `columns`.
    pub fn new(rows: usize, columns: usize) -> Self {
        let shape = Shape { rows, columns };
        Self { shape, stride: None, temperature: 1.0, top_k: 0, top_p: 1.0, kernels: Kernels::Auto }
    }

    /// Sets the temperature, which is finite and not negative. The default is 1, and 0 gives the
    /// [`Argmax`].
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Keeps the tokens that fewer than `k` others exceed. The default, 0, keeps all.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Of what top-k keeps, keeps the likeliest tokens until their share reaches `p`, which is from
    /// 0 to 1. The likeliest is always kept, and the default, 1, keeps all.
    #[doc(alias = "nucleus")]
    pub fn top_p(self, p: f32) -> Self {
        Self { top_p: p, ..self }
    }

    /// Sets the distance, in elements, from one row to the next. By default rows are adjacent, and
    /// 0 makes every draw from one row.
    pub fn row_stride(self, stride: usize) -> Self {
        Self { stride: Some(stride), ..self }
    }

    /// Forces a family of GPU kernels, as [`Norm::kernels`](crate::Norm::kernels) does.
    pub fn kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// Queues the draws. Each row has one element of `seeds`, of `counters` and of `tokens`.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if a buffer is too short, or a size or
    /// an option is out of range.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if the logits do not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'a, T>>,
        seeds: impl Into<View<'a, u64>>,
        counters: impl Into<View<'a, u32>>,
        tokens: impl Into<ViewMut<'a, u32>>,
    ) -> Result<()> {
        let operands = (logits.into(), seeds.into(), counters.into(), tokens.into());
        let (logits, seeds, counters, tokens) = &operands;
        let Self { shape, temperature, top_k, top_p, .. } = *self;
        CHECKS.require((0.0..f32::INFINITY).contains(&temperature), || {
            format!("the temperature is {temperature}; it must be finite and not negative")
        })?;
        CHECKS.require((0.0..=1.0).contains(&top_p), || {
            format!("top-p is {top_p}; it must be from 0 to 1")
        })?;
        CHECKS.at_most("the number of rows", shape.rows, i32::MAX as usize)?;
        CHECKS.at_most("the number of columns", shape.columns, u32::MAX as usize)?;
        let stride = CHECKS.input("the matrix of logits", shape, self.stride, logits.len())?;
        CHECKS.each_row("seeds", seeds.len(), shape.rows)?;
        CHECKS.each_row("counters", counters.len(), shape.rows)?;
        CHECKS.each_row("tokens", tokens.len(), shape.rows)?;
        if temperature == 0.0 || shape.is_empty() {
            let argmax = Argmax::new(shape.rows, shape.columns).row_stride(stride);
            return argmax.run(stream, operands.0, operands.3);
        }
        let rate = ((LOG2_E / f64::from(temperature)) as f32).min(f32::MAX);
        let top_k = if top_k < shape.columns { top_k } else { 0 };
        let problem = Problem { shape, stride, rate, top_k, top_p: top_p.into() };
        if host::takes::<T>(stream, logits.len()) || host::takes::<u64>(stream, seeds.len()) {
            return stream.compute(CHECKS.0, operands, move |(logits, seeds, counters, tokens)| {
                cpu::run(&problem, logits, seeds, counters, tokens);
                Ok(())
            });
        }
        let target = Target::new(CHECKS.0, stream.device(), T::ELEMENT_TYPE, self.kernels)?;
        plan::run(stream, &problem, &target, operands)
    }
}
