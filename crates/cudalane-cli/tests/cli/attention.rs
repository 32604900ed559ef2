//! `attention` and its benchmark.

use cudalane::{Device, f16};
use testkit::{Outcome, Suite, relative_error};

use crate::support::{Sandbox, header, npy};

/// Two query heads on one key head. A query of 1 weighs the two keys as 1 to 3 at a scale of one.
fn with_arrays() -> Sandbox {
    let sandbox = Sandbox::new();
    let widen = |first: &[f32]| first.iter().flat_map(|&x| [x, 0.0, 0.0, 0.0]).collect::<Vec<_>>();
    sandbox.save("q.npy", "<f4", &[1, 2, 3, 4], &widen(&[1.0, 1.0, 1.0, 0.0, 0.0, 2.0]));
    sandbox.save("k.npy", "<f4", &[1, 1, 2, 4], &widen(&[0.0, 3f32.ln()]));
    sandbox.save("v.npy", "<i2", &[1, 1, 2, 4], &[0i16, 0, 0, 0, 40, 0, 0, 0]);
    sandbox
}

fn attends_over_files(device: &Device) -> Outcome {
    let sandbox = with_arrays();
    let root = 40.0 / (1.0 + 3f64.sqrt().recip());
    let cases = [
        ("", [root, root, root, 20.0, 20.0, 30.0]),
        ("--scale 1", [30.0, 30.0, 30.0, 20.0, 20.0, 36.0]),
        ("--scale -1e0", [10.0, 10.0, 10.0, 20.0, 20.0, 4.0]),
        ("--causal --scale 1", [0.0, 0.0, 30.0, 0.0, 0.0, 36.0]),
    ];
    for (options, first_channel) in cases {
        let line = format!("attention q.npy k.npy v.npy -o out.npy {options} --device {device}");
        sandbox.run(&line).succeeds();
        let (shape, values) = sandbox.load::<f32>("out.npy");
        assert_eq!(shape, [1, 2, 3, 4]);
        let expected = first_channel.map(|x| [x, 0.0, 0.0, 0.0]);
        assert!(relative_error(&values, expected.as_flattened()) <= 1e-6, "{options}: {values:?}");
    }

    sandbox.save::<f32>("none.npy", "<f4", &[1, 1, 0, 4], &[]);
    let run = |files| sandbox.run(&format!("attention {files} -o out.npy --device {device}"));
    run("q.npy none.npy none.npy").succeeds();
    assert_eq!(sandbox.load("out.npy"), (vec![1, 2, 3, 4], vec![0.0f32; 24]));
    run("none.npy k.npy v.npy").succeeds();
    assert_eq!(sandbox.load::<f32>("out.npy"), (vec![1, 1, 0, 4], vec![]));

    sandbox.save("q.npy", "<f4", &[2, 1, 1], &[0.0f32, 2.0]);
    sandbox.save("k.npy", "<f4", &[1, 2, 1], &[0.0, 3f32.ln()]);
    sandbox.save("v.npy", "<f4", &[1, 2, 1], &[0.0f32, 40.0]);
    sandbox.save("q2.npy", "<f4", &[2, 1], &[0.0f32, 2.0]);
    sandbox.save("k2.npy", "<f4", &[2, 1], &[0.0, 3f32.ln()]);
    sandbox.save("v2.npy", "<f4", &[2, 1], &[0.0f32, 40.0]);
    for (files, expected) in
        [("q.npy k.npy v.npy", &[2, 1, 1][..]), ("q2.npy k2.npy v2.npy", &[2, 1])]
    {
        run(files).succeeds();
        let (shape, values) = sandbox.load::<f32>("out.npy");
        assert!(shape == expected && relative_error(&values, &[20.0, 36.0]) <= 1e-6, "{values:?}");
    }
    Ok(())
}

/// Two entries of two queries, whose scores against three keys are all 0, ln 2 and ln 4.
fn with_a_batch() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save("q.npy", "<f2", &[2, 1, 2, 1], &[f16::ONE; 4]);
    sandbox.save("k.npy", "<f8", &[2, 1, 3, 1], &[[1.0, 2.0, 4.0].map(f64::ln); 2]);
    sandbox.save("v.npy", "<f4", &[2, 1, 3, 3], &[[1f32, 0., 0., 0., 1., 0., 0., 0., 1.]; 2]);
    sandbox
}

