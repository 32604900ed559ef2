//! Montgomery arithmetic on the host, modulo an odd number of any size.
//!
//! R is 2 to the number of bits in a residue. The kernels use the same R.

use std::array::from_fn;
use std::fmt::Debug;
use std::hint::select_unpredictable;

use super::limbs::{Sum, add_limbs, sub_limbs};

/// An odd modulus and what reduction by it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modulus<E> {
    pub(crate) p: E,
    /// -1/p mod 2^64, cut to the size of a residue.
    pub(crate) negated_inverse: E,
    /// R² mod p.
    pub(crate) r_squared: E,
}

/// How a residue is stored: `u32`, `u64`, or any number of 64-bit limbs.
///
/// Operands and results are below p.
pub trait Residue: Copy + Debug + Eq + Send + Sync + 'static {
    /// The most bits that a modulus may have.
    const MODULUS_BITS: u32;

    /// Drops the bits that do not fit.
    fn small(value: u64) -> Self;
    /// Zero past the last limb.
    fn limb(self, index: usize) -> u64;
    fn add(self, other: Self, modulus: &Modulus<Self>) -> Self;
    fn sub(self, other: Self, modulus: &Modulus<Self>) -> Self;
    /// `self`·`other`/R. One of the two may be p or more.
    fn montgomery_product(self, other: Self, modulus: &Modulus<Self>) -> Self;
}

impl Residue for u32 {
    const MODULUS_BITS: u32 = 31;

    fn small(value: u64) -> u32 {
        value as u32
    }
    fn limb(self, index: usize) -> u64 {
        u64::from(self).limb(index)
    }
    #[inline(always)]
    fn add(self, other: u32, modulus: &Modulus<u32>) -> u32 {
        let sum = self.wrapping_add(other);
        sum.min(sum.wrapping_sub(modulus.p))
    }
    #[inline(always)]
    fn sub(self, other: u32, modulus: &Modulus<u32>) -> u32 {
        let difference = self.wrapping_sub(other);
        difference.min(difference.wrapping_add(modulus.p))
    }
    #[inline(always)]
    fn montgomery_product(self, other: u32, modulus: &Modulus<u32>) -> u32 {
        let high = |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32;
        let inverse = modulus.negated_inverse.wrapping_neg();
        let quotient = self.wrapping_mul(other.wrapping_mul(inverse));
        high(self, other).sub(high(quotient, modulus.p), modulus)
    }
}

impl Residue for u64 {
    const MODULUS_BITS: u32 = 64;

    fn small(value: u64) -> u64 {
        value
    }
    fn limb(self, index: usize) -> u64 {
        [self].limb(index)
    }
    #[inline(always)]
    fn add(self, other: u64, modulus: &Modulus<u64>) -> u64 {
        self.sub(modulus.p.wrapping_sub(other), modulus)
    }
    #[inline(always)]
    fn sub(self, other: u64, modulus: &Modulus<u64>) -> u64 {
        let (difference, borrow) = self.overflowing_sub(other);
        difference.wrapping_add(select_unpredictable(borrow, modulus.p, 0))
    }
    #[inline(always)]
    fn montgomery_product(self, other: u64, modulus: &Modulus<u64>) -> u64 {
        let high = |a: u64, b: u64| ((u128::from(a) * u128::from(b)) >> 64) as u64;
        let inverse = modulus.negated_inverse.wrapping_neg();
        let quotient = self.wrapping_mul(other.wrapping_mul(inverse));
        high(self, other).sub(high(quotient, modulus.p), modulus)
    }
}

impl<const N: usize> Residue for [u64; N] {
    const MODULUS_BITS: u32 = 64 * N as u32;

