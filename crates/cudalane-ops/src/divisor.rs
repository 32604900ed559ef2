//! Division on the device by a number that the host chose.

use bytemuck::{Pod, Zeroable};

use crate::jit::{Twin, twin};

pub(crate) const DIVISOR: Twin = twin!(Divisor { value, multiplier, shift });

/// Lets a kernel divide by `value` with one multiplication.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Divisor {
    value: u64,
    /// 2^(64 + shift) / value, rounded up and without its leading bit.
    multiplier: u64,
    shift: u64,
}

impl Divisor {
    /// `value` is from 1 to 2^63.
    pub fn new(value: usize) -> Self {
        let (value, power) = (value as u64, (value as u64).next_power_of_two());
        let multiplier = (u128::from(power - value) << 64) / u128::from(value) + 1;
        Self { value, multiplier: multiplier as u64, shift: power.ilog2().into() }
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    /// Repeats both forms of `Divisor::divide` in `divisor.cuh`, at the edges of their ranges.
    #[test]
    fn divisors_are_exact() {
        let near_powers = |bits: u32| (1..bits).flat_map(|b| [(1 << b) - 1, 1 << b, (1 << b) + 1]);
        for value in near_powers(62).chain(1..2000u64) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value as usize);
            let around_last_multiple = |top: u64| {
                let multiple = top / value * value;
                [0, value - 1, multiple.saturating_sub(1), multiple, top]
            };
            for n in around_last_multiple(i64::MAX as u64) {
                let high = ((u128::from(n) * u128::from(multiplier)) >> 64) as u64;
                assert_eq!((high + n) >> shift, n / value, "{n} / {value}");
            }
            for n in around_last_multiple(i32::MAX as u64).into_iter().filter(|_| value < 1 << 31) {
                let rounded_up = u32::try_from((multiplier >> 32) + 1).unwrap();
                let high = (n * u64::from(rounded_up)) >> 32;
                assert_eq!((high + n) >> shift, n / value, "{n} / {value} in 32 bits");
            }
        }
    }
}
