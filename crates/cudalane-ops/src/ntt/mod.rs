//! Number-theoretic transforms and low-degree extension over prime fields.
//!
//! [`Ntt`] and [`Lde`] are reusable plans over a [`Field`]. They only ever multiply the data by
//! constants, so data may be plain or in any Montgomery form, and the result is in the same form.
//! Elements must be below p, except in Goldilocks. Results always are.

mod arithmetic;
mod cpu;
mod cuda;
mod extension;
mod field;
mod layout;
mod plan;
mod reverse;
mod task;
mod transform;
mod twiddles;
mod wide;

pub use arithmetic::Element;
pub(crate) use cuda::units;
pub use extension::{Basis, Lde};
pub use field::Field;
pub use layout::{Batch, Order};
pub use transform::Ntt;
