//! Multi-scalar multiplication of distinct points, beside sppark's.

use std::io::Write;

use anyhow::{Result, ensure};
use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};
use cudalane::{Buffer, Device, Stream};
use cudalane_ops::field::{Field, Form};
use cudalane_ops::msm::{Bls12_381G1, Bls12_381G2, Bn254G1, Bn254G2, Curve, Msm, Scalar};
use fastrand::Rng;
use rayon::prelude::*;

use super::{Bench, Measurement};

/// Whether the bases are used once, or prepared with no limit on their multiples.
const WAYS: [&str; 2] = ["once", "prepared"];
/// The first has no name in a case's.
const SCALARS: [&str; 3] = ["", ", all equal", ", 90% bits"];

struct Timing {
    case: String,
    log_len: u32,
    ms: f64,
    /// The lowest limb of the result.
    witness: u64,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let sizes: &[u32] = if bench.is_gpu() { &[16, 18, 20, 22, 24] } else { &[8] };
    compare(bench, "bn254", (Bn254G1, Bn254G2), sizes)?;
    compare(bench, "bls12-381", (Bls12_381G1, Bls12_381G2), sizes)
}

fn compare<G1: Curve, G2: Curve>(
    bench: &mut Bench,
    name: &str,
    (g1, g2): (G1, G2),
    sizes: &[u32],
) -> Result<()> {
    let mut input = tempfile::NamedTempFile::new()?;
    let has_peer = bench.is_gpu() && bench.peers.is_some();
    let copy = has_peer.then_some(&mut input as &mut dyn Write);
    let mut timings = measure(bench, g1, &format!("{name} G1"), sizes, &SCALARS, copy)?;
    let is_usual = |timing: &&Timing| !timing.case.contains(',');
    let request =
        |Timing { case, log_len, witness, .. }: &Timing| format!("{log_len}:{witness}:{case}");
    let mut requests = Vec::from_iter(timings.iter().filter(is_usual).map(request));
    let mut peers = Default::default();
    if !requests.is_empty() {
        requests.insert(0, input.path().display().to_string());
        bench.device().trim()?;
        peers = bench.run_peer(&format!("sppark/bin/msm-{name}"), requests)?;
    }
    timings.extend(measure(bench, g2, &format!("{name} G2"), sizes, &SCALARS[..1], None)?);

    for Timing { case, ms, .. } in &timings {
        // A case that sppark is not given is held to our own time for uniform scalars on G1.
        let usual = case.split(',').next().unwrap_or(case).replace("G2", "G1");
        let own = timings.iter().filter(|other| other.case == usual && usual != *case);
        let own = Vec::from_iter(own.map(|other| Measurement::new(&other.case, other.ms, None)));
        bench.record(case, *ms, None, peers.get(case).unwrap_or(&own))?;
    }
    for way in WAYS {
        let pair = |log_len| {
            let case = format!("{name} G1 2^{log_len} {way}");
            let ours = timings.iter().find(|timing| timing.case == case)?;
            Some([ours.ms, peers.get(&case)?.first()?.ms])
        };
        if let [Some(a), Some(b), Some(c)] = [20, 22, 24].map(pair) {
            let [ours, theirs] = [0, 1].map(|side| (a[side] * b[side] * c[side]).cbrt());
            let case = format!("{name} G1 {way}, mean of 2^20, 2^22, 2^24");
            bench.record(&case, ours, None, &[Measurement::new("sppark", theirs, None)])?;
        }
    }
    Ok(())
}

