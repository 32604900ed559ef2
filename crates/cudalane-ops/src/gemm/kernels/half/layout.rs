//! What the 16-bit tensor-core kernels ask of a call's memory.

use super::ELEMENT_BYTES;
use crate::gemm::call::Call;
use crate::gemm::kernels::copy::Lines;
use crate::gemm::problem::{Operand, Problem};
use crate::tensor_map::TensorMap;

const VECTOR_BYTES: u64 = 16;
/// The elements in a vector.
const VECTOR: usize = 8;
/// The kernels keep rows and k in 31 bits, with room for a tile to overhang.
const SIZE_LIMIT: usize = 1 << 30;
/// TMA's strides are below this many bytes.
const COPY_LIMIT: usize = 1 << 40;

/// Which of a call's buffers allow 16-byte accesses.
#[derive(Clone, Copy, Debug)]
pub struct Alignment {
    /// Of A and B. One that does not is copied first.
    operands: [bool; 2],
    /// Whether C, the bias and the residual do, in whole vectors.
    pub vectors: bool,
}

/// A and all of B, along whichever direction is contiguous.
pub(super) fn lines(problem: &Problem) -> [Lines; 2] {
    let lines = |operand: Operand| Lines::new(problem, operand, operand.is_k_major(), VECTOR);
    [problem.a, problem.ungated().b].map(lines)
}

/// The sizes and the strides of C.
pub(super) fn c_axes(problem: &Problem) -> ([usize; 3], [usize; 3]) {
    (
        [problem.b.rows, problem.a.rows, problem.batches],
        [1, problem.c_row_stride, problem.c_batch_stride],
    )
}

impl Alignment {
    pub fn of(call: &Call) -> Self {
        let suits = |address, (sizes, strides)| TensorMap::suits::<u16, 3>(address, sizes, strides);
        let [a, b] = lines(&call.problem);
        let mut addends = call.bias.into_iter().chain(call.residual);
        Self {
            operands: [suits(call.a.address(), a.axes()), suits(call.b.address(), b.axes())],
            vectors: call.problem.b.rows.is_multiple_of(VECTOR)
                && suits(call.c.address(), c_axes(&call.problem))
                && addends.all(|addend| addend.address().is_multiple_of(VECTOR_BYTES)),
        }
    }

    /// The copies of A and of B that come before the product.
    pub(super) fn copies(self, problem: &Problem) -> [Option<Lines>; 2] {
        let [a, b] = lines(problem);
        [(!self.operands[0]).then_some(a), (!self.operands[1]).then_some(b)]
    }

    /// The bytes of the workspace that the copies leave, unless the kernels cannot serve.
    pub(super) fn room_after_copies(self, problem: &Problem, bytes: usize) -> Option<usize> {
        let sizes = [problem.a.rows, problem.ungated().b.rows, problem.k, problem.batches];
        let copies = self.copies(problem).into_iter().flatten();
        let taken = copies.fold(0usize, |sum, copy| sum.saturating_add(copy.elements()));
        let taken = taken.saturating_mul(ELEMENT_BYTES);
        let fits = sizes.iter().all(|&size| size <= SIZE_LIMIT) && taken < COPY_LIMIT;
        bytes.checked_sub(taken).filter(|_| fits)
    }
}
