//! Seeded inputs.

use cudalane::{Buffer, Pod, Result, Stream};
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

/// `len` elements on the device: `pattern`, which is not empty, again and again.
pub fn repeat<T: Pod>(stream: &Stream, pattern: &[T], len: usize) -> Result<Buffer<T>> {
    let (mut data, mut filled) = (stream.zeros(len)?, len.min(pattern.len()));
    stream.upload_into(&pattern[..filled], data.slice_mut(..filled)?)?;
    while filled < len {
        let more = filled.min(len - filled);
        let (source, rest) = data.view_mut().split_at(filled)?;
        stream.copy(source.slice(..more)?, rest.into_slice(..more)?)?;
        filled += more;
    }
    Ok(data)
}
