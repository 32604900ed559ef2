//! Plonky3's Merkle commitments, on a device.

mod rows;

use std::fmt;
use std::sync::{Arc, Mutex};

use cudalane::{Buffer, Error, Result, Stream};
use cudalane_ops::merkle::{DIGEST_LEN, Merkle, Tree};
use p3_commit::{BatchOpening, BatchOpeningRef};
use p3_matrix::{Dimensions, Matrix};
use p3_merkle_tree::MerkleCap;

use self::rows::Staging;
use crate::fallback::{Fallback, lock};
use crate::field::{Field, from_word};
use crate::hashing::{Digest, Hashing, Sealed, prune};
use crate::printed::Printed;

/// An `Mmcs` that replaces the `MerkleTreeMmcs` it wraps, and gives the same commitments and proofs.
///
/// The matrices stay on the host, and pass through the device once to be hashed. The tree stays on
/// the device. The wrapped scheme does all verifying, so a verifier needs no device.
///
/// If the device fails, the tree is built on the CPU instead, and
/// [`take_failure`](Self::take_failure) says why. Like Plonky3's own, it panics on heights that make
/// no tree, and on an index past the tallest.
///
/// ```
/// use p3_commit::Mmcs as _;
/// use p3_koala_bear::{KoalaBear, default_koalabear_poseidon2_16};
/// use p3_merkle_tree::MerkleTreeMmcs;
/// use p3_symmetric::{PaddingFreeSponge, TruncatedPermutation};
///
/// type Packing = <KoalaBear as p3_field::Field>::Packing;
/// let hash = PaddingFreeSponge::<_, 16, 8, 8>::new(default_koalabear_poseidon2_16());
/// let compress = TruncatedPermutation::<_, 2, 8, 16>::new(default_koalabear_poseidon2_16());
/// let stock = MerkleTreeMmcs::<Packing, Packing, _, _, 2, 8>::new(hash, compress, 0);
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// let ours = cudalane_plonky3::Mmcs::new(&stream, stock.clone())?;
/// let column = KoalaBear::new_array([1, 2, 3]).to_vec();
/// assert_eq!(ours.commit_vec(column.clone()).0, stock.commit_vec(column).0);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone)]
pub struct Mmcs<S> {
    stock: S,
    merkle: Merkle,
    fallback: Fallback,
    staging: Arc<Staging>,
}

/// What [`Mmcs`] keeps of a commitment: the matrices on the host, and their tree on the device.
#[derive(Clone, Debug)]
pub struct Committed<M> {
    matrices: Vec<M>,
    /// If its device fails, one on the CPU takes its place.
    tree: Arc<Mutex<Arc<Tree>>>,
}

impl<S> Mmcs<S> {
    /// Commits as `stock` does, with its round constants and its cap height, on `stream`.
    ///
    /// # Errors
    /// In a dry run, if the sponge's rate is not its width less 8, or if a permutation has over 8
    /// full or 96 partial rounds.
    pub fn new<F: Field>(stream: &Stream, stock: S) -> Result<Self>
    where
        S: Hashing<F>,
    {
        let merkle = S::merkle(Printed(&format!("{stock:?}")))?;
        Ok(Self { stock, merkle, fallback: Fallback::new(stream)?, staging: Arc::default() })
    }

    /// The first error that sent work to the CPU since the last call, here or in a clone.
    pub fn take_failure(&self) -> Option<Error> {
        self.fallback.take_failure()
    }

    fn build<F: Field>(&self, stream: &Stream, matrices: &[impl Matrix<F>]) -> Result<Tree> {
        let mut heights: Vec<_> = matrices.iter().map(Matrix::height).collect();
        heights.sort_unstable();
        heights.dedup();
        let hash = |height| {
            let alike: Vec<_> = matrices.iter().filter(|m| m.height() == height).collect();
            rows::hash(stream, &self.staging, &self.merkle, &alike, height)
        };
        let digests = heights.into_iter().map(hash).collect::<Result<Vec<_>>>()?;
        self.merkle.commit_hashed(stream, &digests.iter().map(Buffer::view).collect::<Vec<_>>())
    }

