//! Attention as its formula reads.

use rayon::prelude::*;

use crate::case::Case;

pub fn exact(case: &Case) -> Vec<f64> {
    attend(case, |x| x)
}

/// With every step rounded to f32. Its error is the yardstick where large scores magnify rounding.
pub fn plain_f32(case: &Case) -> Vec<f32> {
    attend(case, |x| f64::from(x as f32)).into_iter().map(|x| x as f32).collect()
}

fn attend(case: &Case, round: impl Fn(f64) -> f64 + Sync) -> Vec<f64> {
    let &Case { heads, key_heads, queries, keys, dimension, .. } = case;
    let mut out = vec![0.0; case.q.len()];
    out.par_chunks_mut(dimension.max(1)).enumerate().for_each(|(row, out)| {
        let visible =
            if case.causal { (row % queries + 1 + keys).saturating_sub(queries) } else { keys };
        let first = row / queries / (heads / key_heads) * keys * dimension;
        let [k, v] = [&case.k, &case.v].map(|all| all[first..].chunks(dimension).take(visible));
        let query = &case.q[row * dimension..][..dimension];
        let score = |key: &[f32]| {
            let terms = query.iter().zip(key).map(|(&q, &k)| f64::from(q) * f64::from(k));
            round(terms.fold(0.0, |sum, term| round(sum + term)) * f64::from(case.scale))
        };
        let scores: Vec<f64> = k.map(score).collect();
        let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| round((score - largest).exp())).collect();
        let total = round(weights.iter().sum());
        for (weight, value) in weights.iter().zip(v) {
            let share = round(weight / total);
            out.iter_mut().zip(value).for_each(|(o, &v)| *o = round(*o + share * f64::from(v)));
        }
    });
    out
}
