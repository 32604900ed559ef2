//! `cudalane._native`: the built-in operations on DLPack arrays.
//!
//! Each function takes a `Library` from `_libraries.py`, which lends the caller's stream and memory.
//! It checks its arrays, has the library copy any whose strides no kernel takes, and runs without the
//! GIL. `_native.pyi` has the signatures.

mod array;
mod attention;
mod backward;
mod conv;
mod error;
mod library;
mod matmul;
mod ntt;
mod stream;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        attention::attention, backward::attention_backward, backward::conv2d_backward,
        conv::conv2d, matmul::matmul, ntt::Ntt, stream::OwnStream,
    };
}
