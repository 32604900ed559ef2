//! Whole proofs from a trace on the host, beside Plonky3's prover on all cores.
//!
//! Give Plonky3 its vector instructions: `RUSTFLAGS=-Ctarget-cpu=native cargo bench -p cudalane-plonky3`.
//! Every prover is given the trace, and has to free it. Every proof is verified.

use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use cudalane::{Device, DeviceKind};
use cudalane_plonky3::{Builder, Dft, Mmcs, Prover};
use p3_air::{Air, AirBuilder, BaseAir, DebugConstraintBuilder, WindowAccess};
use p3_baby_bear::{
    BabyBear, Poseidon2BabyBear, default_babybear_poseidon2_16, default_babybear_poseidon2_24,
};
use p3_challenger::DuplexChallenger;
use p3_commit::ExtensionMmcs;
use p3_dft::Radix2DitParallel;
use p3_field::extension::BinomialExtensionField;
use p3_field::{Field, PackedValue, PrimeCharacteristicRing};
use p3_fri::{FriParameters, TwoAdicFriPcs};
use p3_keccak_air::{KeccakAir, NUM_ROUNDS};
use p3_matrix::Matrix;
use p3_matrix::dense::RowMajorMatrix;
use p3_merkle_tree::MerkleTreeMmcs;
use p3_symmetric::{PaddingFreeSponge, TruncatedPermutation};
use p3_uni_stark::{Proof, QuotientAir, StarkConfig, VerifierConstraintFolder};
use rayon::prelude::*;
use serde_json::{Value, json};

type F = BabyBear;
type Packed = <F as Field>::Packing;
type Challenge = BinomialExtensionField<F, 4>;
type Hash = PaddingFreeSponge<Poseidon2BabyBear<24>, 24, 16, 8>;
type Compress = TruncatedPermutation<Poseidon2BabyBear<16>, 2, 8, 16>;
type HostMmcs = MerkleTreeMmcs<Packed, Packed, Hash, Compress, 2, 8>;
type Config<D, M> = StarkConfig<
    TwoAdicFriPcs<F, D, M, ExtensionMmcs<F, Challenge, M>>,
    Challenge,
    DuplexChallenger<F, Poseidon2BabyBear<24>, 24, 16>,
>;
type Stock = Config<Radix2DitParallel<F>, HostMmcs>;
type DropIn = Config<Dft<F>, Mmcs<HostMmcs>>;

fn host_mmcs() -> HostMmcs {
    let compress = Compress::new(default_babybear_poseidon2_16());
    HostMmcs::new(Hash::new(default_babybear_poseidon2_24()), compress, 0)
}

fn config<D: Clone, M: Clone>(dft: D, mmcs: M) -> Config<D, M> {
    let fri = FriParameters::new_benchmark_high_arity(ExtensionMmcs::new(mmcs.clone()));
    let challenger = DuplexChallenger::new(default_babybear_poseidon2_24());
    StarkConfig::new(TwoAdicFriPcs::new(dft, mmcs, fri), challenger)
}

fn stock() -> Stock {
    config(Radix2DitParallel::default(), host_mmcs())
}

/// Triples (a, b, a²·b), where a counts up from row to row, and b starts as a² + 1.
struct Cubic;

impl Cubic {
    const WIDTH: usize = 120;

    fn trace(rows: usize) -> RowMajorMatrix<F> {
        let triples = Self::WIDTH / 3;
        let cells = (0..rows * triples).into_par_iter().flat_map_iter(|index| {
            let a = F::from_usize(index);
            let b = if index < triples { a.square() + F::ONE } else { a.exp_const_u64::<7>() };
            [a, b, a.square() * b]
        });
        RowMajorMatrix::new(cells.collect(), Self::WIDTH)
    }
}

impl<T> BaseAir<T> for Cubic {
    fn width(&self) -> usize {
        Self::WIDTH
    }
}

impl<AB: AirBuilder> Air<AB> for Cubic {
    fn eval(&self, builder: &mut AB) {
        let main = builder.main();
        let (triples, _) = main.current_slice().as_chunks();
        for (&[a, b, c], &next) in triples.iter().zip(main.next_slice().iter().step_by(3)) {
            builder.assert_eq(a * a * b, c);
            builder.when_first_row().assert_eq(a * a + AB::F::ONE, b);
            builder.when_transition().assert_eq(a + AB::F::from_usize(triples.len()), next);
        }
    }
}

/// Times whole proofs beside Plonky3's.
#[derive(Parser)]
struct Options {
    /// Print the rows of `cudalane bench --json`.
    #[arg(long)]
    json: bool,
    /// Run only the cases whose name holds this text.
    #[arg(long, default_value = "")]
    only: String,
    /// How many proofs to take the median of, after one that is not timed.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    options: Options,
    device: Device,
    rows: Vec<Value>,
}

