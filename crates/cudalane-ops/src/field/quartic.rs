//! The quartic extensions of BabyBear and KoalaBear.

use std::array::from_fn;

use super::finite::Algebra;
use super::{Field, FiniteField, Residue};

/// The field of polynomials modulo X⁴ − W over a 31-bit field, as Plonky3 defines it.
///
/// An element is its four coefficients, with the constant first. Every value that a `Quartic` takes
/// or returns is plain, not in Montgomery form.
///
/// ```
/// use cudalane_ops::field::Quartic;
///
/// let field = Quartic::baby_bear();
/// assert_eq!(field.pow([0, 1, 0, 0], 4), [11, 0, 0, 0]);
/// assert_eq!(field.mul([1, 2, 3, 4], field.inverse([1, 2, 3, 4])), [1, 0, 0, 0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "BinomialExtensionField", alias = "extension field")]
pub struct Quartic {
    base: Field<u32>,
    /// W, in Montgomery form.
    w: u32,
    family: &'static str,
}

impl Quartic {
    /// Over BabyBear, with W = 11.
    pub fn baby_bear() -> Self {
        Self::new(Field::baby_bear(), 11, "BabyBear4")
    }

    /// Over KoalaBear, with W = 3.
    pub fn koala_bear() -> Self {
        Self::new(Field::koala_bear(), 3, "KoalaBear4")
    }

    fn new(base: Field<u32>, w: u32, family: &'static str) -> Self {
        Self { base, w: base.modulus.encode(w), family }
    }

    /// The field of the coefficients.
    pub fn base(&self) -> Field<u32> {
        self.base
    }

    /// `a` + `b`.
    pub fn add(&self, a: [u32; 4], b: [u32; 4]) -> [u32; 4] {
        from_fn(|i| self.base.add(a[i], b[i]))
    }

    /// `a` − `b`.
    pub fn sub(&self, a: [u32; 4], b: [u32; 4]) -> [u32; 4] {
        from_fn(|i| self.base.sub(a[i], b[i]))
    }

    /// `a`·`b`.
    pub fn mul(&self, a: [u32; 4], b: [u32; 4]) -> [u32; 4] {
        self.product(a, self.encode(b))
    }

    /// `base` to the power `exponent`.
    pub fn pow(&self, base: [u32; 4], exponent: u64) -> [u32; 4] {
        self.decode(self.power(self.encode(base), exponent))
    }

    /// 1/`x`. Zero gives zero.
    pub fn inverse(&self, x: [u32; 4]) -> [u32; 4] {
        self.decode(self.reciprocal(self.encode(x)))
    }
}

impl FiniteField for Quartic {
    type Element = [u32; 4];
}

impl Algebra<[u32; 4]> for Quartic {
    type Base = u32;

    fn prime_field(&self) -> &Field<u32> {
        &self.base
    }
    fn family(&self) -> &'static str {
        self.family
    }
    #[inline(always)]
    fn product(&self, a: [u32; 4], b: [u32; 4]) -> [u32; 4] {
        self.base.modulus.binomial_product(a, b, self.w)
    }
    /// x(X)·x(−X) is even, and times its own conjugate it lies in the base field.
    fn reciprocal(&self, x: [u32; 4]) -> [u32; 4] {
        let modulus = &self.base.modulus;
        let minus = |x| 0.sub(x, modulus);
        let mirrored = [x[0], minus(x[1]), x[2], minus(x[3])];
        let even = self.product(x, mirrored);
        let conjugate = [even[0], 0, minus(even[2]), 0];
        let scale = modulus.inverse(self.product(even, conjugate)[0]);
        self.product(mirrored, conjugate.map(|c| modulus.product(c, scale)))
    }
}
