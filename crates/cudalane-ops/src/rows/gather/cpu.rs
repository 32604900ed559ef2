//! Gather on the CPU.

use super::Problem;
use crate::Float;
use crate::rows::host;

pub(super) fn run<T: Float>(problem: &Problem, table: &[T], indices: &[u32], out: &mut [T]) {
    let Problem { shape, table_rows, table_stride, out_stride } = *problem;
    host::for_each(host::rows_mut(out, shape, out_stride), shape.columns, |_, row, out| {
        match indices[row] as usize {
            index if index < table_rows => {
                out.copy_from_slice(&table[index * table_stride..][..shape.columns]);
            }
            _ => out.fill(T::zeroed()),
        }
    });
}
