//! `cudalane msm` and its benchmark.

use cudalane::Device;
use cudalane_ops::msm::{Bls12_381G1, Bn254G1, Curve};
use testkit::{Outcome, Suite};

use crate::support::Sandbox;

/// Twice BN254's generator, by the tangent rule on big integers.
const TWICE: [[u64; 4]; 2] = [
    [0xd3c208c16d87cfd3, 0xd97816a916871ca8, 0x9b85045b68181585, 0x030644e72e131a02],
    [0xff3ebf7a5a18a2c4, 0x68a6a449e3538fc7, 0xe7845f96b2ae9c0a, 0x15ed738c0e0a7c92],
];

pub fn add(suite: &mut Suite) {
    suite.on_devices("msm::files_give_their_sum", sums);
    suite.on_devices("msm::bad_input_is_named", bad_input);
    suite.test("msm::a_dry_run_reports_the_peak", &[], dry_run);
    suite.test("msm::the_benchmark_checks_and_times", &[], benchmark);
}

fn sum<const L: usize>(
    device: &Device,
    curve: &str,
    bases: &[[[u64; L]; 2]],
    scalars: &[[u64; 4]],
) -> Vec<u64>
where
    [u64; L]: cudalane::Pod,
{
    let sandbox = Sandbox::new();
    sandbox.save("p.npy", "<u8", &[bases.len(), 2, L], bases);
    sandbox.save("s.npy", "<u8", &[scalars.len(), 4], scalars);
    sandbox
        .run(&format!("msm p.npy s.npy --curve {curve} --device {device} -o sum.npy"))
        .succeeds();
    let (shape, point) = sandbox.load("sum.npy");
    assert_eq!(shape, [2, L]);
    point
}

/// r − 1.
fn minus_one<C: Curve>() -> [u64; 4] {
    C::scalar_field().sub([0; 4], [1, 0, 0, 0])
}

fn sums(device: &Device) -> Outcome {
    let (g, scalars) = (Bn254G1::GENERATOR, [[3, 0, 0, 0], [7; 4], minus_one::<Bn254G1>()]);
    assert_eq!(sum(device, "bn254", &[g, [[0; 4]; 2], g], &scalars), TWICE.concat());
    assert_eq!(sum::<4>(device, "bn254", &[], &[]), [0; 8]);
    let (g, scalars) = (Bls12_381G1::GENERATOR, [[2, 0, 0, 0], minus_one::<Bls12_381G1>()]);
    assert_eq!(sum(device, "bls12-381", &[g, g], &scalars), g.concat());
    Ok(())
}

fn bad_input(device: &Device) -> Outcome {
    let (sandbox, g, r) = (Sandbox::new(), Bn254G1::GENERATOR, Bn254G1::scalar_field().modulus());
    sandbox.save("good.npy", "<u8", &[2, 2, 4], &[g, g]);
    sandbox.save("off.npy", "<u8", &[2, 2, 4], &[g, [g[1], g[0]]]);
    sandbox.save("wide.npy", "<u8", &[2, 2, 4], &[[[u64::MAX; 4]; 2], g]);
    // (0, 2) has order 3.
    sandbox.save(
        "torsion.npy",
        "<u8",
        &[2, 2, 6],
        &[Bls12_381G1::GENERATOR, [[0; 6], [2, 0, 0, 0, 0, 0]]],
    );
    sandbox.save("two.npy", "<u8", &[2, 4], &[[1u64; 4]; 2]);
    sandbox.save("one.npy", "<u8", &[1, 4], &[1u64; 4]);
    sandbox.save("order.npy", "<u8", &[2, 4], &[[1; 4], r]);
    let cases: [(_, _, &[_]); 7] = [
        ("off.npy two.npy --curve bn254", 1, &["off.npy", "index 1", "not on the curve"]),
        ("wide.npy two.npy --curve bn254", 1, &["wide.npy", "index 0", "not below the prime"]),
        ("good.npy order.npy --curve bn254", 1, &["order.npy", "index 1", "order"]),
        ("good.npy one.npy --curve bn254", 1, &["one.npy", "[2, 4]"]),
        ("good.npy two.npy --curve bls12-381", 1, &["good.npy", "[n, 2, 6]"]),
        ("torsion.npy two.npy --curve bls12-381 --check-subgroup", 1, &["index 1", "subgroup"]),
        ("good.npy two.npy --curve pallas", 2, &["bn254, bls12-381"]),
    ];
    for (arguments, code, words) in cases {
        sandbox.run(&format!("msm {arguments} -o sum.npy --device {device}")).fails(code, words);
        assert!(!sandbox.path("sum.npy").exists(), "{arguments}");
    }
    Ok(())
}

fn dry_run() -> Outcome {
    let (sandbox, len) = (Sandbox::new(), 1u64 << 24);
    sandbox.save_sparse("p.npy", "<u8", &[len as usize, 2, 4]);
    sandbox.save_sparse("s.npy", "<u8", &[len as usize, 4]);
    let report = sandbox.run("msm p.npy s.npy --curve bn254 --dry-run --json").json();
    // The input has 96 bytes for each base, and the sort 16 for each of its 12 digits or more.
    assert!((288 * len..512 * len).contains(&report["peak_bytes"].as_u64().unwrap()), "{report}");
    Ok(())
}

fn benchmark() -> Outcome {
    let report = Sandbox::new().run("bench msm --only 'bn254 G1' --device cpu --json").json();
    assert_eq!(report["results"][1]["case"], "bn254 G1 2^8 once, all equal");
    assert_eq!(report["results"][1]["peers"][0]["ms"], report["results"][0]["ms"]);
    Ok(())
}
