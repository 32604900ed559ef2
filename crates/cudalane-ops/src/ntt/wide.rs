//! 256-bit integers on the host, and arithmetic modulo a prime of that size.

use std::array::from_fn;
use std::hint::select_unpredictable;

use super::arithmetic::{Arithmetic, Modulus};

/// Least significant first.
pub(super) type Limbs = [u64; 4];

pub(super) fn bit_length(x: Limbs) -> u32 {
    x.iter().rposition(|&limb| limb != 0).map_or(0, |top| 64 * top as u32 + x[top].ilog2() + 1)
}

pub(super) fn shift_right(x: Limbs, bits: u32) -> Limbs {
    let limb = |i: usize| u128::from(x.get(i + bits as usize / 64).copied().unwrap_or(0));
    from_fn(|i| ((limb(i + 1) << 64 | limb(i)) >> (bits % 64)) as u64)
}

/// `x` times a small `factor`, unless that overflows.
pub(super) fn checked_multiple(x: Limbs, factor: u64) -> Option<Limbs> {
    let mut sum = Sum::default();
    sum.add_product(factor, &x);
    (sum.high == 0).then_some(sum.low)
}

pub(super) fn is_less(a: Limbs, b: Limbs) -> bool {
    sub_limbs(a, b).1
}

/// Decimal for one limb, and hexadecimal for more.
pub(super) fn display(x: Limbs) -> String {
    if bit_length(x) <= 64 {
        return x[0].to_string();
    }
    let digits = x.map(|limb| format!("{limb:016x}")).into_iter().rev().collect::<String>();
    format!("0x{}", digits.trim_start_matches('0'))
}

/// Defines an addition or subtraction of `Limbs` that also returns its carry. On x86-64, only the
/// intrinsic compiles to an unbroken chain.
macro_rules! carry_chain {
    ($name:ident, $intrinsic:ident, $step:ident) => {
        #[inline(always)]
        fn $name(mut a: Limbs, b: Limbs) -> (Limbs, bool) {
            let mut carry = 0u8;
            for i in 0..4 {
                #[cfg(target_arch = "x86_64")]
                // SAFETY: every x86-64 processor has this instruction.
                #[allow(unused_unsafe, reason = "the intrinsic is unsafe in older compilers")]
                unsafe {
                    carry = std::arch::x86_64::$intrinsic(carry, a[i], b[i], &mut a[i]);
                }
                #[cfg(not(target_arch = "x86_64"))]
                {
                    let (partial, first) = a[i].$step(b[i]);
                    let (limb, second) = partial.$step(carry.into());
                    (a[i], carry) = (limb, u8::from(first | second));
                }
            }
            (a, carry != 0)
        }
    };
}
carry_chain!(add_limbs, _addcarry_u64, overflowing_add);
carry_chain!(sub_limbs, _subborrow_u64, overflowing_sub);

/// A number of up to six limbs.
#[derive(Clone, Copy, Default)]
struct Sum {
    low: Limbs,
    high: u128,
}

impl Sum {
    #[inline(always)]
    fn add_product(&mut self, x: u64, w: &Limbs) {
        let products: [u128; 4] = from_fn(|i| u128::from(x) * u128::from(w[i]));
        let high: Limbs = from_fn(|i| (products[i] >> 64) as u64);
        let (row, carry) =
            add_limbs(from_fn(|i| products[i] as u64), [0, high[0], high[1], high[2]]);
        let top = high[3].wrapping_add(carry.into());
        let (low, carry) = add_limbs(self.low, row);
        self.low = low;
        self.high = self.high.wrapping_add(top.into()).wrapping_add(carry.into());
    }

    /// Divides by 2^64 modulo p.
    #[inline(always)]
    fn reduce_limb(&mut self, modulus: &Modulus<Limbs>) {
        self.add_product(self.low[0].wrapping_mul(modulus.negated_inverse[0]), &modulus.p);
        self.low = [self.low[1], self.low[2], self.low[3], self.high as u64];
        self.high >>= 64;
    }

    /// Subtracts p from a sum of five limbs, unless that would make it negative.
    #[inline(always)]
    fn subtract(&mut self, p: Limbs) {
        let (less, borrow) = sub_limbs(self.low, p);
        let (top, negative) = (self.high as u64).overflowing_sub(borrow.into());
        self.low = from_fn(|i| select_unpredictable(negative, self.low[i], less[i]));
        self.high = select_unpredictable(negative, self.high as u64, top).into();
    }
}

/// A twiddle holds w·2^128 and w·2^256. The halves of the other operand multiply one each, so their
/// sum is only 128 bits too long, and half a Montgomery reduction finishes it.
impl Arithmetic for Limbs {
    type Twiddle = [Limbs; 2];
    const MODULUS_BITS: u32 = 256;

    fn to_limbs(self) -> Limbs {
        self
    }
    fn from_limbs(limbs: Limbs) -> Self {
        limbs
    }
    #[inline(always)]
    fn add(self, other: Self, modulus: &Modulus<Self>) -> Self {
        let (low, carry) = add_limbs(self, other);
        let mut sum = Sum { low, high: carry.into() };
        sum.subtract(modulus.p);
        sum.low
    }
    #[inline(always)]
    fn sub(self, other: Self, modulus: &Modulus<Self>) -> Self {
        let (difference, borrow) = sub_limbs(self, other);
        add_limbs(difference, from_fn(|i| select_unpredictable(borrow, modulus.p[i], 0))).0
    }
    #[inline(always)]
    fn prepare(self, modulus: &Modulus<Self>) -> [Limbs; 2] {
        let mut sum = Sum { low: self, high: 0 };
        sum.reduce_limb(modulus);
        sum.reduce_limb(modulus);
        [sum.low, self]
    }
    #[inline(always)]
    fn mul(self, [for_low, for_high]: &[Limbs; 2], modulus: &Modulus<Self>) -> Self {
        let mut sum = Sum::default();
        for i in 0..2 {
            sum.add_product(self[i], for_low);
            sum.add_product(self[2 + i], for_high);
            sum.reduce_limb(modulus);
        }
        // The sum is now below 3p.
        sum.subtract(modulus.p);
        sum.subtract(modulus.p);
        sum.low
    }
}