impl Bench {
    fn compare<A>(
        &mut self,
        name: &str,
        air: &A,
        trace: impl Fn() -> RowMajorMatrix<F>,
    ) -> Result<()>
    where
        A: Air<Builder<F>> + QuotientAir<Stock> + QuotientAir<DropIn>,
        A: for<'a> Air<VerifierConstraintFolder<'a, Stock>>,
        A: for<'a> Air<DebugConstraintBuilder<'a, F>>,
    {
        let cases = ["prove", "Dft and Mmcs"].map(|way| format!("{name}, {way}"));
        let [whole, drop_in] = cases.each_ref().map(|case| case.contains(&self.options.only));
        if !whole && !drop_in {
            return Ok(());
        }
        let (trace, stream) = (trace(), self.device.stream()?);
        let (ours, theirs) = (stock(), stock());
        let verify = |proof: &Proof<Stock>| {
            p3_uni_stark::verify(&theirs, air, proof, &[]).map_err(|error| anyhow!("{error:?}"))
        };
        let peer = |trace| Ok(p3_uni_stark::prove(&theirs, air, trace, &[])?);
        let peer = self.median(&trace, peer, verify)?;

        if whole {
            let prove = |trace| Ok(cudalane_plonky3::prove(&stream, &ours, air, trace, &[])?);
            self.record(&cases[0], self.median(&trace, prove, verify)?, peer);
            let prover = Prover::new(&stream, &ours, air, trace.height())?;
            for stage in prover.prove_timed(copy(&trace), &[])?.1 {
                eprintln!("      {:40} {:8.2} ms", stage.name, stage.time.as_secs_f64() * 1e3);
            }
        }
        if drop_in {
            let (dft, mmcs) = (Dft::new(&stream)?, Mmcs::new(&stream, host_mmcs())?);
            let ours = config(dft.clone(), mmcs.clone());
            let prove = |trace| Ok(p3_uni_stark::prove(&ours, air, trace, &[])?);
            let verify = |proof: &Proof<DropIn>| {
                verify(&serde_json::from_slice(&serde_json::to_vec(proof)?)?)
            };
            let ms = self.median(&trace, prove, verify)?;
            // They fall back to the CPU, which is not what is measured.
            dft.take_failure().or(mmcs.take_failure()).map_or(Ok(()), Err)?;
            self.record(&cases[1], ms, peer);
        }
        Ok(())
    }

    /// In milliseconds.
    fn median<P>(
        &self,
        trace: &RowMajorMatrix<F>,
        prove: impl Fn(RowMajorMatrix<F>) -> Result<P>,
        verify: impl Fn(&P) -> Result<()>,
    ) -> Result<f64> {
        let times = (0..=self.options.runs).map(|_| {
            let (trace, start) = (copy(trace), Instant::now());
            let (proof, time) = (prove(trace)?, start.elapsed());
            verify(&proof).map(|()| time.as_secs_f64() * 1e3)
        });
        let mut times = times.collect::<Result<Vec<_>>>()?.split_off(1);
        times.sort_by(f64::total_cmp);
        Ok((times[times.len() / 2] + times[(times.len() - 1) / 2]) / 2.0)
    }

    fn record(&mut self, case: &str, ms: f64, theirs: f64) {
        let (threads, speedup) = (rayon::current_num_threads(), theirs / ms);
        let name = format!("Plonky3, {threads} threads of {} lanes", Packed::WIDTH);
        if !self.options.json {
            println!("  {case:44} {ms:8.2} ms  verified");
            println!("    {name:42} {theirs:8.2} ms  ours is {speedup:.2}× as fast");
        }
        let peers = [json!({ "name": name, "ms": theirs, "error": null, "speedup": speedup })];
        let row =
            json!({ "suite": "plonky3", "case": case, "ms": ms, "error": null, "peers": peers });
        self.rows.push(row);
    }
}

/// With the room that lets Plonky3 extend it in place, as its own trace generators leave.
fn copy(trace: &RowMajorMatrix<F>) -> RowMajorMatrix<F> {
    let mut values = Vec::with_capacity(2 * trace.values.len());
    values.par_extend(&trace.values);
    RowMajorMatrix::new(values, trace.width)
}

fn main() -> Result<()> {
    let mut bench = Bench { options: Options::parse(), device: Device::auto()?, rows: Vec::new() };
    let (id, name) = (bench.device.to_string(), bench.device.name().to_owned());
    if !bench.options.json {
        println!("{id}: {name}\n\nplonky3");
    }
    let [keccak, cubic] = if bench.device.kind() == DeviceKind::Cuda { [16, 20] } else { [10, 14] };
    let air = KeccakAir {};
    let trace = || air.generate_random_trace_rows((1 << keccak) / NUM_ROUNDS, 0);
    bench.compare(&format!("Keccak AIR, 2^{keccak}"), &air, trace)?;
    let case = format!("degree-3 AIR, 2^{cubic} × {}", Cubic::WIDTH);
    bench.compare(&case, &Cubic, || Cubic::trace(1 << cubic))?;

    ensure!(!bench.rows.is_empty(), "no case's name holds `{}`", bench.options.only);
    if bench.options.json {
        println!("{:#}", json!({ "device": id, "name": name, "results": bench.rows }));
    }
    Ok(())
}
