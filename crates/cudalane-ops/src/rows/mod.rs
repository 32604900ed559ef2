//! The operations between the products. Memory bounds all of them, and most work row by row.
//!
//! Each has `mod` (its API and checks), `cpu`, `plan` (its launch) and its kernel. They share
//! `shape` (the checks of an array), `host` (the CPU's loops), `team` (the grids), `held_row` (the
//! variants that keep a row in registers) and the headers in `kernels/`. Those that have a
//! `backward` pass share `gradient`.
//!
//! A unit is one kernel for one element type and one width of access, so a call loads only what it
//! runs. Plain rules choose among them.

pub(crate) mod elementwise;
pub(crate) mod gather;
mod gradient;
mod held_row;
mod host;
pub(crate) mod norm;
pub(crate) mod pooling;
pub(crate) mod reduce;
pub(crate) mod rotary;
pub(crate) mod sample;
mod shape;
pub(crate) mod softmax;
mod team;
#[cfg(test)]
mod tests;
mod width;

pub use elementwise::{Binary, Convert, Function, Unary};
pub use gather::Gather;
pub use norm::{Norm, NormGradients, NormTerms};
pub use pooling::Pooling;
pub use reduce::{Argmax, Reduce};
pub use rotary::Rotary;
pub use sample::Sample;
pub use softmax::Softmax;

/// The files of a unit in a folder of this module: its own, then the shared headers.
macro_rules! sources {
    ($($own:literal),+) => {
        $crate::jit::files![
            $($own,)+
            "../kernels/chunk.cuh",
            "../kernels/cut.cuh",
            "../kernels/held_row.cuh",
            "../kernels/layout.cuh",
            "../kernels/numbers.cuh",
            "../kernels/summary.cuh",
            "../kernels/team.cuh",
            "../kernels/tile.cuh",
        ]
    };
}
use sources;
