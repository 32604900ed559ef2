//! The launch of `direct.cu`.

use std::sync::LazyLock;

use cudalane::{Grid, Result};

use super::super::problem::Problem;
use super::scope::Scope;
use super::work::{elements, overlapped, ragged};
use super::{Call, MAX_BLOCKS, Output, PROBLEM, STRIDES};
use crate::divisor::DIVISOR;
use crate::jit::{self, Family, Twin, Unit, files};
use crate::plan::{Costs, Target};

/// The kernel sums in one level, which is accurate for short runs only.
const MOST_KEYS: usize = 64;
const THREADS: usize = 128;
const RESIDENT_BLOCKS: usize = 4;
const LANE_CHANNELS: usize = 8;
const STEP_KEYS: usize = 4;

/// In the order of [`Scope::ALL`].
pub static UNITS: LazyLock<[Unit; 4]> = LazyLock::new(|| {
    const TWINS: &[Twin] = &[DIVISOR, STRIDES, PROBLEM];
    let files = files!["direct.cu", "channels.cuh", "query.cuh", "scores.cuh", "problem.cuh"];
    Scope::ALL.map(|scope| {
        let unit = Unit::new(Family::Portable, "attention-direct", files)
            .element(scope.element())
            .twins(TWINS)
            .expects("THREADS", THREADS)
            .expects("4 * QUADS", LANE_CHANNELS)
            .expects("STEP_KEYS", STEP_KEYS);
        scope.apply(unit)
    })
});

/// How many lanes share a row.
fn lanes(problem: &Problem) -> usize {
    problem.channels().div_ceil(LANE_CHANNELS).next_power_of_two()
}

fn blocks(problem: &Problem) -> usize {
    (problem.heads * problem.rows).div_ceil(THREADS / lanes(problem))
}

pub fn serves(problem: &Problem) -> bool {
    problem.keys <= MOST_KEYS && blocks(problem) <= MAX_BLOCKS
}

pub fn estimate(problem: &Problem, target: &Target, costs: &Costs) -> f64 {
    let [launch, per_element, per_block, per_step, per_shuffle, per_ragged, ref costs @ ..] =
        *costs;
    let [wait_per_block, wait_per_step, wait_per_shuffle, wait_per_ragged, ..] = *costs;
    let (blocks, steps) = (target.share(blocks(problem)).ceil(), problem.keys.div_ceil(STEP_KEYS));
    let (shuffles, ragged) = (f64::from(lanes(problem).ilog2()), ragged(problem));
    let step = per_step + shuffles * per_shuffle + ragged * per_ragged;
    let wait = wait_per_step + shuffles * wait_per_shuffle + ragged * wait_per_ragged;
    let busy = blocks * (per_block + steps as f64 * step);
    let waiting = (blocks / RESIDENT_BLOCKS as f64).ceil() * (wait_per_block + steps as f64 * wait);
    launch + overlapped([busy, waiting, elements(problem, target) * per_element])
}

pub fn run(call: Call, out: Output) -> Result<()> {
    let Call { stream, problem, argument, q, k, v, .. } = call;
    let kernel =
        jit::load(stream.device(), &UNITS[Scope::of(problem).index()], "attention_direct")?;
    let grid = Grid::new(blocks(problem), THREADS).overlap_previous(true);
    let implicit = call.implicit(out.log_sum_exp);
    let arguments = (argument, q, k, v, out.values, lanes(problem) as u32, implicit);
    // SAFETY: the arguments match direct.cu, which first waits for the previous kernel, and stays
    // within the arrays that `Problem` checked.
    unsafe { stream.launch(&kernel, grid, arguments) }
}
