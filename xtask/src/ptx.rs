//! Generates the PTX that is checked in: the portable built-in kernels, and the runtime tests'.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use cudalane::Source;
use rayon::prelude::*;

const ARCHITECTURE: &str = "compute_75";
/// What NVRTC 12.0 writes, and so what every 12.x driver reads.
const PTX_VERSION: &str = ".version 8.0";
const MOST_BYTES: usize = 3 << 20;

/// Compiles, and drops the comments and padding that make up a third of the text.
fn compile(source: &Source) -> Result<String> {
    let ptx = String::from_utf8(source.compile_for(ARCHITECTURE)?)?;
    ensure!(
        ptx.lines().any(|line| line == PTX_VERSION),
        "this needs NVRTC 12.0: run `pip install 'nvidia-cuda-nvrtc-cu12==12.0.*'`, and set \
         CUDALANE_NVRTC to its libnvrtc.so.12"
    );
    let lines = ptx.lines().map(|line| line.split("//").next().unwrap_or_default());
    let lines =
        lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ").replace(", ", ","));
    Ok(lines.filter(|line| !line.is_empty()).map(|line| line + "\n").collect())
}

pub fn generate(check: bool) -> Result<()> {
    let folder = crate::workspace().join("crates/cudalane-ops/ptx");
    let sources = cudalane_ops::portable_sources();
    let compiled = sources
        .par_iter()
        .map(|(id, source)| Ok((folder.join(format!("{id}.ptx")), compile(source)?)));
    let mut files = compiled.collect::<Result<BTreeMap<PathBuf, String>>>()?;
    let bytes: usize = files.values().map(String::len).sum();
    println!("{} units, {bytes} bytes of PTX", files.len());
    ensure!(bytes < MOST_BYTES, "the shipped PTX has to stay under {MOST_BYTES} bytes");

    let entries =
        sources.iter().map(|(id, _)| format!("    ({id:?}, include_str!(\"{id}.ptx\")),\n"));
    files.insert(folder.join("index.rs"), format!("&[\n{}]\n", entries.collect::<String>()));
    let tests = crate::workspace().join("crates/cudalane/tests/runtime/kernels.cu");
    files.insert(tests.with_extension("ptx"), compile(&Source::new(fs::read_to_string(&tests)?))?);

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
        if fs::read_to_string(&path).ok().as_ref() != Some(&text) {
            stale(&path)?;
            fs::write(path, text)?;
        }
    }
    Ok(())
}
