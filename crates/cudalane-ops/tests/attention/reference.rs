//! Attention as its formula reads.

use rayon::prelude::*;

use crate::case::{Case, Results};
use crate::number::Number;

pub fn results(case: &Case) -> Results<f64> {
    attend(case, |x| x, |x| x)
}

pub fn exact(case: &Case) -> Vec<f64> {
    results(case).out
}

/// With every step rounded to f32. Its error is the yardstick where large scores magnify rounding.
pub fn plain_f32(case: &Case) -> Vec<f32> {
    attend(case, |x| f64::from(x as f32), |x| x).out.into_iter().map(|x| x as f32).collect()
}

/// With the weights and the results rounded to `T`, as in PyTorch's fused kernels, and nothing
/// else. Its error is the yardstick for the 16-bit types.
pub fn tensor_cores<T: Number>(case: &Case) -> Vec<f32> {
    let out = attend(case, |x| x, |weight| T::round(weight as f32).into()).out;
    out.into_iter().map(|x| T::round(x as f32)).collect()
}

/// The keys that a query sees, each with what the mask adds to its score.
fn seen(case: &Case, [entry, head, query]: [usize; 3]) -> Vec<(usize, f32)> {
    let [queries, keys] = case.sizes_of(entry);
    let in_range =
        |&key: &usize| match ((query + keys).checked_sub(key + queries), case.options.window) {
            (behind, Some(window)) => behind.is_some_and(|behind| behind < window),
            (behind, None) => behind.is_some() || !case.causal,
        };
    let mask = case.mask.as_ref().map(|mask| (&mask.terms, mask.strides()));
    let term = |key| {
        mask.map_or(0.0, |(terms, [b, h, q, k])| terms[entry * b + head * h + query * q + key * k])
    };
    let terms = (0..keys).filter(in_range).map(|key| (key, term(key)));
    terms.filter(|&(_, term)| term != f32::NEG_INFINITY).collect()
}

fn attend(
    case: &Case,
    round: impl Fn(f64) -> f64 + Sync,
    round_weight: impl Fn(f64) -> f64 + Sync,
) -> Results<f64> {
    let &Case { batch, heads, key_heads, queries, keys, dimension, value_dimension, .. } = case;
    let attend_row = |row: usize| {
        let index = [row / queries / heads, row / queries % heads, row % queries];
        let mut out = vec![0.0; value_dimension];
        if index[2] >= case.sizes_of(index[0])[0] {
            return (out, 0.0);
        }
        let (seen, first) = (seen(case, index), row / queries / (heads / key_heads) * keys);
        let query = &case.q[row * dimension..][..dimension];
        let score = |&(key, term): &(usize, f32)| {
            let key = &case.k[(first + key) * dimension..];
            let terms = query.iter().zip(key).map(|(&q, &k)| f64::from(q) * f64::from(k));
            let score =
                round(terms.fold(0.0, |sum, term| round(sum + term)) * f64::from(case.scale));
            let cap = case.options.softcap.map(f64::from);
            round(cap.map_or(score, |cap| cap * (score / cap).tanh()) + f64::from(term))
        };
        let scores: Vec<f64> = seen.iter().map(score).collect();
        let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| round((score - largest).exp())).collect();
        let total = round(weights.iter().sum());
        for (&weight, (key, _)) in weights.iter().zip(seen) {
            let (share, value) =
                (round(round_weight(weight) / total), &case.v[(first + key) * value_dimension..]);
            out.iter_mut().zip(value).for_each(|(o, &v)| *o = round(*o + share * f64::from(v)));
        }
        (out, largest + total.ln())
    };
    let (out, log_sum_exp): (Vec<_>, _) =
        (0..batch * heads * queries).into_par_iter().map(attend_row).unzip();
    Results { out: out.concat(), log_sum_exp }
}
