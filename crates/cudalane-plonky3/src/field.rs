//! The fields, and their elements as the words that the device holds.

use p3_baby_bear::BabyBear;
use p3_field::extension::BinomiallyExtendable;
use p3_field::{PrimeField32, TwoAdicField};
use p3_koala_bear::KoalaBear;

/// BabyBear or KoalaBear.
#[diagnostic::on_unimplemented(
    message = "cudalane-plonky3 takes BabyBear and KoalaBear, not `{Self}`"
)]
pub trait Field: TwoAdicField + PrimeField32 + BinomiallyExtendable<4> + Sealed {}

/// # Safety
/// The type is a transparent wrapper of a `u32`, which holds x·2^32 mod p.
pub unsafe trait Sealed {
    /// The same field, as `cudalane-ops` names it.
    fn on_device() -> cudalane_ops::ntt::Field<u32>;
}

impl Field for BabyBear {}
// SAFETY: it is a `MontyField31`, which is such a wrapper.
unsafe impl Sealed for BabyBear {
    fn on_device() -> cudalane_ops::ntt::Field<u32> {
        cudalane_ops::ntt::Field::baby_bear()
    }
}

impl Field for KoalaBear {}
// SAFETY: as for BabyBear.
unsafe impl Sealed for KoalaBear {
    fn on_device() -> cudalane_ops::ntt::Field<u32> {
        cudalane_ops::ntt::Field::koala_bear()
    }
}

/// The elements as they lie in memory, in Montgomery form.
pub(crate) fn words<F: Field>(elements: &[F]) -> &[u32] {
    // SAFETY: an element is a `u32`, by `Sealed`.
    unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), elements.len()) }
}

/// The element that a word in Montgomery form stands for.
pub(crate) fn from_word<F: Field>(word: u32) -> F {
    // SAFETY: an element is a `u32` below p, by `Sealed`.
    unsafe { std::mem::transmute_copy(&(word % F::ORDER_U32)) }
}

/// The elements that words below p stand for, in the same memory.
pub(crate) fn from_words<F: Field>(words: Vec<u32>) -> Vec<F> {
    let mut words = std::mem::ManuallyDrop::new(words);
    // SAFETY: an element is a `u32`, by `Sealed`, and the memory has no other owner.
    unsafe { Vec::from_raw_parts(words.as_mut_ptr().cast(), words.len(), words.capacity()) }
}
