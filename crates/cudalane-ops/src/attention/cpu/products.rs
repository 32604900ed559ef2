//! A block's two products with a tile of keys.
//!
//! Many rows share a dense f32 copy of the tile, for a matrix product. A few, as in decoding, would
//! not repay that, so they take the keys one by one from where they lie.

use super::super::problem::MAX_DIMENSION;
use crate::Float;
use crate::cpu_product::product;

/// The most rows that take the keys one by one.
const FEW_ROWS: usize = 8;
/// Independent sums in a dot product, which let the compiler use vectors.
const LANES: usize = 16;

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
    pub fn multiply(&mut self, queries: &[f32], products: &mut [f32]) {
        let (rows, keys, channels) = (self.rows, self.offsets.len(), self.channels);
        if channels == 0 {
            products.fill(0.0);
        } else if rows > FEW_ROWS {
            let tile = (self.gather(), [1, channels]);
            product([rows, keys, channels], (queries, [channels, 1]), tile, products, false);
        } else {
            self.for_each_key(|at, key| {
                for (row, query) in queries.chunks_exact(channels).enumerate() {
                    products[row * keys + at] = dot(query, key);
                }
            });
        }
    }

    /// Sets `sums` to `weights · tile`. Both are dense. A key whose weight is zero adds nothing, even
    /// if it is not finite.
    pub fn sum(&mut self, weights: &[f32], sums: &mut [f32]) {
        let (rows, keys, channels) = (self.rows, self.offsets.len(), self.channels);
        if channels == 0 {
            return;
        }
        if rows > FEW_ROWS {
            let tile = (self.gather(), [channels, 1]);
            product([rows, channels, keys], (weights, [keys, 1]), tile, sums, false);
            if !sums.iter().fold(false, |any, sum| any | sum.is_nan()) {
                return;
            }
        }
        sums.fill(0.0);
        self.for_each_key(|at, value| {
            for (row, sums) in sums.chunks_exact_mut(channels).enumerate() {
                let weight = weights[row * keys + at];
                if weight != 0.0 {
                    sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        });
    }

    fn gather(&mut self) -> &[f32] {
        self.dense.resize(self.offsets.len() * self.channels, 0.0);
        for (key, &offset) in self.dense.chunks_exact_mut(self.channels).zip(&self.offsets) {
            T::widen_slice(&self.array[offset..][..self.channels], key);
        }
        &self.dense
    }

    #[inline(always)]
    fn for_each_key(&self, mut visit: impl FnMut(usize, &[f32])) {
        let key = &mut [0.0; MAX_DIMENSION][..self.channels];
        for (at, &offset) in self.offsets.iter().enumerate() {
            T::widen_slice(&self.array[offset..][..self.channels], key);
            visit(at, key);
        }
    }
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    let quad: [f32; 4] =
        std::array::from_fn(|i| (lanes[i] + lanes[i + 8]) + (lanes[i + 4] + lanes[i + 12]));
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum();
    (quad[0] + quad[2]) + (quad[1] + quad[3]) + rest
}
