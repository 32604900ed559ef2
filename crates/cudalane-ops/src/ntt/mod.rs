//! Number-theoretic transforms and low-degree extension over prime fields.
//!
//! [`Ntt`] and [`Lde`] are reusable plans over a [`Field`]. They only ever multiply the data by
//! constants, so data may be plain or in any Montgomery form, and the result is in the same form.
//! Elements must be below p, except in Goldilocks. Results always are.
//!
//! [`Negacyclic`] serves FHE and lattices: it works in a [`Ring`], with a prime for each RNS limb.

#[doc(hidden)]
pub mod columns;
mod cpu;
mod cuda;
mod extension;
mod layout;
mod negacyclic;
mod plan;
mod reverse;
mod ring;
mod rns;
mod task;
mod transform;
mod twiddles;

pub(crate) use cuda::{rns_units, units};
pub use extension::{Basis, Lde};
pub use layout::{Batch, Order};
pub use negacyclic::Negacyclic;
pub use ring::{Ring, Word};
pub use transform::Ntt;

#[doc(inline)]
pub use crate::field::{Element, Field};

fn invalid(message: String) -> cudalane::Error {
    cudalane::Error::new(cudalane::ErrorKind::InvalidInput, "ntt", message)
}

/// The base-2 logarithm of a size that must be a power of two.
fn log_of(name: &str, size: usize) -> cudalane::Result<u32> {
    crate::field::log_of(name, size).map_err(invalid)
}
