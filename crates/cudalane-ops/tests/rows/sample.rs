//! `Sample`.

use cudalane::{Device, Stream};
use cudalane_ops::{Float, Kernels, Sample};
use testkit::{Outcome, Rng, anyhow, ensure, gaussian};

use crate::matrix::{Layout, Matrix};
use crate::reduce::argmax;

/// The temperature, top-k and top-p.
type Options = (f32, usize, f32);

fn sample(rows: usize, columns: usize, (temperature, k, p): Options) -> Sample {
    Sample::new(rows, columns).temperature(temperature).top_k(k).top_p(p)
}

/// Each row has the seed `seed(row)` and the counter 3·row.
fn draw<T: Float>(
    stream: &Stream,
    sample: Sample,
    rows: usize,
    logits: &Matrix<T>,
) -> anyhow::Result<Vec<u32>> {
    let seeds = stream.upload(&(0..rows).map(seed).collect::<Vec<_>>())?;
    let counters = stream.upload(&(0..rows).map(|row| 3 * row as u32).collect::<Vec<_>>())?;
    let mut tokens = stream.upload(&vec![u32::MAX - 1; rows])?;
    sample.run(stream, logits.view(), &seeds, &counters, &mut tokens)?;
    Ok(stream.download(&tokens)?)
}

fn seed(row: usize) -> u64 {
    0x1234_5678_9abc_def0 + row as u64 / 2
}

/// The draw of a row, from 0 to 1, by Philox4x32-10.
fn uniform(row: usize) -> f64 {
    let mut words = [3 * row as u64, 0, 0, 0];
    for round in 0..10 {
        let keys = [seed(row) + round * 0x9e37_79b9, (seed(row) >> 32) + round * 0xbb67_ae85];
        let (a, b) = (words[0] * 0xd251_1f53, words[2] * 0xcd9e_8d57);
        words = [b >> 32 ^ words[1] ^ keys[0], b, a >> 32 ^ words[3] ^ keys[1], a];
        words = words.map(|word| word & 0xffff_ffff);
    }
    (words[1] << 32 | words[0]) as f64 / 2f64.powi(64)
}

/// The probability of each token.
fn probabilities(logits: &[f64], (temperature, k, p): Options) -> Vec<f64> {
    let mut sorted = logits.to_vec();
    sorted.sort_unstable_by(|a, b| b.total_cmp(a));
    let weight = |x: f64| ((x - sorted[0]) / f64::from(temperature)).exp();
    let mass = |least: f64| sorted.iter().filter(|&&x| x >= least).map(|&x| weight(x)).sum::<f64>();
    let mut least = if (1..sorted.len()).contains(&k) { sorted[k - 1] } else { f64::NEG_INFINITY };
    if p < 1.0 {
        let (needed, mut sum) = (f64::from(p) * mass(least), 0.0);
        let reaches = |x: &&f64| {
            sum += weight(**x);
            sum >= needed
        };
        least = *sorted.iter().find(reaches).expect("the whole has any share");
    }
    let total = mass(least);
    logits.iter().map(|&x| if x >= least { weight(x) / total } else { 0.0 }).collect()
}

/// Each token is where the row's draw falls in the cumulative distribution, and is the CPU's.
pub fn follows_the_formula<T: Float>(stream: &Stream, kernels: Kernels) -> Outcome {
    let (cpu, mut rng) = (Device::cpu().stream()?, Rng::with_seed(8));
    let mixes = [
        (1.0, 0, 1.0),
        (5.0, 7, 1.0),
        (0.7, 0, 0.9),
        (1.5, 500, 0.6),
        (1e30, 2, 1.0),
        (0.3, 40, 0.97),
    ];
    for (rows, columns) in [(40, 1), (300, 9), (33, 1000), (9, 9001), (4, 49_152), (2, 140_001)] {
        let values = gaussian(&mut rng, rows * columns);
        let layout = Layout { offset: 1, ..Layout::dense(rows, columns).wider() };
        // Every other row is negative throughout.
        let value = |row, column| 3.0 * values[row * columns + column] - (row % 2 * 20) as f32;
        let logits = Matrix::<T>::new(stream, layout, value)?;
        let on_cpu = Matrix::<T>::new(&cpu, layout, value)?;
        for options in mixes {
            let sample = sample(rows, columns, options).row_stride(layout.stride).kernels(kernels);
            let tokens = draw(stream, sample, rows, &logits)?;
            for (row, &token) in tokens.iter().enumerate() {
                let (shares, token) = (probabilities(&logits.row(row), options), token as usize);
                let depth = uniform(row) - shares[..token].iter().sum::<f64>();
                ensure!(
                    shares[token] > 0.0 && (-1e-5..shares[token] + 1e-5).contains(&depth),
                    "row {row} of {sample:?} gave {token}"
                );
            }
            ensure!(tokens == draw(&cpu, sample, rows, &on_cpu)?, "{sample:?} is not the CPU's");
        }
    }
    Ok(())
}

