//! The sizes of element that are public, and their products with a factor that is used many times.

use bytemuck::Pod;

use super::limbs::{Limbs, Sum};
use super::{Modulus, Residue};

/// How a field element is stored: `u32`, `u64`, or `[u64; 4]` with the least significant limb first.
///
/// This trait is sealed.
pub trait Element: Pod + std::fmt::Debug + Eq + Send + Sync + Arithmetic {}

impl Element for u32 {}
impl Element for u64 {}
impl Element for Limbs {}

/// Operands and results are below p. The kernels use the same twiddles.
pub trait Arithmetic: Pod + Residue {
    /// A factor, in the form that `mul` is fastest with.
    type Twiddle: Pod + Send + Sync;

    fn to_limbs(self) -> Limbs {
        std::array::from_fn(|index| self.limb(index))
    }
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

    #[inline(always)]
    fn prepare(self, _: &Modulus<u32>) -> u32 {
        self
    }
    #[inline(always)]
    fn mul(self, w: &u32, modulus: &Modulus<u32>) -> u32 {
        modulus.product(self, *w)
    }
}

impl Arithmetic for u64 {
    type Twiddle = u64;

    #[inline(always)]
    fn prepare(self, _: &Modulus<u64>) -> u64 {
        self
    }
    #[inline(always)]
    fn mul(self, w: &u64, modulus: &Modulus<u64>) -> u64 {
        modulus.product(self, *w)
    }
    #[inline(always)]
    fn canonical(self, modulus: &Modulus<u64>) -> u64 {
        self.sub(modulus.p, modulus)
    }
}

/// A twiddle holds w·2^128 and w·2^256. The halves of the other operand multiply one each, so their
/// sum is only 128 bits too long, and half a Montgomery reduction finishes it.
impl Arithmetic for Limbs {
    type Twiddle = [Limbs; 2];

    #[inline(always)]
    fn prepare(self, modulus: &Modulus<Self>) -> [Limbs; 2] {
        let mut sum = Sum::new(self);
        sum.reduce_limb(&modulus.p, modulus.negated_inverse[0]);
        sum.reduce_limb(&modulus.p, modulus.negated_inverse[0]);
        [sum.low, self]
    }
    #[inline(always)]
    fn mul(self, [for_low, for_high]: &[Limbs; 2], modulus: &Modulus<Self>) -> Self {
        let mut sum = Sum::new([0; 4]);
        for i in 0..2 {
            sum.add_product(self[i], for_low);
            sum.add_product(self[2 + i], for_high);
            sum.reduce_limb(&modulus.p, modulus.negated_inverse[0]);
        }
        // The sum is now below 3p.
        sum.subtract(modulus.p);
        sum.subtract(modulus.p);
        sum.low
    }
}
