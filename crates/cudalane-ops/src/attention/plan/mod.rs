//! The candidates for an attention.

use std::fmt;

use cudalane::{Result, Stream};

use super::kernels::scope::Scope;
use super::kernels::{Call, Inputs, Output, ampere, direct, half, hopper, tiled};
use super::problem::{OPERATION, Problem};
use crate::Kernels;
use crate::jit::Unit;
use crate::plan::{self, Candidate, Costs, SplitK, Target};

/// Split-K is over the keys.
#[derive(Clone, Copy)]
enum Plan {
    Direct(Scope),
    Tiled(&'static tiled::Tile, SplitK),
    Ampere(&'static ampere::Tile, SplitK),
    Hopper(&'static hopper::Tile),
    Half(half::Plan),
}

impl Candidate for Plan {
    type Problem = Problem;

    fn unit(&self) -> &'static Unit {
        match self {
            Self::Direct(scope) => &direct::UNITS[scope.index()],
            Self::Tiled(tile, _) => &tile.unit,
            Self::Ampere(tile, _) => &tile.unit,
            Self::Hopper(tile) => &tile.unit,
            Self::Half(plan) => plan.unit(),
        }
    }

    fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        match *self {
            Self::Direct(_) => direct::estimate(problem, target, costs),
            Self::Tiled(tile, split) => tile.estimate(problem, split, target, costs),
            Self::Ampere(tile, split) => tile.estimate(problem, split, target, costs),
            Self::Hopper(tile) => tile.estimate(problem, target, costs),
            Self::Half(plan) => plan.estimate(problem, target, costs),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Direct(_) | Self::Hopper(_) => Ok(()),
            Self::Tiled(_, split) | Self::Ampere(_, split) => write!(f, "{split}"),
            Self::Half(plan) => plan.fmt(f),
        }
    }
}

impl Plan {
    fn run(self, call: Call, out: Output) -> Result<()> {
        match self {
            Self::Direct(_) => direct::run(call, out),
            Self::Tiled(tile, split) => tile.run(call, split, out),
            Self::Ampere(tile, split) => tile.run(call, split, out),
            Self::Hopper(tile) => tile.run(call, out),
            Self::Half(plan) => plan.run(call, out),
        }
    }
}

pub(super) fn run(
    stream: &Stream,
    problem: &Problem,
    kernels: Kernels,
    inputs: Inputs,
    out: Output,
) -> Result<()> {
    let target = Target::new(OPERATION, stream.device(), problem.element, kernels)?;
    let problem = &Problem { starts_aligned: inputs.start_aligned(&out), ..*problem };
    choose(problem, &target).run(Call::new(stream, &target, problem, inputs, &out), out)
}

fn choose(problem: &Problem, target: &Target) -> Plan {
    let chosen = plan::choose(problem, target, candidates(problem, target));
    chosen.unwrap_or(Plan::Tiled(tiled::general(problem), SplitK::whole(problem.keys)))
}

fn candidates(problem: &Problem, target: &Target) -> impl Iterator<Item = Plan> {
    let direct = direct::serves(problem).then_some(Plan::Direct(Scope::of(problem)));
    let tiled = tiled::TILES
        .iter()
        .filter(|tile| tile.serves(problem))
        .flat_map(|tile| tile.splits(problem, target).map(move |split| Plan::Tiled(tile, split)));
    let ampere = ampere::TILES
        .iter()
        .filter(|tile| tile.serves(problem, target))
        .flat_map(|tile| tile.splits(problem, target).map(move |split| Plan::Ampere(tile, split)));
    let hopper = hopper::TILES.iter().filter(|tile| tile.serves(problem)).map(Plan::Hopper);
    let half = half::candidates(problem, target).map(Plan::Half);
    direct.into_iter().chain(tiled).chain(ampere).chain(hopper).chain(half)
}

#[cfg(test)]
mod tests;
