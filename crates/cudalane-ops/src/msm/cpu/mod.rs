//! The CPU bodies.

mod buckets;
mod coordinates;
mod point;

pub(super) use buckets::Sum;
use bytemuck::{cast_slice, cast_slice_mut};
pub(super) use coordinates::{Fp, Fp2, Prime};
use cudalane::Result;
use rayon::prelude::*;

use self::coordinates::Coordinate;
use self::point::{Affine, Point, is_infinity, read};
use super::Scalar;
use super::check::Defect;
use super::problem::Problem;
use crate::field::Form;

/// The index of the first bad point, and its fault.
type Verdict = Option<(usize, Defect)>;

/// The functions of this module for one field, on lists of limbs.
#[derive(Debug)]
pub(super) struct Bodies {
    pub sum: fn(Sum<'_>, &mut [u64]) -> Result<()>,
    pub encode: fn(&[u64], Form, &mut [u64]),
    pub multiples: fn(&Problem, &[u64], &[Scalar], &mut [u64]),
    pub check: fn(&[u64], Form, &[u64], Option<Scalar>) -> Verdict,
}

impl Bodies {
    pub const fn of<F: Coordinate>() -> Self {
        Self {
            sum: buckets::sum::<F>,
            encode: encode::<F>,
            multiples: multiples::<F>,
            check: check::<F>,
        }
    }
}

/// Copies coordinates in `form` into Montgomery form.
fn encode<F: Coordinate>(from: &[u64], form: Form, to: &mut [u64]) {
    to.copy_from_slice(from);
    if form == Form::Plain {
        cast_slice_mut(to).par_iter_mut().for_each(|x: &mut F| *x = x.encode());
    }
}

/// `base` is in Montgomery form.
fn multiples<F: Coordinate>(
    problem: &Problem,
    base: &[u64],
    scalars: &[Scalar],
    output: &mut [u64],
) {
    let base: Affine<F> = cast_slice(base)[0];
    cast_slice_mut(output).par_iter_mut().zip(scalars).for_each(|(output, &scalar)| {
        *output = Point::times(base, problem.plain(scalar)).to_affine(problem.point_form);
    });
}

/// `b` is plain. With an `order`, this checks the subgroup too.
fn check<F: Coordinate>(points: &[u64], form: Form, b: &[u64], order: Option<Scalar>) -> Verdict {
    let (points, b) = (cast_slice::<_, Affine<F>>(points), cast_slice::<_, F>(b)[0].encode());
    let defect = |point: &Affine<F>| {
        let [x, y] = read(*point, form);
        if is_infinity(point) {
            None
        } else if point.iter().any(|&x| x.encode().decode() != x) {
            Some(Defect::Unreduced)
        } else if y.squared() != x.squared() * x + b {
            Some(Defect::OffCurve)
        } else {
            order
                .filter(|&r| !Point::times([x, y], r).is_infinity())
                .map(|_| Defect::OutsideSubgroup)
        }
    };
    let index = points.par_iter().position_first(|point| defect(point).is_some())?;
    Some((index, defect(&points[index])?))
}