    /// The whole path of each index.
    fn paths<F: Field>(
        &self,
        indices: &[usize],
        committed: &Committed<impl Matrix<F>>,
    ) -> Vec<Vec<Digest<F>>> {
        let indices: Vec<u32> = indices.iter().map(|&index| index as u32).collect();
        let open = |stream: &Stream, tree: &Tree| {
            let mut paths = stream.zeros(indices.len() * tree.opening_len(&[]))?;
            tree.open(stream, &[], &stream.upload(&indices)?, &mut paths)?;
            let (paths, len) = (download_digests(stream, paths.view())?, tree.path_len());
            Ok((0..indices.len()).map(|i| paths[i * len..][..len].to_vec()).collect())
        };
        let tree = lock(&committed.tree).clone();
        let stream = self.fallback.stream_of(tree.cap().device());
        self.fallback.recover(open(stream, &tree), |cpu| {
            let tree = Arc::new(self.build(cpu, &committed.matrices)?);
            *lock(&committed.tree) = tree.clone();
            open(cpu, &tree)
        })
    }
}

fn download_digests<F: Field>(
    stream: &Stream,
    words: cudalane::View<'_, u32>,
) -> Result<Vec<Digest<F>>> {
    let words = stream.download(words)?;
    Ok(words.as_chunks::<DIGEST_LEN>().0.iter().map(|digest| digest.map(from_word)).collect())
}

/// The row of each matrix that lies under leaf `index`.
fn rows_at<F: Field>(index: usize, matrices: &[impl Matrix<F>]) -> Vec<Vec<F>> {
    let height = matrices.iter().map(Matrix::height).max().unwrap_or(0);
    assert!(index < height, "index {index} out of bounds for height {height}");
    let depth = |height: usize| height.next_power_of_two().ilog2();
    let rows = matrices.iter().map(|m| m.row(index >> (depth(height) - depth(m.height()))));
    rows.map(|row| row.into_iter().flatten().collect()).collect()
}

impl<F: Field, S: Hashing<F>> p3_commit::Mmcs<F> for Mmcs<S> {
    type ProverData<M> = Committed<M>;
    type Commitment = S::Commitment;
    type Proof = S::Proof;
    type MultiProof = S::MultiProof;
    type Error = S::Error;

    fn commit<M: Matrix<F>>(&self, matrices: Vec<M>) -> (Self::Commitment, Committed<M>) {
        let _span = tracing::info_span!("cudalane commit").entered();
        let (cap, tree) = self.fallback.run(|stream| {
            let tree = self.build(stream, &matrices)?;
            Ok((download_digests(stream, tree.cap())?, tree))
        });
        (MerkleCap::new(cap), Committed { matrices, tree: Arc::new(Mutex::new(Arc::new(tree))) })
    }

    fn get_matrices<'a, M: Matrix<F>>(&self, committed: &'a Committed<M>) -> Vec<&'a M> {
        committed.matrices.iter().collect()
    }

    fn open_batch<M: Matrix<F>>(
        &self,
        index: usize,
        committed: &Committed<M>,
    ) -> BatchOpening<F, Self> {
        let rows = rows_at(index, &committed.matrices);
        BatchOpening::new(rows, self.paths(&[index], committed).concat())
    }

    fn open_multi_batch<M: Matrix<F>>(
        &self,
        indices: &[usize],
        committed: &Committed<M>,
    ) -> (Vec<Vec<Vec<F>>>, Self::MultiProof) {
        let rows = indices.iter().map(|&index| rows_at(index, &committed.matrices)).collect();
        (rows, prune(indices, &self.paths(indices, committed)))
    }

    fn verify_batch(
        &self,
        commitment: &Self::Commitment,
        dimensions: &[Dimensions],
        index: usize,
        opening: BatchOpeningRef<'_, F, Self>,
    ) -> Result<(), Self::Error> {
        let (rows, path) = opening.unpack();
        self.stock.verify_batch(commitment, dimensions, index, BatchOpeningRef::new(rows, path))
    }

    fn verify_multi_batch<R: AsRef<[F]> + PartialEq>(
        &self,
        commitment: &Self::Commitment,
        dimensions: &[Dimensions],
        indices: &[usize],
        rows: &[Vec<R>],
        proof: &Self::MultiProof,
    ) -> Result<(), Self::Error> {
        self.stock.verify_multi_batch(commitment, dimensions, indices, rows, proof)
    }
}

impl<S> Sealed for Mmcs<S> {}

impl<F: Field, S: Hashing<F>> Hashing<F> for Mmcs<S> {
    fn merkle(printed: Printed<'_>) -> Result<Merkle> {
        S::merkle(printed)
    }
}

/// It shows the wrapped scheme, from which `prove` reads a configuration's hashes.
impl<S: fmt::Debug> fmt::Debug for Mmcs<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Mmcs");
        fields.field("stock", &self.stock).field("device", self.fallback.device());
        fields.finish_non_exhaustive()
    }
}
