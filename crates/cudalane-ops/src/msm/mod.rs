//! Multi-scalar multiplication, Σ sᵢ·Pᵢ, on G1 and G2 of BN254 and BLS12-381.
//!
//! **Nothing here is constant-time.** The time of a call and the addresses that it reads depend on
//! the scalars.

mod check;
mod cpu;
mod cuda;
mod curves;
mod problem;
mod windows;

use std::marker::PhantomData;

use bytemuck::{bytes_of, cast_slice};
pub use check::Check;
pub(crate) use cuda::units;
use cudalane::{Buffer, Error, ErrorKind, Result, Stream, View, ViewMut};
pub use curves::{Bls12_381G1, Bls12_381G2, Bn254G1, Bn254G2, Curve};

use self::problem::{Bases, Problem};
use crate::field::Form;

/// A scalar, with the least significant limb first. One that is r or more counts modulo r.
pub type Scalar = [u64; 4];

/// Multi-scalar multiplication on one curve, on any device.
///
/// Results are affine, so every device gives the same bits. They are exact for any points on the
/// curve, including infinity, repeats and opposites. Other points give an unspecified result, but
/// never a hang or a stray access; [`check`](Self::check) finds them.
///
/// ```
/// use cudalane_ops::msm::{Bn254G1, Curve, Msm};
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let (msm, g) = (Msm::new(Bn254G1), Bn254G1::GENERATOR);
/// let bases = stream.upload(&[g, g])?;
/// let scalars = stream.upload(&[[2, 0, 0, 0], [3, 0, 0, 0]])?;
/// let (mut sum, mut five_g) = (stream.zeros(1)?, stream.zeros(1)?);
/// msm.run(&stream, &bases, &scalars, &mut sum)?;
///
/// msm.multiples(&stream, g, &stream.upload(&[[5, 0, 0, 0]])?, &mut five_g)?;
/// assert_eq!(stream.download(&sum)?, stream.download(&five_g)?);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until it is run"]
#[doc(alias = "Pippenger", alias = "multiexp")]
pub struct Msm<C: Curve>(Problem, PhantomData<C>);

/// Bases that are kept on a device, with multiples of them. [`Msm::prepare`] makes them.
#[derive(Debug)]
pub struct PreparedBases<C: Curve> {
    /// `copies` points for each base, in Montgomery form.
    table: Buffer<C::Point>,
    copies: usize,
}

impl<C: Curve> PreparedBases<C> {
    /// The number of bases.
    pub fn len(&self) -> usize {
        self.table.len() / self.copies
    }

    /// Whether there are no bases.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// The device memory that this holds.
    pub fn bytes(&self) -> usize {
        self.table.len() * size_of::<C::Point>()
    }
}

impl<C: Curve> Msm<C> {
    /// For plain points and scalars. This does no work on a device.
    pub fn new(_curve: C) -> Self {
        Self(Problem::new(C::group()), PhantomData)
    }

    /// The same for bases and results in another form. Montgomery's R is 2^256 for BN254's
    /// coordinates and 2^384 for BLS12-381's, as in arkworks.
    pub fn with_point_form(&self, point_form: Form) -> Self {
        Self(Problem { point_form, ..self.0 }, PhantomData)
    }

    /// The same for scalars in another form.
    pub fn with_scalar_form(&self, scalar_form: Form) -> Self {
        Self(Problem { scalar_form, ..self.0 }, PhantomData)
    }

    /// The same with about this many bytes of scratch memory at most, and not a quarter of the
    /// device's. A sum that needs more, or more than is free, is worked through in pieces of at
    /// least 1,024 bases.
    pub fn with_scratch_limit(&self, bytes: usize) -> Self {
        Self(Problem { scratch_limit: Some(bytes), ..self.0 }, PhantomData)
    }

