//! Products: m, n, k, the batches, whether A and B are transposed, and whether B is prepared. In
//! bf16, also whether β is 1, whether the product is gated, and an index in [`FAMILIES`].

use anyhow::{Context, Result};
use cudalane::{Stream, View, bf16};
use cudalane_ops::{Float, Gemm, Kernels};
use fastrand::Rng;

use super::{Cases, NOISE, Run, log_uniform};

pub const CASES: Cases = Cases { operation: "gemm", draw, prepare };
pub const BF16: Cases<bf16> = Cases { operation: "gemm", draw: draw_bf16, prepare };

/// Beside a faster family, the others' plans for large products are too slow to be timed.
const FAMILIES: [Kernels; 3] = [Kernels::Auto, Kernels::Portable, Kernels::Ampere];
const RANGES: [(f64, f64); 6] =
    [(1.0, 3.0), (1.0, 100.0), (8.0, 300.0), (20.0, 3000.0), (300.0, 5000.0), (1000.0, 1e6)];
const MOST_PRODUCTS: usize = 1 << 35;

fn draw(rng: &mut Rng) -> Option<Vec<usize>> {
    let [m, n, k] = [(); 3].map(|()| {
        let range = RANGES[rng.usize(..RANGES.len())];
        let size = log_uniform(rng, range);
        if rng.bool() && size > 16 { size.next_multiple_of(8) } else { size }
    });
    let batches = if rng.u8(..4) == 0 { log_uniform(rng, (2.0, 30_000.0)) } else { 1 };
    let fits = [m * k, k * n, m * n].iter().all(|length| length * batches <= NOISE);
    (fits && m * n * k * batches <= MOST_PRODUCTS)
        .then(|| vec![m, n, k, batches, rng.usize(..2), rng.usize(..2), rng.usize(..6) / 5])
}

fn draw_bf16(rng: &mut Rng) -> Option<Vec<usize>> {
    let family = [0, 0, 0, 0, 0, 0, 1, 2][rng.usize(..8)];
    let beta = rng.usize(..4) / 3;
    if rng.u8(..5) < 2 {
        return draw(rng).map(|numbers| [&numbers[..], &[beta, 0, family]].concat());
    }
    // The others are layers as networks have them.
    let m = log_uniform(rng, (40.0, 6000.0)).next_multiple_of([1, 64][rng.usize(..2)]);
    let [n, k] = [(); 2].map(|()| log_uniform(rng, (250.0, 12_000.0)).next_multiple_of(32));
    let (flip_b, gated) = (usize::from(rng.u8(..4) > 0), rng.usize(..5) / 4);
    let fits = [m * k, (k * n) << gated, m * n].iter().all(|&length| length <= NOISE);
    let most = MOST_PRODUCTS / [1, 16, 1][family];
    (fits && m * n * k <= most)
        .then(|| vec![m, n, k, 1, 0, flip_b, rng.usize(..2), beta, gated, family])
}

fn prepare<'a, T: Float>(
    numbers: &[usize],
    stream: &'a Stream,
    noise: View<'a, T>,
) -> Result<Run<'a>> {
    let numbers: [usize; 10] = std::array::from_fn(|at| numbers.get(at).copied().unwrap_or(0));
    let [m, n, k, batches, flip_a, flip_b, prepared, beta, gated, family] = numbers;
    let kernels = *FAMILIES.get(family).context("there is no such family")?;
    let gemm = Gemm::new(m, n, k).batches(batches).transpose_a(flip_a > 0).transpose_b(flip_b > 0);
    let gemm = gemm.beta(beta as f32).gated(gated > 0).kernels(kernels);
    let b = noise.slice((NOISE - ((k * n * batches) << gated)) / 64 * 64..)?;
    let mut c = stream.zeros(m * n * batches)?;
    if prepared > 0 {
        let layer = gemm.prepare(stream, b)?;
        return Ok(Box::new(move || layer.run(stream, m, noise, &mut c)));
    }
    Ok(Box::new(move || gemm.run(stream, noise, b, &mut c)))
}
