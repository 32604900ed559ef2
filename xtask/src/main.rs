//! Maintenance tasks, run as `cargo xtask`.

#[cfg(feature = "bindings")]
mod bindings;

use std::path::Path;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
enum Task {
    /// Regenerate cudalane-sys's declarations from NVIDIA's headers
    #[cfg(feature = "bindings")]
    Bindings {
        /// Folders that hold cuda.h, nvrtc.h, cublas_api.h and nccl.h
        #[arg(required = true)]
        include: Vec<std::path::PathBuf>,
    },
}

fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        #[cfg(feature = "bindings")]
        Task::Bindings { include } => bindings::generate(&include),
    }
}
