//! Finite fields, and arithmetic on vectors of their elements.
//!
//! A [`Field`] is a prime field, and a [`Quartic`] is an extension of a 31-bit one. Each computes
//! with single values on the host. [`Vectors`] computes with buffers on a device, and
//! [`MONTY31_HEADER`] serves kernels of your own.

// `limbs` has the integers, `modulus` Montgomery's arithmetic on any number of them, and `element`
// what the transforms add for the three public sizes. `kernels/` has the same for the device.
mod constants;
mod element;
pub(crate) mod finite;
pub(crate) mod limbs;
mod modulus;
mod prime;
mod quartic;
mod simd;
#[cfg(test)]
mod tests;
mod vectors;

pub(crate) use constants::Constants;
pub use element::Element;
pub use finite::FiniteField;
pub(crate) use modulus::{Modulus, Residue};
pub use prime::Field;
pub(crate) use prime::{log_of, odd_prime, show};
pub use quartic::Quartic;
pub(crate) use simd::vectorised;
pub use vectors::{Form, Vectors};
pub(crate) use vectors::{Pointwise, pointwise, units};

/// A CUDA header for your own kernels, with BabyBear, KoalaBear and their quartic extensions.
///
/// Elements are in Montgomery form with R = 2^32, as Plonky3 stores them. The header needs C++17,
/// includes nothing, and declares these in the namespace `cudalane`:
///
/// | Name | Is | Has |
/// |---|---|---|
/// | `BabyBear`, `KoalaBear` | one `word`, below `P` | `from_plain`, `to_plain`; `trim`, `reduce` and `reduce_sum`, for unreduced sums |
/// | `Quartic<F>` | `F c[4]`, aligned to 16 bytes | `from_base`; `+`, `-` and `*` with an `F` on the right |
/// | Both | | `zero`, `one`, `+`, `-`, `*`, `==`, `!=`, `inverse` (zero gives zero), and `power(x, n)` |
///
/// ```
/// use cudalane_ops::field::MONTY31_HEADER;
///
/// let text = r#"
///     #include "monty31.cuh"
///     extern "C" __global__ void invert(cudalane::Quartic<cudalane::BabyBear>* x) {
///         x[threadIdx.x] = x[threadIdx.x].inverse();
///     }"#;
/// let source = cudalane::Source::new(text).header("monty31.cuh", MONTY31_HEADER);
/// ```
pub const MONTY31_HEADER: &str = include_str!("kernels/monty31.cuh");

fn invalid(message: String) -> cudalane::Error {
    cudalane::Error::new(cudalane::ErrorKind::InvalidInput, "field", message)
}
