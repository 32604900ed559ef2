//! Maintenance tasks, run as `cargo xtask`.

#[cfg(feature = "bindings")]
mod bindings;
mod bundle;
mod chart;
mod fit;
mod kernels;
mod ptx;

use std::path::Path;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
enum Task {
    /// Write dist/, which runs the tests and benchmarks on a GPU host without Rust
    GpuBundle,
    /// Draw those of the charts in docs/ that the reports have results for
    Chart {
        /// Files that hold the output of `cudalane bench --json`
        #[arg(required = true)]
        reports: Vec<std::path::PathBuf>,
    },
    /// Fit the planner's costs to the timings in xtask/timings, and print how well it chooses
    Fit {
        /// Only the files whose name holds this text
        #[arg(default_value = "")]
        only: String,
    },
    /// Check that NVRTC compiles every built-in kernel
    Kernels {
        /// The default is the newest. The shipped PTX covers the oldest, and the tests cover sm_90a
        #[arg(default_value = "sm_120")]
        architectures: Vec<String>,
        /// Only the first variant of each kernel
        #[arg(long)]
        sample: bool,
    },
    /// Compile some kernels to PTX and to machine code, and print the time and size of each
    Try {
        /// How their units' ids start
        prefix: String,
    },
    /// Regenerate the PTX that ships in the crates. CUDALANE_NVRTC has to name NVRTC 12.0
    Ptx {
        /// Change nothing, and fail if any is stale
        #[arg(long)]
        check: bool,
    },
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
        Task::GpuBundle => bundle::write(),
        Task::Kernels { architectures, sample } => kernels::compile(&architectures, sample),
        Task::Try { prefix } => kernels::measure(&prefix),
        Task::Chart { reports } => chart::draw(&reports),
        Task::Fit { only } => fit::run(&only),
        Task::Ptx { check } => ptx::generate(check),
        #[cfg(feature = "bindings")]
        Task::Bindings { include } => bindings::generate(&include),
    }
}
