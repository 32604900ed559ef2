//! Compiles every built-in kernel for every architecture that it serves.

use anyhow::{Context, Result};
use rayon::prelude::*;

pub const ARCHITECTURES: [&str; 6] = ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"];

pub fn compile(architectures: &[String]) -> Result<()> {
    for architecture in architectures {
        let (sources, start) = (cudalane_ops::sources(architecture), std::time::Instant::now());
        sources.par_iter().with_max_len(1).try_for_each(|(id, source)| {
            source.compile_for(architecture).map(drop).with_context(|| id.clone())
        })?;
        println!("{} units build for {architecture} ({:.0?})", sources.len(), start.elapsed());
    }
    Ok(())
}
