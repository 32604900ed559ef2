//! `cudalane merkle` and its benchmark.

use cudalane::Device;
use testkit::{Outcome, Suite};

use crate::support::Sandbox;

pub fn add(suite: &mut Suite) {
    suite.on_devices("merkle::files_give_plonky3s_commitments", commitments);
    suite.test("merkle::bad_input_is_named", &[], bad_input);
    suite.test("merkle::a_dry_run_reports_the_peak", &[], dry_run);
    suite.test("merkle::the_benchmark_checks_and_times", &[], benchmark);
}

/// A matrix that counts from zero, row by row.
fn save(sandbox: &Sandbox, name: &str, rows: usize, columns: usize) {
    sandbox.save(name, "<u4", &[rows, columns], &Vec::from_iter(0..(rows * columns) as u32));
}

fn commitments(device: &Device) -> Outcome {
    let sandbox = Sandbox::new();
    save(&sandbox, "tall.npy", 7, 20);
    save(&sandbox, "short.npy", 2, 3);
    // The first element of each digest that Plonky3 0.8's `MerkleTreeMmcs` commits to.
    let cases: [(_, &[u32]); 2] = [
        ("--field koalabear", &[1654888068]),
        ("--field babybear --width 24 --cap-height 1", &[572797830, 1016106225]),
    ];
    for (options, expected) in cases {
        let command = format!("merkle short.npy tall.npy {options} --device {device} -o cap.npy");
        sandbox.run(&command).succeeds();
        let (shape, cap) = sandbox.load::<u32>("cap.npy");
        assert_eq!(shape, [expected.len(), 8]);
        assert_eq!(Vec::from_iter(cap.into_iter().step_by(8)), expected, "{options}");
    }
    Ok(())
}

fn bad_input() -> Outcome {
    let sandbox = Sandbox::new();
    save(&sandbox, "seven.npy", 7, 1);
    save(&sandbox, "three.npy", 3, 1);
    save(&sandbox, "empty.npy", 0, 4);
    sandbox.save("flat.npy", "<u4", &[2], &[0u32, 1]);
    sandbox.save("over.npy", "<u4", &[2, 1], &[0u32, 0x7800_0001]);
    let cases: [(_, _, &[_]); 6] = [
        ("seven.npy three.npy", 1, &["height of 3", "7"]),
        ("empty.npy", 1, &["at least one row"]),
        ("flat.npy", 1, &["flat.npy", "[rows, columns]"]),
        ("over.npy", 1, &["over.npy", "index [1, 0]", "2013265921"]),
        ("seven.npy --width 32", 2, &["16, 24"]),
        ("seven.npy --cap-height -1", 2, &["--cap-height"]),
    ];
    for (arguments, code, words) in cases {
        let command = format!("merkle {arguments} --field babybear -o cap.npy --device cpu");
        sandbox.run(&command).fails(code, words);
        assert!(!sandbox.path("cap.npy").exists(), "{arguments}");
    }
    Ok(())
}

fn dry_run() -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.save_sparse("x.npy", "<u4", &[1 << 23, 64]);
    let report = sandbox.run("merkle x.npy --field koalabear --dry-run --json").json();
    assert_eq!(report["peak_bytes"], (256u64 + 64) << 23);
    Ok(())
}

fn benchmark() -> Outcome {
    let report = Sandbox::new().run("bench merkle --only koalabear --device cpu --json").json();
    let first = &report["results"][0];
    assert_eq!(first["case"], "koalabear 16 2^12 × 64 column-major");
    assert!(first["ms"].as_f64().unwrap() > 0.0, "{report}");
    Ok(())
}
