//! Some rows of one head, from Q to their results.

use std::f64::consts::LOG2_E;
use std::ops::Range;

use super::head::{Head, Inputs};
use super::products::Tile;
use super::softmax::Softmax;
use crate::Float;
use crate::float::ViaF32;

const TILE_KEYS: usize = 192;
/// More keys than this are computed as two halves.
const SPLIT_KEYS: usize = 16 * TILE_KEYS;
/// With a row of Q below 2 to this power, neither its product with finite keys nor the difference
/// of two such products can overflow.
const QUERY_EXPONENT: i32 = -10;
/// Under a soft cap or an additive mask, products are replaced by this fraction of their scores,
/// which are held to `LARGEST_RESCORED`. Then adding a finite mask cannot overflow either.
const RESCORED_UNIT: f32 = 0.25;
const LARGEST_RESCORED: f32 = f32::MAX / 2.0;

pub struct Block<'a, T> {
    head: Head<'a>,
    inputs: Inputs<'a, T>,
    rows: Range<usize>,
    /// Dense rows of Q, each scaled by a power of two and by the sign of the scale.
    queries: Vec<f32>,
    /// What turns each row's products into scores in base two.
    factors: Vec<f32>,
}

/// A block's softmax and weighted sums over some of the keys.
struct Partial {
    softmax: Vec<Softmax>,
    sums: Vec<f32>,
}

impl<'a, T: Float> Block<'a, T> {
    /// There is at least one row.
    pub fn new(head: Head<'a>, inputs: Inputs<'a, T>, rows: Range<usize>) -> Self {
        let problem = head.problem;
        let mut queries = vec![0.0; rows.len() * problem.dimension];
        let sign = if problem.scale == 0.0 { 0.0 } else { f64::from(problem.scale.signum()) };
        let load = |(at, row)| {
            let query = &mut queries[at * problem.dimension..][..problem.dimension];
            T::widen_slice(&inputs.q[head.row(problem.q, row)..][..query.len()], query);
            let largest = query.iter().fold(0, |largest, x| x.abs().to_bits().max(largest));
            // The row's magnitudes are all below 2^exponent.
            let exponent = (largest >> (f32::MANTISSA_DIGITS - 1)) as i32 + f32::MIN_EXP - 1;
            let shrink = 2f64.powi(QUERY_EXPONENT - exponent);
            query.iter_mut().for_each(|x| *x = (f64::from(*x) * (shrink * sign)) as f32);
            let factor = (f64::from(problem.scale.abs()) * LOG2_E / shrink) as f32;
            // Finite and not zero, so that neither a difference of zero nor a hidden key gives NaN.
            factor.clamp(f32::from_bits(1), f32::MAX)
        };
        let factors = rows.clone().enumerate().map(load).collect();
        Self { head, inputs, rows, queries, factors }
    }

    /// The dense rows of the output, and each one's log-sum-exp.
    pub fn run(&self) -> (Vec<f32>, Vec<f32>) {
        let [first, last] = [self.rows.start, self.rows.end - 1].map(|row| self.head.visible(row));
        let Partial { softmax, mut sums } = self.attend(first.start..last.end);
        let finish = |(at, softmax): (usize, Softmax)| {
            let sums = self.sums_of(&mut sums, at);
            if softmax.total == 0.0 {
                sums.fill(0.0);
            } else {
                sums.iter_mut().for_each(|sum| *sum /= softmax.total);
            }
            softmax.log_sum_exp(self.weight_factor(at))
        };
        let totals = softmax.into_iter().enumerate().map(finish).collect();
        (sums, totals)
    }

