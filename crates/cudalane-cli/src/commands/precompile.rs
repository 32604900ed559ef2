//! `cudalane precompile`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use indicatif::ProgressBar;

use crate::say;

#[derive(Args)]
pub struct Options {
    /// The GPU's architecture, such as sm_80, sm_89 or sm_90a; may be repeated
    #[arg(long, required = true)]
    arch: Vec<String>,
    /// The folder to write, for CUDALANE_KERNELS to name
    #[arg(long, short, value_name = "DIR")]
    out: PathBuf,
}

impl Options {
    pub fn run(self) -> Result<()> {
        for architecture in &self.arch {
            let bar = ProgressBar::no_length();
            cudalane_ops::precompile(architecture, &self.out, |done, files| {
                bar.set_length(files as u64);
                bar.set_position(done as u64);
            })?;
            bar.finish_and_clear();
            say!("built {} files for {architecture} in {}", bar.position(), self.out.display())?;
        }
        Ok(())
    }
}
