//! Generates the PTX that is checked in: every built-in kernel's, and the runtime tests'.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cudalane::Source;
use flate2::Compression;
use flate2::bufread::{GzDecoder, GzEncoder};
use rayon::prelude::*;

/// What NVRTC 12.0 writes, and so what every 12.x driver reads.
const PTX_VERSION: &str = ".version 8.0";
/// How the ids of the units behind the `field` feature start.
const FIELD_PREFIXES: &[&str] = &["ntt", "field", "poseidon2", "merkle", "stark", "msm"];
/// A packaged crate has to stay under 10 MB.
const MOST_BYTES: u64 = 8 << 20;

/// Compiles, and drops the comments and padding that make up a third of the text.
fn compile(source: &Source, architecture: &str) -> Result<String> {
    let ptx = String::from_utf8(source.compile_for(architecture)?)?;
    ensure!(
        ptx.lines().any(|line| line == PTX_VERSION),
        "this needs NVRTC 12.0: run `pip install 'nvidia-cuda-nvrtc-cu12==12.0.*'`, and set \
         CUDALANE_NVRTC to its libnvrtc.so.12"
    );
    // The loader turns the marked comments into instructions.
    let lines = ptx.lines().map(|line| match line.contains("//sm_90 ") {
        true => line,
        false => line.split("//").next().unwrap_or_default(),
    });
    let lines =
        lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ").replace(", ", ","));
    Ok(lines.filter(|line| !line.is_empty()).map(|line| line + "\n").collect())
}

fn is_compressed(path: &Path) -> bool {
    path.extension() == Some("gz".as_ref())
}

fn read(path: &Path) -> io::Result<String> {
    match is_compressed(path) {
        true => io::read_to_string(GzDecoder::new(&*fs::read(path)?)),
        false => fs::read_to_string(path),
    }
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    if !is_compressed(path) {
        return fs::write(path, text);
    }
    fs::write(path, compress(text.as_bytes())?)
}

pub fn compress(text: &[u8]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    GzEncoder::new(text, Compression::best()).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn generate(check: bool) -> Result<()> {
    let folder = crate::workspace().join("crates/cudalane-ops/ptx");
    let sources = cudalane_ops::shipped_sources();
    let compiled = sources.par_iter().with_max_len(1).map(|(id, source, architecture)| {
        let ptx = compile(source, architecture).with_context(|| id.clone())?;
        Ok((folder.join(format!("{id}.ptx.gz")), ptx))
    });
    let mut files = compiled.collect::<Result<BTreeMap<PathBuf, String>>>()?;

    let entries = sources.iter().map(|(id, ..)| {
        let is_field = FIELD_PREFIXES.iter().any(|prefix| id.starts_with(prefix));
        let feature = if is_field { "field" } else { "float" };
        format!("    #[cfg(feature = {feature:?})] ({id:?}, include_bytes!(\"{id}.ptx.gz\")),\n")
    });
    files.insert(folder.join("index.rs"), format!("&[\n{}]\n", entries.collect::<String>()));
    let tests = crate::workspace().join("crates/cudalane/tests/runtime/kernels.cu");
    let ptx = compile(&Source::new(fs::read_to_string(&tests)?), "compute_75")?;
    files.insert(tests.with_extension("ptx"), ptx);

    let stale = |path: &PathBuf| {
        ensure!(!check, "{} is stale; run `cargo xtask ptx`", path.display());
        Ok(())
    };
    for entry in fs::read_dir(&folder)? {
        let path = entry?.path();
        if !files.contains_key(&path) {
            stale(&path)?;
            fs::remove_file(path)?;
        }
    }
    for (path, text) in files {
        if read(&path).ok().as_ref() != Some(&text) {
            stale(&path)?;
            write(&path, &text)?;
        }
    }
    let sizes = fs::read_dir(&folder)?.map(|entry| Ok(entry?.metadata()?.len()));
    let bytes = sizes.sum::<io::Result<u64>>()?;
    println!("{} units, {bytes} bytes of compressed PTX", sources.len());
    ensure!(bytes < MOST_BYTES, "the shipped PTX has to stay under {MOST_BYTES} bytes");
    Ok(())
}
