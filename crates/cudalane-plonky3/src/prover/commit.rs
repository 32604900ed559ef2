//! Extends columns, commits to them, and answers queries about them.

use cudalane::{Buffer, Result, Stream};
use cudalane_ops::merkle::{Matrix, Merkle, Tree};
use cudalane_ops::ntt::{Batch, Lde, Ntt, Order};
use cudalane_ops::stark::Columns;
use p3_merkle_tree::PrunedMerklePaths;

use super::{Cap, Plan};
use crate::field::{Field, from_word};
use crate::hashing::prune;

/// A low-degree extension of columns of one height. Rows are in bit-reversed order on both sides.
pub(super) struct Extender {
    interpolate: Ntt<u32>,
    evaluate: Lde<u32>,
    height: usize,
    factor: usize,
}

impl Extender {
    pub fn new<F: Field>(stream: &Stream, height: usize, factor: usize) -> Result<Self> {
        Ok(Self {
            interpolate: Ntt::new(stream, &F::on_device(), height)?.with_order(Order::Rn),
            evaluate: Lde::new(stream, &F::on_device(), height, factor)?.with_order(Order::Nr),
            height,
            factor,
        })
    }

    /// Deals the columns of `values` into as many groups as there are `shifts`, and extends each
    /// group to its own coset.
    pub fn extend<F: Field>(
        &self,
        stream: &Stream,
        mut values: Buffer<u32>,
        shifts: &[F],
    ) -> Result<Columns> {
        let (width, group) = (values.len() / self.height, values.len() / shifts.len());
        self.interpolate
            .with_batch(Batch::Contiguous(width))
            .inverse_in_place(stream, &mut values)?;

        let evaluate = self.evaluate.with_batch(Batch::Contiguous(width / shifts.len()));
        // SAFETY: the groups make up all of it, and on failure it is dropped unread.
        let mut extended = unsafe { stream.uninit(values.len() * self.factor)? };
        for (index, shift) in shifts.iter().enumerate() {
            let (start, end) = (index * group, (index + 1) * group);
            let output = extended.slice_mut(start * self.factor..end * self.factor)?;
            let evaluate = evaluate.with_shift(shift.as_canonical_u32())?;
            evaluate.extend(stream, values.slice(start..end)?, output)?;
        }
        Columns::new(extended, width)
    }
}

/// Columns, with a commitment to their first `rows` rows.
pub(super) struct Committed<F> {
    pub columns: Columns,
    pub cap: Cap<F>,
    rows: usize,
    tree: Tree,
}

impl<F> Committed<F> {
    /// Asks for the rows at `indices`.
    pub fn query(&self, indices: Vec<usize>) -> Result<Query<'_>> {
        let matrix = first_rows(&self.columns, self.rows)?;
        Ok(Query { tree: &self.tree, matrix, indices })
    }
}

fn first_rows(columns: &Columns, rows: usize) -> Result<Matrix<'_>> {
    Matrix::strided(columns.words(), rows, columns.width(), 1, columns.height())
}

/// The rows that are asked of one tree.
pub(super) struct Query<'a> {
    pub tree: &'a Tree,
    pub matrix: Matrix<'a>,
    pub indices: Vec<usize>,
}

/// Those rows, and one proof for all of them.
pub(super) struct Answer<F> {
    pub rows: Vec<Vec<F>>,
    pub proof: PrunedMerklePaths<F, 8>,
}

impl<F: Field> Plan<F> {
    /// Commits to as many of the columns' rows as FRI's blow-up calls for.
    pub(super) fn commit(&self, columns: Columns) -> Result<Committed<F>> {
        let rows = 1 << self.log_codeword();
        let (tree, cap) = self.hash(&self.settings.merkle, first_rows(&columns, rows)?)?;
        Ok(Committed { columns, cap, rows, tree })
    }

    pub(super) fn hash(&self, merkle: &Merkle, matrix: Matrix) -> Result<(Tree, Cap<F>)> {
        let tree = merkle.commit(&self.stream, &[matrix])?;
        let cap = self.download(tree.cap())?;
        Ok((tree, Cap::new(cap.as_chunks().0.iter().map(|root| root.map(from_word)).collect())))
    }

    /// Answers all of `queries` with one download.
    pub(super) fn answer(&self, queries: &[Query]) -> Result<Vec<Answer<F>>> {
        let len = |query: &Query| query.indices.len() * query.tree.opening_len(&[query.matrix]);
        let mut openings = self.stream.zeros(queries.iter().map(len).sum())?;
        let mut rest = openings.view_mut();
        for query in queries {
            let indices: Vec<_> = query.indices.iter().map(|&index| index as u32).collect();
            let indices = self.stream.upload(&indices)?;
            let (opened, later) = rest.split_at(len(query))?;
            rest = later;
            query.tree.open(&self.stream, &[query.matrix], &indices, opened)?;
        }

        let mut elements = self.download(openings.view())?.into_iter().map(from_word);
        let answer = |query: &Query| {
            let openings: Vec<F> = elements.by_ref().take(len(query)).collect();
            let each = openings.len() / query.indices.len();
            let (rows, paths): (_, Vec<_>) = (openings.chunks(each))
                .map(|opening| opening.split_at(each - 8 * query.tree.path_len()))
                .map(|(row, path)| (row.to_vec(), path.as_chunks().0))
                .unzip();
            Answer { rows, proof: prune(&query.indices, &paths) }
        };
        Ok(queries.iter().map(answer).collect())
    }
}
