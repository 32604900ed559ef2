//! bf16 and f16.

use cudalane::{Device, Profile, bf16};
use cudalane_ops::{Epilogue, Gemm, Kernels};
use testkit::{Outcome, Rng, ensure};

use crate::case::{Case, Inputs, Type};
use crate::common::{self, Target};

const TYPES: [Type; 2] = [Type::Bf16, Type::F16];

/// `case` with gaps and offsets that keep rows of whole vectors aligned.
pub fn aligned(case: Case) -> Case {
    Case {
        offsets: case.offsets.map(|offset| 8 * offset),
        gaps: case.gaps.map(|gap| 8 * gap),
        ..case
    }
}

/// Rounding evenly spread values moves them by about 0.42 of the most that it can, on average.
fn check_gaussian(case: Case, target: &Target, rng: &mut Rng) -> Outcome {
    let error = case.check(target, &case.gaussian(rng))?.error;
    let limit = 0.45 * case.output_type().rounding(1.0) + 5e-6;
    ensure!(error <= limit, "{case:?} has a relative error of {error:e}");
    Ok(())
}

/// Aligned operands in every transpose, over several tiles and turns of the pipelines.
pub fn layouts(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(20);
    let shapes = [[264, 296, 648, 1], [72, 520, 40, 3], [8, 200, 2056, 2]];
    for (which, shape) in shapes.into_iter().enumerate() {
        for flips in 0..4 {
            let (transposes, element) =
                ([flips / 2 == 1, flips % 2 == 1], TYPES[(which + flips) % 2]);
            check_gaussian(Case { transposes, element, ..Case::dense(shape) }, target, rng)?;
        }
        for to_f32 in [false, true] {
            let case = Case { element: TYPES[which % 2], to_f32, ..Case::fused(shape, rng) };
            check_gaussian(aligned(case), target, rng)?;
        }
    }
    // Each persistent block takes several tiles.
    let many = Case {
        element: Type::Bf16,
        transposes: [false, true],
        beta: 1.0,
        ..Case::dense([8, 264, 72, 150])
    };
    check_gaussian(many, target, rng)
}

pub fn scrambled(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(21);
    let mut left = 120;
    while left > 0 {
        let shape @ [m, n, k, batches] =
            [9.0, 9.0, 12.0, 3.0].map(|bits| (rng.f64() * bits).exp2() as usize);
        if shape.iter().product::<usize>() < 5_000_000 {
            let is_aligned = rng.bool();
            let [m, n, k] =
                [m, n, k].map(|size| size.next_multiple_of(if is_aligned { 8 } else { 1 }));
            let draw = if rng.bool() { Case::fused } else { Case::scrambled };
            let case = draw([m, n, k, batches], rng);
            let case = Case { element: TYPES[left % 2], to_f32: rng.u8(..3) == 0, ..case };
            let case = if is_aligned { aligned(case) } else { case };
            case.check(target, &case.gaussian(rng))?;
            left -= 1;
        }
    }
    Ok(())
}

/// Sums of small integers are exact in f32, however they are split, and far from it in 16 bits.
pub fn rounds_once(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(22);
    for (shape @ [m, n, k, _], element) in
        [[40, 48, 9000, 1], [3, 5, 140_000, 1]].into_iter().zip(TYPES)
    {
        let [a, b] = [m, n].map(|rows| (0..rows * k).map(|_| f32::from(rng.i8(-1..=2))).collect());
        let inputs = Inputs { a, b };
        let case = Case { element, beta: 1.0, bias: true, residual: true, ..Case::dense(shape) };
        let exact = Case { to_f32: true, ..case }.check(target, &inputs)?;
        ensure!(exact.error == 0.0, "{case:?} is off by {:e} in f32", exact.error);
        let rounded = case.check(target, &inputs)?.values;
        ensure!(exact.values.into_iter().map(|x| element.round(x)).eq(rounded), "{case:?}");
    }
    Ok(())
}

pub fn nan_and_infinity(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(23);
    for (shape @ [_, _, k, _], element) in
        [[72, 136, 200, 1], [67, 61, 131, 1]].into_iter().zip(TYPES)
    {
        for transposes in [[false, true], [true, false]] {
            let case = Case { element, transposes, ..Case::dense(shape) };
            let mut inputs = case.gaussian(rng);
            inputs.a[3 * k] = f32::NAN;
            inputs.a[10 * k - 1] = f32::INFINITY;
            inputs.b[20 * k + 7] = f32::NEG_INFINITY;
            case.check(target, &inputs)?;
        }
    }
    Ok(())
}

/// Each product reads the one before it, while their launches overlap.
pub fn chained_in_a_graph(target: &Target) -> Outcome {
    let stream = &target.stream;
    for (m, n) in [(1, 704), (48, 512), (200, 328), (50, 301)] {
        // Multiplying by this moves each column one place to the right.
        let shift: Vec<_> =
            (0..n * n).map(|at| bf16::from(u8::from((at % n + 1) % n == at / n))).collect();
        let gemm = Gemm::new(m, n, n).transpose_b(true).kernels(target.kernels);
        let layer = gemm.prepare(stream, &stream.upload(&shift)?)?;
        let mut expected: Vec<_> = (0..m * n).map(|at| bf16::from((at % 251) as u8)).collect();
        let (mut from, mut to) = (stream.upload(&expected)?, stream.zeros(m * n)?);
        let zeros = stream.zeros(n)?;
        let graph = stream.device().capture(|stream| {
            (0..3).try_for_each(|_| {
                layer.run(stream, m, &from, &mut to)?;
                layer.run_with(stream, m, &to, Epilogue::new().bias(&zeros), &mut from)
            })
        })?;
        (0..2).try_for_each(|_| stream.replay(&graph))?;
        expected.chunks_mut(n).for_each(|row| row.rotate_right(12));
        ensure!(stream.download(&from)? == expected, "{m} × {n}");
    }
    Ok(())
}

pub fn workspace_is_bounded() -> Outcome {
    let (stream, mut rng) = (Device::dry_run(Profile::h100()).stream()?, Rng::with_seed(24));
    let bytes = |gemm: Gemm, lengths: [usize; 3]| {
        let [a, b, c] = lengths.map(|length| stream.zeros::<bf16>(length));
        let (a, b, mut c) = (a?, b?, c?);
        common::workspace(&stream, |stream| gemm.run(stream, &a, &b, &mut c))
    };
    for _ in 0..1000 {
        let [m, n, k, batches] =
            [16.0, 16.0, 22.0, 4.0].map(|bits| (rng.f64() * bits).exp2() as usize);
        let gemm =
            Gemm::new(m, n, k).batches(batches).transpose_a(rng.bool()).transpose_b(rng.bool());
        let gemm =
            gemm.kernels([Kernels::Auto, Kernels::Portable, Kernels::Ampere][rng.usize(..3)]);
        let taken = bytes(gemm, [m * k, k * n, m * n].map(|length| length * batches))?;
        ensure!(taken <= 4 * batches * (m + n) * k + (1 << 20), "{gemm:?} took {taken} bytes");
    }
    // Aligned operands are not copied, and the gate is fused.
    for gemm in [Gemm::new(4096, 4096, 4096), Gemm::new(4096, 2048, 4096).gated(true)] {
        assert_eq!(bytes(gemm, [4096 * 4096; 3])?, 0, "{gemm:?}");
    }
    Ok(())
}
