//! Memory, graphs, chains of layers and very large arrays.

use cudalane::{Device, Profile, Stream};
use cudalane_ops::{ConvWeights, Kernels, bf16};
use testkit::{Outcome, Rng, anyhow::Result, ensure, gaussian};

use crate::case::Case;
use crate::common::{Target, workspace};
use crate::real::Real;
use crate::shapes::assorted;

/// The bytes that a layer keeps, and those of a call's workspace, in a dry run.
fn planned_on<T: Real>(profile: Profile, case: &Case, kernels: Kernels) -> Result<[usize; 2]> {
    let stream = Device::dry_run(profile).stream()?;
    let total = || stream.device().usage().map_or(0, |usage| usage.total_bytes);
    let zeros = |shape: [usize; 4]| stream.zeros::<T>(shape.iter().product());
    let (x, filters, mut y) = (zeros(case.input)?, zeros(case.filters)?, zeros(case.output())?);
    let before = total();
    let layer = case.conv(kernels).prepare(&stream, ConvWeights::new(&filters))?;
    let prepared = total();
    layer.run(&stream, case.input, &x, &mut y)?;
    Ok([prepared - before, total() - prepared])
}

/// A dry run counts the prepared filters and the partial sums, and nothing grows with the input.
pub fn memory_is_bounded() -> Outcome {
    let planned = |case: &Case, kernels| planned_on::<f32>(Profile::h100(), case, kernels);
    let (filters, affine) = (512 * 512 * 9 * 4, 512 * 8);
    for small in Case::new([1, 512, 7, 7], 512, [3, 3]).layouts() {
        assert_eq!(planned(&small, Kernels::Hopper)?, [3 * filters + affine, 0]);
        assert_eq!(planned(&small, Kernels::Auto)?[0], 3 * filters + affine);
        for (kernels, copies) in [(Kernels::Portable, 1), (Kernels::Ampere, 3)] {
            let [kept, sums] = planned(&small, kernels)?;
            assert_eq!(kept, copies * filters + affine);
            assert!((2 * 4 * small.outputs()..=18 << 20).contains(&sums), "{sums}");
        }
    }
    for depthwise in Case::new([8, 512, 56, 56], 512, [3, 3]).grouped(512).layouts() {
        assert_eq!(planned(&depthwise, Kernels::Auto)?, [512 * 9 * 4 + affine, 0]);
    }
    for large in Case::new([256, 64, 500, 500], 64, [7, 7]).layouts() {
        for kernels in [Kernels::Auto, Kernels::Portable, Kernels::Ampere] {
            assert_eq!(planned(&Case { uneven: [0, 1, 2, 0], ..large }, kernels)?[1], 0);
        }
    }
    Ok(())
}

/// In 16 bits, a layer keeps its filters in f32, and as they are for the tensor cores.
pub fn half_memory_is_bounded() -> Outcome {
    let planned = |case: &Case, kernels| planned_on::<bf16>(Profile::h100(), case, kernels);
    let (filters, affine) = (512 * 512 * 9 * 2, 512 * 8);
    for small in Case::new([1, 512, 7, 7], 512, [3, 3]).layouts() {
        for (kernels, copies) in [(Kernels::Portable, 2), (Kernels::Ampere, 3), (Kernels::Auto, 3)]
        {
            let [kept, sums] = planned(&small, kernels)?;
            // NHWC widens the filters before it transposes them.
            let passing = if small.channels_last { 2 * filters } else { 0 };
            assert_eq!(kept, copies * filters + affine + passing);
            assert!(sums <= 18 << 20, "{sums}");
        }
    }
    for depthwise in Case::new([8, 512, 56, 56], 512, [3, 3]).grouped(512).layouts() {
        let copies = 1 + usize::from(depthwise.channels_last);
        assert_eq!(planned(&depthwise, Kernels::Auto)?, [copies * 512 * 9 * 4 + affine, 0]);
    }
    for large in Case::new([256, 64, 500, 500], 64, [7, 7]).layouts() {
        assert_eq!(planned(&large, Kernels::Auto)?[1], 0);
    }
    Ok(())
}

pub fn workspace_is_as_planned<T: Real>(target: &Target) -> Outcome {
    let (stream, mut rng) = (&target.stream, Rng::with_seed(15));
    for case in assorted().into_iter().flat_map(Case::layouts) {
        let data = case.gaussian(&mut rng);
        let (layer, x) = (case.prepare::<T>(target, &data)?, T::upload(stream, &data.input)?);
        let mut y = stream.zeros(case.outputs())?;
        let used = workspace(stream, |stream| layer.run(stream, case.input, &x, &mut y))?;
        let [_, planned] = planned_on::<T>(Profile::of(stream.device())?, &case, target.kernels)?;
        ensure!(used == planned, "{case:?} took {used} bytes, and its dry run {planned}");
    }
    Ok(())
}

