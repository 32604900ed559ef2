//! One row's online softmax.

use std::f64::consts::LN_2;

/// Independent running values in a reduction, which let the compiler use vectors.
const LANES: usize = 16;

/// A row's largest product so far, and the total of its weights relative to that one's. Each method
/// takes the `factor` that turns the row's products into scores in base two.
#[derive(Clone, Copy)]
pub struct Softmax {
    largest: f32,
    pub total: f32,
}

impl Softmax {
    pub const EMPTY: Self = Self { largest: f32::MIN / 2.0, total: 0.0 };

    /// Turns more of the row's `products` into weights, and brings its `sums` to their scale.
    #[inline(always)]
    pub fn weigh(&mut self, products: &mut [f32], factor: f32, sums: &mut [f32]) {
        self.raise(reduce(products, f32::MIN, |a, b| if b > a { b } else { a }), factor, sums);
        let largest = self.largest;
        products.iter_mut().for_each(|value| *value = exp2((*value - largest) * factor));
        self.total += reduce(products, 0.0, |a, b| a + b);
    }

    /// Takes in the row's softmax over other keys, and brings both rows of `sums` to one scale.
    pub fn join(&mut self, mut other: Self, factor: f32, sums: [&mut [f32]; 2]) {
        self.raise(other.largest, factor, sums[0]);
        other.raise(self.largest, factor, sums[1]);
        self.total += other.total;
    }

    pub fn log_sum_exp(self, factor: f32) -> f32 {
        (f64::from(self.largest) * f64::from(factor) * LN_2 + f64::from(self.total).ln()) as f32
    }

    /// Makes the total and the row's `sums` relative to `largest`, if that is larger.
    #[inline(always)]
    fn raise(&mut self, largest: f32, factor: f32, sums: &mut [f32]) {
        if largest > self.largest {
            let rescale = exp2((self.largest - largest) * factor);
            *self = Self { largest, total: self.total * rescale };
            sums.iter_mut().for_each(|sum| *sum *= rescale);
        }
    }
}

#[inline(always)]
fn reduce(values: &[f32], identity: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| combine(lanes[lane], chunk[lane]));
    }
    lanes.iter().chain(rest).copied().fold(identity, combine)
}

/// 2^x for x ≤ 0, without branches or calls so that loops over it vectorise. Results below the
/// normal range are zero, and NaN stays NaN.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    /// Adding this rounds to an integer and leaves it, as a biased exponent, in the low bits.
    const ROUND: f32 = (3 << 22) as f32 + 127.0;
    const TAYLOR: [f32; 8] = {
        let (mut terms, mut term, mut n) = ([0.0; 8], 1.0, 0);
        while n < terms.len() {
            terms[n] = term as f32;
            n += 1;
            term *= LN_2 / n as f64;
        }
        terms
    };
    let x = if x < -127.0 { -127.0 } else { x };
    let rounded = x + ROUND;
    let f = x - (rounded - ROUND);
    let [c0, c1, c2, c3, c4, c5, c6, c7] = TAYLOR;
    let fraction = c0 + f * (c1 + f * (c2 + f * (c3 + f * (c4 + f * (c5 + f * (c6 + f * c7))))));
    fraction * f32::from_bits(rounded.to_bits() << (f32::MANTISSA_DIGITS - 1))
}

#[cfg(test)]
mod tests {
    use super::exp2;

    #[test]
    fn exp2_is_accurate_over_the_normal_range() {
        for step in 0..=125_000 {
            let x = step as f32 / -1000.0;
            let error = f64::from(exp2(x)) / f64::from(x).exp2() - 1.0;
            assert!(error.abs() < 1.5e-7, "2^{x} is off by {error}");
        }
        assert_eq!([0.0, -200.0, f32::NEG_INFINITY].map(exp2), [1.0, 0.0, 0.0]);
        assert!(exp2(f32::NAN).is_nan());
    }
}
