//! A block's two products with a tile of keys.
//!
//! Many rows share a dense f32 copy of the tile, for a matrix product. A few, as in decoding, would
//! not repay its packing, so they take a short run of keys at a time, while it is in the L1 cache.

use std::ops::Range;

use crate::Float;
use crate::cpu_product::Sums;
use crate::float::ViaF32;

/// The most rows that take the keys in runs.
const FEW_ROWS: usize = 8;
const RUN_KEYS: usize = 32;
/// Independent sums in a dot product, which let the compiler use vectors.
const LANES: usize = 8;
/// The channels whose sums stay in registers over a run.
const HELD_CHANNELS: usize = 64;

/// Some keys of K or V, for a block of `rows`.
pub struct Tile<'a, T> {
    array: &'a [T],
    channels: usize,
    rows: usize,
    offsets: Vec<usize>,
    dense: Vec<f32>,
}

impl<'a, T: Float> Tile<'a, T> {
    pub fn new(array: &'a [T], channels: usize, rows: usize) -> Self {
        Self { array, channels, rows, offsets: Vec::new(), dense: Vec::new() }
    }

    /// Moves on to the keys at `offsets`, of which there is at least one.
    pub fn seek(&mut self, offsets: impl Iterator<Item = usize>) -> &mut Self {
        self.offsets.clear();
        offsets.for_each(|offset| self.offsets.push(offset));
        self
    }

    /// Sets `products` to `queries · tileᵀ`. Both are dense.
    #[inline(always)]
    pub fn multiply(&mut self, queries: &[f32], products: &mut [f32]) {
        let (rows, keys, channels) = (self.rows, self.offsets.len(), self.channels);
        if channels == 0 {
            return products.fill(0.0);
        }
        if rows > FEW_ROWS {
            let tile = (self.gather(0..keys), [1, channels]);
            return Sums::F32.product(
                [rows, keys, channels],
                (queries, [channels, 1]),
                tile,
                products,
                false,
            );
        }
        for run in runs(keys) {
            let dense = self.gather(run.clone());
            for (query, products) in queries.chunks(channels).zip(products.chunks_mut(keys)) {
                dots(query, dense, &mut products[run.clone()]);
            }
        }
    }

    /// Sets `sums` to `weights · tile`. Both are dense. A key whose weight is zero adds nothing,
    /// even if it is not finite.
    #[inline(always)]
    pub fn sum(&mut self, weights: &[f32], sums: &mut [f32]) {
        let (rows, keys, channels) = (self.rows, self.offsets.len(), self.channels);
        if channels == 0 {
            return;
        }
        if rows > FEW_ROWS {
            let tile = (self.gather(0..keys), [channels, 1]);
            Sums::F32.product([rows, channels, keys], (weights, [keys, 1]), tile, sums, false);
            if !sums.iter().fold(false, |any, sum| any | sum.is_nan()) {
                return;
            }
        }
        sums.fill(0.0);
        for run in runs(keys) {
            let dense = self.gather(run.clone());
            for (weights, sums) in weights.chunks(keys).zip(sums.chunks_mut(channels)) {
                let weights = &weights[run.clone()];
                let (held, rest) = sums.as_chunks_mut::<HELD_CHANNELS>();
                for (at, sums) in held.iter_mut().enumerate() {
                    add(sums, weights, &dense[at * HELD_CHANNELS..], channels);
                }
                if !rest.is_empty() {
                    add(rest, weights, &dense[held.len() * HELD_CHANNELS..], channels);
                }
            }
        }
    }

    #[inline(always)]
    fn gather(&mut self, keys: Range<usize>) -> &[f32] {
        self.dense.resize(keys.len() * self.channels, 0.0);
        for (key, &offset) in self.dense.chunks_mut(self.channels).zip(&self.offsets[keys]) {
            T::widen_slice(&self.array[offset..][..self.channels], key);
        }
        &self.dense
    }
}

fn runs(keys: usize) -> impl Iterator<Item = Range<usize>> {
    (0..keys).step_by(RUN_KEYS).map(move |first| first..keys.min(first + RUN_KEYS))
}

/// Sets `products` to those of `query` with dense `keys`.
#[inline(always)]
fn dots(query: &[f32], keys: &[f32], products: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if let (query, []) = query.as_chunks()
        && is_x86_feature_detected!("avx2")
    {
        // SAFETY: the processor has the instructions.
        return unsafe { dots_in_avx2(query, keys.as_chunks().0, products) };
    }
    let (chunks, rest) = query.as_chunks::<LANES>();
    for (product, key) in products.iter_mut().zip(keys.chunks(query.len())) {
        let ((of_key, rest_of_key), mut lanes) = (key.as_chunks::<LANES>(), [0.0; LANES]);
        for (a, b) in chunks.iter().zip(of_key) {
            (0..LANES).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
        }
        *product = lanes.into_iter().chain(rest.iter().zip(rest_of_key).map(|(a, b)| a * b)).sum();
    }
}

/// The compiler finds only narrow vectors for a sum across lanes. This takes four keys at a time.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn dots_in_avx2(query: &[[f32; LANES]], keys: &[[f32; LANES]], products: &mut [f32]) {
    use std::arch::x86_64::{_mm256_add_ps, _mm256_hadd_ps, _mm256_mul_ps, _mm256_setzero_ps};

    use bytemuck::cast;

    let (len, last) = (query.len(), products.len() - 1);
    for (first, products) in (0..).step_by(4).zip(products.chunks_mut(4)) {
        // Past the last key, it serves again.
        let key = |at: usize| &keys[(first + at).min(last) * len..][..len];
        let (four, mut sums) = ([key(0), key(1), key(2), key(3)], [_mm256_setzero_ps(); 4]);
        for (at, &channels) in query.iter().enumerate() {
            for (sum, key) in sums.iter_mut().zip(four) {
                *sum = _mm256_add_ps(*sum, _mm256_mul_ps(cast(channels), cast(key[at])));
            }
        }
        let pairs = [_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3])];
        let [low, high]: [[f32; 4]; 2] = cast(_mm256_hadd_ps(pairs[0], pairs[1]));
        products.iter_mut().zip(0..4).for_each(|(product, at)| *product = low[at] + high[at]);
    }
}

/// Adds to `sums` the weighted rows of `values`, which are `stride` apart. Summing them apart first
/// keeps the rounding error small.
#[inline(always)]
fn add(sums: &mut [f32], weights: &[f32], values: &[f32], stride: usize) {
    let part = &mut [0.0; HELD_CHANNELS][..sums.len()];
    for (at, &weight) in weights.iter().enumerate() {
        if weight != 0.0 {
            let value = &values[at * stride..][..sums.len()];
            part.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    sums.iter_mut().zip(part).for_each(|(sum, part)| *sum += *part);
}
