//! Finds the first base that is not a point of the group.

use cudalane::{DeviceKind, Result, Stream, View};

use super::curves::Group;
use super::problem::{Problem, runs_on_host, shrinking};
use super::{cuda, invalid};

/// What [`Msm::check`](super::Msm::check) asks of each base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Check {
    /// Its coordinates are below the prime, and satisfy the curve's equation.
    OnCurve,
    /// Also, r times it is infinity. This costs a scalar multiplication for each base, except on
    /// BN254's G1, where it follows from the equation.
    InSubgroup,
}

/// `Defect` in points.cu has the same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Defect {
    Unreduced,
    OffCurve,
    OutsideSubgroup,
}

impl Defect {
    pub const ALL: [Self; 3] = [Self::Unreduced, Self::OffCurve, Self::OutsideSubgroup];

    pub fn describe(self, Group { name, .. }: &Group) -> String {
        match self {
            Self::Unreduced => format!("has a coordinate that is not below the prime of {name}"),
            Self::OffCurve => format!("is not on the curve of {name}"),
            Self::OutsideSubgroup => format!("is on the curve, but not in the subgroup {name}"),
        }
    }
}

/// The error counts the bases from `first`.
pub(super) fn on_device(
    problem: &Problem,
    stream: &Stream,
    points: View<'_, u64>,
    check: Check,
    first: usize,
) -> Result<()> {
    const DEFECTS: usize = Defect::ALL.len();
    let (group, form) = (problem.group, problem.point_form);
    let order = (check == Check::InSubgroup && group.has_cofactor).then_some(problem.order.p);
    let mut verdict = stream.upload(&[u64::MAX])?;
    if runs_on_host(stream, points.len()) {
        stream.compute("msm", (points, &mut verdict), move |(points, verdict)| {
            if let Some((index, defect)) = (group.cpu.check)(points, form, group.b, order) {
                verdict[0] = (index * DEFECTS + defect as usize) as u64;
            }
            Ok(())
        })?;
    } else {
        cuda::check(problem, stream, problem.bases(points), order.is_some(), verdict.view_mut())?;
    }
    if stream.device().kind() == DeviceKind::DryRun {
        return Ok(());
    }
    match stream.download(&verdict)?[0] as usize {
        usize::MAX => Ok(()),
        code => {
            let (index, defect) = (first + code / DEFECTS, Defect::ALL[code % DEFECTS]);
            Err(invalid(format!("the base at index {index} {}", defect.describe(group))))
        }
    }
}

pub(super) fn from_host(
    problem: &Problem,
    stream: &Stream,
    points: &[u64],
    check: Check,
) -> Result<()> {
    let limbs = problem.group.limbs();
    if points.is_empty() {
        return Ok(());
    }
    let mut piece = shrinking(problem.host_piece(stream, 0), points.len() / limbs, |len| {
        // SAFETY: each piece uploads the part that it then reads.
        unsafe { stream.uninit(len * limbs) }
    })?;
    for (i, part) in points.chunks(piece.len()).enumerate() {
        stream.upload_into(part, piece.slice_mut(..part.len())?)?;
        on_device(problem, stream, piece.slice(..part.len())?, check, i * piece.len() / limbs)?;
    }
    Ok(())
}
