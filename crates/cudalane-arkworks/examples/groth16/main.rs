//! Proves a circuit on BN254 with a stock key, and verifies the proof with the stock verifier.

mod circuit;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ark_bn254::Bn254;
use ark_groth16::{Groth16, prepare_verifying_key};
use ark_std::rand::SeedableRng;
use ark_std::rand::rngs::StdRng;
use clap::Parser;
use cudalane::Device;
use cudalane_arkworks::Prover;

use self::circuit::Chain;

/// Proves and verifies a Groth16 circuit, and shows the time of each stage.
#[derive(Parser)]
struct Options {
    /// The circuit has 2 to this power of constraints.
    #[arg(default_value_t = 6, value_parser = clap::value_parser!(u32).range(2..=28))]
    log_constraints: u32,
}

fn show(name: &str, time: Duration) {
    println!("  {name:36} {:10.2} ms", time.as_secs_f64() * 1e3);
}

fn timed<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    show(name, start.elapsed());
    result
}

fn main() -> Result<()> {
    let Options { log_constraints } = Options::parse();
    let (circuit, stream) = (Chain::filling(log_constraints), Device::auto()?.stream()?);
    // A real setup and a real proof need a secret source of randomness.
    let rng = &mut StdRng::seed_from_u64(1);
    println!("2^{log_constraints} constraints on {}", stream.device().name());

    let setup = || Groth16::<Bn254>::generate_random_parameters_with_reduction(circuit, rng);
    let key = timed("arkworks' setup", setup)?;
    let prover = timed("loading the key", || Prover::new(&stream, &key))?;
    timed("a first proof, which loads kernels", || prover.prove(circuit, rng))?;

    println!("a second proof");
    let (proof, stages) = prover.prove_timed(circuit, rng)?;
    stages.iter().for_each(|stage| show(stage.name, stage.time));
    let verifying_key = prepare_verifying_key(&key.vk);
    ensure!(
        Groth16::<Bn254>::verify_proof(&verifying_key, &proof, &[circuit.input()])?,
        "rejected"
    );
    println!("verified");
    Ok(())
}
