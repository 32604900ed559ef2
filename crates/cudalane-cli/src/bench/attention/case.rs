//! The sizes of an attention, its arrays and its exact results.

use std::fmt;

use anyhow::Result;
use cudalane::{Buffer, Stream};
use cudalane_ops::{Attention, Float};
use rayon::prelude::*;

use crate::bench::samples::{Stretches, Values};

pub type Arrays<T> = ([Buffer<T>; 3], Buffer<T>);

/// What Q, K and V repeat.
pub fn values<T: Float>(stream: &Stream) -> Result<[Values<T>; 3]> {
    Ok([Values::new(stream, 1)?, Values::new(stream, 2)?, Values::new(stream, 3)?])
}

#[derive(Clone, Copy)]
pub struct Case {
    /// Batch, heads, queries, keys and dimension.
    pub sizes: [usize; 5],
    pub key_heads: usize,
    pub causal: bool,
}

impl Case {
    pub fn new(sizes: [usize; 5], causal: bool) -> Self {
        Self { sizes, key_heads: sizes[1], causal }
    }

    /// The elements in Q or the output, and in K or V.
    pub fn lengths(&self) -> [usize; 2] {
        let [batch, heads, queries, keys, dimension] = self.sizes;
        [heads * queries, self.key_heads * keys].map(|rows| batch * rows * dimension)
    }

    pub fn attention(&self) -> Attention {
        let [batch, heads, queries, keys, dimension] = self.sizes;
        let attention = Attention::new(batch, heads, queries, keys, dimension);
        attention.key_heads(self.key_heads).causal(self.causal)
    }

    /// Q, K and V, with room for the output.
    pub fn arrays<T: Float>(
        &self,
        stream: &Stream,
        [q, k, v]: &[Values<T>; 3],
    ) -> Result<Arrays<T>> {
        let [in_q, in_k] = self.lengths();
        let inputs =
            [q.repeated(stream, in_q)?, k.repeated(stream, in_k)?, v.repeated(stream, in_k)?];
        Ok((inputs, stream.zeros(in_q)?))
    }

    /// At most `count` rows of the output in f64, which include the first and the last. `place`
    /// gives a key's row in K and V, from the one that it has in a dense array.
    pub fn exact_rows<T: Float>(
        &self,
        values: &[Values<T>; 3],
        count: usize,
        place: impl Fn(usize) -> usize + Sync,
    ) -> Stretches {
        let [.., dimension] = self.sizes;
        let rows = self.lengths()[0] / dimension;
        let count = count.min(rows);
        let stretch = |which: usize| {
            let row = (rows - 1) * which / (count - 1).max(1);
            (row * dimension, self.exact_row(values, row, &place))
        };
        Stretches((0..count).into_par_iter().map(stretch).collect())
    }

    fn exact_row<T: Float>(
        &self,
        [q, k, v]: &[Values<T>; 3],
        row: usize,
        place: impl Fn(usize) -> usize,
    ) -> Vec<f64> {
        let [_, heads, queries, keys, dimension] = self.sizes;
        let visible =
            if self.causal { (row % queries + 1 + keys).saturating_sub(queries) } else { keys };
        let first_key = row / queries / (heads / self.key_heads) * keys;
        let (mut sums, mut total) = (vec![0.0; dimension], f64::MIN_POSITIVE);
        for key in (first_key..first_key + visible).map(place) {
            let term = |channel| q.at(row * dimension + channel) * k.at(key * dimension + channel);
            // Gaussian data keeps the scores far from where this would overflow.
            let weight = ((0..dimension).map(term).sum::<f64>() / (dimension as f64).sqrt()).exp();
            total += weight;
            for (channel, sum) in sums.iter_mut().enumerate() {
                *sum += weight * v.at(key * dimension + channel);
            }
        }
        sums.into_iter().map(|sum| sum / total).collect()
    }
}

/// The name by which the peer knows the case too.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [batch, heads, queries, keys, dimension] = self.sizes;
        write!(f, "{batch}x{heads}x{queries}x{keys}x{dimension}")?;
        if self.key_heads != heads {
            write!(f, "-kv{}", self.key_heads)?;
        }
        if self.causal {
            write!(f, "-causal")?;
        }
        Ok(())
    }
}
