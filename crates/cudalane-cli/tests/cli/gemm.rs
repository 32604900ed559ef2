//! `gemm` and its benchmark.

use cudalane::{Device, DeviceKind, f16};
use testkit::{Outcome, Rng, Suite, gaussian, relative_error};

use crate::support::Sandbox;

fn with_matrices() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save("a.npy", "<f4", &[2, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
    sandbox.save("b.npy", "<f8", &[3, 1], &[1.0f64, 10.0, 100.0]);
    sandbox.save("c.npy", "<i2", &[2, 1], &[8i16, -16]);
    sandbox
}

fn flag(device: &Device) -> &'static str {
    if device.kind() == DeviceKind::Cpu { "--device cpu" } else { "--device cuda" }
}

fn multiplies_files(device: &Device) -> Outcome {
    let (m, n, k) = (150, 70, 301);
    let mut rng = Rng::with_seed(1);
    let (a, b) = (gaussian(&mut rng, m * k), gaussian(&mut rng, k * n));
    let sandbox = Sandbox::new();
    sandbox.save("a.npy", "<f4", &[m, k], &a);
    sandbox.save("b.npy", "<f4", &[k, n], &b);
    sandbox.run(&format!("gemm a.npy {} b.npy -o out.npy", flag(device))).succeeds();
    let element = |at: usize| {
        (0..k).map(|d| f64::from(a[at / n * k + d]) * f64::from(b[d * n + at % n])).sum()
    };
    let (shape, values) = sandbox.load::<f32>("out.npy");
    assert_eq!(shape, [m, n]);
    assert!(relative_error(&values, &(0..m * n).map(element).collect::<Vec<_>>()) <= 1.5e-6);
    Ok(())
}

fn scales_and_adds(device: &Device) -> Outcome {
    let sandbox = with_matrices();
    sandbox.save("nan.npy", "<f4", &[2, 1], &[f32::NAN; 2]);
    sandbox.save::<f32>("2x0.npy", "<f4", &[2, 0], &[]);
    sandbox.save::<f32>("0x1.npy", "<f4", &[0, 1], &[]);
    sandbox.save::<f32>("0x2.npy", "<f4", &[0, 2], &[]);
    let cases: [(&str, [usize; 2], &[f32]); 5] = [
        ("a.npy b.npy --alpha -2 --beta -2.5e-1 --c c.npy", [2, 1], &[-644.0, -1304.0]),
        ("a.npy b.npy --alpha -.5 --beta 0 --c nan.npy", [2, 1], &[-160.5, -327.0]),
        ("2x0.npy 0x1.npy --beta 3 --c c.npy", [2, 1], &[24.0, -48.0]),
        ("2x0.npy 0x1.npy", [2, 1], &[0.0, 0.0]),
        ("0x2.npy a.npy", [0, 3], &[]),
    ];
    for (arguments, shape, values) in cases {
        sandbox.run(&format!("gemm {arguments} -o out.npy {}", flag(device))).succeeds();
        assert_eq!(sandbox.load("out.npy"), (shape.to_vec(), values.to_vec()), "{arguments}");
    }
    Ok(())
}

/// 321 needs nine bits, which float16 has and bfloat16 has not.
fn works_in_16_bits(device: &Device) -> Outcome {
    let sandbox = with_matrices();
    sandbox.save("half.npy", "<f2", &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(f16::from_f32));
    sandbox.save("large.npy", "<f4", &[3], &[1.0f32, 7e4, 1.0]);
    let run = |arguments: &str| {
        sandbox.run(&format!("gemm half.npy {arguments} -o out.npy {}", flag(device)))
    };
    run("b.npy --dtype float16").succeeds();
    assert_eq!(sandbox.load("out.npy"), (vec![2, 1], [321.0, 654.0].map(f16::from_f32).to_vec()));
    run("b.npy --dtype bf16").succeeds();
    assert_eq!(sandbox.load("out.npy"), (vec![2, 1], vec![320.0f32, 656.0]));
    run("large.npy --dtype float16").fails(1, &["large.npy", "index 1", "overflows float16"]);
    Ok(())
}

/// The element of `shape` that a broadcast to the batch `index` picks, counted in matrices.
fn picked(shape: &[usize], index: &[usize]) -> usize {
    let index = &index[index.len() - shape.len()..];
    shape.iter().zip(index).fold(0, |place, (&size, &at)| place * size + at % size)
}

