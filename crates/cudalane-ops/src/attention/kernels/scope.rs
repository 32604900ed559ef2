//! The problems that a kernel is compiled for.

use super::super::problem::Problem;
use crate::float::ElementType;
use crate::jit::Unit;

/// The options' code costs an f32 kernel about a tenth of its speed even where it does not run. So
/// each has variants without it, and fewer with it.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// f32, with no option that `Problem::compiled` in `problem.cuh` takes away.
    Plain,
    /// The other problems of a type.
    Full(ElementType),
}

impl Scope {
    pub const FULL_F32: Self = Self::Full(ElementType::F32);
    pub const ALL: [Self; 4] =
        [Self::Plain, Self::FULL_F32, Self::Full(ElementType::Bf16), Self::Full(ElementType::F16)];

    pub fn of(problem: &Problem) -> Self {
        let has_arrays = problem.has_key_lengths
            || problem.packed_queries.is_some()
            || problem.pages.is_some()
            || problem.mask.is_some()
            || problem.log_sum_exp.is_some();
        let has_scalars = problem.window.is_some()
            || problem.softcap.is_some()
            || problem.value_dimension != problem.dimension;
        let is_plain = problem.element == ElementType::F32 && !has_arrays && !has_scalars;
        if is_plain { Self::Plain } else { Self::Full(problem.element) }
    }

    /// Its place in [`ALL`](Self::ALL).
    pub fn index(self) -> usize {
        match self {
            Self::Plain => 0,
            Self::Full(element) => 1 + element as usize,
        }
    }

    pub fn element(self) -> ElementType {
        match self {
            Self::Plain => ElementType::F32,
            Self::Full(element) => element,
        }
    }

    /// The variant of `unit` for this scope.
    pub fn apply(self, unit: Unit) -> Unit {
        if self == Self::Plain { unit.define("PLAIN", "plain") } else { unit }
    }
}
