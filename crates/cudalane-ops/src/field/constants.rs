//! The modulus as the kernels receive it. `kernels/fields.cuh` declares the same struct.

use bytemuck::{Pod, Zeroable};

use super::limbs::{Limbs, checked_multiple};
use super::prime::GOLDILOCKS;
use super::{Element, Modulus};
use crate::jit::{Twin, twin};

/// A 256-bit product leaves the multiplier below this many times p.
const PRODUCT_BOUND: u64 = 3;
/// No unreduced value reaches twice this many times p.
const TOP_FACTOR: u64 = 64;

/// Only the kernels for 256-bit elements use more than `p` and `negated_inverse`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Constants {
    p: Limbs,
    /// p times a power of two, such that no value reaches twice this.
    top_multiple: Limbs,
    negated_inverse: u64,
}

impl Constants {
    /// The most products that a kernel may add to a value before it reduces it.
    pub(crate) const MOST_TERMS: u32 = ((2 * TOP_FACTOR - 1) / PRODUCT_BOUND) as u32;
    pub(crate) const TWIN: Twin = twin!(Constants { p, top_multiple, negated_inverse });

    pub(crate) fn new<E: Element>(modulus: &Modulus<E>) -> Self {
        let p = modulus.p.to_limbs();
        let fits = |factor| checked_multiple(p, factor);
        Self {
            p,
            top_multiple: (1..=TOP_FACTOR.ilog2())
                .rev()
                .find_map(|bits| fits(1 << bits))
                .unwrap_or(p),
            negated_inverse: modulus.negated_inverse.limb(0),
        }
    }

    pub(crate) fn is_goldilocks(&self) -> bool {
        self.p == [GOLDILOCKS, 0, 0, 0]
    }

    /// The least `TRIMS` with which `Prime256` in the kernels serves this modulus.
    pub(crate) fn trims(&self) -> usize {
        let above_p = (self.p[3] >> 32) + 1;
        (2..=PRODUCT_BOUND).filter(|factor| factor * above_p >= 1 << 32).count()
    }
}
