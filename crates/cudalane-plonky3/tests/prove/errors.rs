//! What cannot be proved is an error that names the cause, and a dry run foretells memory.

use cudalane::ErrorKind::{InvalidInput, OutOfMemory, Unsupported};
use cudalane::{Device, PoolOptions, Profile};
use cudalane_plonky3::{Prover, dry_run, prove};
use p3_baby_bear::BabyBear;
use p3_dft::Radix2Dit;
use p3_field::PrimeCharacteristicRing;
use p3_matrix::dense::RowMajorMatrix;
use testkit::{Outcome, Suite, assert_error};

use crate::airs::TestAir;
use crate::configs::{PLAIN, Parameters};

pub fn add(suite: &mut Suite) {
    suite.on_devices("a_broken_constraint_gives_no_proof", a_broken_constraint_gives_no_proof);
    suite.on_devices("out_of_memory_at_any_stage", out_of_memory_at_any_stage);
    suite.test("bad_shapes", &[], bad_shapes);
    suite.test("bad_parameters", &[], bad_parameters);
    suite.test("a_dry_run_tells_what_fits", &[], a_dry_run_tells_what_fits);
    suite.on_gpu("a_dry_run_has_the_real_peak", &[], a_dry_run_has_the_real_peak);
}

fn a_broken_constraint_gives_no_proof(device: &Device) -> Outcome {
    let (stream, config) = (device.stream()?, PLAIN.baby());
    let airs = [
        TestAir::Fibonacci,
        TestAir::Powers { triples: 2, degree: 3 },
        TestAir::Powers { triples: 1, degree: 6 },
        TestAir::Fixed { height: 16, period: 4, reads_next: true },
        TestAir::Extension,
    ];
    let broken = ["does not satisfy"];
    for air in airs {
        let prover = Prover::new(&stream, &config, &air, 16)?;
        let (trace, public) = air.witness::<BabyBear>(16);
        // Only the constraint in the extension field reads that AIR's third column.
        let column = if let TestAir::Extension = air { 2 } else { 0 };
        for row in [0, 7, 15] {
            let mut trace = trace.clone();
            trace.row_mut(row)[column] += BabyBear::ONE;
            assert_error(prover.prove(trace, &public), InvalidInput, &broken);
        }
        for index in 0..public.len() {
            let mut public = public.clone();
            public[index] += BabyBear::ONE;
            assert_error(prover.prove(trace.as_view(), &public), InvalidInput, &broken);
        }
        prover.prove(trace, &public)?;
    }
    Ok(())
}

fn bad_shapes() -> Outcome {
    let (stream, config) = (Device::cpu().stream()?, PLAIN.baby());
    let refuses = |air: TestAir, len, width, public: usize, words: &[&str]| {
        let mut trace = RowMajorMatrix::new(BabyBear::zero_vec(len), 1);
        trace.width = width;
        let result = prove(&stream, &config, &air, trace, &BabyBear::zero_vec(public));
        assert_error(result, InvalidInput, words);
    };
    refuses(TestAir::Fibonacci, 24, 2, 3, &["height, 12,", "power of two"]);
    refuses(TestAir::Fibonacci, 0, 2, 3, &["height, 0,"]);
    refuses(TestAir::Fibonacci, 24, 3, 3, &["3 columns", "has 2"]);
    refuses(TestAir::Fibonacci, 16, 0, 3, &["0 columns", "has 2"]);
    refuses(TestAir::Fibonacci, 17, 2, 3, &["17 values", "rows of 2"]);
    refuses(TestAir::Fibonacci, 16, 2, 2, &["3 public values", "got 2"]);
    refuses(TestAir::Undeclared, 8, 1, 0, &["reads the next row", "`main_next_row_columns`"]);
    refuses(TestAir::Mixing { lanes: 0 }, 0, 0, 0, &["no columns"]);
    let fixed = |height, period| TestAir::Fixed { height, period, reads_next: false };
    refuses(fixed(16, 4), 16, 2, 0, &["preprocessed trace has 16 rows", "8"]);
    refuses(fixed(8, 16), 16, 2, 0, &["periodic column 1", "does not divide"]);
    refuses(fixed(8, 3), 16, 2, 0, &["periodic column 1", "power of two"]);

    let new = |parameters: Parameters, degree, height| {
        Prover::new(&stream, &parameters.koala(), &TestAir::Free { degree }, height)
    };
    assert_error(new(PLAIN, 2, 1 << 24), InvalidInput, &["2^24", "blow-up", "limit of 2^24"]);
    assert_error(new(PLAIN, 5, 1 << 23), InvalidInput, &["2^23", "quotient's degree, 2^2"]);
    assert_error(new(PLAIN, usize::MAX, 1 << 63), InvalidInput, &["2^63"]);
    let long = Parameters { log_final_poly_len: 3, ..PLAIN };
    assert_error(new(long, 2, 8), InvalidInput, &["2^3", "final polynomial"]);
    let (trace, _) = TestAir::Free { degree: 2 }.witness(4);
    assert_error(new(PLAIN, 2, 8)?.prove(trace, &[]), InvalidInput, &["4 rows", "8"]);
    Ok(())
}

