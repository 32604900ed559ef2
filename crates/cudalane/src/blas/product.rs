//! The shape of a matrix product, and its checks.

use crate::{Error, ErrorKind, Result};

/// The shape of C = α·op(A)·op(B) + β·C for row-major matrices, where op(A) is m × k, op(B) is
/// k × n and C is m × n.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Product {
    pub(super) m: usize,
    pub(super) n: usize,
    pub(super) k: usize,
    pub(super) batches: usize,
    pub(super) transposed: [bool; 2],
    leading_dimensions: Option<[usize; 3]>,
    batch_strides: Option<[usize; 3]>,
}

/// Where the elements of op(A), op(B) or C lie. Strides are in elements.
///
/// A stride that is never taken is reset, so no arithmetic on those that remain can overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// Rows, after any transpose.
    pub rows: usize,
    /// Columns, after any transpose.
    pub columns: usize,
    /// Matrices in the batch.
    pub batches: usize,
    /// From one row to the next.
    pub row_stride: usize,
    /// From one column to the next.
    pub column_stride: usize,
    /// From one matrix to the next.
    pub batch_stride: usize,
}

impl Product {
    /// One product of dense matrices.
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        let (leading_dimensions, batch_strides) = (None, None);
        Self { m, n, k, batches: 1, transposed: [false; 2], leading_dimensions, batch_strides }
    }

    /// Whether A is stored as k × m.
    pub fn transpose_a(mut self, transpose: bool) -> Self {
        self.transposed[0] = transpose;
        self
    }

    /// Whether B is stored as n × k.
    pub fn transpose_b(mut self, transpose: bool) -> Self {
        self.transposed[1] = transpose;
        self
    }

    /// The elements from one stored row of each matrix to the next. By default, a row's length.
    pub fn leading_dimensions(mut self, a: usize, b: usize, c: usize) -> Self {
        self.leading_dimensions = Some([a, b, c]);
        self
    }

    /// The number of independent products of this shape.
    pub fn batches(mut self, count: usize) -> Self {
        self.batches = count;
        self
    }

    /// The elements from one batch's matrix to the next. By default, its stored rows times its
    /// leading dimension.
    ///
    /// A stride of 0 shares one A or B. The matrices of C lie one after another, or side by side
    /// within the leading dimension.
    pub fn batch_strides(mut self, a: usize, b: usize, c: usize) -> Self {
        self.batch_strides = Some([a, b, c]);
        self
    }

    /// The layouts of op(A), op(B) and C in buffers of these `lengths`.
    ///
    /// It is an error unless every element lies within its buffer and those of C are distinct.
    pub fn layouts(&self, lengths: [usize; 3]) -> Result<[Layout; 3]> {
        let Self { m, n, k, batches, transposed: [flip_a, flip_b], .. } = *self;
        let stored = |which: usize, rows, columns, flip: bool| {
            let (rows, columns): (usize, usize) =
                if flip { (columns, rows) } else { (rows, columns) };
            let leading = self.leading_dimensions.map_or(columns, |all| all[which]);
            let stride = self.batch_strides.map_or(rows.saturating_mul(leading), |all| all[which]);
            Stored { name: ["A", "B", "C"][which], rows, columns, leading, batches, stride }
                .checked(lengths[which])
        };
        let (a, b, c) =
            (stored(0, m, k, flip_a)?, stored(1, k, n, flip_b)?, stored(2, m, n, false)?);
        c.check_disjoint()?;
        Ok([a.layout(flip_a), b.layout(flip_b), c.layout(false)])
    }
}

/// A batch of row-major matrices as they lie in memory.
struct Stored {
    name: &'static str,
    rows: usize,
    columns: usize,
    leading: usize,
    batches: usize,
    stride: usize,
}

impl Stored {
    fn is_empty(&self) -> bool {
        [self.rows, self.columns, self.batches].contains(&0)
    }

    fn checked(mut self, length: usize) -> Result<Self> {
        if self.leading < self.columns {
            return Err(self.error(ErrorKind::InvalidInput, "has rows that overlap"));
        }
        let needed = self
            .extent(self.batches)
            .ok_or_else(|| self.error(ErrorKind::Overflow, "does not fit in the address space"))?;
        if needed > length {
            let cause = format!("needs {needed} elements, and its buffer holds {length}");
            return Err(self.error(ErrorKind::InvalidInput, &cause));
        }
        if self.is_empty() {
            (self.leading, self.stride) = (0, 0);
        }
        if self.rows == 1 {
            self.leading = self.columns;
        }
        if self.batches == 1 {
            self.stride = 0;
        }
        Ok(self)
    }

    /// The distance from the first element to the end of the first `batches`.
    fn extent(&self, batches: usize) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        let last_row = (self.rows - 1).checked_mul(self.leading)?;
        (batches - 1).checked_mul(self.stride)?.checked_add(last_row)?.checked_add(self.columns)
    }

    fn check_disjoint(&self) -> Result<()> {
        if self.is_empty() || self.batches == 1 {
            return Ok(());
        }
        let one_after_another = Some(self.stride) >= self.extent(1);
        let side_by_side = self.stride >= self.columns
            && (self.batches - 1) * self.stride + self.columns <= self.leading;
        if one_after_another || side_by_side {
            return Ok(());
        }
        let cause = "has batches that overlap: they must lie one after another or side by side";
        Err(self.error(ErrorKind::InvalidInput, cause))
    }

    fn layout(&self, flip: bool) -> Layout {
        let (down, across) = ((self.rows, self.leading), (self.columns, 1));
        let ((rows, row_stride), (columns, column_stride)) =
            if flip { (across, down) } else { (down, across) };
        let (batches, batch_stride) = (self.batches, self.stride);
        Layout { rows, columns, batches, row_stride, column_stride, batch_stride }
    }

    #[cold]
    fn error(&self, kind: ErrorKind, cause: &str) -> Error {
        let Self { name, rows, columns, leading, batches, stride } = self;
        let mut layout = format!("{rows} × {columns}, leading dimension {leading}");
        if *batches != 1 {
            layout += &format!(", {batches} batches with stride {stride}");
        }
        Error::new(kind, "gemm", format!("{name} ({layout}) {cause}"))
    }
}
