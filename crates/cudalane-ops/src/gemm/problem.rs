//! A checked product, as `problem.cuh` describes it to the kernels.

use bytemuck::{Pod, Zeroable};
use cudalane::blas::Layout;

use crate::Activation;
use crate::jit::{Twin, twin};

// The kernels read these sizes as 64-bit integers.
const _: () = assert!(size_of::<usize>() == size_of::<u64>());

/// op(A), or the transpose of op(B), so that the rows of both run along k.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Operand {
    pub rows: usize,
    pub row_stride: usize,
    pub k_stride: usize,
    pub batch_stride: usize,
}

impl Operand {
    pub(super) const TWIN: Twin = twin!(Operand { rows, row_stride, k_stride, batch_stride });

    pub fn is_k_major(&self) -> bool {
        self.k_stride == 1
    }

    /// Whether the strides allow loads of four elements.
    pub fn is_aligned(&self) -> bool {
        self.row_stride.max(self.k_stride).is_multiple_of(4)
    }

    /// The elements from the start of the first of `batches` to the end of the last.
    pub fn extent(&self, k: usize, batches: usize) -> usize {
        let axes = [(self.rows, self.row_stride), (k, self.k_stride), (batches, self.batch_stride)];
        let reach = |(count, stride): (usize, usize)| Some(count.checked_sub(1)? * stride);
        axes.into_iter().map(reach).sum::<Option<usize>>().map_or(0, |last| last + 1)
    }
}

/// Every element that this addresses lies within its buffer, and those of C are distinct.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    pub a: Operand,
    pub b: Operand,
    pub k: usize,
    pub batches: usize,
    pub c_row_stride: usize,
    pub c_batch_stride: usize,
    pub alpha: f32,
    pub beta: f32,
    pub activation: u32,
    /// Whether this is the transpose of the caller's product, from [`Problem::oriented`].
    pub swapped: u32,
    /// Whether B has twice `b.rows` rows: the gate's, and then the value's.
    pub gated: u32,
    /// Otherwise C has the type of the inputs.
    pub c_is_f32: u32,
}

impl Problem {
    #[rustfmt::skip]
    pub(super) const TWIN: Twin = twin!(Problem {
        a, b, k, batches, c_row_stride, c_batch_stride, alpha, beta, activation, swapped, gated,
        c_is_f32,
    });

    /// It is gated if B is wider than C.
    pub fn new(
        [a, b, c]: [Layout; 3],
        alpha: f32,
        beta: f32,
        activation: Option<Activation>,
    ) -> Self {
        let k = a.columns;
        // With k = 0, A and B are empty, and no row starts anywhere but at 0.
        let operand = |rows, row_stride, k_stride, batch_stride| {
            let row_stride = if k == 0 { 0 } else { row_stride };
            Operand { rows, row_stride, k_stride, batch_stride }
        };
        Self {
            a: operand(a.rows, a.row_stride, a.column_stride, a.batch_stride),
            b: operand(c.columns, b.column_stride, b.row_stride, b.batch_stride),
            k,
            batches: c.batches,
            c_row_stride: c.row_stride,
            c_batch_stride: c.batch_stride,
            // An empty sum adds nothing, even if α is infinite.
            alpha: if k == 0 { 0.0 } else { alpha },
            beta,
            activation: Activation::number(activation),
            swapped: 0,
            gated: u32::from(b.columns > c.columns),
            c_is_f32: 0,
        }
    }

    pub fn is_gated(&self) -> bool {
        self.gated != 0
    }

    pub fn c_is_f32(&self) -> bool {
        self.c_is_f32 != 0
    }

    /// The product with all of B. Its strides for C suit it only if this is not gated.
    pub fn ungated(&self) -> Self {
        Self { b: Operand { rows: self.b.rows << self.gated, ..self.b }, gated: 0, ..*self }
    }

    /// α·op(A)·op(B) with all of B, into a dense f32 C.
    pub fn to_workspace(self) -> Self {
        let whole = self.ungated();
        Self {
            c_row_stride: whole.b.rows,
            c_batch_stride: whole.a.rows * whole.b.rows,
            beta: 0.0,
            activation: Activation::number(None),
            c_is_f32: 1,
            ..whole
        }
    }

    /// If it `swaps`, the same product with A and B in each other's places, for a kernel that can
    /// write the transpose of its result.
    pub fn oriented(&self, swaps: bool) -> Self {
        if swaps { Self { a: self.b, b: self.a, swapped: 1, ..*self } } else { *self }
    }

    /// The number of elements in C.
    pub fn outputs(&self) -> usize {
        self.a.rows * self.b.rows * self.batches
    }

    /// The elements from the start of C to its end.
    pub fn c_extent(&self) -> usize {
        let (row_stride, batch_stride) = (self.c_row_stride, self.c_batch_stride);
        Operand { rows: self.a.rows, row_stride, k_stride: 1, batch_stride }
            .extent(self.b.rows, self.batches)
    }

    /// The number of different matrices in `operand`.
    pub fn matrices(&self, operand: &Operand) -> usize {
        if operand.batch_stride == 0 { 1 } else { self.batches }
    }

    /// The number of elements in A and B.
    pub fn inputs(&self) -> usize {
        let rows = |operand: &Operand| self.matrices(operand) * operand.rows;
        (rows(&self.a) + rows(&self.ungated().b)).saturating_mul(self.k)
    }

    /// Cuts a C of more than one element in two. Also returns where the second half starts in A, B,
    /// C and the bias. Only the gate's rows of a gated B are counted.
    pub fn halves(&self) -> (Self, Self, [usize; 4]) {
        // Cutting between batches repeats no work, so it comes first unless the matrices are large.
        const ROWS_PER_BATCH: usize = 256;
        // Cuts are kept on the boundaries of tiles and vectors where there is room.
        let cut =
            |rows: usize| if rows > 128 { (rows / 2).next_multiple_of(128) } else { rows / 2 };

        let (a, b) = (self.a, self.b);
        let (mut first, mut second) = (*self, *self);
        let offsets = if self.batches > 1 && self.batches >= a.rows.max(b.rows) / ROWS_PER_BATCH {
            first.batches /= 2;
            second.batches -= first.batches;
            [a.batch_stride, b.batch_stride, self.c_batch_stride, 0]
                .map(|step| step * first.batches)
        } else if a.rows >= b.rows {
            first.a.rows = cut(a.rows);
            second.a.rows -= first.a.rows;
            [a.row_stride, 0, self.c_row_stride, 0].map(|step| step * first.a.rows)
        } else {
            first.b.rows = cut(b.rows);
            second.b.rows -= first.b.rows;
            [0, b.row_stride, 1, 1].map(|step| step * first.b.rows)
        };
        (first, second, offsets)
    }
}
