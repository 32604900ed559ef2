//! `cudalane ntt`, `cudalane lde` and their benchmark.

use cudalane::Device;
use num_bigint::BigUint;
use testkit::{Outcome, Rng, Suite};

use crate::support::Sandbox;

/// Each field's name, modulus and generator.
const FIELDS: [(&str, &str, u32); 5] = [
    ("bn254", "30644e72e131a029b85045b68181585d2833e84879b9709143e1f593f0000001", 5),
    ("bls12-381", "73eda753299d7d483339d80809a1d80553bda402fffe5bfeffffffff00000001", 7),
    ("goldilocks", "ffffffff00000001", 7),
    ("babybear", "78000001", 31),
    ("koalabear", "7f000001", 3),
];

pub fn add(suite: &mut Suite) {
    suite.on_devices("ntt::files_match_the_formula", formula);
    suite.test("ntt::bad_input_is_named", &[], bad_input);
    suite.test("ntt::a_dry_run_reports_the_peak", &[], dry_run);
    suite.test("ntt::the_benchmark_checks_and_times", &[], benchmark);
}

/// Files of one field's values.
struct Files {
    sandbox: Sandbox,
    p: BigUint,
}

impl Files {
    fn words(&self) -> usize {
        self.p.bits().div_ceil(32) as usize
    }

    fn shape(&self, shape: &[usize]) -> Vec<usize> {
        [shape, if self.words() == 8 { &[4] } else { &[] }].concat()
    }

    fn save(&self, name: &str, shape: &[usize], values: &[BigUint]) {
        let words = |x: &BigUint| x.to_u32_digits().into_iter().chain([0; 8]).take(self.words());
        let words: Vec<u32> = values.iter().flat_map(words).collect();
        self.sandbox.save(
            name,
            if self.words() == 1 { "<u4" } else { "<u8" },
            &self.shape(shape),
            &words,
        );
    }

    #[track_caller]
    fn expect(&self, command: &str, shape: &[usize], expected: &[BigUint]) {
        self.sandbox.run(&format!("{command} -o out.npy")).succeeds();
        let (actual_shape, words) = if self.words() == 1 {
            self.sandbox.load::<u32>("out.npy")
        } else {
            let (shape, limbs) = self.sandbox.load::<u64>("out.npy");
            (shape, bytemuck::cast_slice(&limbs).to_vec())
        };
        let actual: Vec<_> = words.chunks(self.words()).map(BigUint::from_slice).collect();
        assert_eq!((actual_shape, &actual[..]), (self.shape(shape), expected), "{command}");
    }

    /// The polynomial's values at `len` points, by the definition.
    fn values(&self, x: &[BigUint], generator: u32, shift: u32, len: usize) -> Vec<BigUint> {
        let p = &self.p;
        let root = BigUint::from(generator).modpow(&((p - 1u32) / len), p);
        let at = |z: BigUint| x.iter().rev().fold(BigUint::ZERO, |sum, x| (sum * &z + x) % p);
        (0..len).map(|k| at(root.modpow(&k.into(), p) * shift)).collect()
    }
}

fn reversed(values: &[BigUint]) -> Vec<BigUint> {
    let unused = usize::BITS - values.len().ilog2();
    (0..values.len()).map(|i| values[i.reverse_bits() >> unused].clone()).collect()
}

fn formula(device: &Device) -> Outcome {
    let mut rng = Rng::with_seed(1);
    for (name, p, g) in FIELDS {
        let files =
            Files { sandbox: Sandbox::new(), p: BigUint::parse_bytes(p.as_bytes(), 16).unwrap() };
        let draw = |_| BigUint::new((0..9).map(|_| rng.u32(..)).collect()) % &files.p;
        let x: Vec<_> = (0..64).map(draw).collect();
        let options = format!("--field {name} --device {device}");

        files.save("x.npy", &[64], &x);
        files.expect(&format!("ntt x.npy {options}"), &[64], &files.values(&x, g, 1, 64));
        let y = reversed(&files.values(&x, g.pow(3), 26, 64));
        files.save("y.npy", &[64], &y);
        let chosen = format!("--generator {} --shift 0x1a", g.pow(3));
        files.expect(&format!("ntt y.npy {options} {chosen} --inverse --order rn"), &[64], &x);

        files.save("batch.npy", &[4, 16], &x);
        let extended: Vec<_> =
            x.chunks(16).flat_map(|x| reversed(&files.values(x, g, g, 64))).collect();
        files.expect(
            &format!("lde batch.npy {options} --factor 4 --order nr"),
            &[4, 64],
            &extended,
        );
    }
    Ok(())
}

