//! Sampling on the CPU, by selecting and sorting.

use rayon::prelude::*;

use super::Problem;
use super::weight::{random_bits, weight_of};
use crate::Float;
use crate::rows::host;

pub(super) fn run<T: Float>(
    problem: &Problem,
    logits: &[T],
    seeds: &[u64],
    counters: &[u32],
    tokens: &mut [u32],
) {
    let Problem { shape, stride, .. } = *problem;
    host::for_each(tokens[..shape.rows].par_iter_mut(), shape.columns, |scratch, row, token| {
        let logits = host::widened(&logits[row * stride..][..shape.columns], scratch);
        *token = draw(problem, logits, random_bits(seeds[row], counters[row])) as u32;
    });
}

fn draw(problem: &Problem, logits: &[f32], random: u64) -> usize {
    let (argmax, peak) = host::largest(logits.iter().copied().enumerate()).unwrap_or_default();
    if !peak.is_finite() {
        return argmax;
    }
    let weight = |&x: &f32| u64::from(weight_of(x, peak, problem.rate));
    let falling = |a: &f32, b: &f32| b.total_cmp(a);
    let mut least = f32::NEG_INFINITY;
    if let Some(last) = problem.top_k.checked_sub(1) {
        least = *logits.to_vec().select_nth_unstable_by(last, falling).1;
    }
    if problem.top_p < 1.0 {
        let mut kept: Vec<f32> = logits.iter().copied().filter(|&x| x >= least).collect();
        kept.sort_unstable_by(falling);
        let weights: Vec<u64> = kept.iter().map(weight).collect();
        let share = |total| ((problem.top_p * total as f64).ceil() as u64).clamp(1, total);
        least = kept[locate(&weights, share)];
    }
    let weights: Vec<u64> =
        logits.iter().map(|x| if *x >= least { weight(x) } else { 0 }).collect();
    locate(&weights, |total| ((u128::from(random) * u128::from(total)) >> 64) as u64 + 1)
}

/// The first index at which the running sum of `weights` reaches `depth_in` their total.
fn locate(weights: &[u64], depth_in: impl FnOnce(u64) -> u64) -> usize {
    let (depth, mut sum) = (depth_in(weights.iter().sum()), 0);
    let falls_short = |weight: &&u64| {
        sum += **weight;
        sum < depth
    };
    weights.iter().take_while(falls_short).count()
}
