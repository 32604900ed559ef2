//! Checks arrays against their shapes.

use cudalane::{Error, ErrorKind, Result};

/// The rows and columns of an operation's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    pub fn is_empty(self) -> bool {
        self.rows == 0 || self.columns == 0
    }
}

/// The checks of the operation that it names.
#[derive(Clone, Copy)]
pub(super) struct Checks(pub &'static str);

impl Checks {
    pub fn require(self, holds: bool, message: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(Error::new(ErrorKind::InvalidInput, self.0, message())) }
    }

    pub fn at_most(self, name: &str, size: usize, limit: usize) -> Result<()> {
        self.require(size <= limit, || format!("{name} is {size}; the limit is {limit}"))
    }

    /// Checks that `len` elements give one to each row.
    pub fn each_row(self, name: &str, len: usize, rows: usize) -> Result<()> {
        self.require(len >= rows, || format!("there are {len} {name} for {rows} rows"))
    }

    /// Checks that `len` elements hold a matrix. Returns its row stride, which is that of a dense
    /// matrix if no step is ever taken.
    pub fn input(
        self,
        name: &str,
        Shape { rows, columns }: Shape,
        stride: Option<usize>,
        len: usize,
    ) -> Result<usize> {
        let stride = stride.filter(|_| rows > 1 && columns > 0).unwrap_or(columns);
        self.fits(name, [rows, columns], [stride, 1], len).map(|()| stride)
    }

    /// Like [`input`](Self::input), and the rows may not overlap.
    pub fn output(
        self,
        name: &str,
        shape: Shape,
        stride: Option<usize>,
        len: usize,
    ) -> Result<usize> {
        let stride = self.input(name, shape, stride, len)?;
        self.is_disjoint(name, [shape.rows, shape.columns], [stride, 1]).map(|()| stride)
    }

    /// Checks an input and the output, and returns their strides. An input that has no length is
    /// the output, in place.
    pub fn input_and_output(
        self,
        name: &str,
        shape: Shape,
        [of_input, of_output]: [Option<usize>; 2],
        (input_len, output_len): (Option<usize>, usize),
    ) -> Result<[usize; 2]> {
        if let (None, Some(input), Some(output)) = (input_len, of_input, of_output) {
            self.require(input == output, || {
                format!(
                    "in place, {name} is the output, but their strides are {input} and {output}"
                )
            })?;
        }
        let input = self.input(name, shape, of_input, input_len.unwrap_or(output_len))?;
        Ok([input, self.output("the output", shape, of_output, output_len)?])
    }

    pub fn fits<const N: usize>(
        self,
        name: &str,
        sizes: [usize; N],
        strides: [usize; N],
        len: usize,
    ) -> Result<()> {
        if sizes.contains(&0) {
            return Ok(());
        }
        let reach = |end: usize, axis: usize| {
            (sizes[axis] - 1).checked_mul(strides[axis]).and_then(|far| far.checked_add(end))
        };
        let layout = || format!("the shape {sizes:?} with strides {strides:?}");
        let needed = (0..N).try_fold(1, reach).ok_or_else(|| {
            let message = format!("{name}, of {}, does not fit in the address space", layout());
            Error::new(ErrorKind::Overflow, self.0, message)
        })?;
        self.require(needed <= len, || {
            format!("{name} has {len} elements, but {} needs {needed}", layout())
        })
    }

    /// Checks that the axes of an array that [`fits`](Self::fits) nest in some order.
    pub fn is_disjoint<const N: usize>(
        self,
        name: &str,
        sizes: [usize; N],
        strides: [usize; N],
    ) -> Result<()> {
        let reach = |axis: usize| (sizes[axis] - 1) * strides[axis];
        let clears_the_inner_axes = |axis: usize| {
            let inner = (0..N).filter(|&other| other != axis && strides[other] <= strides[axis]);
            sizes[axis] == 1 || inner.map(reach).sum::<usize>() < strides[axis]
        };
        self.require(sizes.contains(&0) || (0..N).all(clears_the_inner_axes), || {
            format!("the rows of {name} overlap, with the shape {sizes:?} and strides {strides:?}")
        })
    }
}
