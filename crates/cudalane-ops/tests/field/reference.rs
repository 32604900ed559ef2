//! A field on big integers, sharing no arithmetic with the crate.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use cudalane_ops::field::{Element, Field, FiniteField, Form, Quartic};
use num_bigint::BigUint;
use testkit::Rng;

use crate::exact::{big, draw, element};

/// The polynomials modulo X^`degree` − `w` and `p`. Elements are plain.
#[derive(Clone)]
pub struct Reference<F> {
    pub field: F,
    p: BigUint,
    degree: usize,
    w: u32,
}

impl<E: Element> Reference<Field<E>> {
    pub fn prime(field: Field<E>) -> Self {
        Self { field, p: big(field.modulus()), degree: 1, w: 0 }
    }
}

impl Reference<Quartic> {
    pub fn quartic(field: Quartic, w: u32) -> Self {
        Self { field, p: big(field.base().modulus()), degree: 4, w }
    }
}

impl<E: Pod + Eq, F: FiniteField<Element = E>> Reference<F> {
    fn coefficient_bytes(&self) -> usize {
        size_of::<E>() / self.degree
    }

    fn split(&self, x: E) -> Vec<BigUint> {
        bytes_of(&x).chunks(self.coefficient_bytes()).map(BigUint::from_bytes_le).collect()
    }

    /// Reduces each coefficient.
    fn join(&self, coefficient: impl FnMut(usize) -> BigUint) -> E {
        let bytes = (0..self.degree).map(coefficient).flat_map(|c| {
            let mut bytes = (c % &self.p).to_bytes_le();
            bytes.resize(self.coefficient_bytes(), 0);
            bytes
        });
        pod_read_unaligned(&bytes.collect::<Vec<_>>())
    }

    pub fn one(&self) -> E {
        element(&1u32.into())
    }

    pub fn draw(&self, rng: &mut Rng) -> E {
        self.join(|_| {
            if self.degree == 1 {
                big(draw::<E>(rng, &self.p))
            } else {
                big(draw::<u32>(rng, &self.p))
            }
        })
    }

    pub fn draws(&self, rng: &mut Rng, len: usize) -> Vec<E> {
        (0..len).map(|_| self.draw(rng)).collect()
    }

    /// Draws without zeros, which would hide every later factor of a product.
    pub fn units(&self, rng: &mut Rng, len: usize) -> Vec<E> {
        std::iter::repeat_with(|| self.draw(rng)).filter(|&x| x != E::zeroed()).take(len).collect()
    }

    /// How `values` are stored in `form`. This also reduces them.
    pub fn store(&self, form: Form, values: &[E]) -> Vec<E> {
        let shift = if form == Form::Montgomery { 8 * self.coefficient_bytes() } else { 0 };
        values.iter().map(|&x| self.split(x)).map(|x| self.join(|i| &x[i] << shift)).collect()
    }

    pub fn add(&self, a: E, b: E) -> E {
        let (a, b) = (self.split(a), self.split(b));
        self.join(|i| &a[i] + &b[i])
    }

    pub fn sub(&self, a: E, b: E) -> E {
        let (a, b) = (self.split(a), self.split(b));
        self.join(|i| &a[i] + &self.p - &b[i] % &self.p)
    }

    pub fn mul(&self, a: E, b: E) -> E {
        let (a, b, n) = (self.split(a), self.split(b), self.degree);
        let term = |k, i| &a[i] * &b[(k + n - i) % n] * if i > k { self.w } else { 1 };
        self.join(|k| (0..n).map(|i| term(k, i)).sum())
    }

    /// Whether `y` is the reduced inverse of `x`, or both are zero.
    pub fn is_inverse(&self, x: E, y: E) -> bool {
        let zero = E::zeroed();
        let is_right =
            if self.add(x, zero) == zero { y == zero } else { self.mul(x, y) == self.one() };
        is_right && self.add(y, zero) == y
    }

    pub fn evaluate(&self, coefficients: &[E], z: E) -> E {
        coefficients.iter().rev().fold(E::zeroed(), |sum, &c| self.add(self.mul(sum, z), c))
    }
}
