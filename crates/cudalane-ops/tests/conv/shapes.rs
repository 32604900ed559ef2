//! Shapes, options and alignments.

use testkit::{Outcome, Rng, ensure};

use crate::case::Case;
use crate::common::Target;
use crate::real::Real;

pub fn check_all<T: Real>(
    target: &Target,
    seed: u64,
    cases: impl IntoIterator<Item = Case>,
) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    cases.into_iter().try_for_each(|case| case.check::<T>(target, case.gaussian(&mut rng)))
}

/// Small cases that between them take the direct, the tiled and the split-K paths.
pub fn assorted() -> [Case; 5] {
    [
        Case::new([2, 24, 14, 14], 72, [3, 3]),
        Case::new([1, 200, 7, 7], 40, [3, 3]),
        Case::new([3, 12, 19, 16], 12, [3, 3]).grouped(12),
        Case::new([2, 3, 33, 31], 20, [7, 7]).strided(2),
        Case::new([2, 96, 10, 10], 48, [1, 1]).grouped(2),
    ]
}

/// Layers large enough that for the widest tiles, and for persistent blocks to walk over several.
pub fn large_layers<T: Real>(target: &Target) -> Outcome {
    let cases = [
        Case::new([4, 3, 224, 224], 64, [7, 7]).strided(2),
        Case::new([13, 16, 56, 56], 64, [3, 3]),
        Case::new([32, 64, 28, 28], 128, [3, 3]),
        Case::new([32, 128, 14, 14], 256, [3, 3]),
        Case::new([32, 288, 7, 7], 512, [3, 3]),
        Case::new([40, 136, 28, 27], 64, [3, 3]),
        Case::new([9, 64, 56, 55], 120, [1, 1]),
        Case::new([1, 512, 7, 7], 512, [3, 3]),
        Case::new([32, 512, 1, 1], 1000, [1, 1]),
        Case::new([8, 64, 60, 60], 12, [3, 3]),
        Case::new([8, 768, 14, 14], 768, [3, 3]).grouped(32),
        Case::new([8, 64, 56, 56], 64, [3, 3]).grouped(16),
        Case::new([8, 96, 56, 56], 96, [5, 5]).grouped(96).strided(2),
        Case::new([16, 64, 1, 2000], 64, [1, 31]).grouped(64),
        Case::new([16, 64, 1, 2000], 64, [1, 5]).grouped(16),
        Case::new([3, 601, 40, 40], 1, [7, 7]),
    ];
    check_all::<T>(target, 1, cases.map(Case::fused))
}

pub fn every_fusion<T: Real>(target: &Target) -> Outcome {
    let cases = assorted().into_iter().take(3).flat_map(|case| {
        (0..16).map(move |bits| {
            let [bias, norm, residual, relu] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
            Case { bias, norm, residual, relu, ..case }
        })
    });
    check_all::<T>(target, 2, cases)
}

/// Each array in turn as `buffer[1..]`, and then all of them.
pub fn misaligned<T: Real>(target: &Target) -> Outcome {
    let offsets = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [1; 4], [3, 2, 2, 1]];
    let shifted = |case: Case| offsets.map(|offsets| Case { offsets, ..case.fused() });
    check_all::<T>(target, 3, assorted().into_iter().flat_map(shifted))
}

pub fn seeded_shapes<T: Real>(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(4);
    let mut draw = || {
        let mut pick = |choices: &[usize]| choices[rng.usize(..choices.len())];
        let groups = pick(&[1, 1, 1, 2, 3, 7]);
        let (inputs, outputs) =
            (pick(&[1, 1, 2, 3, 8, 17, 37]), pick(&[1, 1, 3, 4, 9, 33, 70, 131]));
        let sides = [(); 2].map(|()| pick(&[1, 1, 2, 3, 3, 4, 5, 8]));
        let dilation = [(); 2].map(|()| pick(&[1, 1, 1, 2, 3]));
        let padding = [(); 2].map(|()| pick(&[0, 0, 1, 2, 3, 9]));
        let [height, width] = [0, 1].map(|i| {
            let least = (dilation[i] * (sides[i] - 1) + 1).saturating_sub(2 * padding[i]);
            least.max(1) + pick(&[0, 1, 4, 11, 23, 40])
        });
        let input = [pick(&[1, 2, 5]), groups * inputs, height, width];
        let stride = [(); 2].map(|()| pick(&[1, 1, 1, 2, 3, 5]));
        let [bias, norm, residual, relu] = [(); 4].map(|()| rng.bool());
        let offsets = [(); 4].map(|()| rng.usize(..2));
        let plain = Case::new(input, groups * outputs, sides).grouped(groups);
        Case { stride, padding, dilation, bias, norm, residual, relu, offsets, ..plain }
    };
    check_all::<T>(target, 5, (0..160).map(|_| draw()))
}

