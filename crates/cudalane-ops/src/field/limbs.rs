//! Integers of several 64-bit limbs on the host, with the least significant first.

use std::array::from_fn;
use std::hint::select_unpredictable;

/// The widest element that is public.
pub(crate) type Limbs = [u64; 4];

pub(crate) fn bit_length(x: Limbs) -> u32 {
    x.iter().rposition(|&limb| limb != 0).map_or(0, |top| 64 * top as u32 + x[top].ilog2() + 1)
}

pub(crate) fn shift_right(x: Limbs, bits: u32) -> Limbs {
    let limb = |i: usize| u128::from(x.get(i + bits as usize / 64).copied().unwrap_or(0));
    from_fn(|i| ((limb(i + 1) << 64 | limb(i)) >> (bits % 64)) as u64)
}

/// `x` times a small `factor`, unless that overflows.
pub(crate) fn checked_multiple(x: Limbs, factor: u64) -> Option<Limbs> {
    let mut sum = Sum::new([0; 4]);
    sum.add_product(factor, &x);
    (sum.high == 0).then_some(sum.low)
}

pub(crate) fn is_less(a: Limbs, b: Limbs) -> bool {
    sub_limbs(a, b).1
}

/// Decimal for one limb, and hexadecimal for more.
pub(crate) fn display(x: Limbs) -> String {
    if bit_length(x) <= 64 {
        return x[0].to_string();
    }
    let digits = x.map(|limb| format!("{limb:016x}")).into_iter().rev().collect::<String>();
    format!("0x{}", digits.trim_start_matches('0'))
}

/// Defines an addition or subtraction of limbs that also returns its carry. On x86-64, only the
/// intrinsic compiles to an unbroken chain.
macro_rules! carry_chain {
    ($name:ident, $intrinsic:ident, $step:ident) => {
        #[inline(always)]
        pub(super) fn $name<const N: usize>(mut a: [u64; N], b: [u64; N]) -> ([u64; N], bool) {
            let mut carry = 0u8;
            for i in 0..N {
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

/// A number of up to `N` + 2 limbs.
#[derive(Clone, Copy)]
pub(super) struct Sum<const N: usize> {
    pub(super) low: [u64; N],
    pub(super) high: u128,
}

impl<const N: usize> Sum<N> {
    #[inline(always)]
    pub(super) fn new(low: [u64; N]) -> Self {
        Self { low, high: 0 }
    }

    #[inline(always)]
    pub(super) fn add_product(&mut self, x: u64, w: &[u64; N]) {
        let products: [u128; N] = from_fn(|i| u128::from(x) * u128::from(w[i]));
        let high = |i: usize| (products[i] >> 64) as u64;
        let (row, carry) = add_limbs(
            from_fn(|i| products[i] as u64),
            from_fn(|i| if i == 0 { 0 } else { high(i - 1) }),
        );
        let top = high(N - 1).wrapping_add(carry.into());
        let (low, carry) = add_limbs(self.low, row);
        self.low = low;
        self.high = self.high.wrapping_add(top.into()).wrapping_add(carry.into());
    }

    /// Divides by 2^64 modulo `p`, where `negated_inverse` is -1/p mod 2^64.
    #[inline(always)]
    pub(super) fn reduce_limb(&mut self, p: &[u64; N], negated_inverse: u64) {
        self.add_product(self.low[0].wrapping_mul(negated_inverse), p);
        self.low = from_fn(|i| if i + 1 < N { self.low[i + 1] } else { self.high as u64 });
        self.high >>= 64;
    }

    /// Subtracts `p` from a sum of `N` + 1 limbs, unless that would make it negative.
    #[inline(always)]
    pub(super) fn subtract(&mut self, p: [u64; N]) {
        let (less, borrow) = sub_limbs(self.low, p);
        let (top, negative) = (self.high as u64).overflowing_sub(borrow.into());
        self.low = from_fn(|i| select_unpredictable(negative, self.low[i], less[i]));
        self.high = select_unpredictable(negative, self.high as u64, top).into();
    }
}
