//! Compiles the built-in kernels to machine code.

use std::collections::HashSet;

use anyhow::{Context, Result};
use rayon::prelude::*;

/// Compiles each unit for each of the `architectures` that it serves.
pub fn compile(architectures: &[String], is_sample: bool) -> Result<()> {
    let mut builds = Vec::new();
    for architecture in architectures {
        let sources = cudalane_ops::sources(architecture).into_iter();
        builds.extend(sources.map(|(id, source)| (id, source, architecture.as_str())));
    }
    let mut seen = HashSet::new();
    builds.retain(|(id, _, architecture)| seen.insert((name(id), *architecture)) || !is_sample);
    let start = std::time::Instant::now();
    builds.par_iter().with_max_len(1).try_for_each(|(id, source, architecture)| {
        source.compile_for(architecture).map(drop).with_context(|| id.clone())
    })?;
    println!("{} units build ({:.0?})", builds.len(), start.elapsed());
    Ok(())
}

/// A unit's id, up to the first value that is a number, an element type or a type's name.
fn name(id: &str) -> String {
    let is_word = |part: &&str| {
        part.starts_with(char::is_lowercase) && !["f32", "bf16", "f16"].contains(part)
    };
    id.split('-').take_while(is_word).collect()
}

/// Shows what each unit whose id starts with `prefix` costs a first call, CI and the crate.
pub fn measure(prefix: &str) -> Result<()> {
    for (id, source, oldest) in cudalane_ops::shipped_sources() {
        if id.starts_with(prefix) {
            let start = std::time::Instant::now();
            let ptx = source.compile_for(oldest).with_context(|| id.clone())?;
            let (to_ptx, bytes) = (start.elapsed(), crate::ptx::compress(&ptx)?.len());
            source.compile_for("sm_90a").with_context(|| id.clone())?;
            let to_cubin = start.elapsed() - to_ptx;
            println!("{id}: PTX {to_ptx:.1?}, {bytes} bytes compressed; cubin {to_cubin:.1?}");
        }
    }
    Ok(())
}