    fn sums_of<'s>(&self, sums: &'s mut [f32], at: usize) -> &'s mut [f32] {
        let channels = self.head.problem.value_dimension;
        &mut sums[at * channels..][..channels]
    }

    /// What turns the results of [`adjust`](Self::adjust) into scores in base two.
    fn weight_factor(&self, at: usize) -> f32 {
        if self.head.problem.rescores() { LOG2_E as f32 / RESCORED_UNIT } else { self.factors[at] }
    }

    fn attend(&self, keys: Range<usize>) -> Partial {
        if keys.len() > SPLIT_KEYS {
            let middle = keys.start + (keys.len() / 2).next_multiple_of(TILE_KEYS);
            let (first, second) =
                rayon::join(|| self.attend(keys.start..middle), || self.attend(middle..keys.end));
            return self.merge(first, second);
        }
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the instructions.
            return unsafe { self.by_tiles_in_avx2(keys) };
        }
        self.by_tiles(keys)
    }

    /// The same arithmetic, in wider vectors.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn by_tiles_in_avx2(&self, keys: Range<usize>) -> Partial {
        self.by_tiles(keys)
    }

    /// Its loops are all inlined, so that they take the caller's instructions.
    #[inline(always)]
    fn by_tiles(&self, keys: Range<usize>) -> Partial {
        let (problem, rows) = (self.head.problem, self.rows.len());
        let sums = vec![0.0; rows * problem.value_dimension];
        let mut part = sums.clone();
        let mut partial = Partial { softmax: vec![Softmax::EMPTY; rows], sums };
        let mut scratch = vec![0.0; rows * keys.len().min(TILE_KEYS)];
        let mut k = Tile::new(self.inputs.k, problem.dimension, rows);
        let mut v = Tile::new(self.inputs.v, problem.value_dimension, rows);
        for first_key in keys.clone().step_by(TILE_KEYS) {
            let tile = first_key..keys.end.min(first_key + TILE_KEYS);
            let weights = &mut scratch[..rows * tile.len()];
            k.seek(self.head.keys(problem.k, tile.clone())).multiply(&self.queries, weights);
            for (at, weights) in weights.chunks_exact_mut(tile.len()).enumerate() {
                self.weigh(&mut partial, at, tile.clone(), weights);
            }
            // Summing each tile apart keeps the rounding error of a long sequence small.
            v.seek(self.head.keys(problem.v, tile)).sum(weights, &mut part);
            partial.sums.iter_mut().zip(&part).for_each(|(sum, part)| *sum += part);
        }
        partial
    }

    /// Turns a row's products with `tile` into weights, and brings `partial`'s softmax and the
    /// scale of its sums up to date.
    #[inline(always)]
    fn weigh(&self, partial: &mut Partial, at: usize, tile: Range<usize>, weights: &mut [f32]) {
        let visible = self.head.visible(self.rows.start + at);
        let [start, end] =
            [visible.start, visible.end].map(|key| key.clamp(tile.start, tile.end) - tile.start);
        weights[..start].fill(0.0);
        weights[end..].fill(0.0);
        let seen = &mut weights[start..end];
        self.adjust(at, tile.start + start, seen);
        let sums = self.sums_of(&mut partial.sums, at);
        partial.softmax[at].weigh(seen, self.weight_factor(at), sums);
    }

    /// Applies the soft cap and the mask array to a row's products with the keys from `first_key`.
    /// A hidden one is replaced by minus infinity, so that not even a NaN in K comes through.
    fn adjust(&self, at: usize, first_key: usize, products: &mut [f32]) {
        let problem = self.head.problem;
        if problem.rescores() {
            let to_score = self.factors[at] * std::f32::consts::LN_2;
            for product in &mut *products {
                let score = *product * to_score;
                let score = problem.softcap.map_or(score, |cap| cap * (score / cap).tanh());
                *product = score.clamp(-LARGEST_RESCORED, LARGEST_RESCORED) * RESCORED_UNIT;
            }
        }
        let Some([strides @ .., stride]) = problem.mask.map(|mask| mask.strides) else { return };
        let row = self.head.mask_row(strides, self.rows.start + at);
        let places = products.iter_mut().zip((first_key..).map(|key| row + key * stride));
        if let Some(mask) = self.inputs.boolean_mask {
            places
                .filter(|&(_, at)| mask[at] == 0)
                .for_each(|(score, _)| *score = f32::NEG_INFINITY);
        } else if let Some(mask) = self.inputs.additive_mask {
            for (score, at) in places {
                let term = mask[at].widen();
                *score =
                    if term == f32::NEG_INFINITY { term } else { *score + term * RESCORED_UNIT };
            }
        }
    }

    fn merge(&self, mut first: Partial, mut second: Partial) -> Partial {
        for (at, (softmax, other)) in first.softmax.iter_mut().zip(second.softmax).enumerate() {
            let sums = [&mut first.sums, &mut second.sums].map(|sums| self.sums_of(sums, at));
            softmax.join(other, self.weight_factor(at), sums);
        }
        first.sums.iter_mut().zip(second.sums).for_each(|(sum, other)| *sum += other);
        first
    }
}
