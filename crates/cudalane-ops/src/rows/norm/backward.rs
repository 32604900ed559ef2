//! The backward pass, on each device.
//!
//! With x̂ = (x − μ)·r, where r is the row's scale, and g = dy·weight, the gradient of x is
//! r·(g − mean(g) − x̂·mean(g·x̂)). RMSNorm has no mean(g). The weight's is the sum of dy·x̂ over the
//! rows, and the bias's is that of dy.

use cudalane::{Grid, Result, Stream, Value, View, ViewMut};
use rayon::prelude::*;

use super::{CHECKS, Norm, NormTerms, check_columns};
use crate::Float;
use crate::float::{ElementType, ViaF32};
use crate::jit::{self, Unit};
use crate::rows::gradient::{self, Layout};
use crate::rows::{host, sources, team};

/// A slab has this many rows, unless there would then be more than the most slabs.
const SLAB_ROWS: usize = 16;
const MOST_SLABS: usize = 1 << 16;
/// The columns of one task of the CPU's.
const STRIP: usize = 64;

pub(super) fn unit(variant: (ElementType, usize)) -> Unit {
    let unit = |family| Unit::new(family, "rows-norm-backward", sources!["backward.cu"]);
    gradient::variant(team::unit(false, unit), variant)
}

/// The gradient of a norm's output, and the gradients that [`Norm::backward`] is to write. Each has
/// the layout of its array.
#[derive(Debug)]
#[must_use]
pub struct NormGradients<'a, T: Float> {
    d_out: View<'a, T>,
    x: Option<ViewMut<'a, T>>,
    weight: Option<ViewMut<'a, T>>,
    bias: Option<ViewMut<'a, T>>,
}

impl<'a, T: Float> NormGradients<'a, T> {
    /// No gradient is wanted yet.
    pub fn new(d_out: impl Into<View<'a, T>>) -> Self {
        Self { d_out: d_out.into(), x: None, weight: None, bias: None }
    }

    /// Writes the gradient of x.
    pub fn x(self, d_x: impl Into<ViewMut<'a, T>>) -> Self {
        Self { x: Some(d_x.into()), ..self }
    }

    /// Writes the gradient of the weight.
    #[doc(alias = "dgamma")]
    pub fn weight(self, d_weight: impl Into<ViewMut<'a, T>>) -> Self {
        Self { weight: Some(d_weight.into()), ..self }
    }

    /// Writes the gradient of the bias.
    #[doc(alias = "dbeta")]
    pub fn bias(self, d_bias: impl Into<ViewMut<'a, T>>) -> Self {
        Self { bias: Some(d_bias.into()), ..self }
    }
}

impl Norm {
    /// Queues the gradients of x, the weight and the bias. The `terms` are the forward pass's. If
    /// that had a residual, `x` is the sum that it stored, and the terms leave the residual out.
    ///
    /// ```
    /// use cudalane_ops::{Norm, NormGradients, NormTerms};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// let (x, d_out) = (stream.upload(&[2.0f32, -2.0])?, stream.upload(&[4.0, 0.0])?);
    /// let (mut d_x, mut d_weight) = (stream.zeros(2)?, stream.zeros(2)?);
    /// let gradients = NormGradients::new(&d_out).x(&mut d_x).weight(&mut d_weight);
    /// Norm::rms(1, 2).epsilon(0.0).backward(&stream, &x, NormTerms::new(), gradients)?;
    /// assert_eq!(stream.download(&d_x)?, [1.0, 1.0]);
    /// assert_eq!(stream.download(&d_weight)?, [4.0, 0.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`run_with`](Self::run_with), where each gradient is held to its array's rule, and it
    /// is the rows of x's that may not overlap.
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if the terms have a residual.
    #[doc(alias = "gradient", alias = "vjp")]
    pub fn backward<'a, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'a, T>>,
        terms: NormTerms<'a, T>,
        gradients: NormGradients<'a, T>,
    ) -> Result<()> {
        let (x, Self { shape, is_centred, epsilon, strides, .. }) = (x.into(), *self);
        let NormGradients { d_out, x: d_x, weight: d_weight, bias: d_bias } = gradients;
        self.check_epsilon()?;
        CHECKS.require(terms.residual.is_none(), || {
            "a backward pass takes the stored sum as x, and no residual".into()
        })?;
        terms.check(shape, None)?;
        let len = |gradient: &Option<ViewMut<T>>| gradient.as_ref().map(ViewMut::len);
        check_columns("gradient of the weight", len(&d_weight), shape)?;
        check_columns("gradient of the bias", len(&d_bias), shape)?;
        CHECKS.input("x", shape, strides[0], x.len())?;
        let layout = Layout::check(CHECKS, shape, strides, (len(&d_x), d_out.len()))?;
        if shape.is_empty() {
            let mut sums = [d_weight, d_bias].into_iter().flatten();
            return sums.try_for_each(|sum| stream.fill(sum, T::zeroed()));
        }

        let has_sums = d_weight.is_some() || d_bias.is_some();
        let mut statistics = has_sums.then(|| stream.zeros::<[f32; 2]>(shape.rows)).transpose()?;
        let read = (x, terms.weight, d_out);
        if host::takes::<T>(stream, shape.rows.saturating_mul(shape.columns).min(1 << 56)) {
            let operands = (read, d_x, statistics.as_mut(), (d_weight, d_bias));
            return stream.compute(CHECKS.0, operands, move |(read, d_x, statistics, sums)| {
                let host = Host { layout, is_centred, epsilon, x: read.0, d_out: read.2 };
                d_x.into_iter().for_each(|d_x| host.of_x(read.1, d_x));
                if let Some(statistics) = statistics {
                    host.of_terms(statistics, sums.0, sums.1);
                }
                Ok(())
            });
        }

        let views = [Some(x), terms.weight, Some(d_out), d_x.as_ref().map(ViewMut::view)];
        let (width, layout) =
            layout.in_chunks::<T>(&views.map(|it| it.map_or(0, |it| it.address())));
        let unit = unit((T::ELEMENT_TYPE, width));
        let load = |entry| jit::load(stream.device(), &unit, entry);
        let slab_rows = SLAB_ROWS.max(shape.rows.div_ceil(MOST_SLABS));
        let slabs = shape.rows.div_ceil(slab_rows);
        let totals = Layout { rows: shape.columns, chunks: slabs, ..layout }.teams();
        // SAFETY: the layout stays within its buffers, whose rows are whole aligned chunks. Each
        // workspace has an element for each that its kernels use, and norm_slabs writes all of its.
        unsafe {
            let arguments = (
                x,
                terms.weight,
                d_out,
                d_x,
                statistics.as_mut(),
                Value(layout),
                epsilon,
                is_centred,
            );
            stream.launch(&load("norm_backward")?, layout.teams(), arguments)?;
            let Some(statistics) = statistics else { return Ok(()) };
            let mut partials = stream.uninit::<[f32; 2]>(slabs * shape.columns)?;
            let arguments = (x, d_out, &statistics, &mut partials, Value(layout), slab_rows);
            stream.launch(&load("norm_slabs")?, Grid::cover(slabs * layout.chunks), arguments)?;
            let arguments = (&partials, d_weight, d_bias, shape.columns, slabs);
            stream.launch(&load("norm_totals")?, totals, arguments)
        }
    }
}