/// V is the identity, so the results are the weights.
fn takes_masks_lengths_windows_and_caps(device: &Device) -> Outcome {
    let sandbox = with_a_batch();
    sandbox.save("keys.npy", "|b1", &[3], &[1u8, 0, 1]);
    sandbox.save("padding.npy", "<i8", &[2, 1, 1, 3], &[1i64, 1, 0, 0, 0, 0]);
    sandbox.write("fortran.npy", &npy(1, &header("|b1", true, &[2, 3]), &[1, 0, 1, 1, 0, 1]));
    sandbox.save("scalar.npy", "|b1", &[], &[1u8]);
    let terms = [2f64.ln(), f64::NEG_INFINITY, 0.0, f64::MIN, 0.0, f64::MIN];
    sandbox.save("terms.npy", ">f8", &[2, 3], &terms.map(f64::to_be_bytes));
    sandbox.save("lengths.npy", ">i2", &[2], &[2i16, 1].map(i16::to_be_bytes));
    let capped = [1.0, 2.0, 4.0].map(|x: f64| (0.5 * (x.ln() / 0.5).tanh()).exp());
    let (all, none) = ([1.0, 2.0, 4.0], [0.0; 3]);
    let (first, two, last_two) = ([1.0, 0.0, 0.0], [1.0, 2.0, 0.0], [0.0, 2.0, 4.0]);
    let cases = [
        ("--mask keys.npy", [[1.0, 0.0, 4.0]; 4]),
        ("--mask padding.npy", [two, two, none, none]),
        ("--mask fortran.npy", [two, last_two, two, last_two]),
        ("--mask scalar.npy", [all; 4]),
        ("--mask terms.npy", [[2.0, 0.0, 4.0], [0.0, 1.0, 0.0], [2.0, 0.0, 4.0], [0.0, 1.0, 0.0]]),
        ("--key-lengths lengths.npy", [two, two, first, first]),
        ("--key-lengths lengths.npy --causal", [first, two, none, first]),
        ("--window 2", [two, last_two, two, last_two]),
        ("--window 1 --key-lengths lengths.npy --mask keys.npy", [first, none, none, first]),
        ("--softcap 0.5", [capped; 4]),
    ];
    for (options, weights) in cases {
        let expected = weights.map(|row| row.map(|x| x / row.iter().sum::<f64>().max(1.0)));
        for (dtype, bound) in [("float32", 1e-6), ("bfloat16", 1e-2)] {
            let files = "q.npy k.npy v.npy -o out.npy";
            sandbox
                .run(&format!("attention {files} {options} --dtype {dtype} --device {device}"))
                .succeeds();
            let (shape, values) = sandbox.load::<f32>("out.npy");
            assert_eq!(shape, [2, 1, 2, 3]);
            assert!(
                relative_error(&values, expected.as_flattened()) <= bound,
                "{options}: {values:?}"
            );
        }
    }
    let line = "attention q.npy k.npy v.npy -o out.npy --window 1 --mask terms.npy --dtype float16";
    sandbox.run(&format!("{line} --device {device}")).succeeds();
    let expected = [0u8, 0, 0, 0, 0, 1].repeat(2).into_iter().map(f16::from).collect();
    assert_eq!(sandbox.load::<f16>("out.npy"), (vec![2, 1, 2, 3], expected));
    Ok(())
}

