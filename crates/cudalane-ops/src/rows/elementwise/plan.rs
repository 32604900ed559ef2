//! The launches of `elementwise.cu` and `convert.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Result, Stream, Value, View, ViewMut};

use super::backward;
use super::function::{Function, Operator};
use super::problem::{Formula, Problem};
use crate::Float;
use crate::float::ElementType;
use crate::jit::{self, Family, Twin, Unit, twin};
use crate::rows::shape::Shape;
use crate::rows::team::Tiling;
use crate::rows::{sources, width};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    columns: usize,
    a_stride: usize,
    b_stride: usize,
    out_stride: usize,
    scale: f32,
    offset: f32,
    function: u32,
    combination: u32,
}

#[rustfmt::skip]
const TWINS: &[Twin] = &[
    Tiling::TWIN,
    twin!(Argument as Problem {
        columns, a_stride, b_stride, out_stride, scale, offset, function, combination,
    }),
];

/// Rows that are not aligned are still read in vectors from this many of them.
const FEWEST_LOOSE_VECTORS: usize = 16;

/// The chunks of each thread.
pub(super) fn batch(width: usize) -> usize {
    if width == 1 { 8 } else { 2 }
}

fn unit(element: ElementType, width: usize, is_loose: bool) -> Unit {
    let unit =
        Unit::new(Family::Portable, "rows-elementwise", sources!["elementwise.cu", "function.cuh"]);
    let unit = unit.element(element).define("WIDTH", width).define("BATCH", batch(width));
    let unit = unit.define("LOOSE", u8::from(is_loose));
    let unit = expecting_functions(unit.twins(TWINS));
    Operator::ENUMERATORS.into_iter().fold(unit, |unit, (name, it)| unit.expects(name, it as usize))
}

/// Holds a unit's `function.cuh` to [`Function`].
pub(super) fn expecting_functions(unit: Unit) -> Unit {
    let expect = |unit: Unit, (name, it)| unit.expects(name, Function::number(it) as usize);
    Function::ENUMERATORS.into_iter().fold(unit, expect)
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    let loose = ElementType::ALL.map(|element| unit(element, width::vector(element), true));
    let whole = width::variants(width::vector).map(|(element, width)| unit(element, width, false));
    whole.chain(loose).chain(width::variants(width::vector).map(backward::unit))
}

/// The elements that fill 16 bytes in the wider of two types.
fn conversion_width(from: ElementType, to: ElementType) -> usize {
    width::vector(from).min(width::vector(to))
}

fn conversion_unit(from: ElementType, to: ElementType, width: usize) -> Unit {
    let unit =
        Unit::new(Family::Portable, "rows-convert", sources!["convert.cu"]).twins(&TWINS[..1]);
    let unit = unit.element(from).define("TARGET", to.name());
    unit.define("WIDTH", width).define("BATCH", 2 * batch(width))
}

pub(crate) fn conversion_units() -> impl Iterator<Item = Unit> {
    ElementType::ALL.into_iter().flat_map(|to| {
        let variants = width::variants(move |from| conversion_width(from, to));
        let others = variants.filter(move |&(from, _)| from != to);
        others.map(move |(from, width)| conversion_unit(from, to, width))
    })
}

/// Launches on the whole chunks of `width` that begin a single row, and then on the rest. So a long
/// array of any length is read in vectors.
fn in_parts(
    problem: &Problem,
    width: usize,
    mut launch: impl FnMut(usize, Problem) -> Result<()>,
) -> Result<()> {
    /// The shortest row that repays a second launch.
    const SHORTEST: usize = 1 << 20;
    let Shape { rows, columns } = problem.shape;
    let whole = columns - columns % width;
    if rows > 1 || columns < SHORTEST || whole == columns {
        return launch(0, *problem);
    }
    [(0, whole), (whole, columns - whole)].into_iter().try_for_each(|(start, columns)| {
        let shape = Shape { rows, columns };
        launch(start, Problem { shape, a_stride: 0, b_stride: 0, out_stride: 0 })
    })
}

/// Without `a`, it works in place.
pub(super) fn run<T: Float>(
    stream: &Stream,
    problem: &Problem,
    formula: &Formula,
    inputs: [Option<View<T>>; 2],
    mut out: ViewMut<T>,
) -> Result<()> {
    let vector = width::vector(T::ELEMENT_TYPE);
    in_parts(problem, vector, |start, Problem { shape, a_stride, b_stride, out_stride }| {
        let [a, b] = inputs.map(|input| input.map(|input| input.slice(start..)).transpose());
        let (a, b, out) = (a?, b?, out.slice_mut(start..)?);
        let sizes = [shape.columns, a_stride, b_stride, out_stride];
        let addresses = [a, b, Some(out.view())].map(|view| view.map_or(0, |it| it.address()));
        let (Shape { rows, columns }, aligned) =
            (shape, width::or_one::<T>(vector, &sizes, &addresses));
        let is_loose = aligned == 1 && columns >= FEWEST_LOOSE_VECTORS * vector;
        // A loose row may start at the last element of a chunk.
        let (width, lead) = if is_loose { (vector, vector - 1) } else { (aligned, 0) };
        let kernel =
            jit::load(stream.device(), &unit(T::ELEMENT_TYPE, width, is_loose), "elementwise")?;
        let (tiling, grid) = Tiling::new(rows, (lead + columns).div_ceil(width), batch(width));
        let Formula { scale, offset, function, operator } = *formula;
        let (function, combination) = (Function::number(function), operator as u32);
        let argument = Argument {
            columns,
            a_stride,
            b_stride,
            out_stride,
            scale,
            offset,
            function,
            combination,
        };
        // SAFETY: the problem stays within its buffers, whose rows are whole aligned chunks unless
        // the kernel is the one for loose rows.
        unsafe { stream.launch(&kernel, grid, (a, b, out, Value(tiling), Value(argument))) }
    })
}

/// The two types differ.
pub(super) fn convert<T: Float, U: Float>(
    stream: &Stream,
    problem: &Problem,
    x: View<T>,
    mut out: ViewMut<U>,
) -> Result<()> {
    let vector = conversion_width(T::ELEMENT_TYPE, U::ELEMENT_TYPE);
    in_parts(problem, vector, |start, Problem { shape, a_stride, out_stride, .. }| {
        let (x, out) = (x.slice(start..)?, out.slice_mut(start..)?);
        let width = width::or_one::<T>(vector, &[shape.columns, a_stride], &[x.address()])
            .min(width::or_one::<U>(vector, &[out_stride], &[out.address()]));
        let unit = conversion_unit(T::ELEMENT_TYPE, U::ELEMENT_TYPE, width);
        let kernel = jit::load(stream.device(), &unit, "convert")?;
        let (tiling, grid) = Tiling::new(shape.rows, shape.columns / width, 2 * batch(width));
        let arguments = (x, out, Value(tiling), a_stride / width, out_stride / width);
        // SAFETY: the problem stays within its buffers, whose rows are whole aligned chunks.
        unsafe { stream.launch(&kernel, grid, arguments) }
    })
}
