//! What the operations refuse.

use cudalane::Device;
use cudalane::ErrorKind::{InvalidInput, Overflow};
use cudalane_ops::{
    Argmax, Binary, Convert, Gather, Norm, NormTerms, Pooling, Reduce, Rotary, Sample, Softmax,
    Unary,
};
use testkit::{Outcome, assert_error};

pub fn refusals(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let floats = || stream.zeros::<f32>(12);
    let (x, mut out, mut k, mut v) = (floats()?, floats()?, floats()?, floats()?);
    let (indices, mut tokens, seeds) = (stream.zeros(3)?, stream.zeros(2)?, stream.zeros(4)?);
    let invalid = |result, words: &str| assert_error::<()>(result, InvalidInput, &[words]);

    invalid(Convert::new(1, 13).run(stream, &x, &mut out), "x has 12 elements");
    invalid(Unary::new(2, 4).row_strides(4, 3).run(stream, &x, &mut out), "overlap");
    invalid(Unary::new(2, 4).row_strides(4, 5).run_in_place(stream, &mut out), "4 and 5");
    invalid(Binary::add(3, 4).run(stream, &x, x.slice(1..)?, &mut out), "b has 11 elements");
    assert_error(Unary::new(usize::MAX, 2).run(stream, &x, &mut out), Overflow, &["address"]);

    invalid(Norm::rms(3, 4).run(stream, &x, &x, &mut out), "weight has 12 elements");
    let mut norm = |norm: Norm, terms| norm.run_with(stream, &x, terms, &mut out);
    invalid(norm(Norm::layer(3, 4).epsilon(f32::NAN), NormTerms::new()), "epsilon");
    invalid(norm(Norm::rms(3, 4), NormTerms::new().residual(k.slice_mut(1..)?)), "residual");
    invalid(Softmax::new(3, 4).scale(0.0).run(stream, &x, &mut out), "scale");
    invalid(Softmax::new(2, 6).row_strides(6, 7).run(stream, &x, &mut out), "needs 13");

    invalid(Reduce::sum(13, 0).run(stream, &x, &mut out), "12 outputs for 13 rows");
    invalid(Argmax::new(3, 4).run(stream, &x, &mut tokens), "2 outputs for 3 rows");
    invalid(Argmax::new(0, 1 << 32).run(stream, &x, &mut tokens), "columns");
    invalid(Gather::new(4, 3).run(stream, &x, &indices, &mut out), "3 indices for 4 rows");
    invalid(Gather::new(3, 4).row_strides(0, 4).run(stream, &x, &indices, &mut out), "zero");
    for (sample, words) in [
        (Sample::new(1, 4).temperature(-1.0), "temperature"),
        (Sample::new(1, 4).top_p(1.5), "top-p"),
        (Sample::new(1, 13), "logits"),
        (Sample::new(5, 1), "seeds"),
        (Sample::new(4, 1), "counters"),
        (Sample::new(3, 1), "tokens"),
    ] {
        invalid(sample.run(stream, &x, &seeds, &indices, &mut tokens), words);
    }

    let one = Rotary::new(1, 1, 4);
    for (rotary, words) in [
        (one, "pages(pages, page_size)"),
        (one.rotary_dimension(3), "even"),
        (one.rotary_dimension(6), "at most"),
        (one.key_heads(usize::MAX), "limit"),
        (one.key_heads(2), "Q, K and V has 12"),
        (Rotary::new(4, 0, 2), "positions"),
        (one.pages(2, 2), "K's cache has 12"),
        (one.pages(1, 3).v_strides([0, 0, 3]), "V's cache overlap"),
    ] {
        let caches = (&mut k, &mut v);
        invalid(rotary.run_and_append(stream, &x, &indices, &indices, &mut out, caches), words);
    }
    for (pooling, shape, words) in [
        (Pooling::max([0, 1]), [1, 1, 3, 4], "window's height is zero"),
        (Pooling::max([1, 1]).stride([1, 0]), [1, 1, 3, 4], "stride's width is zero"),
        (Pooling::global_max(), [1, 1, 0, 4], "image's height is zero"),
        (Pooling::max([2, 2]).padding([2, 0]), [1, 1, 3, 4], "padding"),
        (Pooling::average([4, 4]), [1, 1, 3, 4], "padded image's is 3"),
        (Pooling::max([1, 1]), [1, 1, usize::MAX, 4], "limit"),
        (Pooling::max([1, 1]), [2, 1, 3, 4], "the input has 12"),
        (Pooling::max([2, 2]).stride([1, 1]).padding([1, 1]), [1, 1, 3, 4], "the output has 12"),
    ] {
        invalid(pooling.run(stream, shape, &x, &mut out), words);
    }
    Ok(())
}