struct Host<'a, T> {
    layout: Layout,
    is_centred: bool,
    epsilon: f32,
    x: &'a [T],
    d_out: &'a [T],
}

impl<T: Float> Host<'_, T> {
    /// The mean and the scale of a row.
    fn statistics(&self, scratch: &mut Vec<f32>, row: usize) -> [f32; 2] {
        let values = host::widened(self.layout.of_x(self.x, row), scratch);
        super::cpu::statistics(values, self.is_centred, self.epsilon)
    }

    fn of_x(&self, weight: Option<&[T]>, d_x: &mut [T]) {
        let Self { layout, .. } = *self;
        let rows = host::rows_mut(d_x, layout.shape(), layout.x_stride);
        host::for_each(rows, layout.chunks, |scratch, row, d_x| {
            let [mean, scale] = self.statistics(scratch, row);
            let slopes = layout.of_out(self.d_out, row).iter().enumerate();
            let slopes =
                slopes.map(|(at, dy)| dy.widen() * weight.map_or(1.0, |it| it[at].widen()));
            let pairs = slopes.zip(scratch.iter().map(|x| (x - mean) * scale));
            let mean_of = |term: fn((f32, f32)) -> f32| {
                (pairs.clone().map(|pair| f64::from(term(pair))).sum::<f64>()
                    / layout.chunks as f64) as f32
            };
            let shift = if self.is_centred { mean_of(|(slope, _)| slope) } else { 0.0 };
            let tilt = mean_of(|(slope, normal)| slope * normal);
            for (d_x, (slope, normal)) in d_x.iter_mut().zip(pairs) {
                *d_x = T::narrow(scale * (slope - shift - normal * tilt));
            }
        });
    }

    fn of_terms(
        &self,
        statistics: &mut [[f32; 2]],
        d_weight: Option<&mut [T]>,
        d_bias: Option<&mut [T]>,
    ) {
        host::for_each(statistics.par_iter_mut(), self.layout.chunks, |scratch, row, own| {
            *own = self.statistics(scratch, row);
        });
        for (gradient, is_weight) in [(d_weight, true), (d_bias, false)] {
            let strips = gradient.unwrap_or_default().par_chunks_mut(STRIP);
            host::for_each(strips, STRIP * statistics.len(), |_, strip, gradient| {
                let mut sums = [0.0; STRIP];
                for (row, [mean, scale]) in statistics.iter().enumerate() {
                    let x = &self.layout.of_x(self.x, row)[strip * STRIP..];
                    let slopes = &self.layout.of_out(self.d_out, row)[strip * STRIP..];
                    for ((sum, x), slope) in sums.iter_mut().zip(x).zip(slopes) {
                        let factor = if is_weight { (x.widen() - mean) * scale } else { 1.0 };
                        *sum += f64::from(slope.widen() * factor);
                    }
                }
                gradient.iter_mut().zip(sums).for_each(|(to, sum)| *to = T::narrow(sum as f32));
            });
        }
    }
}
