//! The launch of `norm.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Result, Stream, Value, View, ViewMut};

use super::{NormTerms, Problem};
use crate::Float;
use crate::jit::{self, Twin, Unit, twin};
use crate::plan::Target;
use crate::rows::held_row::Variant;
use crate::rows::{sources, width};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    rows: usize,
    chunks: usize,
    x_stride: usize,
    out_stride: usize,
    epsilon: f32,
    is_centred: u32,
}

const TWINS: &[Twin] =
    &[twin!(Argument as Problem { rows, chunks, x_stride, out_stride, epsilon, is_centred })];

fn unit(variant: Variant) -> Unit {
    variant.unit(|family| Unit::new(family, "rows-norm", sources!["norm.cu"]).twins(TWINS))
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    Variant::all().map(unit)
}

pub(super) fn run<T: Float>(
    stream: &Stream,
    problem: &Problem,
    target: &Target,
    x: View<T>,
    NormTerms { weight, bias, residual }: NormTerms<T>,
    out: ViewMut<T>,
) -> Result<()> {
    let Problem { shape, x_stride, out_stride, epsilon, is_centred } = *problem;
    let sizes = [shape.columns, x_stride, out_stride];
    let views = [Some(x), weight, bias, residual.as_ref().map(ViewMut::view), Some(out.view())];
    let addresses = views.map(|view| view.map_or(0, |view| view.address()));
    let width = width::or_one::<T>(width::vector(T::ELEMENT_TYPE), &sizes, &addresses);
    let (variant, grid) = Variant::choose(shape, width, target);
    let kernel = jit::load(stream.device(), &unit(variant), "norm_rows")?;
    let [chunks, x_stride, out_stride] = sizes.map(|size| size / width);
    let is_centred = is_centred.into();
    let argument = Argument { rows: shape.rows, chunks, x_stride, out_stride, epsilon, is_centred };
    // SAFETY: the problem stays within its buffers, whose rows are whole aligned chunks.
    unsafe { stream.launch(&kernel, grid, (x, weight, bias, residual, out, Value(argument))) }
}
