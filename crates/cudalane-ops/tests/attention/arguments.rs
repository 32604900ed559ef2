//! Defaults, and calls that are refused.

use cudalane::{Device, ErrorKind};
use cudalane_ops::{Attention, AttentionExtras};
use testkit::{Outcome, Rng, assert_error};

use crate::case::{Case, POISON, TOLERANCE, within};
use crate::reference;

/// No mask, dense arrays, one key head for each query head, and a scale of 1 / √dimension.
pub fn defaults(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let case = Case::new([2, 3, 700, 300, 20], 1, false, &mut Rng::with_seed(9));
    let (q, k, v) = (stream.upload(&case.q)?, stream.upload(&case.k)?, stream.upload(&case.v)?);
    let mut out = stream.upload(&vec![POISON; q.len()])?;
    Attention::new(2, 3, 700, 300, 20).run(&stream, &q, &k, &v, &mut out)?;
    within(&stream.download(&out)?, &reference::exact(&case), TOLERANCE, &case)
}

pub fn refusals(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let (q, kv) = (stream.zeros::<f32>(2 * 6 * 5 * 4)?, stream.zeros::<f32>(2 * 6 * 7 * 4)?);
    let mut out = stream.upload(&vec![3.0f32; q.len()])?;
    let good = Attention::new(2, 6, 5, 7, 4);
    let refused: &[(Attention, &[&str])] = &[
        (Attention::new(1, 1, 1, 1, 257), &["257", "256"]),
        (Attention::new(1, 1, 1, (1 << 30) + 1, 1), &["1073741825 keys", "1073741824"]),
        (Attention::new(1, 4, (1 << 28) + 1, 1, 1).key_heads(1), &["268435457", "1073741824"]),
        (Attention::new(2, 6, 6, 7, 4), &["Q has 240", "[2, 6, 6, 4]", "288"]),
        (Attention::new(2, 6, 5, 8, 4), &["K has 336", "[2, 6, 8, 4]", "384"]),
        (good.key_heads(4), &["6 query heads", "4 key"]),
        (good.key_heads(0), &["6 query heads", "0 key"]),
        (good.scale(f32::NAN), &["NaN", "finite"]),
        (good.scale(f32::NEG_INFINITY), &["-inf", "finite"]),
        (good.value_dimension(257), &["value dimension", "257", "256"]),
        (good.value_dimension(5), &["V has 336", "[2, 6, 7, 5]"]),
        (good.softcap(0.0), &["soft cap is 0", "above 0"]),
        (good.softcap(f32::INFINITY), &["soft cap is inf", "finite"]),
        (good.window(0), &["window is 0"]),
        (good.pages(2, 7), &["`pages`", "needs `block_table`"]),
        (good.packed_queries(10), &["`packed_queries`", "needs `query_offsets`"]),
        (good.v_strides([169, 28, 4]), &["V has 336", "337"]),
        (good.out_strides([121, 20, 4]), &["the output has 240", "241"]),
        (good.out_strides([120, 20, 3]), &["[120, 20, 3]", "overlap"]),
        (good.out_strides([0, 20, 4]), &["[0, 20, 4]", "overlap"]),
    ];
    for (attention, words) in refused {
        let result = attention.run(&stream, &q, &kv, &kv, &mut out);
        assert_error(result, ErrorKind::InvalidInput, words);
    }
    for attention in
        [Attention::new(usize::MAX, usize::MAX, 5, 7, 4), good.q_strides([usize::MAX, 20, 4])]
    {
        let result = attention.run(&stream, &q, &kv, &kv, &mut out);
        assert_error(result, ErrorKind::Overflow, &["Q has 240", "addressed"]);
    }
    assert!(stream.download(&out)?.iter().all(|&value| value == 3.0));
    Ok(good.run(&stream, &q, &kv, &kv, &mut out)?)
}

pub fn refusals_of_extras(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let (input, words) = (stream.zeros::<f32>(2 * 6 * 7 * 4)?, stream.zeros::<u32>(8)?);
    let (bytes, mut short) = (stream.zeros::<u8>(419)?, stream.zeros::<f32>(59)?);
    let mut out = stream.upload(&vec![3.0f32; 2 * 6 * 5 * 4])?;
    let (good, new) = (Attention::new(2, 6, 5, 7, 4), AttentionExtras::new);
    let (two, three) = (words.slice(..2)?, words.slice(..3)?);
    let refused: [(_, _, &[&str]); 13] = [
        (good, new().key_lengths(three), &["3 key lengths", "batch of 2"]),
        (good, new().query_offsets(three), &["`query_offsets`", "needs `packed_queries`"]),
        (good.packed_queries(10), new().query_offsets(two), &["2 query offsets", "batch of 2"]),
        (good.packed_queries(11), new().query_offsets(three), &["the output has 240", "264"]),
        (good, new().block_table(two), &["`block_table`", "needs `pages`"]),
        (good.pages(7, 2), new().block_table(two), &["table has 2", "[2, 4]"]),
        (good.pages(8, 2), new().block_table(&words), &["K has 336", "[8, 6, 2, 4]"]),
        (good.pages(7, 0), new().block_table(&words), &["7 pages of 0"]),
        (good.pages(0, 2), new().block_table(&words), &["0 pages of 2"]),
        (good, new().boolean_mask(&bytes), &["the mask has 419", "[2, 6, 5, 7]", "420"]),
        (good.mask_strides([0, 0, 0, 56]), new().additive_mask(&input), &["mask has 336", "337"]),
        (good, new().boolean_mask(&bytes).additive_mask(&input), &["boolean and an additive"]),
        (good, new().log_sum_exp(&mut short), &["log-sum-exp has 59", "60"]),
    ];
    for (attention, extras, words) in refused {
        let result = attention.run_with(&stream, &input, &input, &input, extras, &mut out);
        assert_error(result, ErrorKind::InvalidInput, words);
    }
    assert!(stream.download(&out)?.iter().all(|&value| value == 3.0));
    Ok(())
}
