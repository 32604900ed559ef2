//! Low-degree extension.

use cudalane::{Result, Stream, View, ViewMut};

use super::layout::{Batch, Order};
use super::plan::{Direction, Plan};
use super::task::MAX_LOG_FACTOR;
use super::{invalid, log_of};
use crate::field::{Element, Field};

/// What the input of an extension holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Basis {
    /// The polynomial's n coefficients.
    #[default]
    Coefficients,
    /// Its values at the n-th roots of unity, with no shift.
    Evaluations,
}

/// A plan that evaluates polynomials of n coefficients at N = n·factor points, on one device.
///
/// Point k is s·ω^k, where ω = g^((p − 1)/N) and the shift s is g by default. As with
/// [`Ntt`](super::Ntt), clones and the `with_` methods share the plan's tables.
///
/// ```
/// use cudalane::Device;
/// use cudalane_ops::ntt::{Field, Lde};
///
/// let stream = Device::auto()?.stream()?;
/// let lde = Lde::new(&stream, &Field::new(17u32, 3)?, 2, 2)?;
/// let mut values = stream.zeros(4)?;
/// // 1 + x, at 3, 5, 14 and 12.
/// lde.extend(&stream, &stream.upload(&[1, 1])?, &mut values)?;
/// assert_eq!(stream.download(&values)?, [4, 6, 15, 13]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until a plan is run"]
pub struct Lde<E: Element> {
    plan: Plan<E>,
    log_factor: u32,
    input: Basis,
}

impl<E: Element> Lde<E> {
    /// Plans one extension of `len` coefficients by `factor`, in natural order.
    ///
    /// This loads the kernels and uploads the tables, so call it outside a graph's capture.
    ///
    /// # Errors
    /// If `len` or `factor` is not a power of two, `factor` is past 2^32, or their product is past
    /// the field's two-adicity or 2^36.
    pub fn new(stream: &Stream, field: &Field<E>, len: usize, factor: usize) -> Result<Self> {
        let (log_len, log_factor) = (log_of("length", len)?, log_of("factor", factor)?);
        let plan = Plan::new(stream, field, log_len + log_factor)?;
        if log_factor > MAX_LOG_FACTOR {
            return Err(invalid(format!(
                "a factor of 2^{log_factor} is past the limit of 2^{MAX_LOG_FACTOR}"
            )));
        }
        Self { plan, log_factor, input: Basis::Coefficients }.with_shift(field.generator())
    }

    /// This plan with another order of input and output.
    pub fn with_order(&self, order: Order) -> Self {
        Self { plan: self.plan.changed(|plan| plan.order = order), ..*self }
    }

    /// This plan for several polynomials at once. Input and output are batched alike.
    pub fn with_batch(&self, batch: Batch) -> Self {
        Self { plan: self.plan.changed(|plan| plan.batch = batch), ..*self }
    }

    /// This plan with another shift, which is a plain integer whatever the form of the data.
    ///
    /// # Errors
    /// If `shift` is zero or not below p.
    pub fn with_shift(&self, shift: E) -> Result<Self> {
        Ok(Self { plan: self.plan.on_coset(shift, self.plan.log_len())?, ..*self })
    }

    /// This plan for another kind of input. Evaluations take scratch as large as the input.
    pub fn with_input(&self, input: Basis) -> Self {
        Self { input, ..self.clone() }
    }

    /// Writes each polynomial's values at all N points.
    ///
    /// # Errors
    /// If a buffer's length does not suit the batch, or the stream is on another device.
    pub fn extend<'a, 'b>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, E>>,
        output: impl Into<ViewMut<'b, E>>,
    ) -> Result<()> {
        self.evaluate(&self.plan, stream, input.into(), output.into())
    }

    /// Writes each polynomial's values at the n points `coset`, `coset` + factor, `coset` + 2·factor
    /// and so on.
    ///
    /// From evaluations, each call finds the coefficients again. To do many cosets, invert once.
    ///
    /// # Errors
    /// If `coset` is not below the factor, or as [`extend`](Self::extend).
    pub fn extend_coset<'a, 'b>(
        &self,
        stream: &Stream,
        coset: usize,
        input: impl Into<View<'a, E>>,
        output: impl Into<ViewMut<'b, E>>,
    ) -> Result<()> {
        let (field, factor) = (&self.plan.field, 1 << self.log_factor);
        if coset >= factor {
            return Err(invalid(format!("there is no coset {coset} with a factor of {factor}")));
        }
        let offset = field.pow(field.root_of_unity(1 << self.plan.log_len())?, coset as u64);
        let plan =
            self.plan.on_coset(field.mul(self.plan.shift(), offset), self.log_input_len())?;
        self.evaluate(&plan, stream, input.into(), output.into())
    }

    fn log_input_len(&self) -> u32 {
        self.plan.log_len() - self.log_factor
    }

    /// Evaluates the polynomials at the points of `plan`.
    fn evaluate(
        &self,
        plan: &Plan<E>,
        stream: &Stream,
        input: View<'_, E>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        let log_factor = plan.log_len() - self.log_input_len();
        if self.input == Basis::Coefficients {
            return plan.run(stream, Direction::Forward, log_factor, Some(input), output);
        }
        plan.check_len("input", input.len(), self.log_input_len())?;
        plan.check_len("output", output.len(), plan.log_len())?;
        // The coefficients take the order in which the forward transform need not reorder.
        let output_reversed = plan.order.output_reversed();
        let mut interpolate = plan.on_coset(E::small(1), self.log_input_len())?;
        interpolate.order = Order::new(plan.order.input_reversed(), !output_reversed);
        let evaluate =
            plan.changed(|plan| plan.order = Order::new(!output_reversed, output_reversed));

        // SAFETY: the inverse transform writes every coefficient before any is read.
        let mut coefficients = unsafe { stream.uninit(input.len())? };
        interpolate.run(stream, Direction::Inverse, 0, Some(input), coefficients.view_mut())?;
        evaluate.run(stream, Direction::Forward, log_factor, Some(coefficients.view()), output)
    }
}
