//! The candidates for a product.

use std::{fmt, iter};

use cudalane::Result;

use super::call::{Call, Resources};
use super::kernels::{direct, f16x3, few_rows, gate, half, outer, reduce, tf32x3, tiled};
use super::norm;
use super::problem::Problem;
use crate::float::ElementType;
use crate::jit::Unit;
use crate::plan::{self, Candidate, Costs, SplitK, Target};

/// The kernels count tiles and items in 32 bits, so a larger C is computed in parts.
const MOST_OUTPUTS: usize = 1 << 30;

#[derive(Clone, Copy)]
enum Plan {
    Half(half::Schedule),
    F16x3 { tile: &'static f16x3::Tile, packs_b: bool },
    Tf32x3 { tile: &'static tf32x3::Tile, swaps: bool, split: SplitK },
    Tiled(&'static tiled::Tile, SplitK),
    Direct(direct::Spread, SplitK),
    Outer { swaps: bool },
}

impl Candidate for Plan {
    type Problem = Problem;

    fn unit(&self) -> &'static Unit {
        match self {
            Self::Half(schedule) => &schedule.tile.unit,
            Self::F16x3 { tile, .. } => &tile.tile.unit,
            Self::Tf32x3 { tile, .. } => &tile.0.unit,
            Self::Tiled(tile, _) => &tile.unit,
            Self::Direct(spread, _) => spread.unit,
            Self::Outer { .. } => &outer::UNIT,
        }
    }

    fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        match *self {
            Self::Half(schedule) => schedule.estimate(problem, target, costs),
            Self::F16x3 { tile, packs_b } => tile.estimate(problem, packs_b, target, costs),
            Self::Tf32x3 { tile, swaps, split } => {
                tile.estimate(problem, (swaps, split), target, costs)
            }
            Self::Tiled(tile, split) => tile.estimate(problem, split, target, costs),
            Self::Direct(spread, split) => spread.estimate(problem, split, target, costs),
            Self::Outer { swaps } => outer::estimate(problem, swaps, target, costs),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Half(schedule) => write!(f, "{schedule}"),
            Self::F16x3 { .. } | Self::Outer { swaps: false } => Ok(()),
            Self::Outer { swaps: true } => write!(f, "swapped"),
            Self::Tf32x3 { swaps: true, split, .. } => write!(f, "swapped {split}"),
            Self::Tf32x3 { split, .. } | Self::Tiled(_, split) => write!(f, "{split}"),
            Self::Direct(spread, split) => write!(f, "{spread} {split}"),
        }
    }
}

impl Plan {
    fn run(self, call: Call, resources: Resources) -> Result<()> {
        let target = &resources.target;
        match self {
            Self::Half(schedule) => schedule.run(call, resources),
            Self::F16x3 { tile, .. } => tile.run(call, target),
            Self::Outer { swaps } => outer::run(call.oriented(swaps)),
            Self::Tf32x3 { tile, swaps, split } => reduce::run(call, split, resources, |call| {
                tile.run(call.oriented(swaps), split, None, target)
            }),
            Self::Tiled(tile, split) => {
                reduce::run(call, split, resources, |call| tile.run(call, split))
            }
            Self::Direct(spread, split) => {
                reduce::run(call, split, resources, |call| spread.run(call, split))
            }
        }
    }
}

pub(super) fn run(call: Call, target: Target) -> Result<()> {
    if let Some(launch) = few_rows::Launch::choose(&call, &target) {
        return launch.run(call);
    }
    let resources = Resources::new(&call.problem, target);
    norm::before(call, |call| {
        if !call.problem.is_gated() {
            return run_in_parts(call, resources);
        }
        match choose(&call, resources) {
            Some(plan) => plan.run(call, resources),
            None => gate::run(call, |call| run_in_parts(call, resources)),
        }
    })
}

fn run_in_parts(call: Call, resources: Resources) -> Result<()> {
    let problem = call.problem;
    if problem.outputs() <= MOST_OUTPUTS {
        match choose(&call, resources) {
            Some(Plan::F16x3 { tile, packs_b }) if !tile.fits(&problem, packs_b, resources) => {}
            Some(plan) => return plan.run(call, resources),
            // With k = 0 there is only the epilogue.
            None => return reduce::finish(call, resources, None, 0),
        }
    }
    call.in_halves(|half| run_in_parts(half, resources))
}

fn choose(call: &Call, resources: Resources) -> Option<Plan> {
    plan::choose(&call.problem, &resources.target, candidates(call, resources))
}

/// For a gated product, only those that fuse the gate.
fn candidates<'a>(call: &'a Call, resources: Resources) -> Box<dyn Iterator<Item = Plan> + 'a> {
    let problem = &call.problem;
    let half = || half::schedules(problem, half::Alignment::of(call), resources).map(Plan::Half);
    match (call.element, problem.is_gated()) {
        _ if problem.k == 0 => Box::new(iter::empty()),
        (ElementType::F32, true) => Box::new(iter::empty()),
        (ElementType::F32, false) => Box::new(in_f32(problem, call.packed_b.is_none(), resources)),
        (ElementType::Bf16 | ElementType::F16, true) => Box::new(half()),
        (ElementType::Bf16 | ElementType::F16, false) => {
            Box::new(half().chain(portable(problem, resources)))
        }
    }
}

fn in_f32(problem: &Problem, packs_b: bool, resources: Resources) -> impl Iterator<Item = Plan> {
    let target = resources.target;
    let f16x3 = f16x3::TILES.iter().filter(move |tile| tile.serves(problem, &target));
    let f16x3 = f16x3.map(move |tile| Plan::F16x3 { tile, packs_b });
    let tf32x3 = tf32x3::TILES.iter().filter(move |tile| tile.serves(problem, &target));
    let tf32x3 = tf32x3.flat_map(move |tile| {
        tile.swaps(problem).flat_map(move |swaps| {
            let splits = tile.splits(problem, swaps, resources);
            splits.map(move |split| Plan::Tf32x3 { tile, swaps, split })
        })
    });
    let outer = outer::swaps(problem).map(|swaps| Plan::Outer { swaps });
    f16x3.chain(tf32x3).chain(portable(problem, resources)).chain(outer)
}

/// The kernels that come in every type.
fn portable(problem: &Problem, resources: Resources) -> impl Iterator<Item = Plan> {
    let element = resources.target.element;
    let tiled = tiled::tiles(element).flat_map(move |tile| {
        tile.splits(problem, resources).map(move |split| Plan::Tiled(tile, split))
    });
    let direct = direct::spreads(problem, element).flat_map(move |spread| {
        spread.splits(problem, resources).map(move |split| Plan::Direct(spread, split))
    });
    tiled.chain(direct)
}

#[cfg(test)]
mod tests;
