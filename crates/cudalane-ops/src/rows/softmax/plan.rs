//! The launch of `softmax.cu`.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use cudalane::{Result, Stream, Value, View, ViewMut};

use super::{Problem, backward};
use crate::Float;
use crate::jit::{self, Twin, Unit, twin};
use crate::plan::Target;
use crate::rows::held_row::{self, Variant};
use crate::rows::shape::Shape;
use crate::rows::{sources, width};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    rows: usize,
    columns: usize,
    x_stride: usize,
    out_stride: usize,
    scale: f32,
    rate: f32,
}

const TWINS: &[Twin] =
    &[twin!(Argument as Problem { rows, columns, x_stride, out_stride, scale, rate })];

fn unit(variant: Variant) -> Unit {
    variant.unit(|family| Unit::new(family, "rows-softmax", sources!["softmax.cu"]).twins(TWINS))
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    Variant::all().map(unit).chain(width::variants(width::vector).map(backward::unit))
}

pub(super) fn run<T: Float>(
    stream: &Stream,
    problem: &Problem,
    target: &Target,
    x: Option<View<T>>,
    out: ViewMut<T>,
) -> Result<()> {
    let Problem { shape, x_stride, out_stride, scale, is_log } = *problem;
    let (from, to) = (x.unwrap_or(out.view()).address(), out.address());
    let sizes = [shape.columns, x_stride, out_stride];
    let aligned = width::or_one::<T>(width::vector(T::ELEMENT_TYPE), &sizes, &[from, to]);
    let cut = held_row::cut_width::<T>(shape, [x_stride, out_stride], from, [to]);
    let (variant, grid) = Variant::choose(shape, aligned.max(cut), target);
    let kernel = jit::load(stream.device(), &unit(variant), "softmax_rows")?;
    let (Shape { rows, columns }, rate) = (shape, (scale * LOG2_E).min(f32::MAX));
    let argument = Argument { rows, columns, x_stride, out_stride, scale, rate };
    // SAFETY: the problem stays within its buffers, whose rows are cut into chunks alike.
    unsafe { stream.launch(&kernel, grid, (x, out, Value(argument), is_log)) }
}
