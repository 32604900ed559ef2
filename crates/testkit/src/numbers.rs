//! Seeded data, and comparisons that fail on NaN.

use fastrand::Rng;

/// `len` draws from the standard normal distribution.
pub fn gaussian(rng: &mut Rng, len: usize) -> Vec<f32> {
    let draw = |_| {
        let radius = (-2.0 * (1.0 - rng.f64()).ln()).sqrt();
        (radius * (std::f64::consts::TAU * rng.f64()).cos()) as f32
    };
    (0..len).map(draw).collect()
}

/// The relative L2 error of `actual`. It is infinite if either holds a NaN, so that any bound fails.
#[track_caller]
pub fn relative_error(actual: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    let squares = actual.iter().zip(expected).map(|(&a, e)| (f64::from(a) - e).powi(2));
    let (error, norm) = (squares.sum::<f64>(), expected.iter().map(|e| e * e).sum::<f64>());
    match (error / norm).sqrt() {
        _ if error == 0.0 => 0.0,
        ratio if ratio.is_nan() => f64::INFINITY,
        ratio => ratio,
    }
}
