//! The one form that all the elementwise operations take, and its checks.

use cudalane::Result;

use super::function::{Function, Operator};
use crate::rows::shape::{Checks, Shape};

/// out = function(scale · a + offset), combined with b if there is one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Formula {
    pub scale: f32,
    pub offset: f32,
    pub function: Option<Function>,
    pub operator: Operator,
}

impl Formula {
    /// Adding −0 changes nothing, not even the sign of a zero.
    pub const IDENTITY: Self =
        Self { scale: 1.0, offset: -0.0, function: None, operator: Operator::Add };
}

/// The matrices of a call, as the caller gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub shape: Shape,
    /// Of a and of the output.
    pub strides: [Option<usize>; 2],
    pub b_stride: Option<usize>,
}

/// The checked matrices of a call. Dense ones are a single row.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    pub shape: Shape,
    pub a_stride: usize,
    pub b_stride: usize,
    pub out_stride: usize,
}

impl Layout {
    pub fn dense(rows: usize, columns: usize) -> Self {
        Self { shape: Shape { rows, columns }, strides: [None; 2], b_stride: None }
    }

    /// Checks it against the buffers' lengths. Without `a`, the call is in place.
    pub fn check(&self, checks: Checks, [a, b]: [Option<usize>; 2], out: usize) -> Result<Problem> {
        let (shape, name) = (self.shape, if b.is_some() { "a" } else { "x" });
        let [a_stride, out_stride] =
            checks.input_and_output(name, shape, self.strides, (a, out))?;
        let b_stride =
            b.map_or(Ok(shape.columns), |b| checks.input("b", shape, self.b_stride, b))?;
        if [a_stride, b_stride, out_stride] == [shape.columns; 3] {
            let columns = shape.rows * shape.columns;
            let shape = Shape { rows: 1, columns };
            return Ok(Problem { shape, a_stride: 0, b_stride: 0, out_stride: columns });
        }
        Ok(Problem { shape, a_stride, b_stride, out_stride })
    }
}
