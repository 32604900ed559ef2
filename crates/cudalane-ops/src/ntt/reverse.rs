//! Bit reversal on the CPU.

use rayon::prelude::*;

/// A thread exchanges a square of the highest and lowest index bits at a time, so that it uses
/// whole cache lines on both sides.
const SQUARE_BITS: u32 = 3;
/// The least number of elements that a thread takes.
const GRAIN: usize = 1 << 13;

/// Reverses the low `bits` bits of `index`.
fn reverse(index: usize, bits: u32) -> usize {
    index.reverse_bits().unbounded_shr(usize::BITS - bits)
}

/// A matrix whose rows several threads exchange.
struct Rows<T>(*mut T, usize);

// SAFETY: sharing `Rows` only lets threads move elements, and they keep to different rows.
unsafe impl<T: Send> Sync for Rows<T> {}

impl<T> Rows<T> {
    /// # Safety
    /// The rows differ, are inside the matrix, and are in no other thread's use.
    unsafe fn swap(&self, a: usize, b: usize) {
        let Self(start, width) = *self;
        // SAFETY: the caller's promise.
        unsafe {
            match width {
                1 => start.add(a).swap(start.add(b)),
                _ => {
                    std::ptr::swap_nonoverlapping(start.add(a * width), start.add(b * width), width)
                }
            }
        }
    }
}

/// Bit-reverses the order of the rows of a matrix, whose height is a power of two.
pub(super) fn reverse_rows<T: Send>(matrix: &mut [T], width: usize) {
    let bits = (matrix.len() / width).ilog2();
    let edge = SQUARE_BITS.min(bits / 2);
    let rows = Rows(matrix.as_mut_ptr(), width);
    let exchange_square = |middle: usize| {
        let opposite = reverse(middle, bits - 2 * edge);
        if middle > opposite {
            return;
        }
        for corner in 0..1 << (2 * edge) {
            let row = (corner >> edge) << (bits - edge) | middle << edge | (corner % (1 << edge));
            let partner = reverse(row, bits);
            if middle < opposite || row < partner {
                // SAFETY: both rows are below 2^bits, and they differ. Their middle bits are
                // `middle` and `opposite`, and only the call for the lesser of those gets here.
                unsafe { rows.swap(row, partner) };
            }
        }
    };
    let squares = 0..1usize << (bits - 2 * edge);
    if matrix.len() <= GRAIN {
        squares.for_each(exchange_square);
    } else {
        squares
            .into_par_iter()
            .with_min_len((GRAIN / width) >> (2 * edge))
            .for_each(exchange_square);
    }
}
