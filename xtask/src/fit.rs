//! Fits the planner's costs to the timings that `cudalane time-plans` printed.
//!
//! Each file in `xtask/timings` has a file of costs with the same name. A unit's constants are a
//! least-squares fit of the logarithm of its estimates, which starts from the present ones.

#[allow(dead_code)]
#[path = "../../crates/cudalane-cli/src/plans/cases/mod.rs"]
mod cases;

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use cudalane::{Device, Profile};
use cudalane_ops::Float;
use cudalane_ops::probe::{self, Weighed};
use levenberg_marquardt::{LeastSquaresProblem, LevenbergMarquardt};
use nalgebra::{DMatrix, DVector, Dyn, Owned};

/// How strongly a constant that the timings say little about is held where it was.
const INERTIA: f64 = 0.05;
/// The step, in a constant's logarithm, by which derivatives are taken.
const STEP: f64 = 1e-5;

/// A candidate's measured time.
struct Sample {
    problem: usize,
    candidate: Weighed,
    nanoseconds: f64,
    /// Lower for one that is far slower than its problem's best, which only has to lose.
    weight: f64,
}

type Table = BTreeMap<String, Vec<f64>>;

impl Sample {
    fn unit(&self) -> &str {
        self.candidate.name.split(' ').next().unwrap_or_default()
    }
}

pub fn run(only: &str) -> Result<()> {
    for entry in fs::read_dir(crate::workspace().join("xtask/timings"))? {
        let (name, timings) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        let name = name.to_string_lossy();
        if !name.contains(only) {
            continue;
        }
        let path = crate::workspace().join("crates/cudalane-ops/src/plan/costs").join(&*name);
        let timings = fs::read_to_string(timings)?;
        let samples = match name.contains("-bf16-") {
            true => read(cases::BF16, &name, &timings),
            false => read(cases::F32, &name, &timings),
        };
        let samples = samples.context(name.to_string())?;
        let mut table = Table::new();
        for line in fs::read_to_string(&path)?.lines() {
            let (unit, costs) = line.split_once(' ').context("a unit has no costs")?;
            table.insert(unit.into(), costs.split(' ').map(str::parse).collect::<Result<_, _>>()?);
        }
        println!("{name}, before: {}", regret(&samples, &table));
        for (unit, costs) in &mut table {
            let samples: Vec<_> = samples.iter().filter(|sample| sample.unit() == unit).collect();
            let (start, count) = (DVector::from_column_slice(costs).map(f64::ln), samples.len());
            let fit = Fit { samples, logarithms: start.clone(), start };
            let (fit, report) = LevenbergMarquardt::new().minimize(fit);
            let spread = (2.0 * report.objective_function / count.max(1) as f64).sqrt();
            println!("  {unit}: {count} timings, off by {:.0}%", 100.0 * spread);
            *costs = fit.logarithms.iter().map(|cost| cost.exp()).collect();
        }
        println!("{name}, after: {}", regret(&samples, &table));
        let line = |(unit, costs): (&String, &Vec<f64>)| {
            costs.iter().fold(unit.clone(), |line, cost| format!("{line} {cost:.3e}")) + "\n"
        };
        fs::write(path, table.iter().map(line).collect::<String>())?;
    }
    Ok(())
}

/// Plans each problem again in a dry run, and pairs its candidates with their times.
fn read<T: Float>(all: &[cases::Cases<T>], name: &str, timings: &str) -> Result<Vec<Sample>> {
    let cases = all.iter().find(|cases| name.starts_with(&format!("{}-", cases.operation)));
    let cases = cases.context("its name starts with no operation's")?;
    ensure!(name.ends_with("-sm90.txt"), "a dry run has a profile only for sm_90");
    let stream = Device::dry_run(Profile::h100()).stream()?;
    let (noise, mut samples) = (stream.zeros(cases::NOISE)?, Vec::new());
    for (problem, line) in timings.lines().enumerate().filter(|(_, line)| !line.starts_with('#')) {
        let mut fields = line.split('\t');
        let numbers = fields.next().unwrap_or_default().split(' ').map(str::parse);
        let numbers = numbers.collect::<Result<Vec<usize>, _>>()?;
        let times = fields.filter_map(|field| field.split_once('='));
        let times = times.map(|(name, time)| Ok((name, time.parse()?)));
        let mut times = times.collect::<Result<BTreeMap<&str, f64>>>()?;
        let best = times.values().copied().fold(f64::INFINITY, f64::min);

        let (ran, weighed) = probe::weighed((cases.prepare)(&numbers, &stream, noise.view())?);
        ran?;
        samples.extend(weighed.into_iter().filter_map(|candidate| {
            let nanoseconds = times.remove(&*candidate.name)?;
            Some(Sample { problem, candidate, nanoseconds, weight: (best / nanoseconds).sqrt() })
        }));
    }
    Ok(samples)
}

/// How much slower the planner's choices are than the fastest candidates.
fn regret(samples: &[Sample], table: &Table) -> String {
    let problems = samples.chunk_by(|a, b| a.problem == b.problem).filter_map(|candidates| {
        let estimate = |sample: &Sample| (sample.candidate.estimate)(&table[sample.unit()]);
        let chosen = candidates.iter().min_by(|a, b| estimate(a).total_cmp(&estimate(b)))?;
        let best = candidates.iter().map(|one| one.nanoseconds).fold(f64::INFINITY, f64::min);
        Some((chosen.nanoseconds / best, chosen.problem + 1))
    });
    let ratios: Vec<_> = problems.collect();
    let mean = (ratios.iter().map(|ratio| ratio.0.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let (worst, line) =
        ratios.iter().copied().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    format!("choices take {mean:.3}× the best time, and at worst {worst:.2}× (line {line})")
}

/// One unit's constants, as logarithms, which keeps them positive.
struct Fit<'a> {
    samples: Vec<&'a Sample>,
    start: DVector<f64>,
    logarithms: DVector<f64>,
}

impl Fit<'_> {
    fn errors(&self, logarithms: &DVector<f64>) -> DVector<f64> {
        let costs = logarithms.map(f64::exp);
        let errors = self.samples.iter().map(|sample| {
            sample.weight
                * ((sample.candidate.estimate)(costs.as_slice()) / sample.nanoseconds).ln()
        });
        let moves = (logarithms - &self.start) * INERTIA;
        DVector::from_vec(errors.chain(moves.iter().copied()).collect())
    }
}

impl LeastSquaresProblem<f64, Dyn, Dyn> for Fit<'_> {
    type ResidualStorage = Owned<f64, Dyn>;
    type JacobianStorage = Owned<f64, Dyn, Dyn>;
    type ParameterStorage = Owned<f64, Dyn>;

    fn set_params(&mut self, logarithms: &DVector<f64>) {
        self.logarithms.copy_from(logarithms);
    }

    fn params(&self) -> DVector<f64> {
        self.logarithms.clone()
    }

    fn residuals(&self) -> Option<DVector<f64>> {
        Some(self.errors(&self.logarithms))
    }

    fn jacobian(&self) -> Option<DMatrix<f64>> {
        let here = self.errors(&self.logarithms);
        let slope = |index: usize| {
            let mut moved = self.logarithms.clone();
            moved[index] += STEP;
            (self.errors(&moved) - &here) / STEP
        };
        Some(DMatrix::from_columns(&(0..self.logarithms.len()).map(slope).collect::<Vec<_>>()))
    }
}