pub fn replays_in_a_graph<T: Real>(target: &Target) -> Outcome {
    let (stream, mut rng) = (&target.stream, Rng::with_seed(13));
    for case in assorted().into_iter().flat_map(Case::layouts) {
        let mut data = case.gaussian(&mut rng);
        let (mut x, filters) = (T::upload(stream, &data.input)?, T::upload(stream, &data.filters)?);
        let mut y = stream.zeros(case.outputs())?;
        let graph = stream.device().capture(|stream| {
            let layer = case.conv(target.kernels).prepare(stream, ConvWeights::new(&filters))?;
            layer.run(stream, case.input, &x, &mut y)
        })?;
        drop(filters);
        for _ in 0..2 {
            data.input = gaussian(&mut rng, x.len());
            stream.upload_into(&T::all(&case.stored(case.input, &data.input)), &mut x)?;
            stream.fill(&mut y, T::of(T::POISON))?;
            stream.replay(&graph)?;
            case.verify::<T>(&T::download(stream, &y)?, &data)?;
        }
    }
    Ok(())
}

/// Kernels start before their predecessors end, and must still see all that those wrote.
pub fn chained_layers<T: Real>(target: &Target) -> Outcome {
    let (stream, mut rng) = (&target.stream, Rng::with_seed(14));
    let cases = [
        Case::new([4, 48, 28, 28], 48, [3, 3]),
        Case::new([1, 128, 7, 7], 128, [3, 3]),
        Case::new([4, 32, 28, 28], 32, [3, 3]).grouped(32),
    ];
    for case in cases.into_iter().flat_map(Case::layouts) {
        let mut data = case.gaussian(&mut rng);
        data.filters.iter_mut().for_each(|weight| *weight /= (case.k() as f32).sqrt());
        if T::NARROWER > 1 {
            // Shorter filters keep twelve layers from overflowing.
            for filter in data.filters.chunks_mut(case.k()) {
                let length = filter.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
                filter.iter_mut().for_each(|weight| *weight /= 1.5 * length);
            }
        }
        let layer = case.prepare::<T>(target, &data)?;
        let chain = |between: fn(&Stream) -> cudalane::Result<()>| {
            let (mut x, mut y) = (T::upload(stream, &data.input)?, stream.zeros(case.outputs())?);
            for _ in 0..12 {
                layer.run(stream, case.input, &x, &mut y)?;
                between(stream)?;
                (x, y) = (y, x);
            }
            T::download(stream, &x)
        };
        ensure!(chain(|_| Ok(()))? == chain(Stream::synchronize)?, "{case:?} raced");
    }
    Ok(())
}

/// Inputs and outputs of more than 2^31 elements: in many images, and in one plane.
pub fn past_32_bits<T: Real>(target: &Target) -> Outcome {
    let stream = &target.stream;
    let cases = [
        Case::new([1100, 32, 250, 250], 32, [3, 3]),
        Case::new([1100, 32, 250, 250], 32, [3, 3]).grouped(32),
        Case::new([1, 1, 46_400, 46_401], 1, [3, 3]),
        Case::new([1, 36, 8000, 8000], 36, [1, 3]),
    ];
    for case in cases.into_iter().flat_map(Case::layouts) {
        let [_, _, height, width] = case.input;
        let [channels, inputs, rows, columns] = case.filters;
        let len = case.outputs();
        let (mut x, mut y) = (stream.zeros::<T>(len)?, stream.zeros::<T>(len)?);
        stream.fill(&mut x, T::of(1.0))?;
        stream.fill(x.slice_mut(len - 1..)?, T::of(100.0))?;
        stream.fill(&mut y, T::of(T::POISON))?;
        let filters = T::upload(stream, &vec![1.0f32; channels * case.k()])?;
        let layer = case.conv(target.kernels).prepare(stream, ConvWeights::new(&filters))?;
        layer.run(stream, case.input, &x, &mut y)?;

        let near_the_end = [len - 1, len - 2, len - 3, len - 1 - width, len - 1 - 2 * width];
        for index in (0..len).step_by(len / 61).chain(near_the_end) {
            let (row, column) = (index / width % height, index % width);
            let inside = |at: usize, side: usize, taps: usize| {
                (at + taps / 2).min(side - 1) - at.saturating_sub(taps / 2) + 1
            };
            let sees_the_last = index >= len - channels / case.groups * height * width
                && row + rows / 2 + 1 >= height
                && column + columns / 2 + 1 >= width;
            let ones = inputs * inside(row, height, rows) * inside(column, width, columns);
            let expected = T::rounded((ones + if sees_the_last { 99 } else { 0 }) as f32);
            let place = case.place(case.output(), index);
            let actual = stream.download(y.slice(place..=place)?)?[0].value();
            ensure!(actual == expected, "{case:?}: output {index} is {actual}, not {expected}");
        }
    }
    Ok(())
}
