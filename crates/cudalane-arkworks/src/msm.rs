//! Multi-scalar multiplication over arkworks' slices.

use std::slice;

use ark_ff::BigInt;
use cudalane::{Buffer, Result, Stream, View};
use cudalane_ops::field::Form;
use cudalane_ops::msm::{Check, PreparedBases, Scalar};

use crate::Curve;
use crate::layout::{limbs, limbs_mut, on_curve};

/// Σ scalars\[i\]·bases\[i\], as `VariableBaseMSM::msm` gives. The input need not fit on the device.
///
/// # Errors
/// If the lengths differ, or the device fails.
pub fn msm<G: Curve>(stream: &Stream, bases: &[G], scalars: &[G::ScalarField]) -> Result<G::Group> {
    once(stream, bases, limbs(scalars), Form::Montgomery)
}

/// [`msm`] for scalars that are plain integers.
///
/// # Errors
/// If the lengths differ, or the device fails.
pub fn msm_bigint<G: Curve>(
    stream: &Stream,
    bases: &[G],
    scalars: &[BigInt<4>],
) -> Result<G::Group> {
    once(stream, bases, limbs(scalars), Form::Plain)
}

fn once<G: Curve>(
    stream: &Stream,
    bases: &[G],
    scalars: &[Scalar],
    form: Form,
) -> Result<G::Group> {
    let mut sum = stream.zeros(1)?;
    on_curve::<G>(form).run_from_host(stream, limbs(bases), scalars, &mut sum)?;
    Pending::<G>(sum).wait(stream)
}

/// Checks that every point is infinity or passes `check`.
///
/// # Errors
/// [`InvalidInput`](cudalane::ErrorKind::InvalidInput), with the index of the first bad point.
pub fn check<G: Curve>(stream: &Stream, points: &[G], check: Check) -> Result<()> {
    on_curve::<G>(Form::Plain).check_from_host(stream, limbs(points), check)
}

/// Bases that stay on a device for many sums, such as a KZG commitment key.
#[derive(Debug)]
pub struct Bases<G: Curve> {
    stream: Stream,
    prepared: PreparedBases<G::Twin>,
}

impl<G: Curve> Bases<G> {
    /// Uploads `bases`.
    ///
    /// # Errors
    /// If the device has no room for them.
    pub fn new(stream: &Stream, bases: &[G]) -> Result<Self> {
        Self::with_budget(stream, bases, 0)
    }

    /// [`new`](Self::new), with up to `budget` bytes of their multiples, which make sums faster.
    ///
    /// # Errors
    /// As `new`.
    pub fn with_budget(stream: &Stream, bases: &[G], budget: usize) -> Result<Self> {
        let prepared =
            on_curve::<G>(Form::Plain).prepare(stream, &stream.upload(limbs(bases))?, budget)?;
        Ok(Self { stream: stream.clone(), prepared })
    }

    /// The number of bases.
    pub fn len(&self) -> usize {
        self.prepared.len()
    }

    /// Whether there are no bases.
    pub fn is_empty(&self) -> bool {
        self.prepared.is_empty()
    }

    /// Σ scalars\[i\]·bases\[i\], over as many of the first bases as there are scalars.
    ///
    /// # Errors
    /// If there are more scalars than bases, or the device fails.
    pub fn msm(&self, scalars: &[G::ScalarField]) -> Result<G::Group> {
        self.queue(self.stream.upload(limbs(scalars))?.view())?.wait(&self.stream)
    }

    /// Starts a sum of scalars in Montgomery form.
    pub(crate) fn queue(&self, scalars: View<'_, Scalar>) -> Result<Pending<G>> {
        let mut sum = self.stream.zeros(1)?;
        on_curve::<G>(Form::Montgomery).run_prepared(
            &self.stream,
            &self.prepared,
            scalars,
            &mut sum,
        )?;
        Ok(Pending(sum))
    }
}

/// A sum that is still on the device.
pub(crate) struct Pending<G: Curve>(Buffer<G::Limbs>);

impl<G: Curve> Pending<G> {
    pub fn wait(self, stream: &Stream) -> Result<G::Group> {
        let mut sum = G::zero();
        stream.download_into(&self.0, limbs_mut(slice::from_mut(&mut sum)))?;
        Ok(sum.into_group())
    }
}
