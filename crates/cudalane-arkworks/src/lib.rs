#![doc = include_str!("../README.md")]
#![warn(missing_debug_implementations)]

mod fft;
mod groth16;
mod layout;
mod msm;

use cudalane::{Error, ErrorKind};
pub use cudalane_ops::msm::Check;
pub use fft::Fft;
pub use groth16::{Engine, Prover, Stage};
pub use layout::{Curve, ScalarField};
pub use msm::{Bases, check, msm, msm_bigint};

fn invalid(operation: &'static str, message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, operation, message)
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/arkworks.md")]
mod manual {}
