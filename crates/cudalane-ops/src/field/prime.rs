//! Prime fields.

use cudalane::Result;

use super::limbs::{self, Limbs};
use super::{Element, Modulus, Residue, invalid};

pub(super) const GOLDILOCKS: u64 = 0xffff_ffff_0000_0001;

/// The bases of the Miller-Rabin test. They decide every number below 2^81.
const WITNESSES: [u64; 20] =
    [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71];

/// A prime p and a generator g, for elements stored as `E`.
///
/// A transform of length n uses the root of unity g^((p − 1)/n). Every value that a `Field` takes or
/// returns is a plain integer, not in Montgomery form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<E: Element> {
    pub(crate) modulus: Modulus<E>,
    generator: E,
    two_adicity: u32,
    /// The root of order 2^`two_adicity`, in Montgomery form.
    deepest_root: E,
}

impl Field<u32> {
    /// BabyBear: p = 2^31 − 2^27 + 1 and g = 31.
    pub fn baby_bear() -> Self {
        Self::unchecked(Modulus::new(0x7800_0001), 31)
    }

    /// KoalaBear: p = 2^31 − 2^24 + 1 and g = 3.
    pub fn koala_bear() -> Self {
        Self::unchecked(Modulus::new(0x7f00_0001), 3)
    }
}

impl Field<u64> {
    /// Goldilocks: p = 2^64 − 2^32 + 1 and g = 7.
    pub fn goldilocks() -> Self {
        Self::unchecked(Modulus::new(GOLDILOCKS), 7)
    }
}

impl Field<[u64; 4]> {
    /// The scalar field of BN254, with g = 5.
    pub fn bn254() -> Self {
        let p = [0x43e1f593f0000001, 0x2833e84879b97091, 0xb85045b68181585d, 0x30644e72e131a029];
        Self::unchecked(Modulus::new(p), Limbs::small(5))
    }

    /// The scalar field of BLS12-381, with g = 7.
    pub fn bls12_381() -> Self {
        let p = [0xffffffff00000001, 0x53bda402fffe5bfe, 0x3339d80809a1d805, 0x73eda753299d7d48];
        Self::unchecked(Modulus::new(p), Limbs::small(7))
    }
}

impl<E: Element> Field<E> {
    /// The field of any odd prime: up to 31 bits in a `u32`, 64 in a `u64` and 256 in a `[u64; 4]`.
    ///
    /// # Errors
    /// If `modulus` is too wide or is not an odd prime, or as [`with_generator`](Self::with_generator).
    pub fn new(modulus: E, generator: E) -> Result<Self> {
        Self::unchecked(odd_prime(modulus).map_err(invalid)?, E::small(1)).with_generator(generator)
    }

    /// The same prime with another generator. It need only generate the roots of unity whose orders
    /// are powers of two, as every number that is not a square does.
    ///
    /// # Errors
    /// If `generator` is zero or not below p, or its roots have the wrong order.
    pub fn with_generator(&self, generator: E) -> Result<Self> {
        self.check_unit("generator", generator).map_err(invalid)?;
        let field = Self::unchecked(self.modulus, generator);
        if field.root(1) == self.modulus.one() {
            return Err(invalid(format!(
                "the generator {} is a square modulo {}, so its roots of unity have the wrong order",
                show(generator),
                show(self.modulus.p)
            )));
        }
        Ok(field)
    }

    fn unchecked(modulus: Modulus<E>, generator: E) -> Self {
        let (odd_part, two_adicity) = split_group_order(&modulus);
        let deepest_root = modulus.power(modulus.encode(generator), odd_part);
        Self { modulus, generator, two_adicity, deepest_root }
    }

    /// The prime p.
    pub fn modulus(&self) -> E {
        self.modulus.p
    }

    /// The generator g.
    pub fn generator(&self) -> E {
        self.generator
    }

    /// The largest k for which 2^k divides p − 1. No transform is longer than 2^k.
    pub fn two_adicity(&self) -> u32 {
        self.two_adicity
    }

    /// Whether `x` is below p.
    pub fn contains(&self, x: E) -> bool {
        limbs::is_less(x.to_limbs(), self.modulus.p.to_limbs())
    }

