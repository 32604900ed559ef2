//! What the compute subcommands share: files in, one file out, or a dry run's report.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use cudalane::{Buffer, Pod, Stream};
use serde_json::json;

use crate::device::Choice;
use crate::npy::{Element, Input, Output};
use crate::say;

/// The most bytes of a result that are on the host at once.
const PIECE_BYTES: usize = 64 << 20;
/// Room that plans and CPU bodies may take for tables and scratch, and more for each thread. They
/// cannot survive its refusal, so it is tried first.
const HEADROOM_BYTES: usize = 32 << 20;
const HEADROOM_PER_THREAD: usize = 4 << 20;

/// The options of every compute subcommand.
#[derive(Args)]
pub struct JobOptions {
    /// The .npy file to write, or - for standard output
    #[arg(short, long, value_name = "FILE", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// Report the GPU memory that the job needs, without running it
    #[arg(long)]
    dry_run: bool,
    /// Print the dry run's report as JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
}

/// One run of a compute subcommand.
pub struct Job {
    pub stream: Stream,
    goal: Goal,
}

enum Goal {
    File(Output),
    Report { planned_for: String, json: bool },
}

impl JobOptions {
    /// Opens the device and the output. Check the inputs' shapes first, as that is quicker.
    pub fn start(&self, choice: Choice) -> Result<Job> {
        ensure_headroom()?;
        let (device, goal) = match self.output.as_ref().filter(|_| !self.dry_run) {
            Some(path) => (choice.open_and_explain()?, Goal::File(Output::create(path)?)),
            None => {
                let (device, planned_for) = choice.plan()?;
                (device, Goal::Report { planned_for, json: self.json })
            }
        };
        Ok(Job { stream: device.stream()?, goal })
    }
}

impl Job {
    pub fn is_dry_run(&self) -> bool {
        matches!(self.goal, Goal::Report { .. })
    }

    /// A file's elements on the device, in row-major order. A dry run does not read them.
    pub fn upload<T: Element>(&self, input: Input) -> Result<Buffer<T>> {
        self.upload_checked(input, |_: &mut [T]| Ok(()))
    }

    /// Like [`upload`](Self::upload), after `check` has seen the elements on the host.
    pub fn upload_checked<T: Element>(
        &self,
        input: Input,
        check: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<Buffer<T>> {
        let name = input.name();
        let load = || {
            if self.is_dry_run() {
                input.check_type::<T>()?;
                return Ok(self.stream.zeros(input.len())?);
            }
            let mut elements = input.read()?;
            check(&mut elements)?;
            let buffer = self.stream.upload(&elements)?;
            drop(elements);
            ensure_headroom().map(|()| buffer)
        };
        load().context(name)
    }

    /// A file's elements on the host, for work that uploads them in pieces.
    pub fn read<T: Element>(&self, input: Input) -> Result<Vec<T>> {
        let elements = input.read()?;
        ensure_headroom().map(|()| elements)
    }

    /// A zeroed result of this shape.
    pub fn result<T: Pod>(&self, shape: &[usize]) -> Result<Buffer<T>> {
        let allocate = || {
            let len = crate::npy::element_count(shape).context("its size overflows")?;
            let buffer = self.stream.zeros(len)?;
            ensure_headroom().map(|()| buffer)
        };
        allocate().with_context(|| format!("the result, of shape {shape:?}, is too large"))
    }

    /// Writes `result`, which has this shape, or prints the dry run's report.
    pub fn finish<T: Element>(self, result: &Buffer<T>, shape: &[usize]) -> Result<()> {
        let Self { stream, goal } = self;
        match goal {
            Goal::File(output) => {
                stream.synchronize()?;
                let piece = PIECE_BYTES / size_of::<T>();
                let pieces = (0..result.len()).step_by(piece).map(|start| {
                    Ok(stream.download(result.slice(start..result.len().min(start + piece))?)?)
                });
                output.write(shape, pieces)
            }
            Goal::Report { planned_for, json } => report(&stream, &planned_for, json),
        }
    }
}

fn ensure_headroom() -> Result<()> {
    let bytes = HEADROOM_BYTES + HEADROOM_PER_THREAD * rayon::current_num_threads();
    let mut probe = Vec::<u8>::new();
    let room = probe.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(&probe);
    ensure!(room, "out of memory: the host has no room left to work in");
    Ok(())
}

fn report(stream: &Stream, planned_for: &str, json: bool) -> Result<()> {
    let device = stream.device();
    let usage = device.usage().context("the device is not a dry run")?;
    let (name, capacity) = (device.name(), device.total_memory());
    if json {
        let report = json!({
            "peak_bytes": usage.peak_bytes,
            "total_bytes": usage.total_bytes,
            "fits": usage.fits,
            "device": name,
            "device_bytes": capacity,
            "planned_for": planned_for,
        });
        return Ok(say!("{report}")?);
    }
    let size = |bytes: usize| format!("{} ({bytes} bytes)", indicatif::BinaryBytes(bytes as u64));
    say!("planned for  {name} ({planned_for}), with {}", size(capacity))?;
    say!("peak         {}", size(usage.peak_bytes))?;
    say!("total        {}", size(usage.total_bytes))?;
    Ok(say!("The job {}.", if usage.fits { "fits" } else { "does not fit" })?)
}
