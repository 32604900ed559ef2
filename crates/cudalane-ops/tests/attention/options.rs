//! The options and the extra arrays, alone and together, in each element type.

use testkit::{Outcome, Rng, gaussian};

use crate::case::{Case, Mask};
use crate::common::Target;
use crate::number::Number;
use crate::placement::Layout;

pub const DENSE: &[[Layout; 4]] = &[[Layout::Dense; 4]];

/// Shapes with their groups: prefill in two widths, decoding with split keys, and a few keys.
pub const SHAPES: [([usize; 5], usize); 5] = [
    ([2, 1, 140, 200, 64], 1),
    ([2, 1, 35, 150, 128], 2),
    ([3, 2, 1, 900, 64], 3),
    ([2, 1, 2, 700, 128], 4),
    ([30, 4, 3, 7, 12], 2),
];

type Choose = fn(&mut Case, &mut Rng);

/// Each gives a case one option. The two masks are last.
const OPTIONS: [Choose; 9] = [
    |case, rng| case.options.key_lengths = Some(sizes_up_to(case.keys, case.batch, rng)),
    |case, rng| case.options.query_counts = Some(sizes_up_to(case.queries, case.batch, rng)),
    |case, rng| case.options.page_size = Some([1, 5, 16, 16, 32, 48, 64, 256][rng.usize(..8)]),
    |case, rng| case.options.window = Some(rng.usize(1..=case.keys + 1).div_ceil(rng.usize(1..4))),
    |case, rng| case.options.softcap = Some([0.7, 2.0, 50.0][rng.usize(..3)]),
    |case, _| case.options.log_sum_exp = true,
    |case, rng| set_value_dimension(case, dimension(rng), rng),
    |case, rng| case.mask = Some(mask(case, false, rng)),
    |case, rng| case.mask = Some(mask(case, true, rng)),
];

/// Of any size, and often of the least or the most. One is above half of `most`.
fn sizes_up_to(most: usize, count: usize, rng: &mut Rng) -> Vec<usize> {
    let mut sizes = vec![rng.usize(most.div_ceil(2)..=most)];
    sizes.resize_with(count, || {
        [0, 1, most].get(rng.usize(..9)).copied().unwrap_or(rng.usize(..=most))
    });
    rng.shuffle(&mut sizes);
    sizes
}

fn dimension(rng: &mut Rng) -> usize {
    [rng.usize(4..=256), 8 * rng.usize(1..=32), 32, 64, 64, 128, 128][rng.usize(..7)]
}

fn set_value_dimension(case: &mut Case, channels: usize, rng: &mut Rng) {
    case.value_dimension = channels;
    case.v = gaussian(rng, case.batch * case.key_heads * case.keys * channels);
}

/// It broadcasts along some axes. It hides single keys, long runs of them, and some whole rows.
fn mask(case: &Case, is_additive: bool, rng: &mut Rng) -> Mask {
    let [batch, heads, queries] =
        [case.batch, case.heads, case.queries].map(|size| if rng.bool() { size } else { 1 });
    let keys = if rng.u8(..8) == 0 { 1 } else { case.keys };
    let mut terms = gaussian(rng, batch * heads * queries * keys);
    for row in terms.chunks_mut(keys) {
        let run = [0..0, 0..rng.usize(..keys), rng.usize(1..=keys)..keys, 0..keys]
            [rng.usize(..7) / 2]
            .clone();
        for (key, term) in row.iter_mut().enumerate() {
            let is_hidden = run.contains(&key) || rng.u8(..4) == 0;
            *term = if is_hidden {
                f32::NEG_INFINITY
            } else if is_additive {
                *term
            } else {
                0.0
            };
        }
    }
    Mask { is_additive, sizes: [batch, heads, queries, keys], terms }
}

pub fn each_option<T: Number>(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(20);
    for (shape, group) in SHAPES {
        for choose in OPTIONS {
            let mut case = Case::new(shape, group, rng.bool(), rng);
            choose(&mut case, rng);
            case.check_as::<T>(target, DENSE)?;
        }
    }
    Ok(())
}

pub fn seeded_options<T: Number>(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(21);
    for _ in 0..150 {
        let [batch, heads, queries, keys] =
            [2.5, 1.6, 7.5, 10.0].map(|bits| (rng.f64() * bits).exp2() as usize);
        let shape = [batch, heads, queries, keys, dimension(rng)];
        let mut case = Case::new(shape, rng.usize(1..=4), rng.bool(), rng);
        for choose in OPTIONS {
            if rng.u8(..5) < 2 {
                choose(&mut case, rng);
            }
        }
        let mixed = [(); 4].map(|()| Layout::draw(rng));
        case.check_as::<T>(target, &[[Layout::SequenceFirst; 4], mixed])?;
    }
    Ok(())
}

