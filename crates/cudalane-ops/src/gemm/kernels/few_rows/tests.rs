use cudalane::Stream;
use half::{bf16, f16};
use testkit::{Context, Outcome, Rng, gaussian};

use super::*;
use crate::float::ViaF32;
use crate::gemm::call::RmsNorm;
use crate::plan::check::{Expected, gpu};
use crate::{Activation, Epilogue, Float, Gemm, Kernels};

#[derive(Clone, Copy, PartialEq)]
enum Fusion {
    None,
    All,
    Gated,
}

#[test]
#[ignore = "needs a GPU"]
fn every_few_rows_plan() -> Outcome {
    let ((stream, target), mut launches) = (gpu(4)?, 0);
    for (sizes, fusion) in [
        ([1, 19, 8, 1], Fusion::None),
        ([5, 21, 2312, 2], Fusion::Gated),
        ([8, 27, 584, 1], Fusion::All),
        ([9, 70, 2120, 1], Fusion::All),
        ([32, 41, 584, 1], Fusion::Gated),
        ([30, 17, 72, 2], Fusion::None),
    ] {
        launches += check::<bf16>(&stream, &target, sizes, fusion)?;
    }
    check::<f16>(&stream, &target, [3, 21, 136, 1], Fusion::Gated)?;
    // Half of the problems suit every shape, and the others all but the first.
    assert!(launches >= 3 * (2 * SHAPES.len() - 1) || !Family::Ampere.runs_on(target.capability));
    Ok(())
}

/// Holds every launch to the CPU, and counts them.
fn check<T: Float>(
    stream: &Stream,
    target: &Target,
    [m, n, k, batches]: [usize; 4],
    fusion: Fusion,
) -> testkit::anyhow::Result<usize> {
    let (rng, is_fused) = (&mut Rng::with_seed(3), fusion != Fusion::None);
    let (columns, outputs) = (if fusion == Fusion::Gated { 2 * n } else { n }, batches * m * n);
    let values = [batches * m * k, batches * columns * k, k, columns, outputs]
        .map(|len| -> Vec<T> { gaussian(rng, len).into_iter().map(T::narrow).collect() });
    let upload = |stream: &Stream| -> Result<Vec<_>> {
        values.iter().map(|values| stream.upload(values)).collect()
    };
    let gemm = Gemm::new(m, n, k).transpose_b(true).batches(batches).alpha(0.125);
    let (gemm, activation) = (gemm.gated(columns > n), is_fused.then_some(Activation::Silu));
    let expected = Expected::<T>::new(outputs, |cpu, c| {
        let on = upload(cpu)?;
        let all = Epilogue::new().rms_norm(&on[2], 0.25).bias(&on[3]).residual(&on[4]);
        let epilogue = activation.map_or(Epilogue::new(), |activation| all.activation(activation));
        gemm.run_with(cpu, &on[0], &on[1], epilogue, c)
    })?;

    let (on, problem) = (upload(stream)?, gemm.problem([usize::MAX; 3], activation)?);
    let bytes = on.iter().map(|buffer| buffer.view().cast()).collect::<Result<Vec<View<u8>>>>()?;
    let launches =
        Launch::all(&problem, target).filter(|_| Family::Ampere.runs_on(target.capability));
    let launches: Vec<_> = launches.collect();
    for launch in &launches {
        let outcome = expected.check(stream, |c| {
            launch.run(Call {
                stream,
                problem,
                element: T::ELEMENT_TYPE,
                a: bytes[0],
                b: bytes[1],
                packed_b: None,
                b_is_constant: is_fused,
                norm: is_fused.then_some(RmsNorm { weight: bytes[2], epsilon: 0.25 }),
                bias: is_fused.then_some(bytes[3]),
                residual: is_fused.then_some(bytes[4]),
                c: c.cast()?,
            })
        });
        outcome.with_context(|| format!("{m} × {n} × {k}, {launch:?}"))?;
    }
    Ok(launches.len())
}

#[test]
fn some_launch_fits_a_card_with_99_kib() {
    let target =
        Target { capability: (8, 9), shared_bytes: 99 << 10, ..Target::h100(Kernels::Auto) };
    for m in 1..=32 {
        let problem = Gemm::new(m, 4096, 4096).problem([usize::MAX; 3], None).unwrap();
        assert!(Launch::all(&problem, &target).any(|launch| launch.splits == 1), "{m}");
    }
}
