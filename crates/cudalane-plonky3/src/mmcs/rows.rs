//! Hashes the rows of host matrices, a piece at a time.
//!
//! All threads gather a piece into pinned memory, from where it is copied and hashed while they
//! gather the next ones. So the device needs room for a few pieces, and never for a matrix.

use cudalane::{Buffer, Pinned, Result, Stream};
use cudalane_ops::merkle::{self, DIGEST_LEN, Merkle};
use p3_matrix::Matrix;
use rayon::prelude::*;

use crate::field::{Field, words};

/// The words in a piece, with its digests.
const PIECE: usize = 8 << 20;
/// The pieces that are under way at once. One of wide rows has too few to fill a GPU.
const SLOTS: usize = 4;
/// A thread gathers about this many words at a time.
const TASK: usize = 16 << 10;

/// The way of one piece after another.
struct Slot {
    stream: Stream,
    gathered: Pinned<u32>,
    rows: Buffer<u32>,
    /// Its own, because kernels that write one buffer take turns.
    digests: Buffer<u32>,
}

/// The digest of each row of `matrices`, which all have `height` rows, joined side by side.
pub(super) fn hash<F: Field>(
    stream: &Stream,
    merkle: &Merkle,
    matrices: &[&impl Matrix<F>],
    height: usize,
) -> Result<Buffer<u32>> {
    let (device, width) = (stream.device(), matrices.iter().map(|m| m.width()).sum::<usize>());
    let most_rows = (PIECE / (width + DIGEST_LEN)).min(height).max(1);
    let slot = |index| {
        Ok(Slot {
            stream: if index == 0 { stream.clone() } else { device.stream()? },
            gathered: device.pinned(most_rows * width)?,
            rows: stream.zeros(most_rows * width)?,
            digests: stream.zeros(most_rows * DIGEST_LEN)?,
        })
    };
    let pieces = height.div_ceil(most_rows);
    let mut slots = (0..pieces.min(SLOTS)).map(slot).collect::<Result<Vec<_>>>()?;
    let mut all = stream.zeros(height.saturating_mul(DIGEST_LEN))?;
    for piece in 0..pieces {
        let Slot { stream, gathered, rows, digests } = &mut slots[piece % SLOTS];
        let first = piece * most_rows;
        let count = most_rows.min(height - first);
        let (len, digests_len) = (count * width, count * DIGEST_LEN);
        gather(matrices, first, width, &mut gathered.write()?[..len]);
        stream.copy(gathered.slice(..len)?, rows.slice_mut(..len)?)?;
        let joined = merkle::Matrix::row_major(rows.slice(..len)?, count, width)?;
        merkle.hash_rows(stream, &[joined], digests.slice_mut(..digests_len)?)?;
        let place = all.slice_mut(first * DIGEST_LEN..)?.into_slice(..digests_len)?;
        stream.copy(digests.slice(..digests_len)?, place)?;
    }
    Ok(all)
}

/// Fills `piece` with the joined rows from `first`, which are `width` long.
fn gather<F: Field>(matrices: &[&impl Matrix<F>], first: usize, width: usize, piece: &mut [u32]) {
    let rows = piece.par_chunks_mut(width.max(1)).enumerate();
    rows.with_min_len(TASK.div_ceil(width.max(1))).for_each(|(row, mut rest)| {
        for matrix in matrices {
            let part = rest.split_off_mut(..matrix.width());
            if let (Some(part), Some(elements)) = (part, matrix.row(first + row)) {
                part.iter_mut().zip(elements).for_each(|(word, x)| *word = words(&[x])[0]);
            }
        }
    });
}
