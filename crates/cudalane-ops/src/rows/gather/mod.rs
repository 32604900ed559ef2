//! Look-up of rows by index.

mod cpu;
mod plan;

use cudalane::{Result, Stream, View, ViewMut};

pub(crate) use self::plan::units;
use super::host;
use super::shape::{Checks, Shape};
use crate::Float;

const CHECKS: Checks = Checks("gather");

/// Copies rows of a table: `out[row] = table[indices[row]]`.
///
/// The table has as many rows as its buffer holds whole. An index past them gives a row of zeros.
///
/// ```
/// let stream = cudalane::Device::auto()?.stream()?;
/// let (table, indices) = (stream.upload(&[1.0f32, 2.0, 3.0, 4.0])?, stream.upload(&[1, 9, 0])?);
/// let mut out = stream.zeros(6)?;
/// cudalane_ops::Gather::new(3, 2).run(&stream, &table, &indices, &mut out)?;
/// assert_eq!(stream.download(&out)?, [3.0, 4.0, 0.0, 0.0, 1.0, 2.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "embedding", alias = "index_select", alias = "take")]
pub struct Gather {
    shape: Shape,
    strides: [Option<usize>; 2],
}

/// A checked call that is not empty.
#[derive(Clone, Copy)]
struct Problem {
    shape: Shape,
    table_rows: usize,
    table_stride: usize,
    out_stride: usize,
}

impl Gather {
    /// Gathers `rows` rows, from a table whose rows have `columns` elements.
    pub fn new(rows: usize, columns: usize) -> Self {
        Self { shape: Shape { rows, columns }, strides: [None; 2] }
    }

    /// Sets the distances, in elements, from one row to the next. By default rows are adjacent.
    pub fn row_strides(self, table: usize, out: usize) -> Self {
        Self { strides: [Some(table), Some(out)], ..self }
    }

    /// Queues the copy. There is one of `indices` for each row of `out`.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if `indices` or `out` is too short, the
    /// rows of `out` overlap, or the table's stride is zero.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if `out` does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        table: impl Into<View<'a, T>>,
        indices: impl Into<View<'a, u32>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (table, indices, out) = (table.into(), indices.into(), out.into());
        let Self { shape, strides: [table_stride, out_stride] } = *self;
        CHECKS.each_row("indices", indices.len(), shape.rows)?;
        let out_stride = CHECKS.output("the output", shape, out_stride, out.len())?;
        if shape.is_empty() {
            return Ok(());
        }
        let table_stride = table_stride.unwrap_or(shape.columns);
        CHECKS.require(table_stride > 0, || "the table's row stride is zero".into())?;
        let last_start = table.len().checked_sub(shape.columns);
        let table_rows = last_start.map_or(0, |start| start / table_stride + 1);
        let problem = Problem { shape, table_rows, table_stride, out_stride };
        if host::takes::<T>(stream, out.len()) {
            return stream.compute(
                CHECKS.0,
                (table, indices, out),
                move |(table, indices, out)| {
                    cpu::run(&problem, table, indices, out);
                    Ok(())
                },
            );
        }
        plan::run(stream, &problem, table, indices, out)
    }
}