pub fn special_values<T: Float>(stream: &Stream, kernels: Kernels) -> Outcome {
    const DRAWS: usize = 64;
    let (inf, nan) = (f32::INFINITY, f32::NAN);
    let plain = (1.0, 0, 1.0);
    // The logits and the options, then which of them can be drawn. None means the argmax.
    type Case = ([f32; 4], Options, Option<&'static [usize]>);
    let cases: [Case; 10] = [
        ([1.0, nan, inf, nan], plain, None),
        ([1.0, inf, inf, 0.0], (1.0, 2, 0.5), None),
        ([-inf; 4], plain, None),
        ([1.0, 2.0, 2.0, 0.0], (0.0, 0, 1.0), None),
        ([1.0, 1.5, 1.25, 0.0], (1.0, 0, 0.0), None),
        ([1.0, 1.5, 1.25, 0.0], (1e-44, 0, 1.0), None),
        ([0.0, -inf, 0.5, -inf], (1.0, 3, 1.0), Some(&[0, 2])),
        ([0.0, -0.0, -0.125, 0.25], (1.0, 2, 1.0), Some(&[0, 1, 3])),
        ([1.0, 0.5, 1.0, 1.0], (1.0, 0, 0.1), Some(&[0, 2, 3])),
        // Top-p is a share of what top-k keeps: of all four, it would keep two.
        ([1.0, 0.5, 0.25, 0.25], (1.0, 2, 0.5), Some(&[0])),
    ];
    for (row, options, drawn) in cases {
        for columns in [4, 20_000] {
            let logits = Matrix::<T>::spread(stream, &[row], columns, -inf)?;
            let sample = sample(DRAWS, columns, options).row_stride(0).kernels(kernels);
            let mut tokens = draw(stream, sample, DRAWS, &logits)?;
            tokens.sort_unstable();
            tokens.dedup();
            let expected: Vec<_> = match drawn {
                Some(drawn) => drawn.iter().map(|index| (index + 1) * columns / 4 - 1).collect(),
                None => argmax(&logits.row(0)).into_iter().collect(),
            };
            let tokens: Vec<_> = tokens.into_iter().map(|token| token as usize).collect();
            ensure!(tokens == expected, "{row:?} with {sample:?} gave {tokens:?}");
        }
    }
    Ok(())
}

/// Each count is within five standard deviations of its expectation.
pub fn frequencies(device: &Device) -> Outcome {
    const DRAWS: usize = 50_000;
    let (stream, options) = (device.stream()?, (2.0, 20, 0.95));
    let logits = Matrix::<f32>::random(&stream, Layout::dense(1, 30), &mut Rng::with_seed(9))?;
    let tokens = draw(&stream, sample(DRAWS, 30, options).row_stride(0), DRAWS, &logits)?;
    for (token, share) in probabilities(&logits.row(0), options).into_iter().enumerate() {
        let count = tokens.iter().filter(|&&drawn| drawn as usize == token).count() as f64;
        let expected = share * DRAWS as f64;
        ensure!((count - expected).abs() <= 5.0 * expected.sqrt(), "{count}, not {expected}");
    }
    Ok(())
}
