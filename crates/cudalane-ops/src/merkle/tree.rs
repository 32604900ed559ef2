//! A finished tree, and its openings.

use cudalane::{Buffer, Error, ErrorKind, Result, Stream, View, ViewMut};

use super::matrix::{layouts, views};
use super::problem::Shape;
use super::{DIGEST_LEN, Matrix, cpu, invalid, kernels};
use crate::poseidon2::runs_on_host;

/// The digests of a Merkle tree, from its leaves to its cap, in device memory.
///
/// It does not hold the matrices, so [`open`](Self::open) takes them again.
#[derive(Debug)]
pub struct Tree {
    pub(super) shape: Shape,
    pub(super) digests: Buffer<u32>,
}

impl Tree {
    /// The number of leaves, which is the tallest matrix's height.
    pub fn height(&self) -> usize {
        self.shape.height
    }

    /// The number of digests in a path, which is the number of layers below the cap.
    pub fn path_len(&self) -> usize {
        self.shape.top as usize
    }

    /// The commitment: the digests of the top layer. With a cap height of 0 that is the root.
    ///
    /// Like every layer but the root, it ends with a zero digest if it has an odd number of nodes.
    #[doc(alias = "root", alias = "commitment")]
    pub fn cap(&self) -> View<'_, u32> {
        let all = self.digests.view();
        // The range is within the buffer, which was sized by it.
        all.slice(self.shape.words(self.shape.top)).unwrap_or(all)
    }

    /// The words that [`open`](Self::open) writes for each index, or `usize::MAX` if that overflows.
    pub fn opening_len(&self, matrices: &[Matrix<'_>]) -> usize {
        let columns = matrices.iter().map(Matrix::columns);
        columns.fold(self.path_len() * DIGEST_LEN, usize::saturating_add)
    }

    /// Gathers an opening for each of `indices`, so that one small download fetches them all.
    ///
    /// The opening of leaf i has a row of each of `matrices` in turn, and then the path: the sibling
    /// of the leaf, of its parent, and so on. A matrix whose height is the tree's over 2^k gives its
    /// row i / 2^k. Without matrices there is only the path. An index that is not below the tree's
    /// height gives an opening of zeros.
    ///
    /// # Errors
    /// If a matrix's height does not suit the tree, or `openings` does not have
    /// [`opening_len`](Self::opening_len) words for each index.
    #[doc(alias = "proof", alias = "query", alias = "open_batch")]
    pub fn open<'a, 'b>(
        &self,
        stream: &Stream,
        matrices: &[Matrix<'_>],
        indices: impl Into<View<'a, u32>>,
        openings: impl Into<ViewMut<'b, u32>>,
    ) -> Result<()> {
        let (indices, openings, shape) = (indices.into(), openings.into(), self.shape);
        let layers = matrices.iter().map(|matrix| shape.layer_of(matrix.rows()));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let (count, len) = (indices.len(), self.opening_len(matrices));
        let Some(needed) = count.checked_mul(len) else {
            let message = format!("the size of {count} openings of {len} words overflows");
            return Err(Error::new(ErrorKind::Overflow, "merkle", message));
        };
        if openings.len() != needed {
            return Err(invalid(format!(
                "the output has {} words, but {count} openings of {len} need {needed}",
                openings.len()
            )));
        }
        if needed == 0 {
            return Ok(());
        }
        if !runs_on_host(stream, needed) {
            return kernels::open(stream, self, (matrices, &layers), indices, openings);
        }
        let (layouts, operands) = (layouts(matrices), (&self.digests, views(matrices), indices));
        stream.compute("merkle", (operands, openings), move |((tree, data, indices), openings)| {
            for (&index, opening) in indices.iter().zip(openings.chunks_mut(len)) {
                cpu::open(shape, tree, (&layouts, &layers, &data), index as usize, opening);
            }
            Ok(())
        })
    }
}
