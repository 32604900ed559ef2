//! Operations on vectors of field elements.

mod cpu;
mod cuda;
mod problem;

pub(crate) use cuda::units;
use cudalane::{Result, Stream, View, ViewMut};

use self::problem::Problem;
use super::FiniteField;

/// How data on the device stands for an element x.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Form {
    /// As x itself. Plonky3 stores Goldilocks so.
    #[default]
    #[doc(alias = "canonical")]
    Plain,
    /// As x·R mod p, where R is 2^32 for a `u32`, 2^64 for a `u64` and 2^256 for a `[u64; 4]`.
    /// Plonky3 stores the 31-bit fields and their extensions so, and arkworks every field.
    Montgomery,
}

/// An operation on two vectors, element by element. `Pointwise` in `rns.cu` has the same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pointwise {
    Add,
    Sub,
    Mul,
}

/// Arithmetic on vectors over one field, on any device.
///
/// Every buffer of a call, input or output, is in the one [`Form`]. Values given on the host are
/// plain whatever that form is. Inputs must be below p, except in Goldilocks; otherwise the results
/// that depend on them are unspecified.
///
/// # Errors
/// Each method fails if its buffers' lengths differ, or a value given on the host is not below p.
///
/// ```
/// use cudalane_ops::field::{Field, Vectors};
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let vectors = Vectors::new(&Field::new(17u32, 3)?);
/// let mut x = stream.upload(&[1, 2, 0, 4])?;
/// vectors.invert_in_place(&stream, &mut x)?;
/// assert_eq!(stream.download(&x)?, [1, 9, 0, 13]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until an operation is run"]
pub struct Vectors<F: FiniteField>(Problem<F>);

/// Defines an operation on two vectors, and its form in place.
macro_rules! pointwise {
    ($element:ty, $operation:ident, $name:ident, $in_place:ident, $doc:literal) => {
        #[doc = $doc]
        pub fn $name<'a, 'b, 'c>(
            &self,
            stream: &Stream,
            a: impl Into<View<'a, $element>>,
            b: impl Into<View<'b, $element>>,
            output: impl Into<ViewMut<'c, $element>>,
        ) -> Result<()> {
            let operation = $crate::field::Pointwise::$operation;
            self.0.pointwise(stream, operation, Some(a.into()), b.into(), output.into())
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), "), replacing `a`.")]
        pub fn $in_place<'a, 'b>(
            &self,
            stream: &Stream,
            a: impl Into<ViewMut<'a, $element>>,
            b: impl Into<View<'b, $element>>,
        ) -> Result<()> {
            let operation = $crate::field::Pointwise::$operation;
            self.0.pointwise(stream, operation, None, b.into(), a.into())
        }
    };
}
pub(crate) use pointwise;

impl<F: FiniteField> Vectors<F> {
    /// For plain data. This does no work on a device.
    pub fn new(field: &F) -> Self {
        Self(Problem { field: *field, form: Form::Plain })
    }

    /// The same for data in another form.
    pub fn with_form(&self, form: Form) -> Self {
        Self(Problem { form, ..self.0 })
    }

    pointwise!(F::Element, Add, add, add_in_place, r"output\[i\] = a\[i\] + b\[i\].");
    pointwise!(F::Element, Sub, sub, sub_in_place, r"output\[i\] = a\[i\] − b\[i\].");
    pointwise!(F::Element, Mul, mul, mul_in_place, r"output\[i\] = a\[i\]·b\[i\].");

    /// output\[i\] = input\[i\]·`factor`.
    pub fn scale<'a, 'b>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, F::Element>>,
        factor: F::Element,
        output: impl Into<ViewMut<'b, F::Element>>,
    ) -> Result<()> {
        self.0.scale(stream, Some(input.into()), factor, output.into())
    }

    /// [`scale`](Self::scale), replacing its input.
    pub fn scale_in_place<'a>(
        &self,
        stream: &Stream,
        data: impl Into<ViewMut<'a, F::Element>>,
        factor: F::Element,
    ) -> Result<()> {
        self.0.scale(stream, None, factor, data.into())
    }

    /// output\[i\] = `first`·`ratio`^i, where 0^0 is 1.
    pub fn powers<'a>(
        &self,
        stream: &Stream,
        first: F::Element,
        ratio: F::Element,
        output: impl Into<ViewMut<'a, F::Element>>,
    ) -> Result<()> {
        self.0.powers(stream, first, ratio, output.into())
    }

    /// output\[i\] = 1/input\[i\]. Zero gives zero, and leaves the other results alone.
    #[doc(alias = "batch_inverse", alias = "batch_inversion")]
    pub fn invert<'a, 'b>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, F::Element>>,
        output: impl Into<ViewMut<'b, F::Element>>,
    ) -> Result<()> {
        self.0.invert(stream, Some(input.into()), output.into())
    }

    /// [`invert`](Self::invert), replacing its input.
    pub fn invert_in_place<'a>(
        &self,
        stream: &Stream,
        data: impl Into<ViewMut<'a, F::Element>>,
    ) -> Result<()> {
        self.0.invert(stream, None, data.into())
    }

    /// output\[i\] = input\[0\]·input\[1\]·…·input\[i\].
    #[doc(alias = "scan", alias = "grand product", alias = "cumprod")]
    pub fn prefix_product<'a, 'b>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, F::Element>>,
        output: impl Into<ViewMut<'b, F::Element>>,
    ) -> Result<()> {
        self.0.prefix_product(stream, Some(input.into()), output.into())
    }

    /// [`prefix_product`](Self::prefix_product), replacing its input.
    pub fn prefix_product_in_place<'a>(
        &self,
        stream: &Stream,
        data: impl Into<ViewMut<'a, F::Element>>,
    ) -> Result<()> {
        self.0.prefix_product(stream, None, data.into())
    }

    /// output\[i\] = Σ coefficients\[j\]·points\[i\]^j. There may be any number of coefficients.
    #[doc(alias = "horner")]
    pub fn evaluate<'a, 'b, 'c>(
        &self,
        stream: &Stream,
        coefficients: impl Into<View<'a, F::Element>>,
        points: impl Into<View<'b, F::Element>>,
        output: impl Into<ViewMut<'c, F::Element>>,
    ) -> Result<()> {
        self.0.evaluate(stream, coefficients.into(), points.into(), output.into())
    }
}
