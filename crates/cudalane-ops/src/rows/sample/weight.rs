//! The arithmetic of a draw, which gives the same bits as `weight.cuh`.

/// 2^(31 + (x − peak)·rate), rounded to an integer.
pub(super) fn weight_of(x: f32, peak: f32, rate: f32) -> u32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12582912.0;
    const TAYLOR: [f32; 6] =
        [1.3333558e-3, 9.618129e-3, 5.550411e-2, 0.2402265, std::f32::consts::LN_2, 1.0];
    let exponent = ((x - peak) * rate).max(-33.0);
    let shifted = exponent + ROUNDER;
    let fraction = exponent - (shifted - ROUNDER);
    let power = TAYLOR.into_iter().fold(1.540353e-4, |power: f32, term| power * fraction + term);
    let scaled = f32::from_bits(power.to_bits().wrapping_add((shifted.to_bits() + 31) << 23));
    (scaled + 0.5) as u32
}

/// The first two words of Philox4x32-10, with `seed` as its key.
pub(super) fn random_bits(seed: u64, counter: u32) -> u64 {
    let halves = |wide: u64| [wide as u32, (wide >> 32) as u32];
    let (mut state, mut key) = ([counter, 0, 0, 0], halves(seed));
    for _ in 0..10 {
        let a = halves(0xd251_1f53 * u64::from(state[0]));
        let b = halves(0xcd9e_8d57 * u64::from(state[2]));
        state = [b[1] ^ state[1] ^ key[0], b[0], a[1] ^ state[3] ^ key[1], a[0]];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    u64::from(state[1]) << 32 | u64::from(state[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn philox_gives_its_known_answer() {
        assert_eq!(random_bits(0, 0), 0xe169_c58d_6627_e8d5);
    }

    #[test]
    fn weights_are_rounded_powers_of_two() {
        assert_eq!([0.0, f32::NEG_INFINITY].map(|x| weight_of(x, 0.0, 1.0)), [1 << 31, 0]);
        for x in (0..40_000).map(|step| step as f32 / -1000.0) {
            let exact = (31.0 + f64::from(x)).exp2();
            assert!((f64::from(weight_of(x, 0.0, 1.0)) - exact).abs() <= 0.5 + 3e-7 * exact, "{x}");
        }
    }
}
