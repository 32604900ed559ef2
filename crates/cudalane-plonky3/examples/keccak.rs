//! Proves Keccak-f permutations on the GPU, or else on the CPU, and verifies the proof with Plonky3.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use cudalane::{Device, DeviceKind, Profile};
use cudalane_plonky3::{Prover, dry_run};
use p3_baby_bear::{
    BabyBear, Poseidon2BabyBear, default_babybear_poseidon2_16, default_babybear_poseidon2_24,
};
use p3_challenger::DuplexChallenger;
use p3_commit::ExtensionMmcs;
use p3_dft::Radix2DitParallel;
use p3_field::Field;
use p3_field::extension::BinomialExtensionField;
use p3_fri::{FriParameters, TwoAdicFriPcs};
use p3_keccak_air::{KeccakAir, NUM_KECCAK_COLS, NUM_ROUNDS};
use p3_merkle_tree::MerkleTreeMmcs;
use p3_symmetric::{PaddingFreeSponge, TruncatedPermutation};
use p3_uni_stark::{StarkConfig, verify};

// An ordinary configuration of Plonky3's, with nothing of cudalane in it.
type Packed = <BabyBear as Field>::Packing;
type Challenge = BinomialExtensionField<BabyBear, 4>;
type Hash = PaddingFreeSponge<Poseidon2BabyBear<24>, 24, 16, 8>;
type Compress = TruncatedPermutation<Poseidon2BabyBear<16>, 2, 8, 16>;
type Mmcs = MerkleTreeMmcs<Packed, Packed, Hash, Compress, 2, 8>;
type FriMmcs = ExtensionMmcs<BabyBear, Challenge, Mmcs>;
type Pcs = TwoAdicFriPcs<BabyBear, Radix2DitParallel<BabyBear>, Mmcs, FriMmcs>;
type Challenger = DuplexChallenger<BabyBear, Poseidon2BabyBear<24>, 24, 16>;

fn config() -> StarkConfig<Pcs, Challenge, Challenger> {
    let (narrow, wide) = (default_babybear_poseidon2_16(), default_babybear_poseidon2_24());
    let mmcs = Mmcs::new(Hash::new(wide.clone()), Compress::new(narrow), 0);
    let fri = FriParameters::new_benchmark_high_arity(FriMmcs::new(mmcs.clone()));
    StarkConfig::new(Pcs::new(Radix2DitParallel::default(), mmcs, fri), Challenger::new(wide))
}

/// Proves Keccak-f permutations, of 24 rows each.
#[derive(Parser)]
struct Arguments {
    /// The base-2 logarithm of the trace's height.
    #[arg(default_value_t = 8, value_parser = clap::value_parser!(u32).range(5..=26))]
    log_rows: u32,
}

fn show(stage: &str, time: Duration) {
    println!("  {stage:28}{:10.2} ms", time.as_secs_f64() * 1e3);
}

fn timed<R>(stage: &str, work: impl FnOnce() -> R) -> R {
    let start = Instant::now();
    let result = work();
    show(stage, start.elapsed());
    result
}

fn main() -> Result<()> {
    let rows = 1 << Arguments::parse().log_rows;
    let (device, config, air) = (Device::auto()?, config(), KeccakAir {});
    println!("{rows} × {NUM_KECCAK_COLS} on {device}: {}", device.name());
    let is_gpu = device.kind() == DeviceKind::Cuda;
    let profile = if is_gpu { Profile::of(&device)? } else { Profile::h100() };
    let usage = dry_run(profile.memory(device.free_memory()?), &config, &air, rows)?;
    ensure!(usage.fits, "the proof needs {} MiB, which is not free", usage.peak_bytes >> 20);

    let stream = device.stream()?;
    let prover = timed("read the AIR", || Prover::new(&stream, &config, &air, rows))?;
    // The first proof also loads kernels and maps memory.
    for title in ["first proof", "second proof"] {
        println!("{title}");
        let generate = || air.generate_random_trace_rows(rows / NUM_ROUNDS, 0);
        let (proof, stages) = prover.prove_timed(timed("generate the trace", generate), &[])?;
        stages.iter().for_each(|stage| show(stage.name, stage.time));
        show("all of the proof", stages.iter().map(|stage| stage.time).sum());
        timed("verify", || verify(&config, &air, &proof, &[])).map_err(|e| anyhow!("{e:?}"))?;
    }
    println!("verified");
    Ok(())
}
