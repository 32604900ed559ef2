//! The candidates for a convolution.

use std::fmt;
use std::sync::Mutex;

use cudalane::Result;

use super::kernels::{Call, ampere, direct, half, hopper, tiled};
use super::problem::{Problem, invalid};
use crate::float::ElementType;
use crate::jit::{Family, Unit, lock};
use crate::plan::{self, Candidate, Costs, Target};

#[derive(Clone, Copy)]
enum Plan {
    Direct(direct::Plan),
    Tiled(tiled::Plan),
    Ampere(ampere::Plan),
    Hopper(hopper::Plan),
    Half(half::Plan),
}

/// Evaluates `$body` with `$plan` as the kernel's own plan.
macro_rules! of_kernel {
    ($whole:expr, $plan:ident => $body:expr) => {
        match $whole {
            Plan::Direct($plan) => $body,
            Plan::Tiled($plan) => $body,
            Plan::Ampere($plan) => $body,
            Plan::Hopper($plan) => $body,
            Plan::Half($plan) => $body,
        }
    };
}

impl Candidate for Plan {
    type Problem = Problem;

    fn unit(&self) -> &'static Unit {
        of_kernel!(self, plan => plan.unit())
    }

    fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        of_kernel!(self, plan => plan.estimate(problem, target, costs))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        of_kernel!(self, plan => plan.fmt(f))
    }
}

/// Plans one layer's calls. Weighing every candidate takes longer than a launch, and a layer mostly
/// sees one shape, so the last choice is kept.
#[derive(Default)]
pub(super) struct Planner(Mutex<Option<(Key, Plan)>>);

/// All that a choice depends on, but for the layer: the sizes of the images, and the kind of GPU.
type Key = ([usize; 3], (u32, u32), usize);

impl Planner {
    fn choose(&self, problem: &Problem, target: &Target, packed: bool) -> Option<Plan> {
        let images = [problem.batch, problem.y.input, problem.x.input];
        let key = (images, target.capability, target.multiprocessors);
        let kept = lock(&self.0).filter(|(last, _)| *last == key).map(|(_, plan)| plan);
        // A kept plan goes through the shared planner too, which logs it and may be overruled.
        plan::choose(problem, target, kept).or_else(|| {
            let best = plan::choose(problem, target, candidates(problem, target, packed))?;
            *lock(&self.0) = Some((key, best));
            Some(best)
        })
    }

    pub fn run(&self, call: Call, target: &Target) -> Result<()> {
        let best = self.choose(&call.problem, target, call.packed.is_some());
        let best = best.ok_or_else(|| invalid("no kernel takes this shape".into()))?;
        of_kernel!(best, plan => plan.run(call))
    }
}

impl fmt::Debug for Planner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let last = lock(&self.0).map(|(_, plan)| plan.name());
        f.debug_tuple("Planner").field(&last).finish()
    }
}

/// The tensor cores have candidates only if the filters were `packed` for them.
fn candidates(problem: &Problem, target: &Target, packed: bool) -> impl Iterator<Item = Plan> {
    let (split, whole) = match target.element {
        ElementType::F32 => (packed, false),
        ElementType::Bf16 | ElementType::F16 => (false, packed),
    };
    let usable = |family| split && target.allows(family);
    let half = whole.then(|| half::plans(problem, target).map(Plan::Half));
    let ampere = usable(Family::Ampere).then(|| ampere::plans(problem, target).map(Plan::Ampere));
    let hopper = usable(Family::Hopper).then(|| hopper::plans(problem, target).map(Plan::Hopper));
    direct::plans(problem, target)
        .map(Plan::Direct)
        .chain(tiled::plans(problem, target).map(Plan::Tiled))
        .chain(ampere.into_iter().flatten())
        .chain(hopper.into_iter().flatten())
        .chain(half.into_iter().flatten())
}

#[cfg(test)]
mod tests;
