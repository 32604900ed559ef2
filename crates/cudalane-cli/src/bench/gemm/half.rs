//! The 16-bit cases.

use anyhow::Result;
use cudalane_ops::{Float, Gemm, Kernels, bf16, f16};

use super::{Case, STRETCH, compare, reference, shapes};
use crate::bench::samples::Values;
use crate::bench::{Bench, Measurement};

/// Each model's n and k for its four products: Q, K and V; the output; the gate and the value; and
/// the projection down. The models are Llama-3.2-1B and SmolLM2-135M.
const LAYERS: [[[usize; 2]; 4]; 2] = [
    [[3072, 2048], [2048, 2048], [8192, 2048], [2048, 8192]],
    [[960, 576], [576, 576], [1536, 576], [576, 1536]],
];
const PREFILL_ROWS: usize = 512;
/// SmolLM2's n and k on the CPU, with the gate and the value as one, and with its logits.
const DECODED: [[usize; 2]; 4] = [[960, 576], [3072, 576], [576, 1536], [49152, 576]];

/// What a result of `outputs` elements may be off by, given the peer's error.
pub(super) fn error_limit<C: Float>(outputs: usize, theirs: Option<f64>) -> f64 {
    // The most that rounding to `C` does. The tensor cores' own error is below f16's.
    let rounding = if C::ELEMENT_TYPE.name() == "bf16" { 1.0 / 256.0 } else { 1.0 / 2048.0 };
    theirs.filter(|_| outputs >= STRETCH).map_or(rounding, |theirs| 1.5 * theirs)
}

fn layer(sizes: [usize; 3]) -> Case {
    Case { transposes: [false, true], prepared: true, ..Case::new(sizes) }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    if !bench.is_gpu() {
        compare::<bf16, bf16>(bench, [[1024; 3], [513, 515, 517]].map(Case::new))?;
        return decode_on_the_cpu(bench);
    }
    let large = Case::new([4096; 3]);
    let mut cases = vec![large, Case::new([8192; 3]), Case { transposes: [false, true], ..large }];
    for (which, &[n, k]) in LAYERS.iter().flat_map(|model| model.iter().enumerate()) {
        cases.push(Case { adds: which % 2 == 1, gated: which == 2, ..layer([PREFILL_ROWS, n, k]) });
    }
    let odd = [
        [1024; 3],
        [2048; 3],
        [4097, 4099, 4101],
        [128, 14336, 4096],
        [256, 256, 65536],
        [65536, 512, 64],
    ];
    cases.extend(odd.map(Case::new));
    cases.push(Case { batches: 96, transposes: [true, false], ..Case::new([200, 328, 520]) });
    cases.push(Case { kernels: Kernels::Portable, ..large });
    if bench.device().capability() >= Some((8, 0)) {
        cases.push(Case { kernels: Kernels::Ampere, ..large });
    }
    compare::<bf16, bf16>(bench, cases)?;
    compare::<f16, f16>(bench, [large])?;
    compare::<bf16, f32>(bench, [large])
}

/// The seeded shapes of the f32 suite.
pub fn run_shapes(bench: &mut Bench) -> Result<()> {
    compare::<bf16, bf16>(bench, shapes(bench))
}

/// bf16 weights, beside the same product in f32.
fn decode_on_the_cpu(bench: &mut Bench) -> Result<()> {
    for case in [1, 4].into_iter().flat_map(|m| DECODED.map(|[n, k]| layer([m, n, k]))) {
        let name = format!("{case} bf16");
        if bench.begin(&name) {
            let (ours, peer) = (decode::<bf16>(bench, case)?, decode::<f32>(bench, case)?);
            bench.check(&name, ours.error.unwrap_or(f64::NAN), error_limit::<bf16>(0, None))?;
            bench.record(&name, ours.ms, ours.error, &[peer])?;
        }
    }
    Ok(())
}

fn decode<T: Float>(bench: &mut Bench, case: Case) -> Result<Measurement> {
    let (stream, [m, n, k]) = (bench.stream.clone(), case.sizes);
    let values = [Values::<T>::new(&stream, 1)?, Values::new(&stream, 2)?];
    let (a, b) = (values[0].repeated(&stream, m * k)?, values[1].repeated(&stream, k * n)?);
    let layer = Gemm::new(m, n, k).transpose_b(true).prepare(&stream, &b)?;
    let mut c = stream.zeros(m * n)?;
    let ms = bench.time(|stream| layer.run(stream, m, &a, &mut c))?;
    let error = reference(&case, |which, index| values[which].at(index)).error(&stream, &c)?;
    Ok(Measurement::new(&format!("cudalane in {}", T::ELEMENT_TYPE.name()), ms, Some(error)))
}
