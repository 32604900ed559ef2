//! Generates text with a Llama-family model, on the GPU or the CPU.
//!
//! ```sh
//! hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol
//! cargo run --release --example llama -- smol --chat --prompt "Why is the sky blue?" --tokens 100
//! ```

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use cudalane::Device;
use cudalane_ops::{Float, bf16, f16};
use llama_example::{Config, Model, Sampling, Session, Text, Weights};

#[derive(Parser)]
#[command(about = "Generate text with a Llama-family model")]
struct Options {
    /// A Hugging Face folder, with config.json, the safetensors files and tokenizer.json
    #[arg(value_name = "MODEL_DIR")]
    folder: PathBuf,
    /// The text to continue. Several are run as one batch, and printed in order
    #[arg(long = "prompt", value_name = "TEXT", required = true, allow_hyphen_values = true)]
    prompts: Vec<String>,
    /// The most tokens to generate for each prompt
    #[arg(long, value_name = "N", default_value_t = 128)]
    tokens: usize,
    /// Put each prompt in the model's chat template, and generate the reply
    #[arg(long)]
    chat: bool,
    /// Sample at this temperature. By default the likeliest token is taken, unless --top-k or
    /// --top-p is given, which make it 1
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the fewest tokens whose probabilities reach P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// The seed for sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The type of the weights and the activations [default: the model's own]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// Run on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16")]
    F16,
}

fn main() -> ExitCode {
    let Err(error) = run(&Options::parse()) else { return ExitCode::SUCCESS };
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(options: &Options) -> Result<()> {
    let config = Config::read(&options.folder)?;
    let saved = config.dtype.as_deref().and_then(|name| Dtype::from_str(name, true).ok());
    match options.dtype.or(saved).unwrap_or(Dtype::F32) {
        Dtype::F32 => generate::<f32>(options, &config),
        Dtype::Bf16 => generate::<bf16>(options, &config),
        Dtype::F16 => generate::<f16>(options, &config),
    }
}

fn generate<T: Float>(options: &Options, config: &Config) -> Result<()> {
    let &Options { top_k, top_p, seed, .. } = options;
    let samples = top_k.is_some() || top_p.is_some();
    let temperature = options.temperature.unwrap_or(f32::from(samples));
    let sampling = Sampling { temperature, top_k, top_p, seed };
    let text = Text::read(&options.folder)?;
    let encode = if options.chat { Text::encode_chat } else { Text::encode };
    let prompts = options.prompts.iter().map(|prompt| encode(&text, prompt));
    let prompts: Vec<_> = prompts.collect::<Result<_>>()?;
    config.check_prompts(&prompts)?;
    ensure!((0.0..f32::INFINITY).contains(&temperature), "--temperature must be finite, from 0 up");
    ensure!(top_p.is_none_or(|p| (0.0..=1.0).contains(&p)), "--top-p must be from 0 to 1");

    let device = if options.cpu { Device::cpu() } else { Device::auto()? };
    eprintln!("Running on {}", device.name());
    let stream = device.stream()?;
    let model = Model::<T>::load(&stream, config, &Weights::read(&options.folder)?)?;
    let mut session = Session::new(&stream, &model, &prompts, options.tokens, sampling)?;
    let replies = prompts.iter().map(|prompt| {
        Ok(Reply { decode: text.decoder(prompt)?, unprinted: String::new(), is_open: true })
    });
    let mut replies: Vec<_> = replies.collect::<Result<_>>()?;

    session.prefill(&stream)?;
    ensure!(
        session.logits(&stream)?.iter().all(|logit| logit.is_finite()),
        "the logits are not finite: a weight is not, or the model overflows f16 and needs --dtype bf16"
    );
    let (start, mut decoded) = (Instant::now(), 0);
    for step in 1..=options.tokens {
        let chosen = replies.iter_mut().zip(session.tokens(&stream)?).enumerate();
        for (index, (reply, token)) in chosen.filter(|(_, (reply, _))| reply.is_open) {
            let has_ended = config.end_tokens.contains(&token);
            if !has_ended {
                reply.unprinted += &(reply.decode)(token)?;
            }
            reply.is_open = !has_ended && session.has_room(index);
            if !reply.is_open {
                reply.unprinted += "\n";
            }
            if !reply.is_open && !has_ended && step < options.tokens {
                eprintln!(
                    "Prompt {} has filled the context of {} tokens",
                    index + 1,
                    config.context
                );
            }
        }
        let open = replies.iter().filter(|reply| reply.is_open).count();
        if open > 0 {
            // The device works on the next token while this one is printed.
            session.decode(&stream)?;
            decoded += open;
        }
        print(&mut replies)?;
        if open == 0 {
            break;
        }
    }
    let rate = decoded as f64 / start.elapsed().as_secs_f64();
    eprintln!("Decoded {decoded} tokens after the first, at {rate:.1} tokens a second (tok/s)");
    Ok(())
}

struct Reply<Decode> {
    decode: Decode,
    unprinted: String,
    is_open: bool,
}

/// Streams the first reply that is open. Later ones wait their turn.
fn print<Decode>(replies: &mut [Reply<Decode>]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for reply in replies {
        out.write_all(std::mem::take(&mut reply.unprinted).as_bytes())?;
        if reply.is_open {
            break;
        }
    }
    out.flush()
}
