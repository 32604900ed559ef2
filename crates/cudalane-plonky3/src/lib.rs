//! Proves [Plonky3](https://github.com/Plonky3/Plonky3) STARKs on the GPU.

#![warn(missing_debug_implementations)]

mod field;
mod printed;

pub use field::Field;