fn bad_input() -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", "<u4", &[4], &[1u32, 2, 3, 4]);
    sandbox.save("three.npy", "<u4", &[3], &[1u32, 2, 3]);
    sandbox.save("over.npy", "<u4", &[2, 2], &[1u32, 2, 0x7800_0001, u32::MAX]);
    sandbox.save("wide.npy", "<u8", &[2, 4], &[1, 0, 0, 0, 0, 0, 0, u64::MAX]);
    sandbox.save("signed.npy", "<i8", &[2, 4], &[1i64, 0, 0, 0, 0, 0, -4, 0]);
    sandbox.save("real.npy", "<f4", &[2], &[1f32, 2.0]);
    sandbox.save("cube.npy", "<u4", &[1, 1, 2], &[1u32, 2]);
    sandbox.save_sparse("long.npy", "<u4", &[1 << 25]);
    let cases: [(&str, i32, &[&str]); 18] = [
        ("ntt three.npy --field babybear", 1, &["length 3", "power of two"]),
        ("ntt long.npy --field koalabear", 1, &["2^25", "two-adicity"]),
        ("ntt over.npy --field babybear", 1, &["over.npy", "index [1, 0]", "2013265921"]),
        ("ntt wide.npy --field bn254", 1, &["index 1,", "outside the field"]),
        ("ntt signed.npy --field babybear", 1, &["index [1, 2], -4,"]),
        ("ntt real.npy --field babybear", 1, &["floating-point"]),
        ("ntt cube.npy --field babybear", 1, &["[1, 1, 2]", "[batch, n]"]),
        ("ntt x.npy --field bn254", 1, &["[4]", "[n, 4]"]),
        ("ntt x.npy --field babybear --shift 0", 1, &["shift is zero"]),
        ("ntt x.npy --field babybear --shift 0x100000001", 1, &["4294967297", "modulus"]),
        ("ntt x.npy --field babybear --generator 4", 1, &["generator 4", "wrong order"]),
        ("lde x.npy --field babybear --factor 6", 1, &["factor 6", "power of two"]),
        ("lde x.npy --field koalabear --factor 8388608", 1, &["2^25", "two-adicity"]),
        ("ntt x.npy --field mersenne", 2, &["goldilocks"]),
        ("ntt x.npy --field babybear --order n", 2, &["nr"]),
        ("ntt x.npy --field babybear --shift -1", 2, &["--shift", "negative"]),
        ("lde x.npy --field babybear --factor -2", 2, &["invalid value '-2' for '--factor"]),
        ("ntt x.npy --field babybear --shift 1.5", 2, &["whole number"]),
    ];
    for (command, code, words) in cases {
        sandbox.run(&format!("{command} -o out.npy --device cpu")).fails(code, words);
        assert!(!sandbox.path("out.npy").exists(), "{command}");
    }

    sandbox.save("lazy.npy", "<u8", &[2], &[u64::MAX, 0]);
    sandbox.run("ntt lazy.npy --field goldilocks -o out.npy --device cpu").succeeds();
    assert_eq!(sandbox.load::<u64>("out.npy").1, [0xffff_fffe; 2]);
    Ok(())
}

fn dry_run() -> Outcome {
    const BYTES: u64 = 32 << 24;
    let sandbox = Sandbox::new();
    sandbox.save_sparse("x.npy", "<u8", &[1 << 24, 4]);
    for (command, copies) in [("ntt --order nr", 1), ("ntt", 2), ("lde --factor 4", 5)] {
        let report = sandbox.run(&format!("{command} x.npy --field bn254 --dry-run --json")).json();
        let peak = report["peak_bytes"].as_u64().unwrap();
        assert!((1..BYTES / 100).contains(&(peak - copies * BYTES)), "{command}: {peak}");
    }
    Ok(())
}

fn benchmark() -> Outcome {
    let report =
        Sandbox::new().run("bench ntt ntt-shapes --only babybear --device cpu --json").json();
    let rows = report["results"].as_array().unwrap();
    assert!(rows.iter().any(|row| row["case"] == "babybear 2^17 nn inverse"), "{report}");
    assert!(rows.iter().all(|row| row["ms"].as_f64().unwrap() > 0.0), "{report}");
    Ok(())
}
