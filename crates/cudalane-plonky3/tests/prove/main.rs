//! The prover, against Plonky3's prover and verifier.

mod airs;
mod configs;
mod errors;

use std::process::ExitCode;

use airs::TestAir;
use configs::{PLAIN, Parameters};
use cudalane::{Device, Stream};
use cudalane_plonky3::{Config, Dft, Mmcs, Prover, prove};
use p3_challenger::GrindingChallenger;
use p3_uni_stark::{Val, prove_with_preprocessed, setup_preprocessed, verify_with_preprocessed};
use serde_json::{to_string, to_vec};
use testkit::anyhow::anyhow;
use testkit::{Context, Need, Outcome, Rng, Suite, ensure};

/// Requires a proof that Plonky3 accepts, and that equals its own.
fn compare<SC>(stream: &Stream, config: &SC, air: TestAir, log_height: usize) -> Outcome
where
    SC: Config<Field = Val<SC>, Challenger: GrindingChallenger<Witness = Val<SC>>> + Sync,
    Val<SC>: cudalane_plonky3::Field,
{
    let (trace, public_values) = air.witness(1 << log_height);
    let proof = prove(stream, config, &air, trace.as_view(), &public_values)?;

    // On one thread, Plonky3 too finds the least proof of work.
    rayon::ThreadPoolBuilder::new().num_threads(1).build()?.install({
        let proof = to_vec(&proof)?;
        move || {
            let keys =
                setup_preprocessed(config, &air, log_height).map_err(|e| anyhow!("{e:?}"))?;
            let (data, key) = keys.unzip();
            let ours = serde_json::from_slice(&proof)?;
            verify_with_preprocessed(config, &air, &ours, &public_values, key.as_ref())
                .map_err(|error| anyhow!("Plonky3 refuses the proof: {error:?}"))?;
            let theirs =
                prove_with_preprocessed(config, &air, trace, &public_values, data.as_ref());
            ensure!(proof == to_vec(&theirs.map_err(|e| anyhow!("{e:?}"))?)?, "the proofs differ");
            Ok(())
        }
    })
}

fn in_both_fields(device: &Device, cases: &[(TestAir, usize, Parameters)]) -> Outcome {
    let stream = device.stream()?;
    cases.iter().try_for_each(|case @ &(air, log_height, parameters)| {
        compare(&stream, &parameters.baby(), air, log_height)
            .with_context(|| format!("BabyBear, {case:?}"))?;
        compare(&stream, &parameters.koala(), air, log_height)
            .with_context(|| format!("KoalaBear, {case:?}"))
    })
}

fn public_values_at_every_small_height(device: &Device) -> Outcome {
    in_both_fields(device, &Vec::from_iter((0..11).map(|log| (TestAir::Fibonacci, log, PLAIN))))
}

/// From degree 4, the quotient's domain can be larger than the commitment's.
fn degrees_widths_and_blowups(device: &Device) -> Outcome {
    let shapes = [(1, 1), (2, 11), (3, 43), (4, 3), (5, 8), (6, 1), (9, 2), (10, 1)];
    let cases = shapes.into_iter().flat_map(|(degree, triples)| {
        let air = TestAir::Powers { triples, degree };
        (1..=3).map(move |log_blowup| (air, 7 - log_blowup, Parameters { log_blowup, ..PLAIN }))
    });
    in_both_fields(device, &Vec::from_iter(cases))
}

fn preprocessed_and_periodic_columns(device: &Device) -> Outcome {
    let shapes = [(0, 1), (1, 2), (5, 1), (5, 4), (5, 32), (9, 16)];
    let cases = shapes.into_iter().flat_map(|(log_height, period)| {
        [(false, 2), (true, 1)].map(|(reads_next, log_blowup)| {
            let air = TestAir::Fixed { height: 1 << log_height, period, reads_next };
            (air, log_height, Parameters { log_blowup, ..PLAIN })
        })
    });
    in_both_fields(device, &Vec::from_iter(cases))
}

fn extension_constraints_and_none(device: &Device) -> Outcome {
    let airs = [TestAir::Extension, TestAir::Free { degree: 0 }, TestAir::Free { degree: 5 }];
    in_both_fields(device, &airs.map(|air| (air, 5, PLAIN)))
}

fn more_live_values_than_shared_memory_holds(device: &Device) -> Outcome {
    in_both_fields(device, &[5, 14, 150].map(|lanes| (TestAir::Mixing { lanes }, 4, PLAIN)))
}

fn random_parameters(device: &Device) -> Outcome {
    let mut rng = Rng::with_seed(14);
    let cases = (0..16).map(|_| {
        let log_height = rng.usize(1..9);
        let parameters = Parameters {
            log_blowup: rng.usize(1..4),
            log_final_poly_len: rng.usize(..log_height),
            max_log_arity: rng.usize(1..7),
            queries: rng.usize(1..40),
            cap_heights: [rng.usize(..6), rng.usize(..6)],
            grinding: [(); 4].map(|()| rng.usize(..3) * 3),
        };
        (TestAir::Fibonacci, log_height, parameters)
    });
    in_both_fields(device, &Vec::from_iter(cases))
}

