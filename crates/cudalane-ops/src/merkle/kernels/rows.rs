//! Launches `merkle_rows`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Implicit, Result, Stream, Value, ViewMut};

use super::{MOST_MATRICES, Strided, hash_unit, in_launches};
use crate::jit::{self, Twin, twin};
use crate::merkle::matrix::views;
use crate::merkle::{DIGEST_LEN, Matrix};
use crate::poseidon2::Poseidon2;
use crate::poseidon2::kernels::grid;

/// One launch's part of the rows. Its twin is in `hash.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rows {
    matrices: [Strided; MOST_MATRICES],
    height: u64,
    /// Of the matrices.
    count: u32,
    /// The words that earlier launches left in the sponge since its last permutation.
    filled: u32,
    /// Whether there was an earlier launch.
    resumes: u32,
    /// Whether there will be a later one.
    pauses: u32,
}

impl Rows {
    pub(super) const TWIN: Twin = twin!(Rows { matrices, height, count, filled, resumes, pauses });
}

/// `digests` has one for each row of every matrix. All of them are written.
pub(in crate::merkle) fn hash_rows(
    stream: &Stream,
    hash: &Poseidon2,
    matrices: &[Matrix<'_>],
    mut digests: ViewMut<'_, u32>,
) -> Result<()> {
    let kernel = jit::load(stream.device(), &hash_unit(hash.instance()), "merkle_rows")?;
    let (height, rate) = (digests.len() / DIGEST_LEN, hash.width() - DIGEST_LEN);
    // SAFETY: a launch that pauses writes every state, and only the next one reads them.
    let states = || unsafe { stream.uninit::<u32>(height * hash.width()) };
    let mut paused = (matrices.len() > MOST_MATRICES).then(states).transpose()?;
    let mut filled = 0;
    for (launch, (part, is_last)) in in_launches(matrices).enumerate() {
        let rows = Rows {
            matrices: Strided::table(part),
            height: height as u64,
            count: part.len() as u32,
            filled: filled as u32,
            resumes: (launch > 0).into(),
            pauses: (!is_last).into(),
        };
        filled =
            part.iter().fold(filled, |filled, matrix| (filled + matrix.columns() % rate) % rate);
        let schedule = Value(*hash.schedule);
        let arguments =
            (Value(rows), paused.as_mut(), &mut digests, schedule, Implicit(views(part)));
        // SAFETY: each matrix has `height` rows, which lie within its declared view. The kernel
        // writes a state or a digest for each row, after it has waited for the previous one.
        unsafe { stream.launch(&kernel, grid(height), arguments) }?;
    }
    Ok(())
}
