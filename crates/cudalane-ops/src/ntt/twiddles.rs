//! The factors of the butterflies.
//!
//! Stage L of a Cooley-Tukey transform has 2^L blocks, and block B uses the twiddle S\[L\]·W\[B\].
//! W lists the roots of unity in bit-reversed order, and S\[L\] is a power of the coset shift. The
//! inverse transform uses the inverses of both.

use cudalane::{Error, ErrorKind, Result};

use crate::field::{Element, Modulus};

/// The most stages that a kernel or the CPU body runs on one tile.
pub(super) const MAX_STAGES: u32 = 14;

/// W, as two short tables: W\[B\] is the product of the entries for B's low bits and for its others.
pub(super) struct Roots<E: Element> {
    /// The low table, which is the start of W, and then the high table.
    pub(super) tables: Vec<E::Twiddle>,
    pub(super) low_bits: u32,
}

impl<E: Element> Roots<E> {
    /// `root` has the order 2^`log_len`, and is in Montgomery form.
    pub(super) fn new(modulus: &Modulus<E>, root: E, log_len: u32) -> Result<Self> {
        let bits = log_len.saturating_sub(1);
        let low_bits = bits.min(MAX_STAGES - 1).max(bits.div_ceil(2));
        // W[2^i] has the order 2^(i + 2).
        let mut for_bit: Vec<E> = modulus.squares(root).take(bits as usize).collect();
        for_bit.reverse();
        let (low, high) = for_bit.split_at(low_bits as usize);
        let mut tables = with_room((1 << low.len()) + (1 << high.len()))?;
        for factors in [low, high] {
            tables
                .extend(subset_products(modulus, factors)?.into_iter().map(|w| w.prepare(modulus)));
        }
        Ok(Self { tables, low_bits })
    }

    /// x·W\[block\].
    #[inline(always)]
    pub(super) fn times(&self, x: E, block: usize, modulus: &Modulus<E>) -> E {
        let (low, high) = self.tables.split_at(1 << self.low_bits);
        x.mul(&low[block % low.len()], modulus).mul(&high[block >> self.low_bits], modulus)
    }
}

/// Entry i is the product of the factors that i's bits select.
fn subset_products<E: Element>(modulus: &Modulus<E>, factors: &[E]) -> Result<Vec<E>> {
    let mut products = with_room(1 << factors.len())?;
    products.push(modulus.one());
    for factor in factors {
        let (factor, known) = (factor.prepare(modulus), products.len());
        products.extend_from_within(..);
        products[known..].iter_mut().for_each(|x| *x = x.mul(&factor, modulus));
    }
    Ok(products)
}

pub(super) fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    let refused = |cause| {
        Error::new(ErrorKind::OutOfMemory, "ntt", format!("out of memory for the roots: {cause}"))
    };
    vector.try_reserve_exact(len).map(|()| vector).map_err(refused)
}

/// What the coset shift contributes to one direction of a transform.
pub(super) struct Shifts<E: Element> {
    /// S, in Montgomery form. The inverse's S\[0\] includes `scale`.
    pub(super) stages: Vec<E>,
    /// The factor on the sums of stage 0: 1/n for the inverse, and otherwise 1.
    pub(super) scale: E::Twiddle,
}

impl<E: Element> Shifts<E> {
    /// `shift` is in Montgomery form.
    pub(super) fn forward(modulus: &Modulus<E>, shift: E, log_len: u32) -> Self {
        let mut stages: Vec<E> = modulus.squares(shift).take(log_len as usize).collect();
        stages.reverse();
        Self { stages, scale: modulus.one().prepare(modulus) }
    }

    pub(super) fn inverse(modulus: &Modulus<E>, shift: E, log_len: u32) -> Self {
        let len = modulus.encode(E::small(1 << log_len));
        // One inversion gives both inverses.
        let both = modulus.inverse(modulus.product(shift, len));
        let mut shifts = Self::forward(modulus, modulus.product(both, len), log_len);
        shifts.scale = modulus.product(both, shift).prepare(modulus);
        if let Some(first) = shifts.stages.first_mut() {
            *first = first.mul(&shifts.scale, modulus);
        }
        shifts
    }
}
