//! Poseidon2 Merkle trees over matrices of mixed heights, as Plonky3 0.8's `MerkleTreeMmcs` builds.
//!
//! Elements and digests are in Montgomery form, as for [`poseidon2`](crate::poseidon2).

mod cpu;
mod kernels;
mod matrix;
mod problem;
mod tree;

use cudalane::{Error, ErrorKind, Result, Stream, View, ViewMut};
pub(crate) use kernels::units;
pub use matrix::Matrix;
pub use tree::Tree;

use self::matrix::{layouts, views};
use self::problem::{Joins, Shape};
use crate::poseidon2::{Poseidon2, runs_on_host};

/// The number of field elements in a digest.
pub const DIGEST_LEN: usize = 8;

/// The hashes and the cap height of a kind of binary Merkle tree.
///
/// - H(row) is a sponge without padding. It overwrites the first width − 8 elements of its state
///   with the row's next ones, and permutes. The digest is the first 8 elements.
/// - C(left, right) is the first 8 elements of the permutation of both digests, with zeros after.
///
/// Leaf i is H of row i of all the tallest matrices, joined in the order given. Node i of the next
/// layer is C of nodes 2i and 2i + 1, with zeros for a missing one. If some matrices have as many rows
/// as that layer has nodes, the node is C(that, H(their row i)) instead.
///
/// ```
/// use cudalane::Device;
/// use cudalane_ops::field::Field;
/// use cudalane_ops::merkle::{Matrix, Merkle};
/// use cudalane_ops::poseidon2::Poseidon2;
///
/// let stream = Device::auto()?.stream()?;
/// let poseidon2 = Poseidon2::new(&Field::koala_bear(), 16)?;
/// let data = stream.upload(&[1, 2, 3, 4, 5, 6, 7, 8])?;
/// let matrices = [Matrix::row_major(&data, 4, 2)?];
/// let tree = Merkle::new(&poseidon2, &poseidon2)?.commit(&stream, &matrices)?;
/// assert_eq!(stream.download(tree.cap())?.len(), 8);
///
/// let mut opening = stream.zeros(tree.opening_len(&matrices))?;
/// tree.open(&stream, &matrices, &stream.upload(&[2])?, &mut opening)?;
/// assert_eq!(stream.download(&opening)?[..2], [5, 6]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until something is committed"]
#[doc(alias = "MMCS", alias = "MerkleTreeMmcs")]
pub struct Merkle {
    leaves: Poseidon2,
    compression: Poseidon2,
    cap_height: usize,
}

impl Merkle {
    /// Trees whose H uses `leaves` and whose C uses `compression`, and whose commitment is the root.
    ///
    /// # Errors
    /// If the two are over different fields.
    pub fn new(leaves: &Poseidon2, compression: &Poseidon2) -> Result<Self> {
        let [first, second] = [leaves, compression].map(|hash| hash.instance().field_name);
        if first != second {
            return Err(invalid(format!(
                "the leaves are over {first}, but the rest over {second}"
            )));
        }
        Ok(Self { leaves: leaves.clone(), compression: compression.clone(), cap_height: 0 })
    }

    /// These trees with the layer `cap_height` below the root as their commitment, or the leaves if
    /// a tree is not that deep.
    ///
    /// As in Plonky3, a matrix with fewer rows than that layer has nodes is then **not committed to**.
    pub fn with_cap_height(&self, cap_height: usize) -> Self {
        Self { cap_height, ..self.clone() }
    }

