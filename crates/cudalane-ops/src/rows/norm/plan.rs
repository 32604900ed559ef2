//! The launch of `norm.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Buffer, Result, Stream, Value, View, ViewMut};

use super::{NormTerms, Problem, backward};
use crate::jit::{self, Twin, Unit, twin};
use crate::plan::Target;
use crate::rows::held_row::{self, Variant};
use crate::rows::shape::Shape;
use crate::rows::{sources, width};
use crate::{Float, Unary};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    rows: usize,
    columns: usize,
    x_stride: usize,
    out_stride: usize,
    copy_stride: usize,
    epsilon: f32,
    is_centred: u32,
}

const TWINS: &[Twin] = &[
    twin!(Argument as Problem { rows, columns, x_stride, out_stride, copy_stride, epsilon, is_centred }),
];

/// Unaligned rows repay a copy of the weights for each way that they can lie, if they are this many, and
/// too long for the weights to stay in the L1 cache.
const FEWEST_ROWS: usize = 256;
const FEWEST_COLUMNS: usize = 1 << 13;
const FEWEST_ELEMENTS: usize = 1 << 25;

fn unit((variant, is_loose): (Variant, bool)) -> Unit {
    let unit = |family| Unit::new(family, "rows-norm", sources!["norm.cu"]).twins(TWINS);
    variant.unit(unit).define("LOOSE", u8::from(is_loose))
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    let loose = Variant::all().filter(|variant| variant.has_vectors()).map(|it| (it, true));
    let forward = Variant::all().map(|variant| (variant, false)).chain(loose).map(unit);
    forward.chain(width::variants(width::vector).map(backward::unit))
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
    let aligned = width::or_one::<T>(width::vector(T::ELEMENT_TYPE), &sizes, &addresses);
    let written = [residual.as_ref().unwrap_or(&out).address(), out.address()];
    let cut = held_row::cut_width::<T>(shape, [x_stride, out_stride], x.address(), written);
    let (variant, grid) = Variant::choose(shape, aligned.max(cut), target);
    let kernel = jit::load(stream.device(), &unit((variant, cut > aligned)), "norm_rows")?;
    let (Shape { rows, columns }, is_centred) = (shape, is_centred.into());
    let has_copies = cut > aligned
        && rows >= FEWEST_ROWS
        && columns >= FEWEST_COLUMNS
        && rows * columns >= FEWEST_ELEMENTS;
    let copy_stride = if has_copies { (columns + 1).next_multiple_of(cut) - 1 } else { 0 };
    let copies_of = |term: Option<View<T>>| -> Result<Option<Buffer<T>>> {
        let Some(term) = term.filter(|_| has_copies) else { return Ok(None) };
        // SAFETY: the kernel reads only the rows that are written here.
        let mut copies = unsafe { stream.uninit(cut * copy_stride)? };
        Unary::new(cut, columns).row_strides(0, copy_stride).run(stream, term, &mut copies)?;
        Ok(Some(copies))
    };
    let copies = [copies_of(weight)?, copies_of(bias)?];
    let [weight, bias] = [(&copies[0], weight), (&copies[1], bias)]
        .map(|(copies, term)| copies.as_ref().map(Buffer::view).or(term));
    let argument =
        Argument { rows, columns, x_stride, out_stride, copy_stride, epsilon, is_centred };
    // SAFETY: the problem stays within its buffers, whose rows are cut into chunks alike.
    unsafe { stream.launch(&kernel, grid, (x, weight, bias, residual, out, Value(argument))) }
}
