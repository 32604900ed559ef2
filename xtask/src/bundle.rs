//! Writes `dist/`: all that a GPU host without Rust needs to test and measure cudalane.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const MOST_BYTES: u64 = 30 << 20;

fn run(command: &mut Command) -> Result<Vec<u8>> {
    let command = command.current_dir(crate::workspace()).stderr(Stdio::inherit());
    let output = command.output().with_context(|| format!("starting {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(output.stdout)
}

fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}

fn build(arguments: &[&str]) -> Result<Vec<(String, String, PathBuf)>> {
    files_made_by(cargo().args(arguments).arg("--workspace"))
}

/// Runs a build, and returns each file made, with its target's kind and name.
fn files_made_by(cargo: &mut Command) -> Result<Vec<(String, String, PathBuf)>> {
    let messages = run(cargo.arg("--message-format=json-render-diagnostics"))?;
    let mut files = Vec::new();
    for message in serde_json::Deserializer::from_slice(&messages).into_iter::<Value>() {
        let message = message?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (kind, name) = (text(&message["target"]["kind"][0]), text(&message["target"]["name"]));
        let paths = message["filenames"].as_array().into_iter().flatten();
        files.extend(paths.map(|path| (kind.clone(), name.clone(), text(path).into())));
    }
    Ok(files)
}

/// Whether an example is built for release.
fn is_timed(example: &str) -> bool {
    example == "resnet" || example.starts_with("llama")
}

fn strip(from: &Path, to: &Path) -> Result<()> {
    run(Command::new("strip").arg("--strip-unneeded").arg(from).arg("-o").arg(to)).map(drop)
}

/// Plonky3 and arkworks choose their instructions when they are compiled, so their benchmarks are
/// built apart.
fn build_prover_benchmarks(peers: &Path) -> Result<()> {
    let architecture = std::env::consts::ARCH;
    let widest = if architecture == "x86_64" { "x86-64-v4" } else { "generic" };
    let processor = std::env::var("CUDALANE_BUNDLE_CPU").unwrap_or(widest.into());
    let mut cargo = cargo();
    cargo.args(["build", "--release", "--package=cudalane-plonky3", "--bench=prove"]);
    cargo.args(["--package=cudalane-arkworks", "--bench=beside"]);
    // With a target named, build scripts are compiled without the flags, and so can run here.
    cargo.arg(format!("--target={architecture}-unknown-linux-gnu"));
    let files = files_made_by(cargo.env("RUSTFLAGS", format!("-Ctarget-cpu={processor}")))?;
    for (benchmark, to) in [("prove", "plonky3"), ("beside", "arkworks")] {
        let found = files.iter().find(|(kind, name, _)| kind == "bench" && name == benchmark);
        strip(&found.context("no benchmark")?.2, &peers.join(to))?;
    }
    Ok(())
}

/// Stages a drop-in's headers, and its archive as users get it. The host makes the shared library.
fn package(archive: &Path, name: &str, stage: &Path) -> Result<()> {
    let (built, out) = (archive.parent().context("no folder")?, stage.join("compat").join(name));
    run(Command::new("compat/package").arg("--from").arg(built).arg(&out).arg(name))?;
    Ok(fs::remove_file(out.join(format!("lib/libcudalane_{name}.so")))?)
}

pub fn write() -> Result<()> {
    let dist = crate::workspace().join("dist");
    let stage = dist.join("stage");
    if dist.exists() {
        fs::remove_dir_all(&dist)?;
    }
    let peers = ["peers/cudarc", "peers/dropins", "peers/sp1", "peers/sppark"];
    for folder in ["tests", "examples", "compat"].iter().chain(&peers) {
        fs::create_dir_all(stage.join(folder))?;
    }

    // The tests keep their debug assertions, and only what is timed is built for release.
    for (kind, name, path) in build(&["test", "--no-run"])? {
        match (&*kind, path.extension().and_then(|extension| extension.to_str())) {
            ("test", None) => strip(&path, &stage.join("tests").join(name))?,
            // Its unit tests include those that run every plan on a GPU.
            ("lib", None) if name == "cudalane_ops" => strip(&path, &stage.join("tests/plans"))?,
            ("example", None) if !is_timed(&name) => {
                strip(&path, &stage.join("examples").join(name))?
            }
            ("cdylib", Some("so")) => strip(&path, &stage.join("tests/libsim_driver.so"))?,
            _ => {}
        }
    }
    let release = [
        "build",
        "--release",
        "--exclude=xtask",
        "--exclude=cudalane-arkworks",
        "--exclude=cudalane-plonky3",
        "--exclude=cudalane-python",
        "--bins",
        "--lib",
        "--example=resnet",
        "--example=llama",
        "--example=llama-bench",
    ];
    for (kind, name, path) in build(&release)? {
        match (&*kind, &*name) {
            ("bin", "cudalane") => strip(&path, &stage.join(name))?,
            ("bin", "cudarc-peer") => strip(&path, &stage.join("peers/cudarc/peer"))?,
            ("example", _) => strip(&path, &stage.join("examples").join(name))?,
            ("staticlib", _) if path.extension() == Some("a".as_ref()) => {
                package(&path, name.trim_start_matches("cudalane_"), &stage)?
            }
            _ => {}
        }
    }
    build_prover_benchmarks(&stage.join("peers"))?;

    // The wheel travels unpacked, so that its kernels compress with the other copies of them.
    let install = ["-m", "pip", "install", "--quiet", "--no-deps", "./python", "--target"];
    run(Command::new("python3").args(install).arg(stage.join("python")))?;

    run(Command::new("sh").arg("bench/sppark/fetch.sh"))?;
    run(Command::new("sh").arg("bench/sp1/fetch.sh"))?;
    run(Command::new("sh").arg("bench/dropins/fetch.sh"))?;
    for (sources, folder) in [
        ("bench/torch", "peers"),
        ("python/tests", "python"),
        (
            "bench/sppark/build.sh bench/sppark/peer.cu bench/sppark/msm.cu bench/sppark/sources",
            "peers/sppark",
        ),
        ("bench/sp1/build.sh bench/sp1/peer.cu bench/sp1/sources", "peers/sp1"),
        ("bench/dropins/build.sh bench/dropins/sides.h bench/dropins/sources", "peers/dropins"),
        ("bench/dropins/sp1.cu bench/dropins/tfhe.cu bench/dropins/zksync.cu", "peers/dropins"),
        ("compat/tests", "compat"),
        (
            "crates/cudalane/tests/runtime/kernels.cu crates/cudalane-ops/tests/ntt/bellman_cuda.txt",
            "compat/tests",
        ),
    ] {
        run(Command::new("cp").arg("-R").args(sources.split(' ')).arg(stage.join(folder)))?;
    }
    let payload = dist.join("payload.tar.xz");
    // The binaries share most of their code, which a large dictionary stores once.
    let pack = ["--sort=name", "-I", "xz -T1 --lzma2=preset=4,dict=64MiB", "-cf"];
    run(Command::new("tar").args(pack).arg(&payload).arg("-C").arg(&stage).arg("."))?;
    fs::remove_dir_all(stage)?;
    fs::copy(crate::workspace().join("xtask/run"), dist.join("run"))?;

    let bytes = fs::metadata(payload)?.len();
    ensure!(bytes < MOST_BYTES, "the bundle has {bytes} bytes, and has to stay under {MOST_BYTES}");
    println!(
        "wrote dist/ ({:.1} MiB); copy it to a GPU host, and start dist/run",
        bytes as f64 / 1048576.0
    );
    Ok(())
}
