//! Whole Groth16 proofs on the best device, and the CPU bodies of MSM and FFT, beside arkworks on all
//! cores. All are on BN254, and every result must equal arkworks'.

#[path = "../examples/groth16/circuit.rs"]
mod circuit;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ark_bn254::{Bn254, Fr, G1Projective};
use ark_ec::{CurveGroup, VariableBaseMSM};
use ark_ff::UniformRand;
use ark_groth16::{Groth16, prepare_verifying_key};
use ark_poly::{EvaluationDomain, Radix2EvaluationDomain};
use ark_relations::gr1cs::{ConstraintSynthesizer, ConstraintSystem, R1CS_PREDICATE_LABEL};
use ark_std::test_rng;
use clap::Parser;
use cudalane::{Device, DeviceKind};
use cudalane_arkworks::Prover;
use cudalane_ops::ntt::{Field, Ntt};
use serde_json::{Value, json};

use self::circuit::Chain;

/// Times proofs, MSM and FFT beside arkworks.
#[derive(Parser)]
struct Options {
    /// Print the rows of `cudalane bench --json`.
    #[arg(long)]
    json: bool,
    /// Run only the cases whose name holds this text.
    #[arg(long, default_value = "")]
    only: String,
    /// How many proofs to take the median of.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// The runs of each case on the CPU.
const SHORT_RUNS: usize = 7;

struct Bench {
    options: Options,
    rows: Vec<Value>,
}

/// The last result, and the median time in milliseconds.
fn median<T>(runs: usize, mut work: impl FnMut() -> Result<T>) -> Result<(T, f64)> {
    let (mut times, mut last) = (Vec::new(), None);
    for _ in 0..runs {
        let start = Instant::now();
        last = Some(work()?);
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok((last.context("no runs")?, (times[runs / 2] + times[(runs - 1) / 2]) / 2.0))
}

impl Bench {
    fn wants(&self, case: &str) -> bool {
        case.contains(&self.options.only)
    }

    fn groth16(&mut self, device: &Device, log_constraints: u32) -> Result<()> {
        let ways = [("key alone", 0), ("with multiples", usize::MAX)];
        let mut cases = ways
            .map(|(way, budget)| (format!("Groth16 2^{log_constraints}, {way}"), budget))
            .to_vec();
        cases.retain(|(case, _)| self.wants(case));
        if cases.is_empty() {
            return Ok(());
        }
        let (circuit, rng) = (Chain::filling(log_constraints), &mut test_rng());
        let key = Groth16::<Bn254>::generate_random_parameters_with_reduction(circuit, rng)?;
        let system = ConstraintSystem::new_ref();
        circuit.generate_constraints(system.clone())?;
        system.finalize();
        let matrices = &system.to_matrices()?[R1CS_PREDICATE_LABEL];
        let z = [system.instance_assignment()?, system.witness_assignment()?].concat();
        let (inputs, constraints) = (system.num_instance_variables(), system.num_constraints());

        let (r, s, runs) = (Fr::rand(rng), Fr::rand(rng), self.options.runs.into());
        let prove = Groth16::<Bn254>::create_proof_with_reduction_and_matrices;
        let (expected, theirs) =
            median(runs, || Ok(prove(&key, r, s, matrices, inputs, constraints, &z)?))?;
        let verifying_key = prepare_verifying_key(&key.vk);
        ensure!(Groth16::<Bn254>::verify_proof(&verifying_key, &expected, &[circuit.input()])?);
        for (case, budget) in cases {
            let prover = Prover::with_budget(&device.stream()?, &key, budget)?;
            let prove = || Ok(prover.prove_assignment(matrices, &z, r, s)?);
            prove()?;
            let (proof, ms) = median(runs.max(SHORT_RUNS), prove)?;
            ensure!(proof == expected, "{case}: the proofs differ");
            self.record(&case, ms, theirs);
            for stage in prover.prove_timed(circuit, rng)?.1 {
                eprintln!("      {:40} {:8.2} ms", stage.name, stage.time.as_secs_f64() * 1e3);
            }
        }
        Ok(())
    }

    fn msm(&mut self, case: &str, len: usize) -> Result<()> {
        let (stream, rng) = (Device::cpu().stream()?, &mut test_rng());
        let step = G1Projective::rand(rng);
        let points = std::iter::successors(Some(step), |point| Some(*point + step));
        let bases = G1Projective::normalize_batch(&Vec::from_iter(points.take(len)));
        let scalars = Vec::from_iter((0..len).map(|_| Fr::rand(rng)));
        let (sum, ms) =
            median(SHORT_RUNS, || Ok(cudalane_arkworks::msm(&stream, &bases, &scalars)?))?;
        let (expected, theirs) =
            median(SHORT_RUNS, || Ok(G1Projective::msm_unchecked(&bases, &scalars)))?;
        ensure!(sum == expected, "{case}: the results differ");
        self.record(case, ms, theirs);
        Ok(())
    }

    /// In natural order and in place, with the data where each keeps it.
    fn fft(&mut self, case: &str, len: usize) -> Result<()> {
        let (stream, rng) = (Device::cpu().stream()?, &mut test_rng());
        let mut values = Vec::from_iter((0..len).map(|_| Fr::rand(rng)));
        let limbs = |values: &[Fr]| Vec::from_iter(values.iter().map(|x| x.0.0));
        let domain = Radix2EvaluationDomain::<Fr>::new(len).context("no such domain")?;
        let (ntt, mut data) =
            (Ntt::new(&stream, &Field::bn254(), len)?, stream.upload(&limbs(&values))?);
        let ((), ms) = median(SHORT_RUNS, || Ok(ntt.forward_in_place(&stream, &mut data)?))?;
        let ((), theirs) = median(SHORT_RUNS, || {
            domain.fft_in_place(&mut values);
            Ok(())
        })?;
        ensure!(stream.download(&data)? == limbs(&values), "{case}: the results differ");
        self.record(case, ms, theirs);
        Ok(())
    }

    fn record(&mut self, case: &str, ms: f64, theirs: f64) {
        let (name, speedup) =
            (format!("arkworks, {} threads", rayon::current_num_threads()), theirs / ms);
        if !self.options.json {
            println!("  {case:44} {ms:8.2} ms  exact");
            println!("    {name:42} {theirs:8.2} ms  ours is {speedup:.2}× as fast");
        }
        let peers = [json!({ "name": name, "ms": theirs, "error": null, "speedup": speedup })];
        self.rows.push(
            json!({ "suite": "groth16", "case": case, "ms": ms, "error": null, "peers": peers }),
        );
    }
}

fn main() -> Result<()> {
    let (mut bench, device) =
        (Bench { options: Options::parse(), rows: Vec::new() }, Device::auto()?);
    let (id, name) = (device.to_string(), device.name());
    if !bench.options.json {
        println!("{id}: {name}\n\ngroth16");
    }
    let [msm, fft] = ["MSM 2^18 on the CPU", "FFT 2^20 on the CPU"];
    if bench.wants(msm) {
        bench.msm(msm, 1 << 18)?;
    }
    if bench.wants(fft) {
        bench.fft(fft, 1 << 20)?;
    }
    bench.groth16(&device, if device.kind() == DeviceKind::Cuda { 20 } else { 12 })?;

    ensure!(!bench.rows.is_empty(), "no case's name holds `{}`", bench.options.only);
    if bench.options.json {
        println!("{:#}", json!({ "device": id, "name": name, "results": bench.rows }));
    }
    Ok(())
}
