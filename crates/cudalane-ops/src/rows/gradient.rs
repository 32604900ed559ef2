//! What the backward passes share. Each gradient is laid out as its array is.

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result};

use super::shape::{Checks, Shape};
use super::team::Team;
use super::width;
use crate::Float;
use crate::float::ElementType;
use crate::jit::{Twin, Unit, twin};

/// The chunks of a row that a thread takes, unless its team would then be too large.
const CHUNKS: usize = 4;

/// Checked matrices. The kernels' `chunks` and strides count the elements of one access.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Layout {
    pub rows: usize,
    pub chunks: usize,
    pub x_stride: usize,
    pub out_stride: usize,
}

impl Layout {
    /// Checks the lengths of the gradients of x, if that is wanted, and of the output. The result is in
    /// elements.
    pub fn check(
        checks: Checks,
        shape: Shape,
        [x_stride, out_stride]: [Option<usize>; 2],
        (d_x, d_out): (Option<usize>, usize),
    ) -> Result<Self> {
        let x_stride = match d_x {
            Some(len) => checks.output("the gradient of x", shape, x_stride, len)?,
            None => checks.input("x", shape, x_stride, usize::MAX)?,
        };
        let out_stride = checks.input("the gradient of the output", shape, out_stride, d_out)?;
        Ok(Self { rows: shape.rows, chunks: shape.columns, x_stride, out_stride })
    }

    pub fn shape(self) -> Shape {
        Shape { rows: self.rows, columns: self.chunks }
    }

    /// Row `row` of x or its gradient.
    pub fn of_x<T>(self, matrix: &[T], row: usize) -> &[T] {
        &matrix[row * self.x_stride..][..self.chunks]
    }

    /// Row `row` of the output or its gradient.
    pub fn of_out<T>(self, matrix: &[T], row: usize) -> &[T] {
        &matrix[row * self.out_stride..][..self.chunks]
    }

    /// The widest access that suits arrays at `addresses`, and the layout in chunks of that.
    pub fn in_chunks<T: Float>(self, addresses: &[u64]) -> (usize, Self) {
        let sizes = [self.chunks, self.x_stride, self.out_stride];
        let width = width::or_one::<T>(width::vector(T::ELEMENT_TYPE), &sizes, addresses);
        let [chunks, x_stride, out_stride] = sizes.map(|size| size / width);
        (width, Self { rows: self.rows, chunks, x_stride, out_stride })
    }

    /// A grid with a team for each row.
    pub fn teams(self) -> Grid {
        Team::in_block(self.chunks.div_ceil(CHUNKS)).grid(self.rows, 1)
    }
}

/// The variant of `unit` for one type and width.
pub(super) fn variant(unit: Unit, (element, width): (ElementType, usize)) -> Unit {
    const TWINS: &[Twin] = &[twin!(Layout { rows, chunks, x_stride, out_stride })];
    unit.twins(TWINS).element(element).define("WIDTH", width)
}