/// Checks and times each wanted case. `copy` gets the longest bases, and then their uniform scalars.
fn measure<C: Curve>(
    bench: &mut Bench,
    curve: C,
    name: &str,
    sizes: &[u32],
    kinds: &[&str],
    copy: Option<&mut dyn Write>,
) -> Result<Vec<Timing>> {
    let label = |log_len, way, kind| format!("{name} 2^{log_len} {way}{kind}");
    let is_wanted = |bench: &Bench, log_len, way| {
        kinds.iter().any(|kind| bench.begin(&label(log_len, way, kind)))
    };
    let longest =
        sizes.iter().filter(|&&size| WAYS.iter().any(|way| is_wanted(bench, size, way))).max();
    let Some(longest) = longest else { return Ok(Vec::new()) };

    let (stream, field) = (bench.stream.clone(), C::scalar_field());
    let (msm, mut timings) = (Msm::new(curve).with_point_form(Form::Montgomery), Vec::new());
    // An odd factor permutes the 64-bit numbers, so the bases are distinct.
    let logs = (1..=1u64 << longest).map(|i| [i.wrapping_mul(0x9e37_79b9_7f4a_7c15), 0, 0, 0]);
    let logs = Vec::from_iter(logs);
    let bases = multiples(&msm, &stream, &logs)?;
    let scalars = Vec::from_iter((0..kinds.len()).map(|kind| draw(&field, kind, logs.len())));
    if let Some(file) = copy {
        file.write_all(cast_slice(&stream.download(&bases)?))?;
        file.write_all(cast_slice(&scalars[0]))?;
    }

    let (cpu, mut sum) = (Device::cpu().stream()?, stream.zeros(1)?);
    for (&log_len, way) in sizes.iter().flat_map(|size| WAYS.iter().map(move |way| (size, way))) {
        if !is_wanted(bench, log_len, way) {
            continue;
        }
        let bases = bases.slice(..1 << log_len)?;
        let prepared = (*way == "prepared").then(|| msm.prepare(&stream, bases, usize::MAX));
        let prepared = prepared.transpose()?;
        for (kind, scalars) in kinds.iter().zip(&scalars) {
            let (case, scalars) = (label(log_len, way, kind), &scalars[..bases.len()]);
            if !bench.begin(&case) {
                continue;
            }
            let expected = cpu.download(&multiples(&msm, &cpu, &[dot(&field, scalars, &logs)])?)?;
            let scalars = stream.upload(scalars)?;
            stream.fill(&mut sum, C::GENERATOR)?;
            let ms = bench.time(|stream| match &prepared {
                Some(prepared) => msm.run_prepared(stream, prepared, &scalars, &mut sum),
                None => msm.run(stream, bases, &scalars, &mut sum),
            })?;
            ensure!(stream.download(&sum)? == expected, "{case}: the result is wrong");
            let witness = pod_read_unaligned(&bytes_of(&expected[0])[..size_of::<u64>()]);
            timings.push(Timing { case, log_len, ms, witness });
        }
    }
    Ok(timings)
}

fn multiples<C: Curve>(msm: &Msm<C>, stream: &Stream, logs: &[Scalar]) -> Result<Buffer<C::Point>> {
    let mut points = stream.zeros(logs.len())?;
    msm.multiples(stream, C::GENERATOR, &stream.upload(logs)?, &mut points)?;
    Ok(points)
}

/// Scalars of one of the kinds in `SCALARS`.
fn draw(field: &Field<Scalar>, kind: usize, len: usize) -> Vec<Scalar> {
    let uniform = |rng: &mut Rng| loop {
        let x = [rng.u64(..), rng.u64(..), rng.u64(..), rng.u64(..=field.modulus()[3])];
        if field.contains(x) {
            break x;
        }
    };
    let one = |i: usize| {
        let rng = &mut Rng::with_seed(if kind == 1 { 0 } else { i as u64 });
        if kind == 2 && rng.u32(..10) > 0 { [rng.u64(..2), 0, 0, 0] } else { uniform(rng) }
    };
    (0..len).into_par_iter().map(one).collect()
}

fn dot(field: &Field<Scalar>, a: &[Scalar], b: &[Scalar]) -> Scalar {
    let products = a.par_iter().zip(b).map(|(&a, &b)| field.mul(a, b));
    products.reduce(|| [0; 4], |a, b| field.add(a, b))
}
