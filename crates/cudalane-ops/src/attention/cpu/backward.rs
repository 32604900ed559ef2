//! The backward pass on the CPU, with the formulas and the two sides of
//! `kernels/backward/arrays.cuh`.

use std::ops::Range;
use std::sync::Mutex;

use cudalane::{Result, Stream, View};
use rayon::prelude::*;

use super::super::layout::Strides;
use super::super::problem::{OPERATION, Problem};
use super::super::{AttentionExtras, AttentionGradients};
use super::head::{Head, Inputs};
use crate::Float;
use crate::cpu_product::Sums;
use crate::float::ViaF32;
use crate::jit::lock;

const TILE: usize = 96;

/// `strides` are those of the gradients of Q, K, V and the output.
pub fn queue<'a, T: Float>(
    stream: &Stream,
    (problem, strides): (Problem, [Strides; 4]),
    [q, k, v]: [View<'a, T>; 3],
    extras: AttentionExtras<'a, T>,
    gradients: AttentionGradients<'a, T>,
) -> Result<()> {
    let AttentionGradients { out, log_sum_exp, d_out, wanted: [d_q, d_k, d_v], .. } = gradients;
    let operands = ((q, k, v), extras.tables(), (out, log_sum_exp, d_out), (d_q, d_k, d_v));
    stream.compute(OPERATION, operands, move |(qkv, tables, saved, (d_q, d_k, d_v))| {
        let ((out, log_sum_exp, d_out), inputs) = (saved, Inputs::new(qkv, tables));
        let pass = Pass { problem: &problem, strides, inputs, out, log_sum_exp, d_out };
        d_q.into_iter().for_each(|d_q| pass.of_queries(d_q));
        if d_k.is_some() || d_v.is_some() {
            pass.of_keys([d_k, d_v]);
        }
        Ok(())
    })
}

/// Some rows of an array, dense and in f32.
struct Matrix {
    values: Vec<f32>,
    rows: usize,
    channels: usize,
}

impl Matrix {
    fn zeros(rows: usize, channels: usize) -> Self {
        Self { values: vec![0.0; rows * channels], rows, channels }
    }

    fn gather<T: Float>(array: &[T], offsets: &[usize], channels: usize) -> Self {
        let mut matrix = Self::zeros(offsets.len(), channels);
        for (row, &offset) in matrix.values.chunks_mut(channels.max(1)).zip(offsets) {
            T::widen_slice(&array[offset..][..channels], row);
        }
        matrix
    }

    fn scatter<T: Float>(&mut self, scale: f32, array: &mut [T], offsets: &[usize]) {
        self.values.iter_mut().for_each(|value| *value *= scale);
        for (row, &offset) in self.values.chunks(self.channels.max(1)).zip(offsets) {
            T::narrow_slice(row, &mut array[offset..][..row.len()]);
        }
    }

    /// self · otherᵀ.
    fn times_transposed(&self, other: &Self) -> Self {
        let (mut result, strides) = (Self::zeros(self.rows, other.rows), [self.channels, 1]);
        if self.channels > 0 {
            let (sizes, b) = ([self.rows, other.rows, self.channels], [1, self.channels]);
            Sums::F64.product(
                sizes,
                (&self.values, strides),
                (&other.values, b),
                &mut result.values,
                false,
            );
        }
        result
    }

    /// Adds `weights`, or their transpose, times `factor`. What is not finite in `factor` counts as
    /// zero, so that a weight of zero hides it.
    fn add(&mut self, weights: &Self, is_transposed: bool, mut factor: Self) {
        factor.values.iter_mut().filter(|x| !x.is_finite()).for_each(|x| *x = 0.0);
        if self.channels > 0 {
            let strides = if is_transposed { [1, weights.channels] } else { [weights.channels, 1] };
            let (a, b) = ((&*weights.values, strides), (&*factor.values, [self.channels, 1]));
            let mut part = vec![0.0; self.values.len()];
            Sums::F64.product([self.rows, self.channels, factor.rows], a, b, &mut part, false);
            self.values.iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
        }
    }
}

struct Queries {
    rows: Range<usize>,
    q: Matrix,
    d_out: Matrix,
    /// Each row's log-sum-exp and δ.
    shifts: Vec<[f32; 2]>,
}

struct Keys {
    first: usize,
    k: Matrix,
    v: Matrix,
}

struct Pass<'a, T> {
    problem: &'a Problem,
    strides: [Strides; 4],
    inputs: Inputs<'a, T>,
    out: &'a [T],
    log_sum_exp: &'a [f32],
    d_out: &'a [T],
}

fn tiles(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(TILE).map(move |first| first..range.end.min(first + TILE))
}

fn row_offsets(head: &Head, strides: Strides, rows: &Range<usize>) -> Vec<usize> {
    rows.clone().map(|row| head.row(strides, row)).collect()
}

/// The keys that any of `rows` sees.
fn seen(head: &Head, rows: &Range<usize>) -> Range<usize> {
    head.visible(rows.start).start..head.visible(rows.end - 1).end
}

