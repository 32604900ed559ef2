//! The gate and the norm.

use cudalane::{Device, ErrorKind};
use cudalane_ops::{Epilogue, Gemm};
use testkit::{Outcome, Rng, assert_error, ensure};

use crate::case::{Case, Type};
use crate::common::Target;
use crate::half::aligned;

const TYPES: [Type; 3] = [Type::F32, Type::Bf16, Type::F16];

pub fn in_every_type(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(30);
    let shapes = [
        [1, 600, 320, 1],
        [136, 200, 264, 2],
        [8, 1096, 72, 3],
        [35, 67, 131, 2],
        [64, 40, 1096, 1],
    ];
    for shape @ [_, n, ..] in shapes {
        for element in TYPES {
            for (gated, norm) in [(true, false), (false, true), (true, true)] {
                let case = Case { element, gated, norm, ..Case::fused(shape, rng) };
                let case = Case { alpha: case.alpha / 8.0, to_f32: rng.u8(..4) == 0, ..case };
                let case = if n % 8 == 0 { aligned(case) } else { case };
                let error = case.check(target, &case.gaussian(rng))?.error;
                // A normalised A is rounded too, and a gate multiplies two sums.
                let of_a = if norm { element.rounding(1.0) } else { 0.0 };
                let limit = of_a + 0.6 * case.output_type().rounding(1.0) + 5e-6;
                ensure!(error <= limit, "{case:?} has a relative error of {error:e}");
            }
        }
    }
    Ok(())
}

pub fn of_zero_sizes(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(31);
    for shape in [[0, 8, 16, 2], [8, 0, 16, 2], [8, 8, 16, 0], [70, 24, 0, 2]] {
        for element in TYPES {
            for gated in [false, true] {
                let case = Case { element, gated, norm: true, ..Case::fused(shape, rng) };
                case.check(target, &case.gaussian(rng))?;
            }
        }
    }
    Ok(())
}

pub fn refusals(device: &Device) -> Outcome {
    use ErrorKind::{InvalidInput, Overflow};
    let stream = device.stream()?;
    let (a, mut c) = (stream.zeros::<f32>(12)?, stream.upload(&[7.0; 12])?);
    let (gated, none) = (Gemm::new(2, 3, 2).gated(true), Epilogue::new());
    let cases: [(Gemm, _, _, &[&str]); 7] = [
        (Gemm::new(2, 4, 2).gated(true), none, InvalidInput, &["B (2 × 8", "needs 16"]),
        (gated.leading_dimensions(2, 5, 3), none, InvalidInput, &["B (2 × 6", "overlap"]),
        (Gemm::new(0, usize::MAX, 0).gated(true), none, Overflow, &["gated"]),
        (gated, none.bias(a.slice(..3)?), InvalidInput, &["bias has 3", "6 columns"]),
        (gated, none.rms_norm(a.slice(..3)?, 0.0), InvalidInput, &["weight has 3", "k is 2"]),
        (gated, none.rms_norm(a.slice(..2)?, -1.0), InvalidInput, &["epsilon is -1"]),
        (gated, none.rms_norm(a.slice(..2)?, f32::NAN), InvalidInput, &["epsilon is NaN"]),
    ];
    for (gemm, epilogue, kind, words) in cases {
        assert_error(gemm.run_with(&stream, &a, &a, epilogue, &mut c), kind, words);
    }
    assert_eq!(stream.download(&c)?, [7.0; 12]);
    Ok(())
}