/// Each kernel once, with partial tiles, several segments, and registers that spill.
fn every_plan(device: &Device) -> Outcome {
    let parameters = Parameters { max_log_arity: 2, grinding: [0, 0, 0, 2], ..PLAIN };
    let fixed = TestAir::Fixed { height: 256, period: 8, reads_next: true };
    in_both_fields(device, &[(fixed, 8, parameters), (TestAir::Mixing { lanes: 35 }, 3, PLAIN)])
}

/// Enough rows for one segment, for several passes of a warp, and for more tasks than blocks.
fn tall_traces(device: &Device) -> Outcome {
    let parameters = Parameters { max_log_arity: 3, grinding: [0, 10, 0, 16], ..PLAIN };
    let stream = device.stream()?;
    let fixed = TestAir::Fixed { height: 1 << 20, period: 64, reads_next: true };
    let cases = [(fixed, 20), (TestAir::Mixing { lanes: 60 }, 17)];
    cases.into_iter().try_for_each(|(air, log_height)| {
        let (config, (trace, _)) = (parameters.koala(), air.witness(1 << log_height));
        let prover = Prover::new(&stream, &config, &air, 1 << log_height)?;
        let (proof, key) = (prover.prove(trace, &[])?, prover.verifier_key());
        verify_with_preprocessed(&config, &air, &proof, &[], key.as_ref())
            .map_err(|error| anyhow!("{air:?}: {error:?}"))
    })
}

fn a_prover_serves_many_proofs_and_threads(device: &Device) -> Outcome {
    let (stream, config) = (device.stream()?, PLAIN.baby());
    let air = TestAir::Fixed { height: 64, period: 8, reads_next: true };
    let (prover, (trace, _)) = (Prover::new(&stream, &config, &air, 64)?, air.witness(64));

    let ours = prover.verifier_key().context("no key")?;
    let (_, theirs) = setup_preprocessed(&config, &air, 6)?.context("no key")?;
    assert_eq!((ours.width, ours.degree_bits), (theirs.width, theirs.degree_bits));
    assert_eq!(ours.commitment, theirs.commitment);
    assert!(Prover::new(&stream, &config, &TestAir::Fibonacci, 64)?.verifier_key().is_none());

    let expected = to_string(&prove(&stream, &config, &air, trace.as_view(), &[])?)?;
    let (timed, stages) = prover.prove_timed(trace.clone(), &[])?;
    assert!(to_string(&timed)? == expected);
    assert!(stages.len() > 5 && stages.iter().all(|stage| !stage.time.is_zero()), "{stages:?}");
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let proof = prover.prove(trace.as_view(), &[]).unwrap();
                assert!(to_string(&proof).unwrap() == expected);
            });
        }
    });
    Ok(())
}

fn a_configuration_may_hold_our_dft_and_mmcs(device: &Device) -> Outcome {
    let (stream, air) = (device.stream()?, TestAir::Fibonacci);
    let (parameters, (trace, public)) =
        (Parameters { cap_heights: [2, 1], ..PLAIN }, air.witness(32));
    let ours = parameters
        .baby_with::<_, _, 16>(Dft::new(&stream)?, |trees| Mmcs::new(&stream, trees).unwrap());
    let proof = prove(&stream, &ours, &air, trace.as_view(), &public)?;
    let expected = prove(&stream, &parameters.baby(), &air, trace, &public)?;
    assert!(to_string(&proof)? == to_string(&expected)?);
    Ok(())
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    macro_rules! on_devices {
        ($($test:ident),+ $(,)?) => { $(suite.on_devices(stringify!($test), $test);)+ };
    }
    on_devices!(
        public_values_at_every_small_height,
        degrees_widths_and_blowups,
        preprocessed_and_periodic_columns,
        extension_constraints_and_none,
        more_live_values_than_shared_memory_holds,
        random_parameters,
        a_prover_serves_many_proofs_and_threads,
        a_configuration_may_hold_our_dft_and_mmcs,
    );
    suite.on_gpu("every_plan", &[], every_plan);
    let no_compiler = [
        ("CUDALANE_NVRTC", "/missing"),
        ("CUDALANE_KERNELS", ""),
        ("CUDALANE_CACHE", "/dev/null/cache"),
    ];
    suite.isolated("cuda::the_driver_alone_suffices", &[Need::Gpu], &no_compiler, || {
        every_plan(&Device::cuda(0)?)
    });
    suite.on_gpu("tall_traces", &[], tall_traces);
    errors::add(&mut suite);
    suite.run()
}