fn refuses_wrong_masks_and_lengths() -> Outcome {
    let sandbox = with_a_batch();
    let run =
        |options: &str| sandbox.run(&format!("attention q.npy k.npy v.npy -o out.npy {options}"));
    for shape in [&[2][..], &[3, 3], &[2, 2, 3], &[1, 1, 1, 1, 3]] {
        sandbox.save_sparse("m.npy", "|b1", shape);
        run("--mask m.npy").fails(1, &["m.npy", &format!("{shape:?}"), "[2, 1, 2, 3]"]);
    }
    sandbox.save("m.npy", "|u1", &[3], &[1u8, 2, 0]);
    run("--mask m.npy").fails(1, &["m.npy", "index 1, 2,", "0 or 1"]);
    for (length, word) in [(-1i64, "index 1, -1,"), (4, "index 1, 4,"), (1 << 32, "4294967296")] {
        sandbox.save("l.npy", "<i8", &[2], &[3, length]);
        run("--key-lengths l.npy").fails(1, &["l.npy", word, "from 0 to the 3 keys"]);
    }
    sandbox.save_sparse("l.npy", "<f4", &[2]);
    run("--key-lengths l.npy").fails(1, &["l.npy", "integers"]);
    sandbox.save_sparse("l.npy", "<i4", &[3]);
    run("--key-lengths l.npy").fails(1, &["l.npy", "[3]", "2 batch entries"]);
    run("--window 0").fails(1, &["window", "at least 1"]);
    run("--window -1").fails(2, &["--window"]);
    run("--softcap -1").fails(1, &["soft cap", "above 0"]);
    assert!(!sandbox.path("out.npy").exists());
    Ok(())
}

fn refuses_wrong_shapes_and_usage() -> Outcome {
    let sandbox = with_arrays();
    sandbox.save_sparse("matrix.npy", "<f4", &[3, 4]);
    sandbox.save_sparse("narrow.npy", "<f4", &[1, 1, 2, 3]);
    sandbox.save_sparse("batch.npy", "<f4", &[2, 1, 2, 4]);
    sandbox.save_sparse("heads.npy", "<f4", &[1, 3, 2, 4]);
    // Too large to read, so the limit has to be found from the header.
    sandbox.save_sparse("wide.npy", "<f4", &[1, 1, 1 << 26, 257]);
    let run = |arguments: &str| sandbox.run(&format!("attention {arguments} -o out.npy"));
    run("matrix.npy k.npy v.npy").fails(1, &["matrix.npy", "sequence"]);
    run("q.npy narrow.npy narrow.npy").fails(1, &["[1, 2, 3, 4]", "[1, 1, 2, 3]"]);
    run("q.npy batch.npy batch.npy").fails(1, &["[1, 2, 3, 4]", "[2, 1, 2, 4]"]);
    run("q.npy k.npy heads.npy").fails(1, &["k.npy is [1, 1, 2, 4]", "heads.npy is [1, 3, 2, 4]"]);
    run("q.npy heads.npy heads.npy").fails(1, &["2 query heads", "3 key"]);
    run("wide.npy wide.npy wide.npy").fails(1, &["257", "256"]);
    run("q.npy k.npy v.npy --scale inf").fails(1, &["finite"]);
    run("q.npy k.npy v.npy --scale half").fails(2, &["--scale"]);
    run("q.npy k.npy").fails(2, &["V.npy"]);
    assert!(!sandbox.path("out.npy").exists());
    Ok(())
}

/// The scores would take 8 TiB.
fn dry_run_is_linear_in_the_sequence() -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.save_sparse("x.npy", "<f4", &[1, 2, 1 << 20, 64]);
    let report = sandbox.run("attention x.npy x.npy x.npy --causal --dry-run --json").json();
    let arrays = report["peak_bytes"].as_f64().unwrap() / f64::from(512 << 20);
    assert!((4.0..6.1).contains(&arrays), "{report}");
    Ok(())
}

fn bench_checks_and_times(device: &Device) -> Outcome {
    let line = format!("bench attention --only 1024x64-causal --json --device {device}");
    let report = Sandbox::new().run(&line).json();
    let row = &report["results"][0];
    assert!(row["ms"].as_f64().is_some_and(|ms| ms > 0.0), "{report}");
    assert!(row["error"].as_f64().is_some_and(|error| error > 0.0 && error <= 1e-6), "{report}");
    Ok(())
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("attention_attends_over_files", attends_over_files);
    suite.on_devices(
        "attention_takes_masks_lengths_windows_and_caps",
        takes_masks_lengths_windows_and_caps,
    );
    suite.test("attention_refuses_wrong_masks_and_lengths", &[], refuses_wrong_masks_and_lengths);
    suite.on_devices("attention_bench_checks_and_times", bench_checks_and_times);
    suite.test("attention_refuses_wrong_shapes_and_usage", &[], refuses_wrong_shapes_and_usage);
    suite.test("attention_dry_run_is_linear", &[], dry_run_is_linear_in_the_sequence);
}
