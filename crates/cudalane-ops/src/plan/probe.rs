//! For this workspace's own tools, and not stable: sees and overrides the planner's choices on the
//! calling thread, so that every candidate can be timed and its costs fitted. It also has the
//! conversions that those tools need.

use std::cell::RefCell;

use super::costs::Fitted;
use super::{Candidate, Costs, Target};
pub use crate::float::ViaF32;

/// A candidate that the planner weighed.
#[allow(missing_debug_implementations)]
pub struct Weighed {
    /// Its name, which starts with its unit's id.
    pub name: String,
    /// Its unit's constants.
    pub costs: Vec<f64>,
    /// Its time in nanoseconds, given such constants.
    pub estimate: Box<Estimate>,
}

type Estimate = dyn Fn(&[f64]) -> f64;

enum Probe {
    Listing(Vec<Weighed>),
    Forcing(String),
}

thread_local!(static PROBE: RefCell<Option<Probe>> = const { RefCell::new(None) });

/// Runs `work`, and also returns the candidates that it weighed.
pub fn weighed<R>(work: impl FnOnce() -> R) -> (R, Vec<Weighed>) {
    PROBE.set(Some(Probe::Listing(Vec::new())));
    match (work(), PROBE.take()) {
        (result, Some(Probe::Listing(weighed))) => (result, weighed),
        (result, _) => (result, Vec::new()),
    }
}

/// Runs `work` with no candidate but the one of this `name`.
pub fn forcing<R>(name: &str, work: impl FnOnce() -> R) -> R {
    PROBE.set(Some(Probe::Forcing(name.into())));
    let result = work();
    PROBE.set(None);
    result
}

pub(super) fn admits<C: Candidate>(
    &problem: &C::Problem,
    &target: &Target,
    candidate: C,
    fitted: &Fitted,
) -> bool {
    let estimate = move |given: &[f64]| {
        let costs: Costs = std::array::from_fn(|at| given.get(at).copied().unwrap_or(0.0));
        candidate.estimate(&problem, &target, &costs)
    };
    let consult = |probe: &RefCell<_>| match &mut *probe.borrow_mut() {
        None => true,
        Some(Probe::Forcing(name)) => candidate.name() == *name,
        Some(Probe::Listing(weighed)) => {
            let (name, costs) = (candidate.name(), fitted.costs[..fitted.count].to_vec());
            weighed.push(Weighed { name, costs, estimate: Box::new(estimate) });
            true
        }
    };
    // A thread that is ending has no probe.
    PROBE.try_with(consult).unwrap_or(true)
}
