//! The seeded problems that the planner's costs are fitted on, each written as a list of numbers.
//!
//! None is a benchmark's. `cargo xtask fit` includes this module, to plan the same problems again.

mod attention;
mod conv;
mod gemm;

use anyhow::Result;
use cudalane::{Stream, View, bf16};
use cudalane_ops::Float;
use fastrand::Rng;

/// No input has more elements.
pub const NOISE: usize = 64 << 20;

/// Queues one problem.
pub type Run<'a> = Box<dyn FnMut() -> cudalane::Result<()> + 'a>;

/// An operation's problems in the element type `T`.
pub struct Cases<T: Float = f32> {
    pub operation: &'static str,
    /// Gives `None` for a problem that is too large.
    pub draw: fn(&mut Rng) -> Option<Vec<usize>>,
    /// Takes the inputs from [`NOISE`] Gaussian values.
    pub prepare: for<'a> fn(&[usize], &'a Stream, View<'a, T>) -> Result<Run<'a>>,
}

pub const F32: &[Cases] = &[gemm::CASES, attention::CASES, conv::CASES];
/// Their costs serve f16 too.
pub const BF16: &[Cases<bf16>] = &[gemm::BF16, attention::BF16, conv::BF16];

/// A size from `low` up to but not including `high`, with every octave as likely as another.
pub fn log_uniform(rng: &mut Rng, (low, high): (f64, f64)) -> usize {
    (low * (high / low).powf(rng.f64())) as usize
}