fn bad_parameters() -> Outcome {
    let (stream, air) = (Device::cpu().stream()?, TestAir::Fibonacci);
    for (parameters, cause) in [
        (Parameters { log_blowup: 0, ..PLAIN }, "`log_blowup` is 0"),
        (Parameters { log_blowup: usize::MAX, ..PLAIN }, "at most 27"),
        (Parameters { log_final_poly_len: 64, ..PLAIN }, "`log_final_poly_len` is 64"),
        (Parameters { max_log_arity: 0, ..PLAIN }, "`max_log_arity` is 0"),
        (Parameters { queries: 0, ..PLAIN }, "`num_queries` is 0"),
        (Parameters { queries: usize::MAX, ..PLAIN }, "`num_queries`"),
        (Parameters { grinding: [31, 0, 0, 0], ..PLAIN }, "`ood_proof_of_work_bits` is 31"),
        (Parameters { grinding: [0, 31, 0, 0], ..PLAIN }, "`batch_proof_of_work_bits` is 31"),
        (Parameters { grinding: [0, 0, 64, 0], ..PLAIN }, "`commit_proof_of_work_bits` is 64"),
        (Parameters { grinding: [0, 0, 0, 31], ..PLAIN }, "`query_proof_of_work_bits` is 31"),
    ] {
        assert_error(Prover::new(&stream, &parameters.baby(), &air, 8), Unsupported, &[cause]);
    }
    let slow_sponge = PLAIN.baby_with::<_, _, 8>(Radix2Dit::default(), |trees| trees);
    assert_error(Prover::new(&stream, &slow_sponge, &air, 8), Unsupported, &["rate of 16, not 8"]);

    let (dry, (trace, public)) = (Device::dry_run(Profile::h100()).stream()?, air.witness(8));
    assert_error(prove(&dry, &PLAIN.baby(), &air, trace, &public), Unsupported, &["`dry_run`"]);
    assert_error(Prover::new(&dry, &PLAIN.baby(), &air, 8), Unsupported, &["`dry_run`"]);
    Ok(())
}

/// A narrow trace needs the most memory late in the proof, so a rising limit fails in many places.
fn out_of_memory_at_any_stage(device: &Device) -> Outcome {
    let config = Parameters { grinding: [2; 4], ..PLAIN }.baby();
    let air = TestAir::Fixed { height: 128, period: 4, reads_next: true };
    let (trace, _) = air.witness(128);
    let attempt = |limit| {
        let stream =
            device.stream()?.with_pool(&device.create_pool(PoolOptions::new().limit(limit))?)?;
        prove(&stream, &config, &air, trace.as_view(), &[])
    };
    let mut failures = 0;
    while let Err(error) = attempt(failures << 10) {
        assert_error(Err::<(), _>(error), OutOfMemory, &["out of memory"]);
        failures += 1;
    }
    assert!(failures > 50, "{failures}");
    Ok(())
}

fn a_dry_run_tells_what_fits() -> Outcome {
    let (config, air) = (PLAIN.baby(), TestAir::Powers { triples: 400, degree: 3 });
    let usage = |log_height: u32| dry_run(Profile::h100(), &config, &air, 1 << log_height);
    // The trace's coefficients and its extension are the most that is held at once.
    let (small, trace_bytes) = (usage(20)?, (1200 << 20) * 4);
    assert!(small.fits && small.peak_bytes / (trace_bytes / 10) == 30, "{small:?}");
    assert!(usage(22)?.fits && !usage(23)?.fits && !usage(26)?.fits);
    assert_error(usage(27), InvalidInput, &["limit of 2^27"]);
    assert_error(usage(62), InvalidInput, &["limit of 2^27"]);
    Ok(())
}

fn a_dry_run_has_the_real_peak(device: &Device) -> Outcome {
    let config = PLAIN.baby();
    for air in [TestAir::Fibonacci, TestAir::Powers { triples: 40, degree: 5 }] {
        let pool = device.create_pool(PoolOptions::new())?;
        let (stream, (trace, public)) = (device.stream()?.with_pool(&pool)?, air.witness(1 << 14));
        prove(&stream, &config, &air, trace, &public)?;
        let foretold = dry_run(Profile::of(device)?, &config, &air, 1 << 14)?.peak_bytes;
        assert_eq!(foretold, pool.statistics()?.peak_used, "{air:?}");
    }
    Ok(())
}
