//! Runs ResNet-18 on a picture, on the GPU or the CPU, and prints the top five classes.
//!
//! ```sh
//! curl -LO https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors
//! cargo run --release --example resnet -- model.safetensors cat.jpg
//! ```
//!
//! The network is captured once as a graph, and then replayed.

#![forbid(unsafe_code)]

mod model;
mod picture;
mod tensor;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cudalane::{Device, Graph, Stream};
use safetensors::Dtype;

use model::ResNet;
use tensor::{Archive, Tensor};

const TOP: usize = 5;
/// Each of some twenty layers adds its rounding error. One layer in TF32 would be far past this.
const ERROR_LIMIT: f64 = 1e-5;
const TIMED_REPLAYS: usize = 21;

#[derive(Parser)]
#[command(about = "Classify a picture with ResNet-18")]
struct Options {
    /// The weights, as a safetensors file.
    weights: PathBuf,
    /// A JPEG or PNG picture, or a .safetensors file with an `input` of [batch, 3, height, width].
    /// If bench/torch/resnet.py wrote that file, the logits are checked against PyTorch's.
    input: PathBuf,
    /// A text file with the name of each class on a line.
    #[arg(long)]
    labels: Option<PathBuf>,
    /// Run on the CPU even if there is a GPU.
    #[arg(long)]
    cpu: bool,
    /// Also print the median time of a replay.
    #[arg(long)]
    time: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let is_archive = options.input.extension().is_some_and(|end| end == "safetensors");
    let archive = is_archive.then(|| Archive::open(&options.input)).transpose()?;
    let input = match &archive {
        Some(archive) => archive.read("input", Dtype::F32)?,
        None => picture::read(&options.input)?,
    };

    let device = if options.cpu { Device::cpu() } else { Device::auto()? };
    println!("Running on {}", device.name());
    let stream = device.stream()?;
    let model = ResNet::load(&stream, &Archive::open(&options.weights)?)?;
    let images = Tensor::upload(&stream, &input)?;

    let mut output = None;
    let graph = device.capture(|stream| {
        output = Some(model.forward(stream, &images)?);
        Ok(())
    })?;
    let output = output.context("the capture made no logits")?;
    stream.replay(&graph)?;
    let logits = stream.download(output.view())?;

    print_top(&logits[..output.shape()[1]], options.labels.as_deref())?;
    if let Some(archive) = archive.filter(|archive| archive.contains("logits.f64")) {
        compare(&logits, &archive)?;
    }
    if options.time {
        let ms = median_replay(&stream, &graph)?.as_secs_f64() * 1e3;
        println!("A batch of {} takes {ms:.3} ms", images.shape()[0]);
    }
    Ok(())
}

/// Prints the likeliest classes of one image, with their probabilities.
fn print_top(logits: &[f32], labels: Option<&Path>) -> Result<()> {
    let read = |path: &Path| {
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let labels = labels.map(read).transpose()?.unwrap_or_default();
    let mut classes: Vec<usize> = (0..logits.len()).collect();
    classes.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let weight = |class: usize| (logits[class] - logits[classes[0]]).exp();
    let total: f32 = (0..logits.len()).map(weight).sum();
    for &class in classes.iter().take(TOP) {
        let (percent, label) = (100.0 * weight(class) / total, labels.lines().nth(class));
        println!("{percent:6.2}%  class {class:3}  {}", label.unwrap_or_default());
    }
    Ok(())
}

/// Holds the logits to PyTorch's in f64.
fn compare(logits: &[f32], archive: &Archive) -> Result<()> {
    let exact = archive.read::<f64>("logits.f64", Dtype::F64)?.values;
    let error = |values: &[f32]| {
        ensure!(values.len() == exact.len(), "{} logits, against {}", values.len(), exact.len());
        let squares = values.iter().zip(&exact).map(|(&value, x)| (f64::from(value) - x).powi(2));
        Ok((squares.sum::<f64>() / exact.iter().map(|x| x * x).sum::<f64>()).sqrt())
    };
    let (ours, theirs) = (error(logits)?, error(&archive.read("logits.f32", Dtype::F32)?.values)?);
    println!("Relative error against f64: {ours:.1e}; PyTorch in f32 has {theirs:.1e}");
    ensure!(ours <= ERROR_LIMIT, "the logits do not match PyTorch's");
    Ok(())
}

/// From queueing a replay until it has finished, by the host's clock.
fn median_replay(stream: &Stream, graph: &Graph) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..TIMED_REPLAYS {
        let start = Instant::now();
        stream.replay(graph)?;
        stream.synchronize()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2])
}
