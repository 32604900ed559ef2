//! Badly scaled, biased and non-finite data.

use testkit::{Outcome, Rng, ensure};

use crate::case::{Case, Data};
use crate::common::Target;
use crate::real::Real;
use crate::shapes::assorted;

/// Checks the assorted cases, bare and fused, on Gaussian data that `change` has altered.
fn check_changed<T: Real>(target: &Target, change: impl Fn(&Case, &mut Data, &mut Rng)) -> Outcome {
    let mut rng = Rng::with_seed(10);
    for case in assorted().into_iter().flat_map(|case| [case, case.fused()]) {
        let mut data = case.gaussian(&mut rng);
        change(&case, &mut data, &mut rng);
        case.check::<T>(target, data)?;
    }
    Ok(())
}

/// The exponent is one for f32, and shrinks with the type's range.
fn scale<T: Real>(values: &mut [f32], exponent: i32) {
    values.iter_mut().for_each(|value| *value *= 2f32.powi(exponent / T::NARROWER));
}

/// Scales each input channel by a power of two, and its weights by the reciprocal.
fn scale_channels<T: Real>(case: &Case, data: &mut Data, exponents: &[i32]) {
    let [channels, inputs, height, width] = case.filters;
    let planes = data.input.chunks_mut(case.input[2] * case.input[3]);
    planes.zip(exponents.iter().cycle()).for_each(|(plane, &exponent)| scale::<T>(plane, exponent));
    for (index, taps) in data.filters.chunks_mut(height * width).enumerate() {
        let group = index / inputs / (channels / case.groups);
        scale::<T>(taps, -exponents[group * inputs + index % inputs]);
    }
}

pub fn reciprocal_scales<T: Real>(target: &Target) -> Outcome {
    [-90, -40, 40, 90].into_iter().try_for_each(|exponent| {
        check_changed::<T>(target, |case, data, _| {
            scale_channels::<T>(case, data, &vec![exponent; case.input[1]])
        })
    })
}

pub fn reciprocal_scales_by_channel<T: Real>(target: &Target) -> Outcome {
    let draws: [fn(&mut Rng) -> i32; 2] =
        [|r| r.i32(-40..=40), |r| if r.bool() { 40 } else { -40 }];
    draws.into_iter().try_for_each(|draw| {
        check_changed::<T>(target, |case, data, rng| {
            let exponents: Vec<_> = (0..case.input[1]).map(|_| draw(rng)).collect();
            scale_channels::<T>(case, data, &exponents)
        })
    })
}

/// Each filter is scaled, and the norm takes the scale out again.
pub fn scaled_filters<T: Real>(target: &Target) -> Outcome {
    check_changed::<T>(target, |case, data, rng| {
        for (channel, filter) in data.filters.chunks_mut(case.k()).enumerate() {
            let (exponent, one) = (rng.i32(-40..=40), channel..channel + 1);
            scale::<T>(filter, exponent);
            scale::<T>(&mut data.bias[one.clone()], exponent);
            scale::<T>(&mut data.norm[2][one.clone()], exponent);
            scale::<T>(&mut data.norm[0][one], -exponent);
        }
    })
}

/// A bright image, or a bright pixel, takes no accuracy from the others.
pub fn outliers<T: Real>(target: &Target) -> Outcome {
    check_changed::<T>(target, |case, data, rng| {
        let image = data.input.len() / case.input[0];
        scale::<T>(&mut data.input[..image], -30);
        let index = rng.usize(..data.input.len());
        data.input[index] = 1e12f32.powf(1.0 / T::NARROWER as f32);
    })
}

/// With no cancellation, errors that always round the same way add up.
pub fn same_sign<T: Real>(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(11);
    let deep = [
        Case::new([16, 2048, 7, 7], 64, [3, 3]),
        Case::new([1, 2, 70, 70], 2, [61, 61]).grouped(2),
    ];
    for case in assorted().into_iter().chain(deep) {
        let mut data = case.gaussian(&mut rng);
        data.input.iter_mut().chain(&mut data.filters).for_each(|value| *value = 1.0 + rng.f32());
        case.check::<T>(target, data)?;
    }
    Ok(())
}

/// Sums of small integers are exact in f32, in any order, and are then rounded once.
pub fn integers_are_exact<T: Real>(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(12);
    for case in assorted().into_iter().flat_map(Case::layouts) {
        let mut data = case.gaussian(&mut rng);
        data.input.iter_mut().for_each(|value| *value = f32::from(rng.i16(-4000..4000)));
        data.filters.iter_mut().for_each(|value| *value = f32::from(rng.i8(-2..=2)));
        let data = data.rounded::<T>();
        let result = case.run(&target.stream, &case.prepare::<T>(target, &data)?, &data)?;
        let exact: Vec<_> =
            (0..result.len()).map(|at| T::rounded(case.correlate(&data, at).0 as f32)).collect();
        ensure!(result == case.stored(case.output(), &exact), "{case:?} is not exact");
    }
    Ok(())
}

/// They reach exactly the outputs that the formula gives them to, through ReLU too.
pub fn nan_and_infinity<T: Real>(target: &Target) -> Outcome {
    [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().try_for_each(|special| {
        check_changed::<T>(target, |_, data, rng| {
            let last = data.input.len() - 1;
            for index in [0, rng.usize(..last), last] {
                data.input[index] = special;
            }
        })?;
        check_changed::<T>(target, |_, data, rng| {
            let index = rng.usize(..data.filters.len());
            data.filters[index] = special;
        })
    })
}

/// The largest f32 rounds up to infinity in any shorter format.
pub fn largest_values<T: Real>(target: &Target) -> Outcome {
    check_changed::<T>(target, |_, data, rng| {
        let index = rng.usize(..data.input.len());
        data.input[index] = T::LARGEST;
        scale::<T>(&mut data.filters, -60);
    })
}
