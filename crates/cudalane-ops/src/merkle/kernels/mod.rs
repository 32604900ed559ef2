//! Launches the kernels of a tree, or plans them in a dry run.

mod layers;
mod open;
mod rows;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};
pub(super) use layers::hash_layers;
pub(super) use open::open;
pub(super) use rows::hash_rows;

use super::{DIGEST_LEN, Matrix};
use crate::jit::{Family, Twin, Unit, files, twin};
use crate::poseidon2::kernels::Schedule;
use crate::poseidon2::parameters::{INSTANCES, Instance};

/// One launch takes this many matrices.
const MOST_MATRICES: usize = 16;

/// A [`Matrix`], without its height. Its twin is in `layout.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Strided {
    data: u64,
    columns: u64,
    row_stride: u64,
    column_stride: u64,
}

impl Strided {
    const TWIN: Twin = twin!(Strided { data, columns, row_stride, column_stride });

    /// Describes one launch's matrices.
    fn table(matrices: &[Matrix<'_>]) -> [Self; MOST_MATRICES] {
        std::array::from_fn(|i| {
            matrices.get(i).map_or(Self::zeroed(), |Matrix { data, layout }| Self {
                data: data.address(),
                columns: layout.columns as u64,
                row_stride: layout.row_stride as u64,
                column_stride: layout.column_stride as u64,
            })
        })
    }
}

/// Cuts a list into each launch's part. Even an empty one takes a launch.
fn in_launches<T>(list: &[T]) -> impl Iterator<Item = (&[T], bool)> {
    let launches = list.len().div_ceil(MOST_MATRICES).max(1);
    (0..launches).map(move |launch| {
        let rest = &list[launch * MOST_MATRICES..];
        (&rest[..rest.len().min(MOST_MATRICES)], launch + 1 == launches)
    })
}

fn hash_unit(instance: &Instance) -> Unit {
    const TWINS: &[Twin] = &[Schedule::TWIN, Strided::TWIN, rows::Rows::TWIN];
    let files = files![
        "hash.cu",
        "layout.cuh",
        "../../poseidon2/kernels/permutation.cuh",
        "../../poseidon2/kernels/words.cuh",
        "../../field/kernels/monty31.cuh",
    ];
    let unit = Unit::new(Family::Portable, "merkle", files).twins(TWINS);
    instance.specialise(unit.expects("DIGEST", DIGEST_LEN))
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    INSTANCES.iter().map(hash_unit).chain([open::unit()])
}
