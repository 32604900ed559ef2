//! The fields of the coordinates on the host, in Montgomery form.

use std::ops::{Add, Mul, Sub};

use bytemuck::{Pod, Zeroable};

use crate::field::{Modulus, Residue};

/// Limbs whose number tells the prime.
pub trait Prime: Residue + Pod {
    const MODULUS: Modulus<Self>;
}

pub trait Coordinate:
    Pod + Eq + Send + Sync + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self>
{
    /// The plain value 1.
    fn unit() -> Self;
    /// The Montgomery form of a plain value.
    fn encode(self) -> Self;
    fn decode(self) -> Self;
    /// Zero gives zero.
    fn inverse(self) -> Self;

    #[inline(always)]
    fn squared(self) -> Self {
        self * self
    }
    #[inline(always)]
    fn is_zero(self) -> bool {
        self == Self::zeroed()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Fp<P>(P);

/// c0 + c1·u, where u² = −1.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Fp2<P>([Fp<P>; 2]);

macro_rules! operator {
    ($(#[$inline:meta])? $trait:ident, $method:ident, $field:ident, |$a:pat_param, $b:pat_param| $result:expr) => {
        impl<P: Prime> $trait for $field<P> {
            type Output = Self;

            $(#[$inline])?
            fn $method(self, other: Self) -> Self {
                let ($a, $b) = (self.0, other.0);
                Self($result)
            }
        }
    };
}

operator!(
    #[inline]
    Add,
    add,
    Fp,
    |a, b| Residue::add(a, b, &P::MODULUS)
);
operator!(
    #[inline]
    Sub,
    sub,
    Fp,
    |a, b| Residue::sub(a, b, &P::MODULUS)
);
operator!(
    #[inline(never)]
    Mul,
    mul,
    Fp,
    |a, b| P::MODULUS.product(a, b)
);
operator!(Add, add, Fp2, |[a, b], [c, d]| [a + c, b + d]);
operator!(Sub, sub, Fp2, |[a, b], [c, d]| [a - c, b - d]);
operator!(Mul, mul, Fp2, |[a, b], [c, d]| {
    let (ac, bd) = (a * c, b * d);
    [ac - bd, (a + b) * (c + d) - ac - bd]
});

impl<P: Prime> Coordinate for Fp<P> {
    fn unit() -> Self {
        Self(P::small(1))
    }
    fn encode(self) -> Self {
        self * Self(P::MODULUS.r_squared)
    }
    fn decode(self) -> Self {
        Self::unit() * self
    }
    fn inverse(self) -> Self {
        Self(P::MODULUS.inverse(self.0))
    }
}

impl<P: Prime> Coordinate for Fp2<P> {
    fn unit() -> Self {
        Self([Fp::unit(), Fp::zeroed()])
    }
    fn encode(self) -> Self {
        Self(self.0.map(Fp::encode))
    }
    fn decode(self) -> Self {
        Self(self.0.map(Fp::decode))
    }
    fn inverse(self) -> Self {
        let [a, b] = self.0;
        let scale = (a * a + b * b).inverse();
        Self([a * scale, Fp::zeroed() - b * scale])
    }
    fn squared(self) -> Self {
        let [a, b] = self.0;
        Self([(a + b) * (a - b), (a + a) * b])
    }
}
