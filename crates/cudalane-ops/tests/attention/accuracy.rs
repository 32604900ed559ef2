//! The accuracy rule, on data that would break a careless use of f16 or of `exp`.

use testkit::{Outcome, Rng, ensure, relative_error};

use crate::case::{Case, TOLERANCE, within};
use crate::common::Target;
use crate::reference;

/// Runs `test` on shapes for tiles of three widths, for split keys, and for a few keys.
fn on_shapes(causal: bool, test: impl Fn(Case, &mut Rng) -> Outcome) -> Outcome {
    let mut rng = Rng::with_seed(7);
    let shapes = [
        [1, 2, 100, 140, 64],
        [1, 2, 70, 90, 128],
        [2, 1, 40, 70, 256],
        [1, 2, 4, 3300, 40],
        [40, 20, 4, 6, 12],
    ];
    shapes.into_iter().try_for_each(|shape| test(Case::new(shape, 2, causal, &mut rng), &mut rng))
}

/// Multiplies element `at` by `factor(at)`.
fn rescale(values: &mut [f32], factor: impl Fn(usize) -> f32) {
    values.iter_mut().enumerate().for_each(|(at, value)| *value *= factor(at));
}

/// Factors from 2^-40 to 2^40 that include both ends, and are mostly not powers of two.
fn wide_factors(rng: &mut Rng, count: usize) -> Vec<f32> {
    let mut exponents = vec![40.0, -40.0];
    exponents.resize_with(count, || rng.f32() * 80.0 - 40.0);
    rng.shuffle(&mut exponents);
    exponents.into_iter().map(f32::exp2).collect()
}

pub fn reciprocal_scales(target: &Target) -> Outcome {
    on_shapes(false, |plain, _| {
        // Exponents for Q, K and V. The scale makes up for the first two.
        for [q, k, v] in [[40, -40, 40], [-40, 40, -40], [40, 40, 0], [-40, -40, 0], [100, -100, 0]]
        {
            let mut case = plain.clone();
            rescale(&mut case.q, |_| 2f32.powi(q));
            rescale(&mut case.k, |_| 2f32.powi(k));
            rescale(&mut case.v, |_| 2f32.powi(v));
            case.scale *= 2f32.powi(-q - k);
            case.check(target)?;
        }
        Ok(())
    })
}

/// V's channels are scaled too, and each must be accurate at its own size.
pub fn reciprocal_scales_by_channel(target: &Target) -> Outcome {
    on_shapes(true, |mut case, rng| {
        let dimension = case.dimension;
        let [qk, v] = [(); 2].map(|()| wide_factors(rng, dimension));
        rescale(&mut case.q, |at| qk[at % dimension]);
        rescale(&mut case.k, |at| qk[at % dimension].recip());
        rescale(&mut case.v, |at| v[at % dimension]);
        let (mut result, mut exact) = (case.run(target)?, reference::exact(&case));
        for (at, (result, exact)) in result.iter_mut().zip(&mut exact).enumerate() {
            let undo = (-v[at % dimension].log2().round()).exp2();
            (*result, *exact) = (*result * undo, *exact * f64::from(undo));
        }
        within(&result, &exact, TOLERANCE, &case)
    })
}

/// Some queries and keys are far smaller than the rest, and some are zero.
pub fn scaled_rows(target: &Target) -> Outcome {
    on_shapes(false, |mut case, _| {
        let dimension = case.dimension;
        let factor = |at: usize| [1.0, 1e-12, 1.0, 0.0, 1e-3][at / dimension % 5];
        rescale(&mut case.q, factor);
        rescale(&mut case.k, factor);
        case.check(target)
    })
}

/// A channel that is zero or tiny in every query lets K's be as large as any, and the other way.
pub fn idle_channels(target: &Target) -> Outcome {
    on_shapes(true, |plain, _| {
        let by_channel = |factors: [f32; 4]| move |at: usize| factors[at % plain.dimension % 4];
        for (q, k) in [([0.0, 1e-30], [1e37, 1e30]), ([1e30, 1e-30], [0.0, 1e-30])] {
            let mut case = plain.clone();
            rescale(&mut case.q, by_channel([1.0, q[0], q[1], 1.0]));
            rescale(&mut case.k, by_channel([1.0, k[0], k[1], 1.0]));
            case.check(target)?;
        }
        Ok(())
    })
}

/// A query far above the rest must not cost its neighbours their accuracy.
pub fn outlying_query(target: &Target) -> Outcome {
    on_shapes(false, |plain, _| {
        let exact = reference::exact(&plain);
        for size in [1e2, 3e3, 1e5, 1e30] {
            let mut case = plain.clone();
            rescale(&mut case.q[..plain.dimension], |_| size);
            let neighbours = |head, query| head < 2 && (head, query) != (0, 0);
            check_rows(&case, &case.run(target)?, &exact, neighbours)?;
        }
        Ok(())
    })
}

/// V's channels grow or shrink from key to key. Each row must be accurate at its own size.
pub fn values_that_drift(target: &Target) -> Outcome {
    on_shapes(true, |plain, _| {
        let (dimension, keys) = (plain.dimension, plain.keys);
        for octaves in [12.0, 100.0] {
            let mut case = plain.clone();
            rescale(&mut case.v, |at| {
                let way = (at / dimension % keys) as f32 / keys as f32;
                (octaves * if at % 3 == 0 { -way } else { way }).exp2()
            });
            let (mut result, mut exact) = (case.run(target)?, reference::exact(&case));
            for (result, exact) in result.chunks_mut(dimension).zip(exact.chunks_mut(dimension)) {
                let largest = exact.iter().fold(0.0, |most, x| x.abs().max(most));
                let undo = (-largest.log2().round()).exp2();
                result.iter_mut().for_each(|x| *x *= undo as f32);
                exact.iter_mut().for_each(|x| *x *= undo);
            }
            within(&result, &exact, TOLERANCE, &case)?;
        }
        Ok(())
    })
}