fn follows_matmul(device: &Device) -> Outcome {
    let sandbox = Sandbox::new();
    let values =
        |len: usize, step: usize| (0..len).map(|at| (at * step % 11) as f32).collect::<Vec<_>>();
    // A's batch and rows, B's batch and columns, and the result's batch. k is 4.
    type Sizes = &'static [usize];
    let cases: [(Sizes, Sizes, Sizes, Sizes, Sizes); 9] = [
        (&[], &[], &[], &[], &[]),
        (&[], &[3], &[], &[], &[]),
        (&[], &[], &[], &[5], &[]),
        (&[2], &[3], &[], &[], &[2]),
        (&[], &[], &[2], &[5], &[2]),
        (&[2, 3], &[1], &[2, 3], &[5], &[2, 3]),
        (&[2, 1], &[3], &[3], &[5], &[2, 3]),
        (&[2, 3, 1, 2], &[3], &[3, 1, 1], &[2], &[2, 3, 1, 2]),
        (&[0, 1], &[3], &[2], &[5], &[0, 2]),
    ];
    for (in_a, rows, in_b, columns, batch) in cases {
        let shapes = [[in_a, rows, &[4]].concat(), [in_b, &[4], columns].concat()];
        let [m, n, count] = [rows, columns, batch].map(|sizes| sizes.iter().product::<usize>());
        let (a, b) = (values(shapes[0].iter().product(), 3), values(shapes[1].iter().product(), 7));
        sandbox.save("a.npy", "<f4", &shapes[0], &a);
        sandbox.save("b.npy", "<f4", &shapes[1], &b);
        sandbox.run(&format!("gemm a.npy b.npy -o out.npy {}", flag(device))).succeeds();
        let element = |at: usize| {
            let position = |axis: usize| {
                at / (m * n) / batch[axis + 1..].iter().product::<usize>() % batch[axis]
            };
            let index: Vec<_> = (0..batch.len()).map(position).collect();
            let (row, b) =
                (picked(in_a, &index) * m + at / n % m, &b[picked(in_b, &index) * 4 * n..]);
            (0..4).map(|k| a[row * 4 + k] * b[k * n + at % n]).sum::<f32>()
        };
        let expected = ([batch, rows, columns].concat(), (0..count * m * n).map(element).collect());
        assert_eq!(sandbox.load("out.npy"), expected, "{shapes:?}");
    }
    Ok(())
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("gemm_multiplies_files", multiplies_files);
    suite.on_devices("gemm_follows_numpys_matmul", follows_matmul);
    suite.on_devices("gemm_scales_and_adds", scales_and_adds);
    suite.on_devices("gemm_works_in_16_bits", works_in_16_bits);

    suite.test("gemm_refuses_wrong_shapes_and_usage", &[], || {
        let sandbox = with_matrices();
        sandbox.save("vector.npy", "<f4", &[4], &[0.0f32; 4]);
        sandbox.save_sparse("two.npy", "<f4", &[2, 3, 3]);
        sandbox.save_sparse("five.npy", "<f4", &[5, 3, 3]);
        let run = |arguments: &str| sandbox.run(&format!("gemm {arguments} -o out.npy"));
        run("a.npy a.npy").fails(1, &["a.npy is 2 × 3", "3 and 2"]);
        run("a.npy b.npy --beta 1 --c b.npy").fails(1, &["b.npy is 3 × 1", "2 × 1"]);
        run("a.npy vector.npy").fails(1, &["vector.npy is a vector of 4", "3 and 4"]);
        run("two.npy five.npy").fails(1, &["five.npy is 5 × 3 × 3", "batches of 2 and 5"]);
        run("a.npy b.npy --beta 1").fails(2, &["--c"]);
        run("a.npy b.npy --c c.npy").fails(2, &["--beta"]);
        run("a.npy b.npy --alpha 1e39").fails(2, &["--alpha", "too large"]);
        run("a.npy b.npy --alpha two").fails(2, &["--alpha"]);
        assert!(!sandbox.path("out.npy").exists());
        Ok(())
    });

    suite.test("gemm_dry_run_counts_the_workspace", &[], || {
        let mut sandbox = Sandbox::new();
        sandbox.prelude = "export CUDALANE_DRIVER=/missing/libcuda.so".into();
        sandbox.save_sparse("a.npy", "<f4", &[4096, 4096]);
        let report = sandbox.run("gemm a.npy a.npy --dry-run --json").json();
        let (peak, matrix) = (report["peak_bytes"].as_u64().unwrap(), 4 * 4096 * 4096);
        assert!((5 * matrix..=5 * matrix + (1 << 20)).contains(&peak), "{peak}");
        Ok(())
    });

    suite.test("gemm_bench_reports_a_checked_case", &[], || {
        let report = Sandbox::new().run("bench gemm --only 513x --json --device cpu").json();
        let [row] = &report["results"].as_array().unwrap()[..] else { panic!("{report}") };
        assert_eq!(row["case"], "513x515x517");
        assert!((1e-9..1.5e-6).contains(&row["error"].as_f64().unwrap()), "{row}");
        Ok(())
    });
}
