//! Attention beside PyTorch's `scaled_dot_product_attention`.

mod case;
pub mod decode;

use anyhow::Result;
use cudalane::bf16;
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{Float, Kernels};
use fastrand::Rng;

use self::case::Case;
use super::Bench;
use super::samples::log_uniform;

/// Results are checked in this many rows.
const CHECKED_ROWS: usize = 128;

/// What a suite times, and the errors that it allows.
struct Contest {
    /// It names the peers that a case is held to.
    element: &'static str,
    /// Makes the peer leave out the other types.
    flag: Option<&'static str>,
    /// Whether to time each family of our kernels too.
    families: bool,
    /// The relative error that is always allowed, and the multiple of the peer's that is too.
    limits: [f64; 2],
}

/// TF32 and bf16 are shown too, for what they trade.
const F32: Contest = Contest { element: "f32", flag: None, families: true, limits: [1e-6, 2.0] };
/// Rounding the weights and the output each gives an error of about 1.6e-3.
const BF16: Contest =
    Contest { element: "bf16", flag: Some("--bf16-only"), families: true, limits: [3e-3, 1.5] };

fn reference_cases(bench: &Bench) -> Vec<Case> {
    let sizes: &[_] = match bench.is_gpu() {
        true => &[
            [8, 12, 1024, 1024, 64],
            [4, 16, 4096, 4096, 64],
            [4, 16, 4096, 4096, 128],
            [64, 12, 197, 197, 64],
            [256, 8, 49, 49, 32],
        ],
        false => &[[1, 4, 1024, 1024, 64], [1, 2, 1024, 1024, 128]],
    };
    sizes.iter().flat_map(|&sizes| [false, true].map(|mask| Case::new(sizes, mask))).collect()
}

pub fn run(bench: &mut Bench) -> Result<()> {
    compare::<f32>(bench, reference_cases(bench), &F32)
}

/// The shapes of `run`, and the prefill of 512 tokens in two small language models.
pub fn run_bf16(bench: &mut Bench) -> Result<()> {
    let prefill = [(9, 3), (32, 8)]
        .map(|(heads, key_heads)| Case { key_heads, ..Case::new([1, heads, 512, 512, 64], true) });
    compare::<bf16>(bench, [&reference_cases(bench)[..], &prefill].concat(), &BF16)
}

/// Seeded odd shapes, one query against a long cache, and ten times the work of `run`'s largest.
pub fn run_shapes(bench: &mut Bench) -> Result<()> {
    const LENGTHS: [(f64, f64); 4] = [(1.0, 2.0), (2.0, 64.0), (32.0, 2048.0), (1024.0, 1e5)];
    let (count, most_elements, most_products, long, largest) = match bench.is_gpu() {
        true => (48, 40_000_000, 5_000_000_000, 131_072, [4, 16, 12_953, 12_953, 128]),
        false => (20, 2_000_000, 100_000_000, 8192, [1, 2, 3239, 3239, 128]),
    };
    let mut rng = Rng::with_seed(1);
    let draw = || {
        let [queries, keys] = [(); 2].map(|()| {
            let range = LENGTHS[rng.usize(..LENGTHS.len())];
            log_uniform(&mut rng, range)
        });
        let [batch, key_heads, width] =
            [(1.0, 1000.0), (1.0, 17.0), (3.0, 257.0)].map(|range| log_uniform(&mut rng, range));
        // PyTorch's fused kernel takes only multiples of four.
        let dimension = if rng.u8(..4) == 0 { width } else { width.next_multiple_of(4) };
        let heads = key_heads * [1, 1, 2, 7][rng.usize(..4)];
        let causal = queries <= keys && rng.bool();
        Case { sizes: [batch, heads, queries, keys, dimension], key_heads, causal }
    };
    let drawn = std::iter::repeat_with(draw).filter(|case| {
        let ([outputs, in_k], [.., keys, dimension]) = (case.lengths(), case.sizes);
        // A few outputs can all lie near zero, which makes any relative error large.
        (32..=most_elements).contains(&outputs)
            && in_k <= most_elements
            && outputs / dimension * keys * dimension.max(32) <= most_products
    });
    let decode = Case { key_heads: 8, ..Case::new([1, 32, 1, long, 128], true) };
    let fixed = [Case::new([1, 1, 1, long, 128], false), decode, Case::new(largest, true)];
    let contest = Contest { flag: Some("--f32-only"), families: false, ..F32 };
    compare::<f32>(bench, drawn.take(count).chain(fixed).collect(), &contest)
}

fn compare<T: Float>(bench: &mut Bench, mut cases: Vec<Case>, contest: &Contest) -> Result<()> {
    cases.retain(|case| bench.begin(&case.to_string()));
    if cases.is_empty() {
        return Ok(());
    }
    let flags = ["--json"].into_iter().chain(contest.flag);
    let arguments = flags.map(String::from).chain(cases.iter().map(Case::to_string));
    let mut results = bench.run_peer("torch/attention.py", arguments)?;
    let stream = bench.stream.clone();
    let values = case::values::<T>(&stream)?;
    let families =
        [(Kernels::Auto, ""), (Kernels::Portable, " portable"), (Kernels::Ampere, " ampere")];
    let families = match bench.device().capability().filter(|_| contest.families && bench.is_gpu())
    {
        Some((8.., _)) => &families[..],
        Some(_) => &families[..2],
        None => &families[..1],
    };

    for case in cases {
        bench.begin(&case.to_string());
        let mut peers = results.remove(&case.to_string()).unwrap_or_default();
        // The case is held to the first peer: the fastest one in its type.
        let in_type = peers.partition_point(|peer| peer.name.starts_with(contest.element));
        peers[..in_type].sort_by(|a, b| a.ms.total_cmp(&b.ms));
        let theirs = peers[..in_type].first().and_then(|peer| peer.error).unwrap_or(0.0);

        let ([q, k, v], mut out) = case.arrays(&stream, &values)?;
        let mut exact = case.exact_rows(&values, CHECKED_ROWS, |key| key);
        // The first causal row is a copy of one of V. It is large and exact, so it hides errors.
        let first_rows = case.causal && case.sizes[2] == case.sizes[3] && exact.0.len() > 1;
        exact.0.drain(..usize::from(first_rows));
        for &(kernels, suffix) in families {
            let attention = case.attention().kernels(kernels);
            stream.fill(&mut out, T::narrow(f32::NAN))?;
            attention.run(&stream, &q, &k, &v, &mut out)?;
            let (name, error) = (format!("{case}{suffix}"), exact.error(&stream, &out)?);
            bench.check(&name, error, contest.limits[0].max(contest.limits[1] * theirs))?;
            let ms = bench.time_cold(|stream| attention.run(stream, &q, &k, &v, &mut out))?;
            let shown = if kernels == Kernels::Auto { peers.len() } else { in_type.min(1) };
            bench.record(&name, ms, Some(error), &peers[..shown])?;
        }
    }
    Ok(())
}
