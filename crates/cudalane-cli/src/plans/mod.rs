//! `cudalane time-plans`: times each candidate that the planner weighs, for `cargo xtask fit`.
//!
//! A line of output has a problem's numbers, and then for each candidate a tab, its name, `=` and
//! its median time in nanoseconds with a cold L2 cache.

pub mod cases;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use cudalane::{Buffer, DeviceKind, EventOptions, Stream};
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{Float, Operation, probe};
use fastrand::Rng;
use rayon::prelude::*;

use self::cases::{Cases, NOISE, Run};
use crate::bench::{FLUSH_BYTES, gaussian, median};
use crate::device::Choice;
use crate::say;

/// The benchmarks draw their shapes from small seeds.
const SEED: u64 = 0x706c_616e;
const RUNS: usize = 3;
/// A candidate is left out if its estimate is this many times the best one's.
const HOPELESS: f64 = 5.0;

#[derive(Args)]
pub struct Options {
    #[arg(value_parser = PossibleValuesParser::new(cases::F32.iter().map(|cases| cases.operation)))]
    operation: String,
    /// The element type
    #[arg(long, value_name = "TYPE", value_parser = ["f32", "bf16"], default_value = "f32")]
    dtype: String,
    /// How many seeded problems to time
    #[arg(long, value_name = "N", default_value_t = 400)]
    count: usize,
    /// How many problems to pass over first, to continue an earlier run
    #[arg(long, value_name = "N", default_value_t = 0)]
    skip: usize,
}

impl Options {
    pub fn run(self, choice: Choice) -> Result<()> {
        match &*self.dtype {
            "bf16" => self.time_all(choice, cases::BF16),
            _ => self.time_all(choice, cases::F32),
        }
    }

    fn time_all<T: Float>(&self, choice: Choice, all: &[Cases<T>]) -> Result<()> {
        let device = choice.open()?;
        ensure!(device.kind() == DeviceKind::Cuda, "only a GPU has plans to time, not {device}");
        let cases = all.iter().find(|cases| cases.operation == self.operation);
        let cases = cases.context("it has no problems in that type")?;
        let is_timed = |one: &Operation| format!("{one:?}").eq_ignore_ascii_case(&self.operation);
        let timed: Vec<_> = Operation::ALL.iter().copied().filter(is_timed).collect();
        cudalane_ops::preload(&device, &timed)?;
        let (stream, mut rng) = (device.stream()?, Rng::with_seed(SEED));
        let noise: Vec<T> = gaussian(1, NOISE).into_par_iter().map(T::narrow).collect();
        let (noise, mut flush) = (stream.upload(&noise)?, stream.zeros(FLUSH_BYTES)?);

        say!("# {}", device.name())?;
        let drawn = std::iter::repeat_with(|| (cases.draw)(&mut rng)).flatten();
        for numbers in drawn.skip(self.skip).take(self.count) {
            let mut line = numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(" ");
            let mut run = (cases.prepare)(&numbers, &stream, noise.view())?;
            for name in contenders(&mut run).context(line.clone())? {
                let timed = probe::forcing(&name, || time(&stream, &mut flush, &mut run));
                line += &format!("\t{name}={:.0}", timed.context(format!("{numbers:?}, {name}"))?);
            }
            say!("{line}")?;
        }
        Ok(())
    }
}

fn contenders(run: &mut Run) -> Result<Vec<String>> {
    let (ran, weighed) = probe::weighed(run);
    ran?;
    let estimates: BTreeMap<_, _> =
        weighed.into_iter().map(|one| (one.name, (one.estimate)(&one.costs))).collect();
    let best = estimates.values().copied().fold(f64::INFINITY, f64::min);
    Ok(estimates.into_iter().filter(|one| one.1 <= HOPELESS * best).map(|one| one.0).collect())
}

fn time(stream: &Stream, flush: &mut Buffer<u8>, run: &mut Run) -> Result<f64> {
    let timed = EventOptions::new().timing(true);
    let mut span = |_| -> Result<_> {
        stream.fill(&mut *flush, 0)?;
        let start = stream.record_with(timed)?;
        run()?;
        Ok((start, stream.record_with(timed)?))
    };
    let spans = (0..RUNS).map(&mut span).collect::<Result<Vec<_>>>()?;
    let times = spans.iter().map(|(start, end)| Ok(1e9 * end.elapsed_since(start)?.as_secs_f64()));
    Ok(median(times.collect::<Result<_>>()?))
}