    /// output\[v\] = Σ scalars\[v·n + i\]·bases\[i\], where n is the number of bases.
    ///
    /// So there is a vector of scalars for each point of `output`. With no bases, each is infinity.
    ///
    /// # Errors
    /// Unless there are n scalars for each output.
    pub fn run<'a, 'b, 'c>(
        &self,
        stream: &Stream,
        bases: impl Into<View<'a, C::Point>>,
        scalars: impl Into<View<'b, Scalar>>,
        output: impl Into<ViewMut<'c, C::Point>>,
    ) -> Result<()> {
        let bases = self.0.bases(bases.into().cast()?);
        self.0.sum(stream, bases, scalars.into(), output.into().cast()?, false)
    }

    /// [`run`](Self::run) on input in host memory, which need not fit on the device.
    ///
    /// It is uploaded a piece at a time, so this waits as [`Stream::upload`] does.
    ///
    /// # Errors
    /// Unless there are as many scalars as bases for each output.
    pub fn run_from_host<'a>(
        &self,
        stream: &Stream,
        bases: &[C::Point],
        scalars: &[Scalar],
        output: impl Into<ViewMut<'a, C::Point>>,
    ) -> Result<()> {
        self.0.sum_from_host(stream, cast_slice(bases), scalars, output.into().cast()?)
    }

    /// Keeps a copy of `bases`, and up to `budget` bytes of their multiples, which make
    /// [`run_prepared`](Self::run_prepared) faster.
    ///
    /// No more is used than helps: at most 15 multiples of each base, and none on the CPU.
    pub fn prepare<'a>(
        &self,
        stream: &Stream,
        bases: impl Into<View<'a, C::Point>>,
        budget: usize,
    ) -> Result<PreparedBases<C>> {
        let (table, copies) = self.0.prepare(stream, bases.into().cast()?, budget)?;
        Ok(PreparedBases { table: table.cast()?, copies })
    }

    /// [`run`](Self::run) on prepared bases. Vectors that are shorter use only the first of them.
    ///
    /// # Errors
    /// Unless `scalars` is a vector for each output, with at most a scalar for each base.
    pub fn run_prepared<'a, 'b>(
        &self,
        stream: &Stream,
        bases: &PreparedBases<C>,
        scalars: impl Into<View<'a, Scalar>>,
        output: impl Into<ViewMut<'b, C::Point>>,
    ) -> Result<()> {
        let (scalars, output) = (scalars.into(), output.into());
        let len = scalars.len().checked_div(output.len()).unwrap_or(0).min(bases.len());
        let points = bases.table.slice(..len * bases.copies)?.cast()?;
        let bases = Bases { points, len, copies: bases.copies, form: Form::Montgomery };
        self.0.sum(stream, bases, scalars, output.cast()?, false)
    }

    /// output\[i\] = scalars\[i\]·`base`. As every value given on the host, `base` is plain.
    ///
    /// # Errors
    /// If the lengths differ, or `base` is not on the curve.
    #[doc(alias = "fixed base")]
    pub fn multiples<'a, 'b>(
        &self,
        stream: &Stream,
        base: C::Point,
        scalars: impl Into<View<'a, Scalar>>,
        output: impl Into<ViewMut<'b, C::Point>>,
    ) -> Result<()> {
        self.0.multiples(stream, cast_slice(bytes_of(&base)), scalars.into(), output.into().cast()?)
    }

    /// Checks that every base is infinity or passes `check`. **This waits for the answer.**
    ///
    /// A dry run finds nothing wrong.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput), with the index of the first bad base and its fault.
    pub fn check<'a>(
        &self,
        stream: &Stream,
        bases: impl Into<View<'a, C::Point>>,
        check: Check,
    ) -> Result<()> {
        check::on_device(&self.0, stream, bases.into().cast()?, check, 0)
    }

    /// [`check`](Self::check) on bases in host memory, which need not fit on the device.
    ///
    /// # Errors
    /// As `check`.
    pub fn check_from_host(&self, stream: &Stream, bases: &[C::Point], check: Check) -> Result<()> {
        check::from_host(&self.0, stream, cast_slice(bases), check)
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, "msm", message)
}