    /// Builds the tree over `matrices`.
    ///
    /// # Errors
    /// If there are no rows or over 2^32, or a height is not the tallest over a power of two,
    /// rounded up.
    pub fn commit(&self, stream: &Stream, matrices: &[Matrix<'_>]) -> Result<Tree> {
        let heights: Vec<_> = matrices.iter().map(Matrix::rows).collect();
        self.build(stream, &heights, |rows, digests| {
            let of_height = matrices.iter().filter(|matrix| matrix.rows() == rows);
            self.hash_rows(stream, &of_height.copied().collect::<Vec<_>>(), digests)
        })
    }

    /// Writes H of each row of `matrices`, which have one height and are joined side by side.
    ///
    /// With [`commit_hashed`](Self::commit_hashed), this commits to matrices that reach the device
    /// some rows at a time, or never fit there.
    ///
    /// # Errors
    /// Unless `digests` has 8 words for each row of every matrix.
    #[doc(alias = "sponge")]
    pub fn hash_rows<'a>(
        &self,
        stream: &Stream,
        matrices: &[Matrix<'_>],
        digests: impl Into<ViewMut<'a, u32>>,
    ) -> Result<()> {
        let digests = digests.into();
        let count = count_digests(digests.len())?;
        if let Some(rows) = matrices.iter().map(Matrix::rows).find(|&rows| rows != count) {
            return Err(invalid(format!(
                "a matrix has {rows} rows, but there are {count} digests"
            )));
        }
        if !runs_on_host(stream, digests.len()) {
            return kernels::hash_rows(stream, &self.leaves, matrices, digests);
        }
        let (rounds, layouts) = (self.leaves.rounds.clone(), layouts(matrices));
        stream.compute("merkle", (views(matrices), digests), move |(data, digests)| {
            cpu::hash_rows(&rounds, &layouts, &data, digests);
            Ok(())
        })
    }

    /// Builds the tree from what [`hash_rows`](Self::hash_rows) gave for each height, in any order.
    ///
    /// # Errors
    /// If a list is not whole digests, two have one height, or as [`commit`](Self::commit).
    pub fn commit_hashed(&self, stream: &Stream, digests: &[View<'_, u32>]) -> Result<Tree> {
        let heights = digests.iter().map(|list| count_digests(list.len()));
        let heights = heights.collect::<Result<Vec<_>>>()?;
        if let Some(i) = (0..heights.len()).find(|&i| heights[..i].contains(&heights[i])) {
            return Err(invalid(format!("two lists have {} digests", heights[i])));
        }
        self.build(stream, &heights, |rows, mut to| {
            let mut of_height = digests.iter().filter(|list| list.len() == rows * DIGEST_LEN);
            of_height.try_for_each(|&list| stream.copy(list, &mut to))
        })
    }

    /// `hash` is given one of `heights`, and writes all the digests of those rows.
    fn build(
        &self,
        stream: &Stream,
        heights: &[usize],
        hash: impl Fn(usize, ViewMut<'_, u32>) -> Result<()>,
    ) -> Result<Tree> {
        let shape = Shape::new(heights, self.cap_height)?;
        let joins = Joins::new(shape, heights);
        // SAFETY: the leaves, their padding and each layer above are written below, in that order.
        let mut digests = unsafe { stream.uninit(shape.words(shape.top).end) }?;
        // SAFETY: each part is written below, before the layers read it.
        let mut joining = unsafe { stream.uninit(joins.words(shape.top).end) }?;

        let (leaves, padding) =
            digests.slice_mut(shape.words(0))?.split_at(shape.height * DIGEST_LEN)?;
        if !padding.is_empty() {
            stream.fill(padding, 0)?;
        }
        hash(shape.height, leaves)?;
        for layer in (1..=shape.top).filter(|&layer| !joins.words(layer).is_empty()) {
            hash(shape.nodes(layer), joining.slice_mut(joins.words(layer))?)?;
        }

        if runs_on_host(stream, digests.len()) {
            let rounds = self.compression.rounds.clone();
            stream.compute("merkle", (&joining, &mut digests), move |(joining, tree)| {
                cpu::hash_layers(&rounds, joins, joining, tree);
                Ok(())
            })?;
        } else {
            let (joining, tree) = (joining.view(), digests.view_mut());
            kernels::hash_layers(stream, &self.compression, joins, joining, tree)?;
        }
        Ok(Tree { shape, digests })
    }
}

fn count_digests(words: usize) -> Result<usize> {
    match words % DIGEST_LEN {
        0 => Ok(words / DIGEST_LEN),
        _ => Err(invalid(format!("{words} words are not whole digests of {DIGEST_LEN}"))),
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, "merkle", message)
}
