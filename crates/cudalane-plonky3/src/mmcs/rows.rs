//! Hashes the rows of host matrices while they are being uploaded.
//!
//! Each thread gathers a *piece* of rows into pinned memory, and queues its copy. The pieces add up
//! to a *batch* on the device, which is hashed while the next is copied. So the device needs room
//! for two batches, and never for a matrix.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Mutex;

use cudalane::{Buffer, Event, Pinned, Result, Stream, ViewMut};
use cudalane_ops::merkle::{self, DIGEST_LEN, Merkle};
use p3_matrix::Matrix;
use rayon::prelude::*;

use crate::fallback::lock;
use crate::field::{Field, words};

/// The words in a batch. With thousands of columns, that is still enough rows to hash them as fast
/// as they are copied.
const BATCH: usize = 32 << 20;
/// The words in a piece. A smaller one does not repay its calls, and a larger leaves a core's cache.
const PIECE: RangeInclusive<usize> = 16 << 10..=512 << 10;
/// With this many copies queued, a thread waits for the oldest and pins no more memory.
const MOST_QUEUED: usize = 16;

/// Pinned memory for pieces, each with the end of its last copy, oldest first.
///
/// New pinned memory is cleared, which takes as long as filling it, so this lasts between calls.
#[derive(Debug, Default)]
pub(super) struct Staging(Mutex<VecDeque<(Pinned<u32>, Event)>>);

impl Staging {
    /// Queues a copy of what `fill` writes.
    fn upload(
        &self,
        stream: &Stream,
        to: ViewMut<'_, u32>,
        fill: impl FnOnce(&mut [u32]),
    ) -> Result<()> {
        let (device, len) = (stream.device(), to.len());
        let mut memory = match self.oldest() {
            Some((memory, copied)) if memory.len() >= len && memory.device() == device => {
                copied.synchronize().map(|()| memory)?
            }
            _ => device.pinned(len.max(*PIECE.end()))?,
        };
        fill(&mut memory.write()?[..len]);
        stream.copy(memory.slice(..len)?, to)?;
        let copied = stream.record()?;
        lock(&self.0).push_back((memory, copied));
        Ok(())
    }

    /// The oldest memory, if it is idle or worth waiting for.
    fn oldest(&self) -> Option<(Pinned<u32>, Event)> {
        let mut queue = lock(&self.0);
        let is_busy = queue.front()?.1.is_complete().is_ok_and(|complete| !complete);
        if is_busy && queue.len() < MOST_QUEUED { None } else { queue.pop_front() }
    }
}

/// The digest of each row of `matrices`, which all have `height` rows, joined side by side.
pub(super) fn hash<F: Field>(
    stream: &Stream,
    staging: &Staging,
    merkle: &Merkle,
    matrices: &[&impl Matrix<F>],
    height: usize,
) -> Result<Buffer<u32>> {
    let width = matrices.iter().map(|matrix| matrix.width()).sum::<usize>();
    let rows_in = |words: usize| (words / width.max(1)).min(height).max(1);
    let batch_rows = rows_in(BATCH);
    let share = (batch_rows * width).div_ceil(rayon::current_num_threads());
    let piece_rows = rows_in(share.clamp(*PIECE.start(), *PIECE.end()));

    // Batches take turns on two streams, each with its own memory.
    let mut turns = vec![(stream.clone(), stream.zeros(batch_rows * width)?)];
    if height > batch_rows {
        turns.push((stream.device().stream()?, stream.zeros(batch_rows * width)?));
    }
    let mut digests = stream.zeros(height.saturating_mul(DIGEST_LEN))?;
    for (index, first) in (0..height).step_by(batch_rows).enumerate() {
        let ((stream, batch), rows) = (&mut turns[index % 2], batch_rows.min(height - first));
        let pieces = cut(batch.slice_mut(..rows * width)?, piece_rows * width)?;
        pieces.into_par_iter().with_max_len(1).enumerate().try_for_each(|(piece, to)| {
            let first = first + piece * piece_rows;
            staging.upload(stream, to, |words| gather(matrices, first, width, words))
        })?;
        let joined = merkle::Matrix::row_major(batch.slice(..rows * width)?, rows, width)?;
        let place = digests.slice_mut(first * DIGEST_LEN..(first + rows) * DIGEST_LEN)?;
        merkle.hash_rows(stream, &[joined], place)?;
    }
    Ok(digests)
}

/// Parts of `len` words, but for a shorter last one.
fn cut(mut rest: ViewMut<'_, u32>, len: usize) -> Result<Vec<ViewMut<'_, u32>>> {
    let mut parts = Vec::new();
    while !rest.is_empty() {
        let middle = len.min(rest.len());
        let (part, after) = rest.split_at(middle)?;
        parts.push(part);
        rest = after;
    }
    Ok(parts)
}

/// Fills `piece` with the joined rows from `first`, which are `width` long.
fn gather<F: Field>(matrices: &[&impl Matrix<F>], first: usize, width: usize, piece: &mut [u32]) {
    for (mut rest, row) in piece.chunks_mut(width).zip(first..) {
        for matrix in matrices {
            let part = rest.split_off_mut(..matrix.width());
            if let (Some(part), Some(elements)) = (part, matrix.row(row)) {
                part.iter_mut().zip(elements).for_each(|(word, x)| *word = words(&[x])[0]);
            }
        }
    }
}
