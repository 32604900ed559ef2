//! The loops that the CPU bodies share. No result depends on the number of threads.

use cudalane::{DeviceKind, Stream};
use rayon::prelude::*;

use super::shape::Shape;
use crate::float::ViaF32;
use crate::{Float, dry_run};

/// The fewest elements that are worth a task.
const GRAIN: usize = 1 << 14;
/// How many elements of a row are in f32 at a time, where the whole row need not be.
pub(super) const PIECE: usize = 1 << 10;

/// Whether a call takes the CPU's branch. Its longest array has `len` elements.
pub(super) fn takes<T>(stream: &Stream, len: usize) -> bool {
    // A block may cover as few as 64 elements, so grids reach their limit sooner than a product's.
    stream.device().kind() == DeviceKind::Cpu
        || dry_run::is_hopeless::<T>(stream, len.saturating_mul(8))
}

/// The rows of a checked matrix that is not empty.
pub(super) fn rows_mut<T: Send>(
    matrix: &mut [T],
    Shape { rows, columns }: Shape,
    stride: usize,
) -> impl IndexedParallelIterator<Item = &mut [T]> {
    matrix.par_chunks_mut(stride).take(rows).map(move |row| &mut row[..columns])
}

/// Calls `work(scratch, index, item)` for each of `items`, which each cost about `elements`.
pub(super) fn for_each<I: IndexedParallelIterator>(
    items: I,
    elements: usize,
    work: impl Fn(&mut Vec<f32>, usize, I::Item) + Send + Sync,
) {
    let items = items.enumerate().with_min_len(GRAIN.div_ceil(elements.max(1)));
    items.for_each_init(Vec::new, |scratch, (index, item)| work(scratch, index, item));
}

/// Puts `from` in `scratch`, as f32.
pub(super) fn widened<'a, T: Float>(from: &[T], scratch: &'a mut Vec<f32>) -> &'a mut [f32] {
    scratch.resize(from.len(), 0.0);
    T::widen_slice(from, scratch);
    scratch
}

/// Sets each of `values` to `combine` of it and its element of `with`.
pub(super) fn combine<T: Float>(values: &mut [f32], with: &[T], combine: impl Fn(f32, f32) -> f32) {
    let mut wide = [0.0; 256];
    for (values, with) in values.chunks_mut(wide.len()).zip(with.chunks(wide.len())) {
        T::widen_slice(with, &mut wide[..with.len()]);
        values.iter_mut().zip(&wide).for_each(|(value, &other)| *value = combine(*value, other));
    }
}

/// The sum of `term` of each value. Only short runs are added in f32.
pub(super) fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let of_piece = |piece: &[f32]| {
        let mut lanes = [0.0; 16];
        let (groups, rest) = piece.as_chunks::<16>();
        for group in groups {
            lanes = std::array::from_fn(|lane| lanes[lane] + term(group[lane]));
        }
        let terms = lanes.into_iter().chain(rest.iter().map(|&value| term(value)));
        terms.fold(0.0, |sum, term| sum + f64::from(term))
    };
    values.chunks(PIECE / 4).map(of_piece).fold(0.0, |sum, piece| sum + piece)
}

/// The first largest of `values`, with its index. A NaN is larger than any number.
pub(super) fn largest(mut values: impl Iterator<Item = (usize, f32)>) -> Option<(usize, f32)> {
    let first = values.next()?;
    let beats = |next: f32, best: f32| next > best || (next.is_nan() && !best.is_nan());
    Some(values.fold(first, |best, next| if beats(next.1, best.1) { next } else { best }))
}

/// Unlike `f32::max`, it keeps a NaN.
pub(super) fn larger(a: f32, b: f32) -> f32 {
    if b > a || b.is_nan() { b } else { a }
}
