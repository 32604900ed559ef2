//! Proves [Plonky3](https://github.com/Plonky3/Plonky3) STARKs on the GPU.
//!
//! [`prove`] takes the place of `p3_uni_stark::prove`, with the same AIR and the same [`Config`], and
//! Plonky3's verifier accepts its proof. It also runs on the CPU, and [`dry_run`] tells whether a
//! proof fits on a GPU.
//!
//! ```
//! # use cudalane_plonky3::{Builder, Config};
//! # use p3_matrix::dense::RowMajorMatrix;
//! # fn example<SC: Config>(
//! #     config: SC, air: impl p3_air::Air<Builder<SC::Field>>, trace: RowMajorMatrix<SC::Field>,
//! #     public_values: Vec<SC::Field>,
//! # ) -> cudalane::Result<()> {
//! let stream = cudalane::Device::auto()?.stream()?;
//! let proof = cudalane_plonky3::prove(&stream, &config, &air, trace, &public_values)?;
//! # Ok(()) }
//! ```
//!
//! For Plonky3's other provers, [`Dft`] and [`Mmcs`] drop into a configuration.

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

#[cfg(doctest)]
#[doc = include_str!("../../../docs/plonky3.md")]
mod manual {}
