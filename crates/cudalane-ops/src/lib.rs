//! SGEMM, attention, convolution and number-theoretic transforms for [`cudalane`].
//!
//! Each operation is safe, checks its arguments, never makes the host wait, and runs on a GPU, on
//! the CPU and in a dry run. The crate uses only `cudalane`'s public API.

#![warn(missing_debug_implementations)]

mod attention;
mod conv;
mod cpu_product;
mod dry_run;
mod float;
mod gemm;
mod kernels;
pub mod ntt;
#[cfg(test)]
mod plan_check;

pub use attention::Attention;
pub use conv::{BatchNorm, Conv, ConvWeights, PreparedConv};
pub use float::Float;
pub use gemm::Gemm;
pub use kernels::{Kernels, precompile};
#[doc(hidden)]
pub use kernels::{portable_sources, sources};
