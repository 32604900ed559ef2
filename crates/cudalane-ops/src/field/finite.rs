//! What the prime fields and their extensions have in common.

use std::fmt::Debug;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::element::Arithmetic;
use super::modulus::square_and_multiply;
use super::{Constants, Element, Field, Residue};

/// A field that [`Vectors`](super::Vectors) works in: a [`Field`] or a [`Quartic`](super::Quartic).
///
/// This trait is sealed. The methods of its private supertrait are no part of the API.
pub trait FiniteField: Copy + Debug + Send + Sync + 'static + Algebra<Self::Element> {
    /// How an element is stored.
    type Element: Pod + Debug + Eq + Send + Sync;
}

/// Arithmetic on elements `E`, which are one or more coefficients in a prime field. Except where
/// they say otherwise, the methods take and return Montgomery form.
pub trait Algebra<E: Pod> {
    type Base: Element;

    fn prime_field(&self) -> &Field<Self::Base>;
    /// The struct that `vectors.cu` has for this field.
    fn family(&self) -> &'static str;
    /// If one factor is plain, so is the product.
    fn product(&self, a: E, b: E) -> E;
    /// Zero gives zero.
    fn reciprocal(&self, x: E) -> E;

    #[inline(always)]
    fn sum(&self, a: E, b: E) -> E {
        zip(a, b, |a: Self::Base, b| a.add(b, &self.prime_field().modulus))
    }
    #[inline(always)]
    fn difference(&self, a: E, b: E) -> E {
        zip(a, b, |a: Self::Base, b| a.sub(b, &self.prime_field().modulus))
    }
    /// Reduces a Goldilocks input, which may be p or more.
    #[inline(always)]
    fn admit(&self, x: E) -> E {
        zip(x, x, |x: Self::Base, _| x.canonical(&self.prime_field().modulus))
    }
    /// The Montgomery form of a plain value.
    #[inline(always)]
    fn encode(&self, x: E) -> E {
        zip(x, x, |x, _| self.prime_field().modulus.encode(x))
    }
    /// The plain value of a Montgomery form.
    fn decode(&self, x: E) -> E {
        zip(x, x, |x, _| self.prime_field().modulus.decode(x))
    }
    fn identity(&self) -> E {
        let mut one = [E::zeroed()];
        cast_slice_mut(&mut one)[0] = self.prime_field().modulus.one();
        one[0]
    }
    fn power(&self, base: E, exponent: u64) -> E {
        square_and_multiply(base, exponent, self.identity(), |a, b| self.product(a, b))
    }
    /// Checks that a value that the user gives on the host is reduced.
    fn check(&self, name: &str, x: E) -> Result<(), String> {
        cast_slice(&[x]).iter().try_for_each(|&x| self.prime_field().check_element(name, x))
    }
}

/// Combines two elements coefficient by coefficient.
#[inline(always)]
fn zip<E: Pod, B: Pod>(a: E, b: E, combine: impl Fn(B, B) -> B) -> E {
    let (mut a, b) = ([a], [b]);
    for (a, &b) in cast_slice_mut(&mut a).iter_mut().zip(cast_slice(&b)) {
        *a = combine(*a, b);
    }
    a[0]
}

impl<E: Element> FiniteField for Field<E> {
    type Element = E;
}

impl<E: Element> Algebra<E> for Field<E> {
    type Base = E;

    fn prime_field(&self) -> &Self {
        self
    }
    fn family(&self) -> &'static str {
        match size_of::<E>() {
            4 => "Prime31",
            8 if Constants::new(&self.modulus).is_goldilocks() => "Goldilocks",
            8 => "Prime64",
            _ => "Montgomery256",
        }
    }
    #[inline(always)]
    fn product(&self, a: E, b: E) -> E {
        self.modulus.product(a, b)
    }
    fn reciprocal(&self, x: E) -> E {
        self.modulus.inverse(x)
    }
}