pub fn any_finite_scale(target: &Target) -> Outcome {
    on_shapes(true, |case, _| {
        for scale in [0.0, -0.0, -case.scale, 1e-20, f32::from_bits(1), f32::MAX, f32::MIN] {
            Case { scale, ..case.clone() }.check(target)?;
        }
        Ok(())
    })
}

/// Large scores magnify the rounding of the products, so the bound is twice plain f32's error.
pub fn sharp_softmax(target: &Target) -> Outcome {
    on_shapes(false, |plain, _| {
        let mut shifted = plain.clone();
        // Every score moves by about 500, which overflows exp unless the maximum is taken off.
        shifted.q.iter_mut().step_by(plain.dimension).for_each(|q| *q = 20.0 / plain.scale);
        shifted.k.iter_mut().step_by(plain.dimension).for_each(|k| *k = 25.0);
        let sharpened = [4.0, 30.0].map(|by| Case { scale: plain.scale * by, ..plain.clone() });
        sharpened.into_iter().chain([shifted]).try_for_each(|case| {
            let exact = reference::exact(&case);
            let peer = relative_error(&reference::plain_f32(&case), &exact);
            within(&case.run(target)?, &exact, TOLERANCE.max(2.0 * peer), &case)
        })
    })
}

/// The softmax picks one key, even where the scores are past f32's range.
pub fn huge_scores(target: &Target) -> Outcome {
    on_shapes(true, |plain, _| {
        for size in [1e4, 1e15, 1e37] {
            let mut case = plain.clone();
            rescale(&mut case.q, |_| size);
            rescale(&mut case.k, |_| size);
            case.check(target)?;
        }
        Ok(())
    })
}

/// Rounding errors that cancel in Gaussian data pile up here, if sums truncate or run too long.
pub fn long_sums_of_one_sign(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(8);
    for shape in [[1, 1, 70, 16_000, 16], [1, 1, 1, 60_000, 32]] {
        let mut case = Case::new(shape, 1, false, &mut rng);
        case.v.iter_mut().for_each(|value| *value = 1.0 + value.abs());
        case.check(target)?;
        case.q.fill(0.0);
        case.check(target)?;
    }
    Ok(())
}

/// Sets a channel of the first head's last key, which only that head's last queries see.
fn set_last_key(case: &mut Case, in_v: bool, value: f32) {
    let at = case.keys * case.dimension - 3;
    *(if in_v { &mut case.v[at] } else { &mut case.k[at] }) = value;
}

/// Checks the rows for which `wanted(head, query)` holds, counting heads over the batch.
fn check_rows(
    case: &Case,
    result: &[f32],
    exact: &[f64],
    wanted: impl Fn(usize, usize) -> bool,
) -> Outcome {
    let pairs = result.iter().zip(exact).enumerate().filter(|(at, _)| {
        let row = at / case.dimension;
        wanted(row / case.queries, row % case.queries)
    });
    let (result, exact): (Vec<f32>, Vec<f64>) = pairs.map(|(_, (&a, &b))| (a, b)).unzip();
    ensure!(!result.is_empty(), "{case}: no row was checked");
    within(&result, &exact, TOLERANCE, case)
}

/// An element far above the rest must not cost the rows that give it no weight their accuracy.
pub fn hidden_outliers(target: &Target) -> Outcome {
    on_shapes(true, |plain, _| {
        let exact = reference::exact(&plain);
        for (in_v, size) in
            [false, true].into_iter().flat_map(|v| [1e3, 1e5, 1e8, 1e30].map(|s| (v, s)))
        {
            let mut case = plain.clone();
            set_last_key(&mut case, in_v, size);
            let hidden = |head, query| head < 2 && query + 1 < case.queries;
            check_rows(&case, &case.run(target)?, &exact, hidden)?;
        }
        Ok(())
    })
}

/// A row that depends on a NaN is NaN. Other rows are right.
pub fn nan_and_infinity(target: &Target) -> Outcome {
    on_shapes(true, |plain, _| {
        let exact = reference::exact(&plain);
        let (dimension, last) = (plain.dimension, plain.queries - 1);

        let mut case = plain.clone();
        case.q[dimension + 1] = f32::NAN;
        let result = case.run(target)?;
        ensure!(result[dimension..2 * dimension].iter().all(|x| x.is_nan()), "{case}: Q");
        check_rows(&case, &result, &exact, |head, query| (head, query) != (0, 1))?;

        for (in_v, value) in [(false, f32::NAN), (true, f32::NAN), (true, f32::INFINITY)] {
            let mut case = plain.clone();
            set_last_key(&mut case, in_v, value);
            let result = case.run(target)?;
            let reached = result[(last + 1) * dimension - 3];
            ensure!(reached == value || reached.is_nan() && value.is_nan(), "{case}: {reached}");
            check_rows(&case, &result, &exact, |head, query| head >= 2 || query < last)?;
        }
        Ok(())
    })
}
