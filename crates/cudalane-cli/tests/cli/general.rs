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
