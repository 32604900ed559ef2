//! A borrowed matrix in device memory.

use cudalane::{Result, View};

use super::invalid;

/// Where a matrix's elements lie. Element (i, j) is at i·`row_stride` + j·`column_stride`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

/// A matrix of field elements in Montgomery form, whose rows a tree hashes.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    pub(super) data: View<'a, u32>,
    pub(super) layout: Layout,
}

impl<'a> Matrix<'a> {
    /// A matrix whose rows follow each other.
    ///
    /// # Errors
    /// If `data` does not have `rows` × `columns` elements.
    pub fn row_major(data: impl Into<View<'a, u32>>, rows: usize, columns: usize) -> Result<Self> {
        Self::strided(exactly(data.into(), rows, columns)?, rows, columns, columns, 1)
    }

    /// A matrix whose columns follow each other.
    ///
    /// # Errors
    /// If `data` does not have `rows` × `columns` elements.
    pub fn column_major(
        data: impl Into<View<'a, u32>>,
        rows: usize,
        columns: usize,
    ) -> Result<Self> {
        Self::strided(exactly(data.into(), rows, columns)?, rows, columns, 1, rows)
    }

    /// A matrix whose element (i, j) is at i·`row_stride` + j·`column_stride`.
    ///
    /// # Errors
    /// If an element lies past the end of `data`, or a row has more elements than `data`.
    pub fn strided(
        data: impl Into<View<'a, u32>>,
        rows: usize,
        columns: usize,
        row_stride: usize,
        column_stride: usize,
    ) -> Result<Self> {
        let data = data.into();
        if rows > 0 && columns > 0 {
            if columns > data.len() {
                let len = data.len();
                return Err(invalid(format!("a row of {columns} reaches past its {len} elements")));
            }
            let reach = |count: usize, stride: usize| (count - 1).saturating_mul(stride);
            if reach(rows, row_stride).saturating_add(reach(columns, column_stride)) >= data.len() {
                return Err(invalid(format!(
                    "a {rows} × {columns} matrix with strides of {row_stride} and {column_stride} \
                     reaches past its {} elements",
                    data.len()
                )));
            }
        }
        Ok(Self { data, layout: Layout { rows, columns, row_stride, column_stride } })
    }

    /// Its height.
    pub fn rows(&self) -> usize {
        self.layout.rows
    }

    /// Its width.
    pub fn columns(&self) -> usize {
        self.layout.columns
    }
}

fn exactly(data: View<'_, u32>, rows: usize, columns: usize) -> Result<View<'_, u32>> {
    if rows.checked_mul(columns) != Some(data.len()) {
        return Err(invalid(format!(
            "{} elements are not a {rows} × {columns} matrix",
            data.len()
        )));
    }
    Ok(data)
}

/// The memory of each matrix, as operands.
pub(super) fn views<'a>(matrices: &[Matrix<'a>]) -> Vec<View<'a, u32>> {
    matrices.iter().map(|matrix| matrix.data).collect()
}

pub(super) fn layouts(matrices: &[Matrix<'_>]) -> Vec<Layout> {
    matrices.iter().map(|matrix| matrix.layout).collect()
}
