//! The element types, and the cuBLAS functions for each.

use std::ffi::c_int;
use std::ops::{Add, Mul};

use bytemuck::Pod;
use cudalane_sys::MissingSymbol;
use cudalane_sys::cublas::*;
use half::{bf16, f16};

type Function<F> = Result<F, MissingSymbol>;
type Axpy<T> = unsafe extern "C" fn(
    cublasHandle_t,
    c_int,
    *const T,
    *const T,
    c_int,
    *mut T,
    c_int,
) -> cublasStatus_t;
type Dot<T> = unsafe extern "C" fn(
    cublasHandle_t,
    c_int,
    *const T,
    c_int,
    *const T,
    c_int,
    *mut T,
) -> cublasStatus_t;
type Nrm2<T> =
    unsafe extern "C" fn(cublasHandle_t, c_int, *const T, c_int, *mut T) -> cublasStatus_t;
type Scal<T> =
    unsafe extern "C" fn(cublasHandle_t, c_int, *const T, *mut T, c_int) -> cublasStatus_t;

// These two are `pub` only because the public traits name them. The module is private.

pub trait Stored {
    const DATA: cudaDataType;
    const COMPUTE: cublasComputeType_t;
    fn to_double(self) -> f64;
    fn from_double(value: f64) -> Self;
}

pub trait Routines: Sized + PartialEq + Add<Output = Self> + Mul<Output = Self> {
    fn axpy(api: &Api) -> Function<Axpy<Self>>;
    fn dot(api: &Api) -> Function<Dot<Self>>;
    fn nrm2(api: &Api) -> Function<Nrm2<Self>>;
    fn scal(api: &Api) -> Function<Scal<Self>>;
}

/// A matrix element: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Pod + Send + Sync + Stored {
    /// The type of α, β and the sums: `f64` for `f64`, and otherwise `f32`.
    type Scalar: Real;
}

/// A vector element: `f32` or `f64`.
pub trait Real: Element + Routines {}

macro_rules! elements {
    ($($type:ty: $scalar:ty, $data:ident, $compute:ident, $narrow:expr;)*) => {$(
        impl Element for $type {
            type Scalar = $scalar;
        }

        impl Stored for $type {
            const DATA: cudaDataType = $data;
            const COMPUTE: cublasComputeType_t = $compute;

            fn to_double(self) -> f64 {
                self.into()
            }

            fn from_double(value: f64) -> Self {
                $narrow(value)
            }
        }
    )*};
}

elements! {
    f32: f32, CUDA_R_32F, CUBLAS_COMPUTE_32F, |value| value as f32;
    f64: f64, CUDA_R_64F, CUBLAS_COMPUTE_64F, |value| value;
    f16: f32, CUDA_R_16F, CUBLAS_COMPUTE_32F, f16::from_f64;
    bf16: f32, CUDA_R_16BF, CUBLAS_COMPUTE_32F, bf16::from_f64;
}

macro_rules! reals {
    ($($type:ty { $($name:ident: $signature:ident = $function:ident),* })*) => {$(
        impl Real for $type {}

        impl Routines for $type {$(
            fn $name(api: &Api) -> Function<$signature<Self>> {
                api.$function()
            }
        )*}
    )*};
}

reals! {
    f32 {
        axpy: Axpy = cublasSaxpy_v2, dot: Dot = cublasSdot_v2,
        nrm2: Nrm2 = cublasSnrm2_v2, scal: Scal = cublasSscal_v2
    }
    f64 {
        axpy: Axpy = cublasDaxpy_v2, dot: Dot = cublasDdot_v2,
        nrm2: Nrm2 = cublasDnrm2_v2, scal: Scal = cublasDscal_v2
    }
}
