//! What the field and the width fix: the S-box, the diagonal, and the default round constants.

use cudalane::Result;

use super::invalid;
use crate::field::Field;

pub(crate) const MOST_WIDTH: usize = 24;
pub(super) const MOST_HALF_FULL_ROUNDS: usize = 4;
pub(super) const MOST_PARTIAL_ROUNDS: usize = 96;

/// An entry of the internal layer's diagonal.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Integer(i32),
    /// 2^-k for a positive k, and -2^k for a negative one.
    Fraction(i32),
}

/// One of the four permutations, apart from its round constants.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Instance {
    /// As the kernels name it.
    pub field_name: &'static str,
    pub p: u32,
    pub width: usize,
    /// The S-box's exponent.
    pub(super) degree: u32,
    pub(super) default_partial_rounds: usize,
    /// The diagonal's fractions from entry 9. `permutation.cuh` has the same.
    halvings: &'static [i32],
}

const fn baby_bear(default_partial_rounds: usize, halvings: &'static [i32]) -> Instance {
    let width = 9 + halvings.len();
    let (field_name, p, degree) = ("BabyBear", 0x7800_0001, 7);
    Instance { field_name, p, width, degree, default_partial_rounds, halvings }
}

const fn koala_bear(default_partial_rounds: usize, halvings: &'static [i32]) -> Instance {
    let shape = baby_bear(default_partial_rounds, halvings);
    Instance { field_name: "KoalaBear", p: 0x7f00_0001, degree: 3, ..shape }
}

pub(crate) static INSTANCES: [Instance; 4] = [
    baby_bear(13, &[8, 2, 3, 27, -8, -4, -27]),
    baby_bear(21, &[8, 2, 3, 4, 7, 9, 27, -8, -2, -3, -4, -5, -6, -7, -27]),
    koala_bear(20, &[8, 3, 24, -8, -3, -4, -24]),
    koala_bear(23, &[8, 2, 3, 4, 5, 6, 24, -8, -3, -4, -5, -6, -7, -9, -24]),
];

impl Instance {
    pub(super) fn find(field: &Field<u32>, width: usize) -> Result<&'static Self> {
        let p = field.modulus();
        if INSTANCES.iter().all(|instance| instance.p != p) {
            return Err(invalid(format!("the modulus {p} is neither BabyBear's nor KoalaBear's")));
        }
        let found = INSTANCES.iter().find(|instance| (instance.p, instance.width) == (p, width));
        found.ok_or_else(|| invalid(format!("the width is {width}, not 16 or 24")))
    }

    pub(super) fn diagonal(&self) -> impl Iterator<Item = Entry> {
        use Entry::{Fraction, Integer};
        let positive = [Integer(-2), Integer(1), Integer(2), Fraction(1), Integer(3), Integer(4)];
        let negative = [Fraction(-1), Integer(-3), Integer(-4)];
        positive.into_iter().chain(negative).chain(self.halvings.iter().copied().map(Fraction))
    }

    /// The plain constants of the Poseidon paper's Grain LFSR, in the order of the rounds.
    pub(super) fn default_constants(&self) -> impl Iterator<Item = u32> {
        const BITS: usize = 31;
        let (full, partial) = (2 * MOST_HALF_FULL_ROUNDS, self.default_partial_rounds);
        // A prime field and a power S-box, then the sizes, then ones. The oldest bit is the highest.
        let seed = [(1, 2), (0, 4), (BITS, 12), (self.width, 12), (full, 10), (partial, 10)];
        let seed = seed.into_iter().chain([((1 << 30) - 1, 30)]);
        let mut register = seed.fold(0u128, |bits, (value, len)| bits << len | value as u128);
        let mut step = move || {
            let taps = [0, 13, 23, 38, 51, 62].iter().map(|tap| register >> (79 - tap));
            register = register << 1 | taps.fold(0, |sum, bit| sum ^ bit) & 1;
            register as u32 & 1
        };
        for _ in 0..160 {
            step();
        }
        // Of each pair of bits, the first says whether the second is kept.
        let pairs = std::iter::repeat_with(move || (step(), step()));
        let mut bits = pairs.filter_map(|(keep, bit)| (keep == 1).then_some(bit));
        let draw = move || bits.by_ref().take(BITS).fold(0, |number, bit| number << 1 | bit);
        std::iter::repeat_with(draw)
            .filter(|&number| number < self.p)
            .take(full * self.width + partial)
    }
}

impl Entry {
    /// As a plain integer.
    pub(super) fn value(self, field: &Field<u32>) -> u32 {
        let p = field.modulus();
        match self {
            Self::Integer(n) => i64::from(n).rem_euclid(p.into()) as u32,
            Self::Fraction(k @ 1..) => p - ((p - 1) >> k),
            Self::Fraction(k) => (p - 1) >> -k,
        }
    }
}
