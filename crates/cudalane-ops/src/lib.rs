//! Operations for neural networks, provers and FHE, on [`cudalane`].
//!
//! Each operation is safe, checks its arguments, and runs on a GPU, on the CPU and in a dry run.
//! Only MSM's checks of points and its calls on host memory make the host wait. The crate uses only
//! `cudalane`'s public API.
//!
//! | Feature, on by default | Builds |
//! |---|---|
//! | `float` | `Gemm`, `Attention`, `Conv`, and the operations between them, such as `Norm` and `Sample` |
//! | `field` | `field`, `ntt`, `poseidon2`, `merkle` and `msm` |

#![warn(missing_debug_implementations)]
#![cfg_attr(not(all(feature = "float", feature = "field")), allow(dead_code, unused_imports))]
#![cfg_attr(not(any(feature = "float", feature = "field")), allow(unused_macros))]

#[cfg(feature = "float")]
mod activation;
#[cfg(feature = "float")]
mod attention;
mod catalogue;
#[cfg(feature = "float")]
mod conv;
#[cfg(feature = "float")]
mod cpu_product;
#[cfg(feature = "float")]
mod divisor;
mod dry_run;
#[cfg(feature = "field")]
pub mod field;
#[cfg(feature = "float")]
mod float;
#[cfg(feature = "float")]
mod gemm;
mod jit;
#[cfg(feature = "field")]
pub mod merkle;
#[cfg(feature = "field")]
pub mod msm;
#[cfg(feature = "field")]
pub mod ntt;
#[cfg(feature = "float")]
mod plan;
#[cfg(feature = "field")]
pub mod poseidon2;
#[cfg(feature = "float")]
mod rows;
#[cfg(feature = "field")]
#[doc(hidden)]
pub mod stark;
#[cfg(feature = "float")]
mod tensor_map;

#[cfg(feature = "float")]
pub use activation::Activation;
#[cfg(feature = "float")]
pub use attention::{Attention, AttentionExtras, AttentionGradients};
pub use catalogue::{Operation, precompile, preload};
#[doc(hidden)]
pub use catalogue::{portable_sources, shipped_sources, sources};
#[cfg(feature = "float")]
pub use conv::{BatchNorm, Conv, ConvGradients, ConvWeights, PreparedConv};
#[cfg(feature = "float")]
pub use float::Float;
#[cfg(feature = "float")]
pub use gemm::{Epilogue, Gemm, PreparedGemm};
#[cfg(feature = "float")]
#[doc(no_inline)]
pub use half::{bf16, f16};
#[cfg(feature = "float")]
pub use plan::Kernels;
#[cfg(feature = "float")]
#[doc(hidden)]
pub use plan::probe;
#[cfg(feature = "float")]
pub use rows::{
    Argmax, Binary, Convert, Function, Gather, Norm, NormGradients, NormTerms, Pooling, Reduce,
    Rotary, Sample, Softmax, Unary,
};