impl<T: Float> Pass<'_, T> {
    fn queries(&self, head: &Head, rows: Range<usize>) -> Queries {
        let Problem { dimension, value_dimension, .. } = *self.problem;
        let gather = |array, strides, channels| {
            Matrix::gather(array, &row_offsets(head, strides, &rows), channels)
        };
        let out = gather(self.out, self.problem.out, value_dimension);
        let d_out = gather(self.d_out, self.strides[3], value_dimension);
        let logs = row_offsets(head, self.problem.log_sum_exp.unwrap_or_default(), &rows);
        let shifts = logs.into_iter().enumerate().map(|(at, log)| {
            let term = |i: usize| f64::from(out.values[i]) * f64::from(d_out.values[i]);
            let delta: f64 = (at * value_dimension..(at + 1) * value_dimension).map(term).sum();
            [self.log_sum_exp[log], delta as f32]
        });
        let (shifts, q) = (shifts.collect(), gather(self.inputs.q, self.problem.q, dimension));
        Queries { rows, q, d_out, shifts }
    }

    fn keys(&self, head: &Head, keys: Range<usize>) -> Keys {
        let gather = |array, strides, channels| {
            Matrix::gather(array, &Vec::from_iter(head.keys(strides, keys.clone())), channels)
        };
        let k = gather(self.inputs.k, self.problem.k, self.problem.dimension);
        let v = gather(self.inputs.v, self.problem.v, self.problem.value_dimension);
        Keys { first: keys.start, k, v }
    }

    /// P and dS.
    fn weights(&self, head: &Head, queries: &Queries, keys: &Keys) -> [Matrix; 2] {
        let Problem { scale, softcap, mask, .. } = *self.problem;
        let mut weights = queries.q.times_transposed(&keys.k);
        let mut slopes = queries.d_out.times_transposed(&keys.v);
        let rows =
            weights.values.chunks_mut(keys.k.rows).zip(slopes.values.chunks_mut(keys.k.rows));
        let [mask_strides @ .., key_stride] = mask.map_or([0; 4], |mask| mask.strides);
        for (((weights, slopes), row), [log_sum_exp, delta]) in
            rows.zip(queries.rows.clone()).zip(&queries.shifts)
        {
            let (visible, mask_row) = (head.visible(row), head.mask_row(mask_strides, row));
            for ((weight, slope), key) in weights.iter_mut().zip(slopes).zip(keys.first..) {
                let at = mask_row + key * key_stride;
                let term = self.inputs.additive_mask.map_or(0.0, |mask| mask[at].widen());
                let is_masked = self.inputs.boolean_mask.is_some_and(|mask| mask[at] == 0);
                if is_masked || term == f32::NEG_INFINITY || !visible.contains(&key) {
                    (*weight, *slope) = (0.0, 0.0);
                    continue;
                }
                let (score, gain) = softcap.map_or((*weight * scale, 1.0), |cap| {
                    let squashed = (*weight * scale / cap).tanh();
                    (cap * squashed, 1.0 - squashed * squashed)
                });
                // δ brings in what is not finite in dO, which `Matrix::add` leaves out.
                *weight = (score + term - log_sum_exp).exp() + 0.0 * delta;
                *slope = *weight * (*slope - delta) * gain;
            }
        }
        [weights, slopes]
    }

    /// Calls `work` on all cores, with each head and the first of each tile of `length`.
    fn for_each_tile(&self, length: usize, work: impl Fn(Head, usize) + Sync) {
        let tiles = length.div_ceil(TILE);
        (0..self.problem.heads * tiles).into_par_iter().for_each(|task| {
            work(Head::new(self.problem, &self.inputs, task / tiles), task % tiles * TILE);
        });
    }

    fn of_queries(&self, d_q: &mut [T]) {
        // Strides can interleave the tiles' rows, so the tiles take turns to store them.
        let d_q = Mutex::new(d_q);
        self.for_each_tile(self.problem.rows, |head, first| {
            let Some(rows) = tiles(first..head.rows()).next() else { return };
            let (queries, mut sums) = (
                self.queries(&head, rows.clone()),
                Matrix::zeros(rows.len(), self.problem.dimension),
            );
            for keys in tiles(seen(&head, &rows)).map(|keys| self.keys(&head, keys)) {
                let [_, slopes] = self.weights(&head, &queries, &keys);
                sums.add(&slopes, false, keys.k);
            }
            let offsets = row_offsets(&head, self.strides[0], &rows);
            sums.scatter(self.problem.scale, &mut lock(&d_q), &offsets);
        });
    }

    fn of_keys(&self, wanted: [Option<&mut [T]>; 2]) {
        let Problem { keys: capacity, dimension, value_dimension, scale, .. } = *self.problem;
        let wanted = wanted.map(|gradient| gradient.map(Mutex::new));
        self.for_each_tile(capacity, |head, first| {
            let range = first..capacity.min(first + TILE);
            let keys = self.keys(&head, range.clone());
            let mut sums =
                [dimension, value_dimension].map(|size| Matrix::zeros(range.len(), size));
            let meets = |seen: Range<usize>| seen.start < range.end && range.start < seen.end;
            for rows in tiles(0..head.rows()).filter(|rows| meets(seen(&head, rows))) {
                let queries = self.queries(&head, rows);
                let [weights, slopes] = self.weights(&head, &queries, &keys);
                sums[0].add(&slopes, true, queries.q);
                sums[1].add(&weights, true, queries.d_out);
            }
            for (index, scale) in [scale, 1.0].into_iter().enumerate() {
                let Some(gradient) = &wanted[index] else { continue };
                let offsets = Vec::from_iter(head.keys(self.strides[1 + index], range.clone()));
                sums[index].scatter(scale, &mut lock(gradient), &offsets);
            }
        });
    }
}
