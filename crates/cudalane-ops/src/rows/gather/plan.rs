//! The launch of `gather.cu`.

use cudalane::{Result, Stream, Value, View, ViewMut};

use super::Problem;
use crate::Float;
use crate::jit::{self, Family, Twin, Unit};
use crate::rows::team::Tiling;
use crate::rows::{sources, width};

const TWINS: &[Twin] = &[Tiling::TWIN];

/// The words that a thread copies, if each has so many `bytes`.
fn batch(bytes: usize) -> usize {
    if bytes == 16 { 2 } else { 8 }
}

fn unit(bytes: usize) -> Unit {
    let word = match bytes {
        2 => "short",
        4 => "u32",
        _ => "uint4",
    };
    let unit = Unit::new(Family::Portable, "rows-gather", sources!["gather.cu"]).twins(TWINS);
    unit.define("WORD", word).define("BATCH", batch(bytes)).expects("sizeof(WORD)", bytes)
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    [2, 4, 16].into_iter().map(unit)
}

pub(super) fn run<T: Float>(
    stream: &Stream,
    problem: &Problem,
    table: View<T>,
    indices: View<u32>,
    out: ViewMut<T>,
) -> Result<()> {
    let Problem { shape, table_rows, table_stride, out_stride } = *problem;
    let sizes = [shape.columns, table_stride, out_stride];
    let addresses = [table.address(), out.address()];
    let width = width::or_one::<T>(width::vector(T::ELEMENT_TYPE), &sizes, &addresses);
    let bytes = width * size_of::<T>();
    let kernel = jit::load(stream.device(), &unit(bytes), "gather_rows")?;
    let [words, table_stride, out_stride] = sizes.map(|size| size / width);
    let (tiling, grid) = Tiling::new(shape.rows, words, batch(bytes));
    let arguments = (table, indices, out, Value(tiling), table_rows, table_stride, out_stride);
    // SAFETY: rows are whole aligned words, and the kernel reads only those below `table_rows`.
    unsafe { stream.launch(&kernel, grid, arguments) }
}
