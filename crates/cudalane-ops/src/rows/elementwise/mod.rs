//! Conversion, arithmetic and activations of single elements.

mod backward;
mod binary;
mod convert;
mod cpu;
mod function;
mod plan;
mod problem;
mod unary;

use cudalane::{Result, Stream, View, ViewMut};

pub use self::binary::Binary;
pub use self::convert::Convert;
pub use self::function::Function;
pub(crate) use self::plan::{conversion_units, units};
use self::problem::{Formula, Layout};
pub use self::unary::Unary;
use super::host;
use super::shape::Checks;
use crate::Float;

/// Without `a`, it works in place.
fn queue<T: Float>(
    stream: &Stream,
    (layout, formula): (&Layout, Formula),
    [a, b]: [Option<View<T>>; 2],
    out: ViewMut<T>,
) -> Result<()> {
    let checks = Checks(if b.is_some() { "binary" } else { "unary" });
    let problem = layout.check(checks, [a, b].map(|view| view.map(|it| it.len())), out.len())?;
    if problem.shape.is_empty() {
        return Ok(());
    }
    if host::takes::<T>(stream, out.len()) {
        return stream.compute(checks.0, (a, b, out), move |(a, b, out)| {
            cpu::run(&problem, &formula, a, b, out);
            Ok(())
        });
    }
    plan::run(stream, &problem, &formula, [a, b], out)
}
