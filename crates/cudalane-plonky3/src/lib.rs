//! Proves [Plonky3](https://github.com/Plonky3/Plonky3) STARKs on the GPU.

#![warn(missing_debug_implementations)]

mod dft;
mod fallback;
mod field;
mod hashing;
mod mmcs;
mod printed;

pub use dft::Dft;
pub use field::Field;
pub use hashing::{Hashing, Permutation};
pub use mmcs::{Committed, Mmcs};
