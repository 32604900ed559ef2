//! Runs each kernel on small shapes beside the CPU, for the sanitizers.

use cudalane::{Buffer, Device, Result, Stream};
use half::{bf16, f16};
use testkit::{Outcome, Rng, ensure, gaussian};

use super::*;
use crate::float::ViaF32;
use crate::{Float, Kernels};

const ROWS: usize = 2;

/// Every result of the operations on rows of `columns`, one after another.
fn results<T: Float>(stream: &Stream, columns: usize, kernels: Kernels) -> Result<Vec<f32>> {
    let wide = stream.upload(&gaussian(&mut Rng::with_seed(1), ROWS * columns))?;
    let matrix = || stream.zeros::<T>(ROWS * columns);
    let (mut x, mut out, mut other) = (matrix()?, matrix()?, matrix()?);
    let (indices, seeds) = (stream.upload(&[1, u32::MAX])?, stream.zeros(ROWS)?);
    let (mut tokens, mut all) = (stream.zeros(ROWS)?, Vec::new());
    let mut keep = |result: &Buffer<T>| {
        stream.download(result).map(|values| all.extend(values.into_iter().map(T::widen)))
    };

    Convert::new(ROWS, columns).run(stream, &wide, &mut x)?;
    let row = x.slice(..columns)?;
    let terms = NormTerms::new().weight(row).bias(row).residual(&mut other);
    Norm::layer(ROWS, columns).kernels(kernels).run_with(stream, &x, terms, &mut out)?;
    keep(&out)?;
    Softmax::new(ROWS, columns).log(true).kernels(kernels).run(stream, &x, &mut out)?;
    keep(&out)?;
    let gated = Binary::mul(ROWS, columns).function(Function::Gelu).broadcast(true);
    gated.run(stream, &x, row, &mut out)?;
    keep(&out)?;
    Gather::new(ROWS, columns).run(stream, &x, &indices, &mut out)?;
    Reduce::mean(ROWS, columns).run(stream, &x, &mut out)?;
    keep(&out)?;
    for pooling in [Pooling::max([2, 4]), Pooling::average([2, 4])] {
        let pooling = pooling.padding([0, 1]).channels_last(true);
        pooling.run(stream, [1, columns / 3, ROWS, 3], &x, &mut out)?;
        keep(&out)?;
    }
    let dimension = columns / 3;
    let rotary = Rotary::new(ROWS, 1, dimension).rotary_dimension(dimension / 4 * 2).pages(1, 2);
    let caches = (&mut out, &mut matrix()?);
    rotary.run_and_append(stream, &wide, &stream.upload(&[0, 1])?, &indices, &mut other, caches)?;
    keep(&out)?;
    keep(&other)?;

    Argmax::new(1, columns).run(stream, &x, tokens.slice_mut(1..)?)?;
    let sample = Sample::new(1, columns).top_k(20).top_p(0.9).kernels(kernels);
    sample.run(stream, &x, &seeds, &indices, &mut tokens)?;
    all.extend(stream.download(&tokens)?.into_iter().flat_map(|token| {
        token.to_le_bytes().map(|byte| [byte % 16, byte / 16].map(f32::from)).concat()
    }));
    Ok(all)
}

fn matches_the_cpu<T: Float>(tolerance: f32) -> Outcome {
    let (gpu, cpu) = (Device::cuda(0)?.stream()?, Device::cpu().stream()?);
    let lengths = [96, 333, 1002, 8208, 40_002, 70_032].map(|columns| (columns, Kernels::Auto));
    for (columns, kernels) in lengths.into_iter().chain([(33_003, Kernels::Portable)]) {
        let [actual, expected] = [&gpu, &cpu].map(|stream| results::<T>(stream, columns, kernels));
        let is_close = |(a, b): (f32, f32)| (a - b).abs() <= tolerance * (1.0 + b.abs());
        let name = T::ELEMENT_TYPE.name();
        ensure!(actual?.into_iter().zip(expected?).all(is_close), "{columns} columns of {name}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan_between_the_products() -> Outcome {
    matches_the_cpu::<f32>(1e-5)?;
    matches_the_cpu::<bf16>(1e-2)?;
    matches_the_cpu::<f16>(2e-3)
}
