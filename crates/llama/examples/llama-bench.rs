//! Checks the model against transformers, and times it beside `torch.compile`.
//!
//! ```sh
//! python bench/torch/llama.py SmolLM2-135M SmolLM2-135M
//! cargo run --release --example llama-bench -- SmolLM2-135M
//! ```
//!
//! It prints a report in the form of `cudalane bench --json`.

#![forbid(unsafe_code)]

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytemuck::pod_collect_to_vec;
use clap::Parser;
use cudalane::{Device, EventOptions, Stream};
use cudalane_ops::{Float, bf16};
use llama_example::{Config, Model, Sampling, Session, Weights};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use testkit::relative_error;

const PROMPT: usize = 512;
/// Gives the cache the peer's capacity.
const NEW_TOKENS: usize = 128;
const RUNS: usize = 21;
/// Larger than any card's L2 cache.
const FLUSH_BYTES: usize = 256 << 20;
/// The most error in f32, and the most in bf16 as a multiple of transformers' own.
const F32_LIMIT: f64 = 1e-5;
const BF16_LIMIT: f64 = 1.5;

#[derive(Parser)]
#[command(about = "Check and time the Llama example")]
struct Options {
    /// Folders that bench/torch/llama.py wrote
    #[arg(required = true)]
    folders: Vec<PathBuf>,
    /// Only time decode on the CPU, in bf16 beside f32. Any model's folder will do
    #[arg(long)]
    cpu: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = if options.cpu { Device::cpu() } else { Device::cuda(0)? };
    let (stream, mut rows) = (device.stream()?, Vec::new());
    for folder in &options.folders {
        let name = folder.file_name().unwrap_or_default().display();
        let run = if options.cpu { on_cpu } else { on_gpu };
        let cases = run(&stream, folder, &Config::read(folder)?, &Weights::read(folder)?);
        for Case { name: case, ms, error, mut peers } in cases.with_context(|| name.to_string())? {
            for peer in &mut peers {
                let speedup = peer["ms"].as_f64().map(|theirs| theirs / ms);
                *peer = json!({ "name": peer["peer"], "ms": peer["ms"], "error": peer["error"], "speedup": speedup });
            }
            let case = format!("{name} {case}");
            rows.push(
                json!({ "suite": "llama", "case": case, "ms": ms, "error": error, "peers": peers }),
            );
        }
    }
    println!(
        "{:#}",
        json!({ "device": device.to_string(), "name": device.name(), "results": rows })
    );
    Ok(())
}

struct Case {
    name: String,
    ms: f64,
    error: Option<f64>,
    /// As the peer prints them.
    peers: Vec<Value>,
}

fn on_gpu(stream: &Stream, folder: &Path, config: &Config, weights: &Weights) -> Result<Vec<Case>> {
    let reference = Reference::read(folder, config.vocabulary)?;
    let (_, errors) = reference.run(stream, &Model::<f32>::load(stream, config, weights)?, 2)?;
    eprintln!(
        "In f32, prefill and decode are {:.1e} and {:.1e} from transformers in f64",
        errors[0], errors[1]
    );
    ensure!(errors.iter().all(|&error| error <= F32_LIMIT), "the f32 logits are wrong");

    let peers = fs::read_to_string(folder.join("peer.jsonl"))?;
    let peers: Vec<Value> = peers.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let case = |name: String, ms, error| {
        let peers = peers.iter().filter(|peer| peer["case"] == name).cloned().collect();
        Case { name, ms, error: Some(error), peers }
    };
    let (model, mut cases) = (Model::<bf16>::load(stream, config, weights)?, Vec::new());
    for batch in [1, reference.tokens.len()] {
        let (mut session, errors) = reference.run(stream, &model, batch)?;
        for (step, error) in errors.into_iter().enumerate() {
            let theirs = reference.error(&reference.rows(&reference.rounded, batch, step), step);
            ensure!(
                error <= BF16_LIMIT * theirs,
                "the error is {error:.1e}; transformers has {theirs:.1e}"
            );
        }
        let ms = median_ms(stream, || session.decode(stream))?;
        cases.push(case(format!("decode, batch {batch}"), ms, errors[1]));
        if batch == 1 {
            let graph = stream.device().capture(|stream| session.prefill(stream))?;
            let ms = median_ms(stream, || Ok(stream.replay(&graph)?))?;
            cases.push(case(format!("prefill {PROMPT}"), ms, errors[0]));
        }
    }
    Ok(cases)
}

