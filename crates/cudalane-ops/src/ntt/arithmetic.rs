//! Montgomery arithmetic on the host, for the CPU body and for building tables.
//!
//! R is 2 to the number of bits in an element. The kernels use the same R and the same twiddles.

use std::fmt::Debug;

use bytemuck::Pod;

use super::wide::{self, Limbs};

/// How a field element is stored: `u32`, `u64`, or `[u64; 4]` with the least significant limb first.
///
/// This trait is sealed.
pub trait Element: Pod + Debug + Eq + Send + Sync + Arithmetic {}

impl Element for u32 {}
impl Element for u64 {}
impl Element for Limbs {}

/// An odd modulus and what reduction by it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modulus<E> {
    pub(super) p: E,
    /// -1/p mod 2^64, cut to the size of an element.
    pub(super) negated_inverse: E,
    /// R² mod p.
    r_squared: E,
}

/// The steps that differ between element sizes. Operands and results are below p.
pub trait Arithmetic: Pod + Debug + Eq + Send + Sync {
    /// A factor, in the form that `mul` is fastest with.
    type Twiddle: Pod + Send + Sync;
    /// The most bits that a modulus may have.
    const MODULUS_BITS: u32;

    fn to_limbs(self) -> Limbs;
    /// Drops the bits that do not fit.
    fn from_limbs(limbs: Limbs) -> Self;
    fn add(self, other: Self, modulus: &Modulus<Self>) -> Self;
    fn sub(self, other: Self, modulus: &Modulus<Self>) -> Self;
    /// The twiddle for w, where `self` is w·R.
    fn prepare(self, modulus: &Modulus<Self>) -> Self::Twiddle;
    /// `self`·w. So `self` keeps its form, whether plain or Montgomery.
    fn mul(self, w: &Self::Twiddle, modulus: &Modulus<Self>) -> Self;
    /// Reduces a Goldilocks input, which may be p or more.
    #[inline(always)]
    fn canonical(self, _: &Modulus<Self>) -> Self {
        self
    }
}

impl Arithmetic for u32 {
    type Twiddle = u32;
    const MODULUS_BITS: u32 = 31;

    fn to_limbs(self) -> Limbs {
        [self.into(), 0, 0, 0]
    }
    fn from_limbs(limbs: Limbs) -> Self {
        limbs[0] as u32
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
    fn prepare(self, _: &Modulus<u32>) -> u32 {
        self
    }
    #[inline(always)]
    fn mul(self, w: &u32, modulus: &Modulus<u32>) -> u32 {
        let high = |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32;
        let quotient = self.wrapping_mul(w.wrapping_mul(modulus.negated_inverse.wrapping_neg()));
        high(self, *w).sub(high(quotient, modulus.p), modulus)
    }
}

impl Arithmetic for u64 {
    type Twiddle = u64;
    const MODULUS_BITS: u32 = 64;

    fn to_limbs(self) -> Limbs {
        [self, 0, 0, 0]
    }
    fn from_limbs(limbs: Limbs) -> Self {
        limbs[0]
    }
    #[inline(always)]
    fn add(self, other: u64, modulus: &Modulus<u64>) -> u64 {
        self.sub(modulus.p.wrapping_sub(other), modulus)
    }
    #[inline(always)]
    fn sub(self, other: u64, modulus: &Modulus<u64>) -> u64 {
        let (difference, borrow) = self.overflowing_sub(other);
        difference.wrapping_add(std::hint::select_unpredictable(borrow, modulus.p, 0))
    }
    #[inline(always)]
    fn prepare(self, _: &Modulus<u64>) -> u64 {
        self
    }
    #[inline(always)]
    fn mul(self, w: &u64, modulus: &Modulus<u64>) -> u64 {
        let high = |a: u64, b: u64| ((u128::from(a) * u128::from(b)) >> 64) as u64;
        let quotient = self.wrapping_mul(w.wrapping_mul(modulus.negated_inverse.wrapping_neg()));
        high(self, *w).sub(high(quotient, modulus.p), modulus)
    }
    #[inline(always)]
    fn canonical(self, modulus: &Modulus<u64>) -> u64 {
        self.sub(modulus.p, modulus)
    }
}

/// The element with a small value.
pub(super) fn small<E: Element>(value: u64) -> E {
    E::from_limbs([value, 0, 0, 0])
}

/// Except where they say otherwise, these methods take and return Montgomery form.
impl<E: Element> Modulus<E> {
    /// `p` is odd, above 1, and has at most `E::MODULUS_BITS` bits.
    pub(super) fn new(p: E) -> Self {
        // Each of Newton's steps doubles the number of correct bits.
        let low = p.to_limbs()[0];
        let inverse =
            (0..6).fold(1u64, |x, _| x.wrapping_mul(2u64.wrapping_sub(low.wrapping_mul(x))));
        let mut modulus =
            Self { p, negated_inverse: small(inverse.wrapping_neg()), r_squared: small(1) };
        for _ in 0..2 * 8 * size_of::<E>() {
            modulus.r_squared = modulus.r_squared.add(modulus.r_squared, &modulus);
        }
        modulus
    }

    /// The Montgomery form of a plain value.
    pub(super) fn encode(&self, plain: E) -> E {
        self.product(plain, self.r_squared)
    }

    /// The plain value of a Montgomery form.
    pub(super) fn decode(&self, x: E) -> E {
        self.product(small(1), x)
    }

    pub(super) fn one(&self) -> E {
        self.encode(small(1))
    }

    pub(super) fn product(&self, a: E, b: E) -> E {
        a.mul(&b.prepare(self), self)
    }

    pub(super) fn power(&self, base: E, exponent: Limbs) -> E {
        let base = base.prepare(self);
        (0..wide::bit_length(exponent)).rev().fold(self.one(), |x, bit| {
            let square = self.product(x, x);
            if wide::shift_right(exponent, bit)[0] & 1 == 1 {
                square.mul(&base, self)
            } else {
                square
            }
        })
    }

    pub(super) fn inverse(&self, x: E) -> E {
        let minus_two = E::zeroed().sub(small(2), self);
        self.power(x, minus_two.to_limbs())
    }

    /// x, x², x⁴ and so on.
    pub(super) fn squares(&self, x: E) -> impl Iterator<Item = E> {
        std::iter::successors(Some(x), |&x| Some(self.product(x, x)))
    }
}
