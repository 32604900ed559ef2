//! Launches the kernels of points.cu.

use cudalane::{Grid, Result, Stream, Value, View, ViewMut};

use super::units::{self, Order, THREADS};
use crate::field::Form;
use crate::jit;
use crate::msm::Scalar;
use crate::msm::problem::{Bases, Problem};

/// Up to one point, as the kernels' `Constant`.
fn constant(limbs: &[u64]) -> Value<[u64; 24]> {
    Value(std::array::from_fn(|i| limbs.get(i).copied().unwrap_or(0)))
}

fn grid(len: usize) -> Grid {
    Grid::new(len.div_ceil(THREADS).max(1), THREADS)
}

/// `table` is aligned, and has room for `copies` of each base.
pub(in crate::msm) fn prepare(
    problem: &Problem,
    stream: &Stream,
    bases: Bases<'_>,
    copies: usize,
    table: ViewMut<'_, u64>,
) -> Result<()> {
    let kernel = jit::load(stream.device(), &units::points(problem.group), "msm_prepare")?;
    let (is_plain, copies) = (u32::from(bases.form == Form::Plain), copies as u32);
    let arguments =
        (bases.points, bases.len, is_plain, copies, problem.bits().div_ceil(copies), table);
    // SAFETY: each of `len` threads reads its base and writes its copies.
    unsafe { stream.launch(&kernel, grid(bases.len), arguments) }
}

/// `base` is in Montgomery form, and `output` has a point for each scalar.
pub(in crate::msm) fn multiples(
    problem: &Problem,
    stream: &Stream,
    base: &[u64],
    scalars: View<'_, Scalar>,
    output: ViewMut<'_, u64>,
) -> Result<()> {
    let kernel = jit::load(stream.device(), &units::points(problem.group), "msm_multiples")?;
    let (len, is_plain) = (scalars.len(), u32::from(problem.point_form == Form::Plain));
    let arguments = (constant(base), scalars, len, Value(Order::of(problem)), is_plain, output);
    // SAFETY: each of `len` threads reads its scalar and writes its point.
    unsafe { stream.launch(&kernel, grid(len), arguments) }
}

/// `verdict` is one word.
pub(in crate::msm) fn check(
    problem: &Problem,
    stream: &Stream,
    bases: Bases<'_>,
    checks_subgroup: bool,
    verdict: ViewMut<'_, u64>,
) -> Result<()> {
    let kernel = jit::load(stream.device(), &units::points(problem.group), "msm_check")?;
    let (is_plain, order) = (u32::from(bases.form == Form::Plain), Value(Order::of(problem)));
    let (b, checks_subgroup) = (constant(problem.group.b), u32::from(checks_subgroup));
    let arguments = (bases.points, bases.len, is_plain, b, checks_subgroup, order, verdict);
    // SAFETY: each of `len` threads reads its base, and may lower the verdict.
    unsafe { stream.launch(&kernel, grid(bases.len), arguments) }
}
