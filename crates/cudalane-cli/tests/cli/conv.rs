//! `conv` and its benchmark.

use cudalane::{Device, f16};
use testkit::{Outcome, Suite};

use crate::support::Sandbox;

/// One image of 3 x 3, and two filters of 2 x 2: a sum, and a difference along the diagonal.
fn with_arrays() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", "<f4", &[1, 1, 3, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 10.0]);
    sandbox.save("w.npy", "<f8", &[2, 1, 2, 2], &[1.0f64, 1.0, 1.0, 1.0, 1.0, 0.0, 0.0, -1.0]);
    sandbox.save("n.npy", "<i4", &[4, 2], &[4, -3, 1, 2, 10, -5, 3, 8]);
    sandbox.save("b.npy", "<f4", &[2], &[0.5f32, 100.0]);
    sandbox.save("r.npy", "<f4", &[1, 2, 1, 1], &[-20.0f32, 5.0]);
    sandbox
}

fn applies_each_option(device: &Device) -> Outcome {
    let sandbox = with_arrays();
    sandbox.save("two.npy", "<f4", &[1, 2, 2, 2], &[1.0f32, 2.0, 3.0, 4.0, 9.0, 0.0, 0.0, 2.0]);
    sandbox.save::<f32>("none.npy", "<f4", &[0, 1, 3, 3], &[]);
    let cases: [(&str, [usize; 4], &[f32]); 9] = [
        ("x.npy w.npy", [1, 2, 2, 2], &[12.0, 16.0, 24.0, 29.0, 0.0, 0.0, 0.0, 0.0]),
        ("x.npy w.npy --no-relu --stride 2,1", [1, 2, 1, 2], &[12.0, 16.0, -4.0, -4.0]),
        ("x.npy w.npy --no-relu --stride 2 --pad 0,1", [1, 2, 1, 2], &[5.0, 16.0, -4.0, -4.0]),
        ("x.npy w.npy --no-relu --dilation 2", [1, 2, 1, 1], &[21.0, -9.0]),
        ("x.npy w.npy --no-relu --stride 5 --norm n.npy --eps 1", [1, 2, 1, 1], &[5.0, 1.0]),
        ("x.npy w.npy --stride 5 --bias b.npy", [1, 2, 1, 1], &[12.5, 96.0]),
        ("x.npy w.npy --stride 5 --residual r.npy", [1, 2, 1, 1], &[0.0, 1.0]),
        ("two.npy w.npy --groups 2", [1, 2, 1, 1], &[10.0, 7.0]),
        ("none.npy w.npy", [0, 2, 2, 2], &[]),
    ];
    for (arguments, shape, values) in cases {
        sandbox.run(&format!("conv {arguments} -o y.npy --device {device}")).succeeds();
        assert_eq!(sandbox.load("y.npy"), (shape.to_vec(), values.to_vec()), "{arguments}");
    }

    sandbox.save("flat.npy", "<f4", &[4, 2], &[1.0f32, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    sandbox.run(&format!("conv x.npy w.npy --norm flat.npy -o y.npy --device {device}")).succeeds();
    let with_default_epsilon = sandbox.load::<f32>("y.npy").1[0];
    assert!((with_default_epsilon * 1e-5f32.sqrt() - 12.0).abs() < 1e-4);
    Ok(())
}

/// 257 needs nine bits, which float16 has and bfloat16 has not.
fn works_in_16_bits(device: &Device) -> Outcome {
    let sandbox = with_arrays();
    sandbox.save("half.npy", "<f2", &[1, 1, 2, 2], &[250.0, 1.0, 2.0, 3.5].map(f16::from_f32));
    let run = |options: &str| {
        sandbox
            .run(&format!("conv half.npy w.npy --bias b.npy {options} -o y.npy --device {device}"))
    };
    run("").succeeds();
    assert_eq!(sandbox.load::<f32>("y.npy").1, [257.0f32, 346.5]);
    run("--dtype float16").succeeds();
    assert_eq!(
        sandbox.load("y.npy"),
        (vec![1, 2, 1, 1], [257.0, 346.5].map(f16::from_f32).to_vec())
    );
    run("--dtype bfloat16").succeeds();
    assert_eq!(sandbox.load::<f32>("y.npy").1, [256.0f32, 346.0]);
    Ok(())
}

fn refuses_bad_shapes() -> Outcome {
    let sandbox = with_arrays();
    sandbox.save_sparse("rgb.npy", "<f4", &[1, 3, 8, 8]);
    sandbox.save_sparse("wide.npy", "<f4", &[1, 1, 3, 7]);
    let cases: [(&str, i32, &[&str]); 11] = [
        ("rgb.npy w.npy", 1, &["3 channels", "[2, 1, 2, 2]"]),
        ("x.npy wide.npy --pad 1", 1, &["filter width of 7", "image width of 3", "padding 1"]),
        ("x.npy w.npy --stride 1,0", 1, &["stride", "[1, 0]"]),
        ("x.npy w.npy --pad 1000000000", 1, &["limit", "1000000000"]),
        ("x.npy w.npy --pad 100000000", 1, &["too large", "200000002"]),
        ("n.npy w.npy", 1, &["n.npy", "height"]),
        ("x.npy w.npy --norm b.npy", 1, &["b.npy", "[2]", "[4, 2]"]),
        ("x.npy w.npy --residual r.npy", 1, &["r.npy", "[1, 2, 2, 2]"]),
        ("x.npy w.npy --norm n.npy --eps -1", 1, &["epsilon", "-1"]),
        ("x.npy w.npy --stride -1", 2, &["--stride", "not negative"]),
        ("x.npy w.npy --pad 1,2,3", 2, &["--pad"]),
    ];
    for (arguments, code, words) in cases {
        sandbox.run(&format!("conv {arguments} -o y.npy --device cpu")).fails(code, words);
        assert!(!sandbox.path("y.npy").exists(), "{arguments}");
    }
    Ok(())
}

/// The peak is the input and the output, with nothing like an unfolded copy beside them.
fn plans_without_running() -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.save_sparse("x.npy", "<f4", &[512, 64, 1024, 1024]);
    sandbox.save_sparse("w.npy", "<f4", &[64, 64, 3, 3]);
    let report = sandbox.run("conv x.npy w.npy --pad 1 --dry-run --json --device cpu").json();
    let (peak, images) = (report["peak_bytes"].as_u64().unwrap(), 1 << 38);
    assert!((images..images + (1 << 20)).contains(&peak), "{report}");
    assert_eq!(report["fits"], false);
    Ok(())
}

fn benchmarks(device: &Device) -> Outcome {
    for (suite, errors) in [("conv", 1e-9..1e-6), ("conv-bf16", 1e-3..3e-3)] {
        let command = format!("bench {suite} --only 7x7 --json --device {device}");
        let report = Sandbox::new().run(&command).json();
        let results = report["results"].as_array().unwrap();
        assert!(results.len() >= 2, "{report}");
        for result in results {
            assert!(result["ms"].as_f64() > Some(0.0), "{result}");
            assert!(errors.contains(&result["error"].as_f64().unwrap()), "{result}");
        }
    }
    Ok(())
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("conv::applies_each_option", applies_each_option);
    suite.on_devices("conv::works_in_16_bits", works_in_16_bits);
    suite.on_devices("conv::benchmarks", benchmarks);
    suite.test("conv::refuses_bad_shapes", &[], refuses_bad_shapes);
    suite.test("conv::plans_without_running", &[], plans_without_running);
}
