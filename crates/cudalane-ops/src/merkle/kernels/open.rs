//! Launches `merkle_open`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Implicit, Result, Stream, Value, View, ViewMut};

use super::{MOST_MATRICES, Strided, in_launches};
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::merkle::matrix::views;
use crate::merkle::{DIGEST_LEN, Matrix, Tree};

/// Enough for each word of the longest path to have a thread.
const THREADS: usize = 256;
/// Past this, a block takes several indices.
const MOST_BLOCKS: usize = 1 << 16;

/// One launch's part of each opening. Its twin is in `open.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Opening {
    matrices: [Strided; MOST_MATRICES],
    /// The layer that took in each matrix.
    levels: [u32; MOST_MATRICES],
    /// The tree's.
    height: u64,
    /// The words in a whole opening.
    len: u64,
    /// Of the matrices.
    count: u32,
    /// Zero in all launches but the last.
    path_len: u32,
}

pub(super) fn unit() -> Unit {
    const TWINS: &[Twin] =
        &[Strided::TWIN, twin!(Opening { matrices, levels, height, len, count, path_len })];
    let unit = Unit::new(Family::Portable, "merkle-open", files!["open.cu", "layout.cuh"]);
    unit.twins(TWINS).expects("DIGEST", DIGEST_LEN)
}

/// `layers` has each matrix's, and `openings` a whole opening for each of at least one index.
pub(in crate::merkle) fn open(
    stream: &Stream,
    tree: &Tree,
    (matrices, layers): (&[Matrix<'_>], &[u32]),
    indices: View<'_, u32>,
    mut openings: ViewMut<'_, u32>,
) -> Result<()> {
    let kernel = jit::load(stream.device(), &unit(), "merkle_open")?;
    let (grid, mut start) = (Grid::new(indices.len().min(MOST_BLOCKS), THREADS), 0);
    for ((part, is_last), (layers, _)) in in_launches(matrices).zip(in_launches(layers)) {
        let opening = Opening {
            matrices: Strided::table(part),
            levels: std::array::from_fn(|i| layers.get(i).copied().unwrap_or(0)),
            height: tree.shape.height as u64,
            len: (openings.len() / indices.len()) as u64,
            count: part.len() as u32,
            path_len: if is_last { tree.shape.top } else { 0 },
        };
        let (output, part_views) = (openings.slice_mut(start..)?, Implicit(views(part)));
        let arguments = (Value(opening), &tree.digests, indices, indices.len(), output, part_views);
        // SAFETY: the kernel reads only for an index below the tree's height, which at each layer
        // names a row of that layer's matrices, and a node whose sibling is stored. It writes this
        // part of each opening.
        unsafe { stream.launch(&kernel, grid, arguments) }?;
        start += part.iter().map(Matrix::columns).sum::<usize>();
    }
    Ok(())
}
