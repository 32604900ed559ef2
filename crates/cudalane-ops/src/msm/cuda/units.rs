//! The compiled kernels, and the constants that they share with the host.

use bytemuck::{Pod, Zeroable, cast};

use super::sort::Pass;
use crate::field::Form;
use crate::jit::{Family, Twin, Unit, files, twin};
use crate::msm::check::Defect;
use crate::msm::curves::{GROUPS, Group};
use crate::msm::problem::Problem;
use crate::msm::windows::{MOST_COPIES, Windows};

/// In a block of sum.cu or points.cu.
pub(super) const THREADS: usize = 128;
pub(super) const SHORTEST_CHUNK: usize = 8;
pub(super) const MERGED: usize = 4;
/// The lanes that share a point in team.cuh.
pub(super) const TEAM: usize = 4;
pub(super) const DIGIT_THREADS: usize = 256;
pub(super) const SORT_THREADS: usize = 512;
pub(super) const TILE: usize = 4096;

/// How to read scalars. Its twin is in `scalar.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Order {
    r: [u32; 8],
    /// A Montgomery product with this gives a scalar's plain value.
    factor: [u32; 8],
    negated_inverse: u32,
    is_plain: u32,
}

impl Order {
    const TWIN: Twin = twin!(Order { r, factor, negated_inverse, is_plain });

    pub fn of(Problem { order, scalar_form, .. }: &Problem) -> Self {
        let is_plain = *scalar_form == Form::Plain;
        Self {
            r: cast(order.p),
            factor: cast(if is_plain { order.one() } else { [1, 0, 0, 0] }),
            negated_inverse: order.negated_inverse[0] as u32,
            is_plain: is_plain.into(),
        }
    }
}

pub(super) fn sort() -> Unit {
    const TWINS: &[Twin] = &[Order::TWIN, Pass::TWIN, Windows::TWIN];
    let files = files![
        "../kernels/sort.cu",
        "../kernels/layout.cuh",
        "../kernels/scalar.cuh",
        "../../field/kernels/montgomery.cuh",
    ];
    Unit::new(Family::Portable, "msm-sort", files)
        .twins(TWINS)
        .expects("DIGIT_THREADS", DIGIT_THREADS)
        .expects("THREADS", SORT_THREADS)
        .expects("TILE", TILE)
}

/// The files of a unit that includes `group.cuh`.
macro_rules! with_group {
    ($($path:literal),+) => {
        files![
            $($path,)+
            "../kernels/group.cuh",
            "../kernels/primes.cuh",
            "../../field/kernels/fixed.cuh",
            "../../field/kernels/montgomery.cuh",
        ]
    };
}

fn specialise(unit: Unit, group: &Group) -> Unit {
    let [prime, field] = group.in_cuda;
    let unit = unit.expects("sizeof(Affine)", 8 * group.limbs()).expects("THREADS", THREADS);
    unit.define("PRIME", prime).define("FIELD", field)
}

pub(super) fn sum(group: &Group) -> Unit {
    const TWINS: &[Twin] = &[Windows::TWIN];
    let unit = Unit::new(
        Family::Portable,
        "msm-sum",
        with_group!["../kernels/sum.cu", "../kernels/layout.cuh", "../kernels/team.cuh"],
    )
    .twins(TWINS)
    .expects("SHORTEST_CHUNK", SHORTEST_CHUNK)
    .expects("MERGED", MERGED)
    .expects("TEAM", TEAM);
    specialise(unit, group).define("MIN_BLOCKS", group.resident_blocks)
}

pub(super) fn points(group: &Group) -> Unit {
    const TWINS: &[Twin] = &[Order::TWIN];
    let unit = Unit::new(
        Family::Portable,
        "msm-points",
        with_group!["../kernels/points.cu", "../kernels/scalar.cuh"],
    )
    .twins(TWINS)
    .expects("MOST_COPIES", MOST_COPIES)
    .expects("DEFECTS", Defect::ALL.len())
    .expects("OFF_CURVE", Defect::OffCurve as usize);
    specialise(unit, group)
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    GROUPS.iter().flat_map(|group| [sum(group), points(group)]).chain([sort()])
}