/// Device time, from a cold L2 cache, as the peer measures it.
fn median_ms(stream: &Stream, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let (mut flush, timed) = (stream.zeros::<u8>(FLUSH_BYTES)?, EventOptions::new().timing(true));
    let spans = (0..RUNS).map(|_| {
        stream.fill(&mut flush, 0)?;
        let start = stream.record_with(timed)?;
        work()?;
        Ok((start, stream.record_with(timed)?))
    });
    let spans: Vec<_> = spans.collect::<Result<_>>()?;
    let times = spans.iter().map(|(start, end)| end.elapsed_since(start));
    let mut times: Vec<_> = times.collect::<Result<_, _>>()?;
    times.sort();
    Ok(1e3 * times[RUNS / 2].as_secs_f64())
}

fn on_cpu(stream: &Stream, _: &Path, config: &Config, weights: &Weights) -> Result<Vec<Case>> {
    fn decode<T: Float>(stream: &Stream, model: &Model<T>) -> Result<(f64, Vec<f32>)> {
        let mut session = Session::new(stream, model, &[vec![0]], NEW_TOKENS, Sampling::default())?;
        session.prefill(stream)?;
        let times = (0..RUNS as u32).map(|token| {
            session.force(stream, &[token])?;
            let start = Instant::now();
            session.decode(stream).map(|()| start.elapsed())
        });
        let mut times: Vec<_> = times.collect::<Result<_>>()?;
        times.sort();
        Ok((1e3 * times[RUNS / 2].as_secs_f64(), session.logits(stream)?))
    }
    let (theirs, exact) = decode(stream, &Model::<f32>::load(stream, config, weights)?)?;
    let (ms, logits) = decode(stream, &Model::<bf16>::load(stream, config, weights)?)?;
    let error = relative_error(&logits, &exact.into_iter().map(f64::from).collect::<Vec<_>>());
    ensure!(error < 0.1, "bf16's logits are {error:.1e} from f32's");
    let peers = vec![json!({ "peer": "cudalane in f32", "ms": theirs })];
    Ok(vec![Case { name: "CPU decode, batch 1".into(), ms, error: Some(error), peers }])
}

/// Rows of tokens, and transformers' logits for the last two of each, computed in f64 and in bf16.
struct Reference {
    tokens: Vec<Vec<u32>>,
    exact: Vec<f32>,
    rounded: Vec<f32>,
    vocabulary: usize,
}

impl Reference {
    fn read(folder: &Path, vocabulary: usize) -> Result<Self> {
        let bytes = fs::read(folder.join("reference.safetensors"));
        let bytes = bytes.context("cannot read reference.safetensors")?;
        let file = SafeTensors::deserialize(&bytes)?;
        let tokens: Vec<u32> = pod_collect_to_vec(file.tensor("tokens")?.data());
        Ok(Self {
            tokens: tokens.chunks(PROMPT + 1).map(Vec::from).collect(),
            exact: pod_collect_to_vec(file.tensor("logits.f64")?.data()),
            rounded: pod_collect_to_vec(file.tensor("logits.bf16")?.data()),
            vocabulary,
        })
    }

    /// Step 0 is prefill, and step 1 is decode.
    fn rows(&self, logits: &[f32], batch: usize, step: usize) -> Vec<f32> {
        logits
            .chunks(self.vocabulary)
            .skip(step)
            .step_by(2)
            .take(batch)
            .flatten()
            .copied()
            .collect()
    }

    fn error(&self, logits: &[f32], step: usize) -> f64 {
        let exact = self.rows(&self.exact, logits.len() / self.vocabulary, step);
        relative_error(logits, &exact.into_iter().map(f64::from).collect::<Vec<_>>())
    }

    /// Runs both steps on the first rows, and gives their errors.
    fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        model: &'a Model<T>,
        batch: usize,
    ) -> Result<(Session<'a, T>, [f64; 2])> {
        let (prompts, next): (Vec<_>, Vec<_>) =
            self.tokens[..batch].iter().map(|row| (row[..PROMPT].to_vec(), row[PROMPT])).unzip();
        let mut session = Session::new(stream, model, &prompts, NEW_TOKENS, Sampling::default())?;
        session.prefill(stream)?;
        let first = self.error(&session.logits(stream)?, 0);
        session.force(stream, &next)?;
        session.decode(stream)?;
        let second = self.error(&session.logits(stream)?, 1);
        Ok((session, [first, second]))
    }
}
