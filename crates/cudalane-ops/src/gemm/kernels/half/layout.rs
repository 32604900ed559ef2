//! What the 16-bit tensor-core kernels ask of a call's memory.

use cudalane::View;

use super::launch::Stores;
use super::{ELEMENT_BYTES, SWIZZLE_ROW, Tile};
use crate::Activation;
use crate::gemm::call::Call;
use crate::gemm::kernels::copy::Lines;
use crate::gemm::problem::{Operand, Problem};
use crate::tensor_map::TensorMap;

const PAIR_BYTES: u64 = 4;
/// The elements in 16 bytes.
pub(super) const VECTOR: usize = 8;
/// The kernels keep rows and k in 31 bits, with room for a tile to overhang.
const SIZE_LIMIT: usize = 1 << 30;
/// TMA's strides are below this many bytes.
const COPY_LIMIT: usize = 1 << 40;

/// How the kernels can reach a call's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Alignment {
    /// Whether A and B allow 16-byte loads. One that does not is copied first.
    operands: [bool; 2],
    /// The best way to write C that its layout and the epilogue allow.
    stores: Stores,
}

/// A and all of B, along whichever direction is contiguous.
pub(super) fn lines(problem: &Problem) -> [Lines; 2] {
    let lines = |operand: Operand| {
        let length = if operand.is_k_major() { problem.k } else { operand.rows };
        // Where it adds little, a copy's lines start on cache lines, so that no load straddles two.
        let alignment = if length >= 4 * SWIZZLE_ROW { SWIZZLE_ROW } else { VECTOR };
        Lines::new(problem, operand, operand.is_k_major(), alignment)
    };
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
        let Call { problem, bias, residual, .. } = *call;
        let (sizes, strides) = c_axes(&problem);
        let is_tiled = |memory: View<u8>| suits(memory.address(), (sizes, strides));
        // TMA adds one matrix, after the activation.
        let most_matrices =
            usize::from(problem.is_gated() || problem.activation == Activation::number(None));
        let takes_tiles = !problem.c_is_f32()
            && usize::from(problem.beta != 0.0) + usize::from(residual.is_some()) <= most_matrices
            && problem.b.rows.is_multiple_of(VECTOR)
            && residual.into_iter().chain([call.c.view()]).all(is_tiled)
            && bias.is_none_or(|bias| bias.address().is_multiple_of(PAIR_BYTES));
        let pair_bytes = if problem.c_is_f32() { 2 * PAIR_BYTES } else { PAIR_BYTES };
        let takes_pairs = call.c.address().is_multiple_of(pair_bytes)
            && [sizes[0], strides[1], strides[2]].iter().all(|size| size.is_multiple_of(2));
        Self {
            operands: [suits(call.a.address(), a.axes()), suits(call.b.address(), b.axes())],
            stores: match (takes_tiles, takes_pairs) {
                (true, _) => Stores::Tiles,
                (false, true) => Stores::Pairs,
                (false, false) => Stores::Singles,
            },
        }
    }

    pub(super) fn stores(self, tile: &Tile) -> Stores {
        if tile.is_hopper() { self.stores } else { self.stores.min(Stores::Pairs) }
    }

    /// The copies of A and of B that come before the product.
    pub(super) fn copies(self, problem: &Problem) -> [Option<Lines>; 2] {
        let [a, b] = lines(problem);
        [(!self.operands[0]).then_some(a), (!self.operands[1]).then_some(b)]
    }

    /// For A and B, about what share of a k-block's rows lie across two cache lines.
    pub(super) fn straddling(self, problem: &Problem) -> [f64; 2] {
        let [a, b] = self.copies(problem);
        [(a, problem.a), (b, problem.b)].map(|(copy, given)| {
            let operand = copy.map_or(given, |copy| copy.copied());
            match operand.row_stride.max(operand.k_stride) % SWIZZLE_ROW {
                0 => 0.0,
                rest if rest == SWIZZLE_ROW / 2 => 0.5,
                _ => 1.0,
            }
        })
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
