//! `info`, `completions`, `precompile` and the options that every subcommand takes.

use testkit::Suite;

use crate::support::Sandbox;

fn without_libraries() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.prelude = "export CUDALANE_DRIVER=/missing/libcuda.so CUDALANE_NVRTC=/missing/nvrtc.so
                       unset CUDALANE_KERNELS"
        .into();
    sandbox
}

pub fn add(suite: &mut Suite) {
    suite.test("info_says_what_is_missing_and_how_to_get_it", &[], || {
        let sandbox = without_libraries();
        let report = sandbox.run("info --json").json();
        assert_eq!(report["selected"], "cpu");
        assert_eq!(report["kernels"]["path"], "ptx");
        let reason = report["libraries"]["nvrtc"]["reason"].as_str().unwrap();
        assert!(reason.contains("/missing/nvrtc.so") && reason.contains("pip install"), "{reason}");
        let text = sandbox.run("info").succeeds().stdout;
        assert!(text.contains("/missing/libcuda.so") && text.contains("precompile"), "{text}");
        Ok(())
    });
    suite.on_gpu("info_lists_the_gpu", &[], |gpu| {
        let report = Sandbox::new().run("info --json").json();
        assert_eq!(report["selected"], "cuda:0");
        assert_eq!(report["devices"][0]["name"], gpu.name());
        Ok(())
    });
    suite.test("asking_for_cuda_never_falls_back", &[], || {
        let sandbox = without_libraries();
        for line in ["--device cuda info", "info --device cuda:1", "bench --device=cuda"] {
            sandbox.run(line).fails(1, &["NVIDIA driver"]);
        }
        Ok(())
    });
    suite.test("a_note_that_cannot_be_shown_stops_nothing", &[], || {
        let sandbox = without_libraries();
        sandbox.save("a.npy", "<f4", &[1, 1], &[3.0f32]);
        sandbox.run("gemm a.npy a.npy -o out.npy 2>/dev/full").succeeds();
        assert_eq!(sandbox.load::<f32>("out.npy").1, [9.0]);
        Ok(())
    });
    suite.test("a_plan_of_any_size_says_that_it_does_not_fit", &[], || {
        let mut sandbox = without_libraries();
        sandbox.prelude += "; ulimit -t 20";
        sandbox.save_sparse("column.npy", "<f4", &[1 << 30, 1]);
        sandbox.save_sparse("row.npy", "<f4", &[1, 1 << 30]);
        sandbox.save_sparse("pixel.npy", "<f4", &[1, 1, 1, 1]);
        sandbox.save_sparse("batch.npy", "<u8", &[1 << 20, 4]);
        for (command, result_bytes) in [
            ("gemm column.npy row.npy", 4 << 60),
            ("conv pixel.npy pixel.npy --pad 1000000", 4 * 2_000_001u64.pow(2)),
            ("lde batch.npy --field goldilocks --factor 1073741824", 8 << 52),
        ] {
            let report = sandbox.run(&format!("{command} --dry-run --json")).json();
            let peak = report["peak_bytes"].as_u64().unwrap();
            assert!((result_bytes..result_bytes + result_bytes / 1000).contains(&peak), "{report}");
            assert_eq!(report["fits"], false);
        }
        Ok(())
    });
    suite.test("bad_usage_is_exit_2", &[], || {
        let sandbox = Sandbox::new();
        sandbox.run("info --device tpu").fails(2, &["cuda:N"]);
        sandbox.run("bench nonesuch").fails(2, &["nonesuch"]);
        sandbox.run("").fails(2, &["Usage"]);
        Ok(())
    });
    suite.test("completions_name_the_subcommands", &[], || {
        for shell in ["bash", "zsh", "fish"] {
            let script = Sandbox::new().run(&format!("completions {shell}")).succeeds().stdout;
            assert!(script.contains("precompile"));
        }
        Ok(())
    });
}