pub fn uneven_padding<T: Real>(target: &Target) -> Outcome {
    let bare = |case: Case| Case { padding: [0; 2], ..case.fused() };
    // TensorFlow's SAME, each edge alone, and more zeros than the filter spans.
    let pads =
        [[0, 1, 0, 1], [2, 0, 0, 0], [0, 3, 0, 0], [0, 0, 4, 0], [0, 0, 0, 5], [9, 1, 2, 11]];
    let padded =
        assorted().into_iter().flat_map(|case| pads.map(|uneven| Case { uneven, ..bare(case) }));
    let row =
        |channels, groups| bare(Case::new([3, channels, 1, 300], channels, [1, 7]).grouped(groups));
    let others = [
        // Causal convolutions, and a row that the padding makes three.
        Case { uneven: [0, 0, 24, 0], dilation: [1, 4], ..row(16, 1) },
        Case { uneven: [0, 0, 6, 0], ..row(64, 64) },
        Case { uneven: [0, 2, 6, 0], ..row(64, 64) },
        // The only output row lies in the padding.
        Case { uneven: [1, 0, 6, 0], stride: [2, 1], ..row(64, 64) },
        // The filter fits only with the padding, and the stride never reaches the far edge's.
        Case { uneven: [0, 4, 3, 1], ..bare(Case::new([2, 8, 1, 1], 24, [5, 5])) },
        Case { uneven: [1, 2, 0, 2], ..bare(Case::new([2, 8, 10, 11], 24, [3, 3]).strided(4)) },
    ];
    check_all::<T>(target, 16, padded.chain(others))
}

/// In NHWC, groups whose channels do and do not divide into vectors and into blocks along k,
/// and heads whose one output channel leaves threads nothing else to share out.
pub fn channel_counts<T: Real>(target: &Target) -> Outcome {
    let dense =
        [2, 4, 6, 16, 20, 32, 48, 64, 96].map(|inputs| Case::new([2, inputs, 9, 8], 12, [3, 2]));
    let grouped =
        [[31, 1], [32, 1], [96, 1], [300, 1], [3, 4], [8, 16], [2, 32]].map(|[groups, each]| {
            Case::new([2, groups * each, 17, 6], groups * each, [3, 3]).grouped(groups)
        });
    let heads = [8, 33, 64, 200].map(|inputs| Case::new([6, inputs, 30, 20], 1, [3, 3]));
    check_all::<T>(target, 17, dense.into_iter().chain(grouped).chain(heads).map(Case::fused))
}

/// Images wide enough to be cut into strips, whose last one overhangs, and patches that span many
/// small images. Then planes of whole quads and pairs, and of neither.
pub fn strips_and_patches<T: Real>(target: &Target) -> Outcome {
    let wide = Case::new([2, 64, 19, 301], 40, [3, 3]);
    let cases = [
        wide,
        wide.strided(2),
        Case { stride: [4, 3], ..Case::new([2, 16, 30, 500], 32, [2, 5]) },
        Case { dilation: [12, 12], padding: [12, 12], ..Case::new([1, 72, 33, 33], 32, [3, 3]) },
        Case::new([1, 30, 200, 202], 24, [5, 5]),
        Case::new([150, 64, 2, 3], 32, [3, 3]),
        Case::new([2, 40, 1, 3000], 32, [1, 129]),
        Case::new([5, 136, 14, 14], 264, [1, 1]),
        Case::new([5, 128, 5, 6], 40, [1, 1]),
        Case::new([5, 128, 14, 14], 40, [1, 1]).strided(2),
    ];
    check_all::<T>(target, 18, cases.map(Case::fused))
}