    /// The root of unity that a transform of length `len` uses: g^((p − 1)/`len`).
    ///
    /// # Errors
    /// If `len` is not a power of two, or is past the field's two-adicity.
    pub fn root_of_unity(&self, len: usize) -> Result<E> {
        let log_len = log_of("length", len).map_err(invalid)?;
        self.check_two_adicity(log_len).map_err(invalid)?;
        Ok(self.modulus.decode(self.root(log_len)))
    }

    /// `a` + `b` modulo p.
    pub fn add(&self, a: E, b: E) -> E {
        let modulus = &self.modulus;
        modulus.decode(modulus.encode(a).add(modulus.encode(b), modulus))
    }

    /// `a` − `b` modulo p.
    pub fn sub(&self, a: E, b: E) -> E {
        let modulus = &self.modulus;
        modulus.decode(modulus.encode(a).sub(modulus.encode(b), modulus))
    }

    /// `a`·`b` modulo p.
    pub fn mul(&self, a: E, b: E) -> E {
        self.modulus.product(a, self.modulus.encode(b))
    }

    /// `base` to the power `exponent`, modulo p.
    pub fn pow(&self, base: E, exponent: u64) -> E {
        self.modulus.decode(self.modulus.power(self.modulus.encode(base), exponent))
    }

    /// 1/`x` modulo p. Zero gives zero.
    pub fn inverse(&self, x: E) -> E {
        self.modulus.decode(self.modulus.inverse(self.modulus.encode(x)))
    }

    /// The root of order 2^`log_len`, in Montgomery form.
    pub(crate) fn root(&self, log_len: u32) -> E {
        (log_len..self.two_adicity).fold(self.deepest_root, |x, _| self.modulus.product(x, x))
    }

    pub(crate) fn check_two_adicity(&self, log_len: u32) -> Result<(), String> {
        if log_len > self.two_adicity {
            let most = self.two_adicity;
            return Err(format!(
                "a size of 2^{log_len} is past the field's two-adicity, which allows 2^{most}"
            ));
        }
        Ok(())
    }

    pub(crate) fn check_unit(&self, name: &str, x: E) -> Result<(), String> {
        if x == E::zeroed() {
            return Err(format!("the {name} is zero"));
        }
        self.check_element(name, x)
    }

    pub(crate) fn check_element(&self, name: &str, x: E) -> Result<(), String> {
        if !self.contains(x) {
            let (x, p) = (show(x), show(self.modulus.p));
            return Err(format!("the {name} {x} is not below the modulus {p}"));
        }
        Ok(())
    }
}

/// The arithmetic modulo `p`, if that is an odd prime that `E` serves.
pub(crate) fn odd_prime<E: Element>(p: E) -> Result<Modulus<E>, String> {
    let (bits, shown, most) = (limbs::bit_length(p.to_limbs()), show(p), E::MODULUS_BITS);
    if bits > most {
        return Err(format!("the modulus {shown} has over {most} bits; use a wider element"));
    }
    let modulus = (p.limb(0) % 2 == 1 && bits > 1).then(|| Modulus::new(p));
    modulus.filter(is_probably_prime).ok_or(format!("the modulus {shown} is not an odd prime"))
}

/// The base-2 logarithm of a size that must be a power of two.
pub(crate) fn log_of(name: &str, size: usize) -> Result<u32, String> {
    if !size.is_power_of_two() {
        return Err(format!("the {name} {size} is not a power of two"));
    }
    Ok(size.ilog2())
}

pub(crate) fn show(x: impl Element) -> String {
    limbs::display(x.to_limbs())
}

/// The odd d and the k for which p − 1 = d·2^k.
fn split_group_order<E: Element>(modulus: &Modulus<E>) -> (Limbs, u32) {
    let (mut odd_part, mut twos) = (limbs::shift_right(modulus.p.to_limbs(), 1), 1);
    while odd_part[0] % 2 == 0 {
        (odd_part, twos) = (limbs::shift_right(odd_part, 1), twos + 1);
    }
    (odd_part, twos)
}

fn is_probably_prime<E: Element>(modulus: &Modulus<E>) -> bool {
    let (odd_part, twos) = split_group_order(modulus);
    let one = modulus.one();
    let minus_one = E::zeroed().sub(one, modulus);
    WITNESSES.into_iter().map(E::small).filter(|&base| base != modulus.p).all(|base| {
        let x = modulus.power(modulus.encode(base), odd_part);
        x == one || modulus.squares(x).take(twos as usize).any(|x| x == minus_one)
    })
}