    fn small(value: u64) -> Self {
        from_fn(|i| if i == 0 { value } else { 0 })
    }
    fn limb(self, index: usize) -> u64 {
        self.get(index).copied().unwrap_or(0)
    }
    #[inline(always)]
    fn add(self, other: Self, modulus: &Modulus<Self>) -> Self {
        let (low, carry) = add_limbs(self, other);
        let mut sum = Sum { low, high: carry.into() };
        sum.subtract(modulus.p);
        sum.low
    }
    #[inline(always)]
    fn sub(self, other: Self, modulus: &Modulus<Self>) -> Self {
        let (difference, borrow) = sub_limbs(self, other);
        add_limbs(difference, from_fn(|i| select_unpredictable(borrow, modulus.p[i], 0))).0
    }
    /// Coarsely integrated operand scanning (CIOS).
    #[inline(always)]
    fn montgomery_product(self, other: Self, modulus: &Modulus<Self>) -> Self {
        let mut sum = Sum::new([0; N]);
        for limb in self {
            sum.add_product(limb, &other);
            sum.reduce_limb(&modulus.p, modulus.negated_inverse[0]);
        }
        sum.subtract(modulus.p);
        sum.low
    }
}

/// Except where they say otherwise, these methods take and return Montgomery form.
impl<E: Residue> Modulus<E> {
    /// `p` is odd, above 1, and has at most `E::MODULUS_BITS` bits.
    pub(crate) fn new(p: E) -> Self {
        // Each of Newton's steps doubles the number of correct bits.
        let step = |x: u64, _| x.wrapping_mul(2u64.wrapping_sub(p.limb(0).wrapping_mul(x)));
        let negated_inverse = E::small((0..6).fold(1, step).wrapping_neg());
        let mut modulus = Self { p, negated_inverse, r_squared: E::small(1) };
        for _ in 0..2 * 8 * size_of::<E>() {
            modulus.r_squared = modulus.r_squared.add(modulus.r_squared, &modulus);
        }
        modulus
    }

    /// The Montgomery form of a plain value, which may be p or more.
    #[inline(always)]
    pub(crate) fn encode(&self, plain: E) -> E {
        self.product(plain, self.r_squared)
    }

    /// The plain value of a Montgomery form.
    #[inline(always)]
    pub(crate) fn decode(&self, x: E) -> E {
        self.product(E::small(1), x)
    }

    pub(crate) fn one(&self) -> E {
        self.encode(E::small(1))
    }

    #[inline(always)]
    pub(crate) fn product(&self, a: E, b: E) -> E {
        a.montgomery_product(b, self)
    }

    /// The exponent is a plain integer.
    pub(crate) fn power(&self, base: E, exponent: impl Residue) -> E {
        square_and_multiply(base, exponent, self.one(), |a, b| self.product(a, b))
    }

    /// For a prime modulus. Zero gives zero.
    pub(crate) fn inverse(&self, x: E) -> E {
        self.power(x, self.inverting_exponent())
    }

    /// p − 2, as a plain integer.
    pub(crate) fn inverting_exponent(&self) -> E {
        E::small(0).sub(E::small(2), self)
    }

    /// The product of two polynomials modulo X^`N` − `w`. If `a` is plain, so is the product.
    #[inline(always)]
    pub(crate) fn binomial_product<const N: usize>(&self, a: [E; N], b: [E; N], w: E) -> [E; N] {
        let wrapped = b.map(|x| self.product(x, w));
        let term =
            |k: usize, i| self.product(a[i], if i <= k { b[k - i] } else { wrapped[k + N - i] });
        from_fn(|k| (1..N).fold(term(k, 0), |sum, i| sum.add(term(k, i), self)))
    }

    /// x, x², x⁴ and so on.
    pub(crate) fn squares(&self, x: E) -> impl Iterator<Item = E> {
        std::iter::successors(Some(x), |&x| Some(self.product(x, x)))
    }
}

/// `base` to the power `exponent`, in the monoid of `one` and `product`.
pub(super) fn square_and_multiply<T: Copy, X: Residue>(
    base: T,
    exponent: X,
    one: T,
    product: impl Fn(T, T) -> T,
) -> T {
    let bits = (0..8 * size_of::<X>()).rev().map(|bit| exponent.limb(bit / 64) >> (bit % 64) & 1);
    bits.skip_while(|&bit| bit == 0).fold(one, |x, bit| {
        let square = product(x, x);
        if bit == 1 { product(square, base) } else { square }
    })
}
