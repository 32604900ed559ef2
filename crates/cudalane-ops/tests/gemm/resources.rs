//! Workspaces, graphs, and sizes past 32 bits.

use cudalane::{Device, DeviceKind, Profile, Stream};
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{Float, Gemm, Kernels, probe};
use testkit::{Outcome, Rng, anyhow, ensure, gaussian};

use crate::case::{Case, POISON};
use crate::common::{self, Target};

/// The most bytes that a product of dense matrices takes from its stream's pool.
fn workspace(stream: &Stream, kernels: Kernels, shape: [usize; 4]) -> anyhow::Result<usize> {
    let [m, n, k, batches] = shape;
    let (a, b) = (stream.zeros::<f32>(batches * m * k)?, stream.zeros(batches * k * n)?);
    let mut c = stream.zeros(batches * m * n)?;
    let gemm = Gemm::new(m, n, k).batches(batches).kernels(kernels);
    common::workspace(stream, |stream| gemm.run(stream, &a, &b, &mut c))
}

pub fn workspace_is_bounded() -> Outcome {
    let stream = Device::dry_run(Profile::h100()).stream()?;
    let mut rng = Rng::with_seed(8);
    let drawn =
        (0..3000).map(|_| [18.0, 18.0, 20.0, 8.0].map(|bits| (rng.f64() * bits).exp2() as usize));
    for shape @ [m, n, k, batches] in drawn.filter(|[m, n, _, batches]| m * n * batches < 1 << 34) {
        for kernels in [Kernels::Auto, Kernels::Portable, Kernels::Hopper, Kernels::Ampere] {
            let bytes = workspace(&stream, kernels, shape)?;
            let bound = 4 * batches * (m + n) * k + (1 << 20);
            ensure!(bytes <= bound, "{shape:?} with {kernels:?} took {bytes} bytes, over {bound}");
        }
    }
    let packed = workspace(&stream, Kernels::Auto, [4096, 4096, 4096, 1])?;
    ensure!(packed >= 2 * 4 * 4096 * 4096, "the plan counts only {packed} bytes");
    Ok(())
}

pub fn dry_run_matches_the_gpu(gpu: &Device) -> Outcome {
    let planned = Device::dry_run(Profile::of(gpu)?);
    for shape in [[1000, 1100, 1200, 1], [16, 4096, 4096, 1], [20_000, 300, 129, 1]] {
        let real = workspace(&gpu.stream()?, Kernels::Auto, shape)?;
        assert_eq!(real, workspace(&planned.stream()?, Kernels::Auto, shape)?, "{shape:?}");
    }
    Ok(())
}

/// Padding k to whole k-blocks would pass the workspace's bound here, so the 3xF16 kernels compute
/// C in parts.
pub fn computed_in_parts(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(9);
    for shape in [[12_000, 40, 129, 1], [40, 12_000, 129, 1], [33, 35, 129, 200]] {
        for prepared in [false, true] {
            let case = Case::fused(shape, &mut rng);
            let case = Case { beta: 1.0, bias: true, residual: true, prepared, ..case };
            case.check(target, &case.gaussian(&mut rng))?;
        }
    }
    Ok(())
}

/// On a GPU, a shape for which the 3xF16 kernels are chosen.
fn large(target: &Target) -> Option<[usize; 3]> {
    (target.stream.device().kind() == DeviceKind::Cuda).then_some([2048; 3])
}

pub fn replays_in_a_graph(target: &Target) -> Outcome {
    let stream = &target.stream;
    let mut rng = Rng::with_seed(10);
    for [m, n, k] in [[200, 300, 400], [2, 50, 30_000]].into_iter().chain(large(target)) {
        let gemm = Gemm::new(m, n, k).kernels(target.kernels);
        let mut a = stream.zeros::<f32>(m * k)?;
        let b = stream.upload(&gaussian(&mut rng, k * n))?;
        let (mut replayed, mut direct) = (stream.zeros(m * n)?, stream.zeros(m * n)?);
        let graph = stream.device().capture(|stream| gemm.run(stream, &a, &b, &mut replayed))?;
        for _ in 0..3 {
            stream.upload_into(&gaussian(&mut rng, m * k), &mut a)?;
            stream.fill(&mut replayed, POISON)?;
            stream.replay(&graph)?;
            gemm.run(stream, &a, &b, &mut direct)?;
            ensure!(stream.download(&replayed)? == stream.download(&direct)?, "{m} × {n} × {k}");
        }
    }
    Ok(())
}

/// Each product reads the one before it, with no wait in between, while the launches overlap.
pub fn chained_products(target: &Target) -> Outcome {
    let stream = &target.stream;
    let large = large(target).map(|[m, n, _]| (m, n));
    for (m, n) in [(1, 700), (16, 1024), (500, 500)].into_iter().chain(large) {
        // Multiplying by this moves each column one place to the right.
        let shift: Vec<f32> = (0..n * n).map(|at| f32::from((at / n + 1) % n == at % n)).collect();
        let shift = stream.upload(&shift)?;
        let mut expected: Vec<f32> = (0..m * n).map(|at| (at % 1999) as f32).collect();
        let (mut from, mut to) = (stream.upload(&expected)?, stream.zeros(m * n)?);
        for _ in 0..20 {
            Gemm::new(m, n, n).kernels(target.kernels).run(stream, &from, &shift, &mut to)?;
            std::mem::swap(&mut from, &mut to);
        }
        expected.chunks_mut(n).for_each(|row| row.rotate_right(20));
        ensure!(stream.download(&from)? == expected, "{m} × {n}");
    }
    Ok(())
}

/// In turn C, A and k pass 2³¹ elements. A's last row differs from the rest, as does B's.
pub fn past_32_bits<T: Float>(target: &Target) -> Outcome {
    let stream = &target.stream;
    let shapes = [
        [46_400, 46_401, 2],
        [46_400, 46_401, 128],
        [16_800_000, 24, 128],
        [540_000, 64, 4000],
        [1, 1, (1 << 31) + 5],
    ];
    for [m, n, k] in shapes {
        let (mut a, mut b) = (stream.zeros::<T>(m * k)?, stream.zeros::<T>(k * n)?);
        let mut c = stream.zeros(m * n)?;
        stream.fill(&mut a, T::narrow(1.0))?;
        stream.fill(a.slice_mut((m - 1) * k..)?, T::narrow(2.0))?;
        stream.fill(b.slice_mut(..n)?, T::narrow(3.0))?;
        stream.fill(b.slice_mut((k - 1) * n..)?, T::narrow(4.0))?;
        let mut check = || -> Outcome {
            stream.fill(&mut c, T::narrow(POISON))?;
            Gemm::new(m, n, k).kernels(target.kernels).run(stream, &a, &b, &mut c)?;
            for row in (0..m).step_by(m.div_ceil(37)).chain([m - 1]) {
                let expected = if row == m - 1 { 14.0 } else { 7.0 };
                let values = stream.download(c.slice(row * n..(row + 1) * n)?)?;
                ensure!(
                    values.iter().all(|value| value.widen() == expected),
                    "row {row} of {m} × {n} × {k}"
                );
            }
            Ok(())
        };
        let (chosen, weighed) = probe::weighed(&mut check);
        chosen?;
        // The planner has no use for the 3xF16 kernels on the thin shapes.
        if let Some(plan) = weighed.iter().find(|plan| plan.name.starts_with("gemm-f16x3")) {
            probe::forcing(&plan.name, check)?;
        }
    }
    Ok(stream.device().trim()?)
}
