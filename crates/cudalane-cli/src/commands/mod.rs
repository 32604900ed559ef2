//! The subcommands.

mod attention;
mod broadcast;
mod conv;
mod gemm;
mod info;
mod merkle;
mod msm;
mod ntt;
mod precompile;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};

use crate::device::Choice;
use crate::{Cli, bench, plans, say};

#[derive(Subcommand)]
pub enum Command {
    /// List the devices and libraries found, and how to get those that are missing
    Info(info::Options),
    /// Multiply matrices, vectors or batches as NumPy's matmul does: C = alpha·A·B + beta·C0
    Gemm(gemm::Options),
    /// Fused attention: O = softmax(scale·Q·Kᵀ)·V
    Attention(attention::Options),
    /// Take the number-theoretic transform of a vector, or of a batch of them
    Ntt(ntt::NttOptions),
    /// Evaluate polynomials on a larger coset: their low-degree extension
    Lde(ntt::LdeOptions),
    /// Commit to matrices with a Poseidon2 Merkle tree, and write its root or its cap
    Merkle(merkle::Options),
    /// Multi-scalar multiplication on G1 of BN254 or BLS12-381: the sum of scalars times bases
    Msm(msm::Options),
    /// Convolve images with filters, then apply a batch norm and ReLU
    Conv(conv::Options),
    /// Check each kernel's result, then time it beside its peer
    Bench(bench::Options),
    /// Time every plan that the planner weighs on seeded shapes, to fit its costs again
    #[command(hide = true)]
    TimePlans(plans::Options),
    /// Build every built-in kernel into a folder, for a host without NVRTC
    Precompile(precompile::Options),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// An f32 that has not overflowed.
fn factor(text: &str) -> Result<f32> {
    let (narrow, wide) = (text.parse::<f32>()?, text.parse::<f64>()?);
    anyhow::ensure!(narrow.is_finite() == wide.is_finite(), "it is too large for f32");
    Ok(narrow)
}

impl Command {
    pub fn run(self, device: Choice) -> Result<()> {
        match self {
            Self::Info(options) => options.run(device),
            Self::Gemm(options) => options.run(device),
            Self::Attention(options) => options.run(device),
            Self::Ntt(options) => options.run(device),
            Self::Lde(options) => options.run(device),
            Self::Merkle(options) => options.run(device),
            Self::Msm(options) => options.run(device),
            Self::Conv(options) => options.run(device),
            Self::Bench(options) => options.run(device),
            Self::TimePlans(options) => options.run(device),
            Self::Precompile(options) => options.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "cudalane", &mut script);
                Ok(say!("{}", String::from_utf8(script)?.trim_end())?)
            }
        }
    }
}
