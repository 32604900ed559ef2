//! The transform on big integers, sharing no arithmetic with the crate.

use cudalane_ops::ntt::{Batch, Element, Field, Order};
use num_bigint::BigUint;
use testkit::Rng;

use crate::exact::{big, draw, element};

pub const ORDERS: [Order; 4] = [Order::Nn, Order::Nr, Order::Rn, Order::Rr];

/// Longer transforms split into even and odd terms, down to sums of this many.
const LONGEST_DIRECT_SUM: usize = 4;

pub struct Reference<E: Element> {
    pub field: Field<E>,
    pub p: BigUint,
}

impl<E: Element> Reference<E> {
    pub fn new(field: Field<E>) -> Self {
        Self { field, p: big(field.modulus()) }
    }

    pub fn draws(&self, rng: &mut Rng, len: usize) -> Vec<E> {
        (0..len).map(|_| draw(rng, &self.p)).collect()
    }

    pub fn draw_shift(&self, rng: &mut Rng) -> E {
        element(&(big(draw::<E>(rng, &self.p)) % (&self.p - 2u32) + 2u32))
    }

    pub fn root(&self, len: usize) -> BigUint {
        big(self.field.generator()).modpow(&((&self.p - 1u32) / len), &self.p)
    }

    /// s·ω^k, where ω has the order `len`.
    pub fn point(&self, shift: E, len: usize, k: usize) -> BigUint {
        big(shift) * self.root(len).modpow(&k.into(), &self.p) % &self.p
    }

    /// The definition: Σ x\[j\]·z^j.
    pub fn evaluate(&self, x: &[BigUint], z: &BigUint) -> BigUint {
        x.iter().rev().fold(BigUint::ZERO, |sum, x| (sum * z + x) % &self.p)
    }

    /// The polynomial's values at the `len` points s·ω^k.
    pub fn transform(&self, coefficients: &[E], shift: E, len: usize) -> Vec<E> {
        let x: Vec<BigUint> = coefficients.iter().copied().map(big).collect();
        self.values(&x, &big(shift), &self.root(len), len).iter().map(element).collect()
    }

    fn values(&self, x: &[BigUint], shift: &BigUint, root: &BigUint, len: usize) -> Vec<BigUint> {
        let p = &self.p;
        let points = std::iter::successors(Some(shift.clone()), |z| Some(z * root % p)).take(len);
        if x.len() <= LONGEST_DIRECT_SUM {
            return points.map(|z| self.evaluate(x, &z)).collect();
        }
        let [even, odd] = [0, 1].map(|first| {
            let terms: Vec<_> = x.iter().skip(first).step_by(2).cloned().collect();
            self.values(&terms, &(shift * shift % p), &(root * root % p), len / 2)
        });
        points
            .enumerate()
            .map(|(k, z)| (z * &odd[k % (len / 2)] + &even[k % (len / 2)]) % p)
            .collect()
    }
}

/// Where element `index` of a transform of `len` lies.
pub fn place(index: usize, len: usize, reversed: bool) -> usize {
    if reversed { index.reverse_bits().unbounded_shr(usize::BITS - len.ilog2()) } else { index }
}

/// Whether the input, and the output, is bit-reversed.
pub fn reversals(order: Order) -> [bool; 2] {
    [matches!(order, Order::Rn | Order::Rr), matches!(order, Order::Nr | Order::Rr)]
}

/// Lays the members of a batch out in one buffer.
pub fn lay_out<E: Element>(members: &[Vec<E>], batch: Batch, reversed: bool) -> Vec<E> {
    let (count, len) = (members.len(), members[0].len());
    let at = |i: usize| match batch {
        Batch::Interleaved(_) => members[i % count][place(i / count, len, reversed)],
        _ => members[i / len][place(i % len, len, reversed)],
    };
    (0..count * len).map(at).collect()
}