/// A model's calls: long and short prompts in one batch, and then steps that add a key to each.
pub fn serving<T: Number>(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(22);
    for (dimension, group, page_size) in [(64, 3, 16), (128, 2, 64)] {
        for (counts, lengths) in
            [([130, 1, 0, 65], [130, 257, 9, 192]), ([1; 4], [1, 64, 2049, 513])]
        {
            let shape = [4, 1, counts[0], 2100, dimension];
            let mut case = Case::new(shape, group, true, rng);
            case.options.key_lengths = Some(lengths.into());
            case.options.query_counts = (counts[0] > 1).then(|| counts.into());
            case.options.page_size = Some(page_size);
            let layouts = [Layout::Gaps(8), Layout::Dense, Layout::Dense, Layout::SequenceFirst];
            case.check_as::<T>(target, &[layouts])?;
        }
    }
    Ok(())
}

/// Each way to hide a key, where other queries of the same tile see it. Just those lose their
/// result.
pub fn hidden_keys_cannot_reach_the_result<T: Number>(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(23);
    let ways: [Choose; 4] = [
        |case, _| case.causal = true,
        |case, _| case.options.window = Some(case.keys / 3),
        |case, rng| case.mask = Some(mask(case, false, rng)),
        |case, rng| case.mask = Some(mask(case, true, rng)),
    ];
    for (shape, group) in SHAPES {
        for (hide, (in_v, value)) in ways.into_iter().flat_map(|way| {
            [(false, f32::NAN), (true, f32::NAN), (true, f32::INFINITY)].map(|poison| (way, poison))
        }) {
            let mut case = Case::new(shape, group, false, rng);
            hide(&mut case, rng);
            // In the first head the last key, and in the last head one that leaves the first
            // window.
            let leaving = (case.keys - case.queries + 1).saturating_sub(case.keys / 3)
                - usize::from(case.queries == 1);
            let last_head = (case.batch * case.key_heads - 1) * case.keys;
            let array = if in_v { &mut case.v } else { &mut case.k };
            for key in [case.keys - 1, last_head + leaving] {
                array[key * case.dimension + 5] = value;
            }
            case.options.log_sum_exp = true;
            case.check_as::<T>(target, DENSE)?;
        }
    }
    Ok(())
}

/// Models hide keys with the type's lowest number too. A row that has nothing else weighs them
/// alike.
pub fn finite_masks_and_caps_of_any_size<T: Number>(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(24);
    for (shape, group) in SHAPES {
        let plain = Case::new(shape, group, false, rng);
        for low in [-T::MOST, -T::MOST.min(1e9), -1e4] {
            let mut mask = mask(&plain, true, rng);
            for row in mask.terms.chunks_mut(mask.sizes[3]) {
                // Only the largest numbers leave nothing of a score, in f64 as in f32.
                if low < -1e30 || row.iter().any(|term| term.is_finite()) {
                    row.iter_mut().for_each(|term| *term = term.max(low));
                }
            }
            Case { mask: Some(mask), ..plain.clone() }.check_as::<T>(target, DENSE)?;
        }
        for (cap, scale) in
            [(1e-40, 1.0), (1e30, plain.scale), (3.0, 1e30), (3.0, 0.0), (3.0, -0.1)]
        {
            let mut case = Case { scale, ..plain.clone() };
            // So that no product is near zero, where its rounding would decide its sign.
            if scale > 1.0 {
                case.q.iter_mut().chain(&mut case.k).for_each(|x| *x = x.abs());
            }
            case.options.softcap = Some(cap);
            case.check_as::<T>(target, DENSE)?;
        }
    }
    Ok(())
}

/// Products past f32's range, of either sign, are not mistaken for what a mask hides.
pub fn huge_scores_under_a_mask<T: Number>(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(25);
    for ((shape, group), sign) in SHAPES.into_iter().flat_map(|shape| [(shape, 1.0), (shape, -1.0)])
    {
        let mut case = Case::new(shape, group, false, rng);
        let size = (T::MOST / 8.0).min(1e19);
        case.q.iter_mut().for_each(|q| *q = q.abs() * size);
        case.k.iter_mut().for_each(|k| *k = k.abs() * size * sign);
        case.mask = Some(mask(&case, false, rng));
        case.check_as::<T>(target, DENSE)?;
    }
    Ok(())
}

/// With no channels in Q and K every score is zero, and with none in V there is still a
/// log-sum-exp.
pub fn empty_axes<T: Number>(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(25);
    for ([batch, heads, queries, keys, channels], group) in SHAPES {
        for (keys, dimension, value_dimension) in
            [(keys, 0, channels), (keys, channels, 0), (keys, 0, 0), (0, channels, channels)]
        {
            let mut case = Case::new([batch, heads, queries, keys, dimension], group, true, rng);
            set_value_dimension(&mut case, value_dimension, rng);
            case.options.log_sum_exp = true;
            case.options.page_size = Some(16);
            case.check_as::<T>(target, DENSE)?;
        }
    }
    Ok(())
}
