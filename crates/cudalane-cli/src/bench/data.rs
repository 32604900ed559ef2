//! Seeded inputs.

use fastrand::Rng;
use rayon::prelude::*;

/// `len` draws from the standard normal distribution. They do not depend on the number of threads.
pub fn gaussian(seed: u64, len: usize) -> Vec<f32> {
    const CHUNK: usize = 1 << 16;
    let mut values = vec![0.0; len];
    let mut seeds = Rng::with_seed(seed);
    let chunks: Vec<_> = values.chunks_mut(CHUNK).map(|chunk| (chunk, seeds.fork())).collect();
    chunks.into_par_iter().for_each(|(chunk, mut rng)| {
        chunk.fill_with(|| {
            let radius = (-2.0 * (1.0 - rng.f32()).ln()).sqrt();
            radius * (std::f32::consts::TAU * rng.f32()).cos()
        });
    });
    values
}
