//! The transform.

use cudalane::{Result, Stream, View, ViewMut};

use super::layout::{Batch, Order};
use super::log_of;
use super::plan::{Direction, Plan};
use crate::field::{Element, Field};

/// A plan for transforms of one length n, on one device.
///
/// The forward transform is X\[k\] = Σ x\[j\]·s^j·ω^(jk), where ω = g^((p − 1)/n) and s is the coset
/// shift. The inverse undoes it exactly.
///
/// A plan holds short tables of twiddles. Clones, and the plans that the `with_` methods return,
/// share those tables and cost no work on the device. Any of the device's streams can run them.
///
/// ```
/// use cudalane::Device;
/// use cudalane_ops::ntt::{Field, Ntt};
///
/// let stream = Device::auto()?.stream()?;
/// let ntt = Ntt::new(&stream, &Field::new(17u32, 3)?, 4)?;
/// let mut data = stream.upload(&[1, 2, 3, 4])?;
/// ntt.forward_in_place(&stream, &mut data)?;
/// assert_eq!(stream.download(&data)?, [10, 6, 15, 7]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until a plan is run"]
pub struct Ntt<E: Element>(Plan<E>);

impl<E: Element> Ntt<E> {
    /// Plans one transform of `len` elements, in natural order and with a shift of 1.
    ///
    /// This loads the kernels and uploads the tables, so call it outside a graph's capture.
    ///
    /// # Errors
    /// If `len` is not a power of two, or is past the field's two-adicity or 2^36.
    pub fn new(stream: &Stream, field: &Field<E>, len: usize) -> Result<Self> {
        Plan::new(stream, field, log_of("length", len)?).map(Self)
    }

    /// This plan with another order of input and output.
    pub fn with_order(&self, order: Order) -> Self {
        Self(self.0.changed(|plan| plan.order = order))
    }

    /// This plan for several transforms at once.
    pub fn with_batch(&self, batch: Batch) -> Self {
        Self(self.0.changed(|plan| plan.batch = batch))
    }

    /// This plan on the coset of `shift`, which is a plain integer whatever the form of the data.
    ///
    /// # Errors
    /// If `shift` is zero or not below p.
    pub fn with_shift(&self, shift: E) -> Result<Self> {
        self.0.on_coset(shift, self.0.log_len()).map(Self)
    }

    /// This plan with another bound on its scratch memory, which is 2 GiB by default.
    ///
    /// On a GPU, the orders `Nn` and `Rr` are fastest in place with scratch as large as the data.
    /// Where that is over `bytes`, or does not fit, they take none and make one more pass.
    pub fn with_scratch_limit(&self, bytes: usize) -> Self {
        Self(self.0.changed(|plan| plan.scratch_limit = bytes))
    }

    /// Evaluates the coefficients in `input` on the coset.
    ///
    /// # Errors
    /// If a buffer's length is not n times the batch, or the stream is on another device.
    pub fn forward<'a, 'b>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, E>>,
        output: impl Into<ViewMut<'b, E>>,
    ) -> Result<()> {
        self.0.run(stream, Direction::Forward, 0, Some(input.into()), output.into())
    }

    /// [`forward`](Self::forward), replacing its input.
    pub fn forward_in_place<'a>(
        &self,
        stream: &Stream,
        data: impl Into<ViewMut<'a, E>>,
    ) -> Result<()> {
        self.0.run(stream, Direction::Forward, 0, None, data.into())
    }

    /// Finds the coefficients whose evaluations on the coset are in `input`.
    ///
    /// # Errors
    /// As [`forward`](Self::forward).
    pub fn inverse<'a, 'b>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, E>>,
        output: impl Into<ViewMut<'b, E>>,
    ) -> Result<()> {
        self.0.run(stream, Direction::Inverse, 0, Some(input.into()), output.into())
    }

    /// [`inverse`](Self::inverse), replacing its input.
    pub fn inverse_in_place<'a>(
        &self,
        stream: &Stream,
        data: impl Into<ViewMut<'a, E>>,
    ) -> Result<()> {
        self.0.run(stream, Direction::Inverse, 0, None, data.into())
    }
}
