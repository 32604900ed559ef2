//! The launches of `reduce.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Attribute, Grid, Result, Stream, Value, View, ViewMut};

use super::Problem;
use crate::Float;
use crate::float::ElementType;
use crate::jit::{self, Twin, Unit, twin};
use crate::rows::shape::Shape;
use crate::rows::team::{self, MOST_THREADS, Team, WARP};
use crate::rows::{sources, width};

/// What the kernel writes for each row.
#[derive(Clone, Copy)]
pub(super) enum Output {
    Value(ElementType),
    Index,
}

impl Output {
    const ENUMERATORS: [(&str, Self); 4] = [
        ("AS_F32", Self::Value(ElementType::F32)),
        ("AS_BF16", Self::Value(ElementType::Bf16)),
        ("AS_F16", Self::Value(ElementType::F16)),
        ("AS_INDEX", Self::Index),
    ];

    fn number(self) -> u32 {
        match self {
            Self::Value(element) => element as u32,
            Self::Index => 3,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    rows: usize,
    columns: usize,
    stride: usize,
    factor: f32,
    output: u32,
}

const TWINS: &[Twin] = &[twin!(Argument as Problem { rows, columns, stride, factor, output })];

/// The chunks that a thread loads at a time.
const BATCH: usize = 4;
/// The batches that a thread takes, where rows are plenty. They make up for the merging.
const RUN: usize = 8;
/// The threads of a team that has part of a row.
const PART: usize = 256;

fn unit(element: ElementType, adds: bool) -> Unit {
    let unit = team::unit(false, |family| {
        let unit = Unit::new(family, "rows-reduce", sources!["reduce.cu"]).element(element);
        unit.define("WIDTH", width::vector(element))
            .define("SUMMARY", if adds { "Sum" } else { "Largest" })
    });
    let unit = unit.twins(TWINS).expects("BATCH", BATCH);
    let enumerators = Output::ENUMERATORS.into_iter();
    enumerators.fold(unit, |unit, (name, output)| unit.expects(name, output.number() as usize))
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    ElementType::ALL.into_iter().flat_map(|element| [unit(element, true), unit(element, false)])
}

/// A row's team, and how many of them share the row.
fn teams(rows: usize, batches: usize, multiprocessors: usize) -> (Team, usize) {
    // The threads that a row needs for the GPU to be full.
    let filling = (multiprocessors * 2 * MOST_THREADS).div_ceil(rows);
    if batches <= MOST_THREADS || filling <= MOST_THREADS {
        let threads = filling.max(batches / RUN).max(WARP).min(batches);
        return (Team::in_block(threads.max(2)), 1);
    }
    (Team::in_block(PART), filling.min(batches).div_ceil(PART).min(MOST_THREADS))
}

pub(super) fn run<T: Float, U: Pod>(
    stream: &Stream,
    problem: &Problem,
    x: View<T>,
    out: ViewMut<U>,
    output: Output,
) -> Result<()> {
    let (device, Shape { rows, columns }) = (stream.device(), problem.shape);
    if rows == 0 {
        return Ok(());
    }
    let batches = columns.div_ceil(width::vector(T::ELEMENT_TYPE) * BATCH);
    let multiprocessors = device.attribute(Attribute::MULTIPROCESSOR_COUNT)? as usize;
    let (team, parts) = teams(rows, batches, multiprocessors);
    let (factor, output) = (problem.factor(), output.number());
    let argument = Value(Argument { rows, columns, stride: problem.stride, factor, output });
    let unit = unit(T::ELEMENT_TYPE, problem.adds());
    let (first, grid) = (jit::load(device, &unit, "reduce_rows")?, team.grid(rows, parts));
    if parts == 1 {
        // SAFETY: the rows lie within `x`, and `out` has an `output` for each.
        return unsafe { stream.launch(&first, grid, (x, None::<ViewMut<u64>>, out, argument)) };
    }
    let second = jit::load(device, &unit, "reduce_parts")?;
    let merging = Grid::new(rows, parts.next_multiple_of(WARP)).overlap_previous(true);
    // SAFETY: as above. The first launch writes every partial result, which only the second reads.
    unsafe {
        let mut partials = stream.uninit::<u64>(rows * parts)?;
        stream.launch(&first, grid, (x, &mut partials, None::<ViewMut<U>>, argument))?;
        stream.launch(&second, merging, (&partials, parts as u32, out, argument))
    }
}
