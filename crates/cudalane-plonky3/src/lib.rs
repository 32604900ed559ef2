//! Proves [Plonky3](https://github.com/Plonky3/Plonky3) STARKs on the GPU.

#![warn(missing_debug_implementations)]

mod config;
mod dft;
mod fallback;
mod field;
mod hashing;
mod mmcs;
mod printed;
mod prove;
mod prover;

pub use config::Config;
pub use dft::Dft;
pub use field::Field;
pub use hashing::{Hashing, Permutation};
pub use mmcs::{Committed, Mmcs};
pub use prove::{Prover, dry_run, prove};
pub use prover::{Builder, Stage};
