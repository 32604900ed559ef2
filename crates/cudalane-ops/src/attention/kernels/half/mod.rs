//! The 16-bit tensor-core kernels: `decode` for a few rows, and `hopper` and `ampere` for many.

mod ampere;
mod decode;
mod hopper;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::RangeInclusive;

use cudalane::Result;

use super::super::problem::Problem;
use super::{Call, Output};
use crate::float::ElementType;
use crate::jit::Unit;
use crate::plan::{Costs, SplitK, Target};

const WARP: usize = 32;
/// The bytes in an element.
const BYTES: usize = 2;
/// A row's largest product gives its largest score only if the scale is above zero. Within this
/// range it is also an ordinary number in base two.
const SCALES: RangeInclusive<f32> = 1e-30..=1e30;

/// Lists a kernel's own files, and then those that all share.
macro_rules! sources {
    ($($path:literal),+) => {
        $crate::jit::files![
            $($path),+,
            "exact.cuh",
            "softmax.cuh",
            "arrays.cuh",
            "../query.cuh",
            "../channels.cuh",
            "../scores.cuh",
            "../split_k.cuh",
            "../problem.cuh"
        ]
    };
}
use sources;

/// What a variant of any of the kernels is built for.
#[derive(Clone, Copy, PartialEq)]
struct Width {
    element: ElementType,
    /// Narrower rows are padded to this.
    channels: usize,
}

impl Width {
    const CHANNELS: [usize; 3] = [64, 128, 256];

    fn all() -> impl Iterator<Item = Self> {
        let of = |element| Self::CHANNELS.map(|channels| Self { element, channels });
        ElementType::HALVES.into_iter().flat_map(of)
    }

    /// The width for a problem, unless it is left to the portable kernels.
    fn of(problem: &Problem) -> Option<Self> {
        let is_served = problem.starts_aligned
            && problem.has_aligned_rows()
            && ![problem.keys, problem.dimension, problem.value_dimension].contains(&0)
            && SCALES.contains(&problem.scale);
        let fits =
            |width: &Self| width.element == problem.element && width.channels >= problem.channels();
        Self::all().find(fits).filter(|_| is_served)
    }

    fn variant(self, unit: Unit) -> Unit {
        unit.element(self.element).define("CHANNELS", self.channels)
    }
}

/// The bytes of K and V that the queries of one head see.
fn head_bytes(problem: &Problem) -> usize {
    problem.seen_keys() * (problem.dimension + problem.value_dimension) * BYTES
}

#[derive(Clone, Copy)]
pub enum Plan {
    Decode(&'static decode::Tile, decode::Spread),
    Ampere(&'static ampere::Tile, SplitK),
    Hopper(&'static hopper::Tile, hopper::Order),
}

impl Plan {
    pub fn unit(&self) -> &'static Unit {
        match self {
            Self::Decode(tile, _) => &tile.unit,
            Self::Ampere(tile, _) => &tile.unit,
            Self::Hopper(tile, _) => &tile.unit,
        }
    }

    pub fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        match *self {
            Self::Decode(tile, spread) => tile.estimate(problem, spread, target, costs),
            Self::Ampere(tile, split) => tile.estimate(problem, split, target, costs),
            Self::Hopper(tile, order) => tile.estimate(problem, order, target, costs),
        }
    }

    pub fn run(self, call: Call, out: Output) -> Result<()> {
        match self {
            Self::Decode(tile, spread) => tile.run(call, spread, out),
            Self::Ampere(tile, split) => tile.run(call, split, out),
            Self::Hopper(tile, order) => tile.run(call, order, out),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Decode(_, spread) => spread.fmt(f),
            Self::Ampere(_, split) => split.fmt(f),
            Self::Hopper(_, order) => order.fmt(f),
        }
    }
}

pub fn candidates(problem: &Problem, target: &Target) -> impl Iterator<Item = Plan> {
    Width::of(problem).into_iter().flat_map(move |width| {
        let decode = decode::TILES.iter().filter(move |tile| tile.serves(width, problem));
        let decode = decode.flat_map(|tile| {
            tile.spreads(problem, target).map(move |spread| Plan::Decode(tile, spread))
        });
        let ampere = ampere::TILES.iter().filter(move |tile| tile.serves(width, problem));
        let ampere = ampere.flat_map(|tile| {
            tile.splits(problem, target).map(move |split| Plan::Ampere(tile, split))
        });
        let hopper = hopper::TILES.iter().filter(move |tile| tile.serves(width, problem));
        let hopper = hopper.map(|tile| Plan::Hopper(tile, tile.order(problem, target)));
        decode.chain(ampere).chain(hopper)
    })
}

pub fn units() -> impl Iterator<Item = Unit> {
    let decode = decode::TILES.iter().map(|tile| &tile.unit);
    let ampere = ampere::TILES.iter().map(|tile| &tile.unit);
    decode.chain(ampere).chain(hopper::TILES.iter().map(|tile| &tile.unit)).cloned()
}
