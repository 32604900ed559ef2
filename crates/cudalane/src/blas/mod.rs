//! cuBLAS, loaded at run time, with checked shapes and row-major matrices.
//!
//! The CPU device runs the same calls. Arithmetic is never narrower than `f32`: TF32 is off, and
//! half-precision products are summed in `f32`.

#[cfg(feature = "blas")]
mod element;
#[cfg(feature = "blas")]
mod gemm;
#[cfg(feature = "blas")]
mod handle;
mod product;
#[cfg(feature = "blas")]
mod vector;

pub use product::{Layout, Product};
#[cfg(feature = "blas")]
pub use {
    element::{Element, Real},
    handle::Blas,
    vector::Strided,
};