pub fn edges_of_tiles<T: Real>(target: &Target) -> Outcome {
    let pixels =
        [1, 63, 65, 127, 128, 129, 193].map(|width| Case::new([1, 9, 1, width], 20, [1, 3]));
    let channels = [7, 8, 16, 17, 63, 65, 128, 129].map(|c| Case::new([2, 9, 9, 8], c, [3, 3]));
    let long = [1, 15, 16, 31, 32, 33, 255, 257, 1153, 2305, 9217, 18_465]
        .map(|k| Case::new([2, k, 3, 4], 20, [1, 1]));
    check_all::<T>(target, 6, pixels.into_iter().chain(channels).chain(long))
}

pub fn extreme_windows<T: Real>(target: &Target) -> Outcome {
    let small = Case::new([2, 5, 6, 7], 18, [3, 3]).fused();
    let cases = [
        // Most windows, and then all of them, see only padding.
        Case { padding: [20, 11], ..small },
        Case { padding: [50, 50], stride: [70, 70], ..small },
        // Steps that are never taken.
        Case { stride: [usize::MAX; 2], ..small },
        Case { dilation: [usize::MAX, 2], ..Case::new([2, 5, 6, 7], 18, [1, 3]) },
        // The padded sides are at the limit, and only the middle window's middle tap is inside.
        Case {
            padding: [(1 << 29) - 4; 2],
            stride: [1 << 28; 2],
            dilation: [(1 << 28) - 1; 2],
            ..small
        },
        Case { padding: [300, 0], dilation: [299, 1], ..small },
        // The filter is the whole image.
        Case { padding: [0; 2], ..Case::new([3, 4, 28, 28], 20, [28, 28]) },
        // On each side of the largest filters that the tensor-core kernels take.
        Case::new([1, 1, 3, 4], 8, [127, 127]),
        Case::new([1, 1, 3, 4], 8, [128, 127]),
        Case::new([1, 1, 1, 20], 8, [1, 8191]),
        Case::new([1, 1, 20, 1], 8, [8192, 1]),
        Case::new([2, 4, 40, 20], 4, [31, 31]).grouped(4),
        Case {
            dilation: [3, 2],
            stride: [2, 1],
            ..Case::new([16, 32, 90, 20], 32, [5, 3]).grouped(32)
        },
    ];
    check_all::<T>(target, 7, cases)
}

pub fn zero_sizes<T: Real>(target: &Target) -> Outcome {
    let cases = [
        Case::new([0, 3, 5, 5], 4, [3, 3]),
        Case::new([2, 3, 5, 5], 0, [3, 3]),
        Case::new([2, 0, 5, 5], 4, [3, 3]),
        Case::new([2, 0, 50, 50], 64, [3, 3]).grouped(2),
        Case { padding: [2, 1], ..Case::new([2, 8, 0, 5], 20, [3, 3]) },
        Case { padding: [9, 9], ..Case::new([2, 1, 5, 0], 1, [3, 3]) },
    ];
    check_all::<T>(target, 8, cases.into_iter().flat_map(|case| [case, case.fused()]))
}

/// One preparation serves any input shape, and each call gives the same bits every time.
pub fn prepared_once<T: Real>(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(9);
    for first in assorted().map(Case::fused).into_iter().flat_map(Case::layouts) {
        let weights = first.gaussian(&mut rng);
        let layer = first.prepare::<T>(target, &weights)?;
        let [_, channels, height, width] = first.input;
        for input in [first.input, [1, channels, 4, 5], [9, channels, height + 3, width]] {
            let case = Case { input, ..first };
            let fresh = case.gaussian(&mut rng);
            let mut data = weights.clone();
            (data.input, data.residual) = (fresh.input, fresh.residual);
            let result = case.run(&target.stream, &layer, &data)?;
            case.verify::<T>(&result, &data)?;
            for _ in 0..2 {
                let again = case.run(&target.stream, &layer, &data)?;
                let same = again.iter().zip(&result).all(|(a, b)| a.to_bits() == b.to_bits());
                ensure!(same, "{case:?} changed from one run to the next");
            }
        }
    }
    Ok(())
}
