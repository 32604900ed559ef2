//! The Llama example against a plain f64 model, and on folders that users get wrong.
//!
//! The tests of SmolLM2 are ignored unless `CUDALANE_SMOLLM2` names a folder that holds
//! `HuggingFaceTB/SmolLM2-135M-Instruct`.

mod files;
mod folder;
mod reference;

use std::env;
use std::path::Path;
use std::process::ExitCode;

use cudalane::{Device, Stream};
use cudalane_ops::{Float, bf16, f16};
use llama_example::{Config, Model, Sampling, Session, Text, Weights};
use serde_json::json;
use testkit::anyhow::Result;
use testkit::{Need, Outcome, Rng, Suite, relative_error};

use folder::{CONTEXT, VOCABULARY};
use reference::Reference;

const SMOLLM2: &str = "CUDALANE_SMOLLM2";

fn main() -> ExitCode {
    let mut suite = Suite::new();
    suite.on_devices("ragged_batch_in_every_type", ragged_batch_in_every_type);
    suite.on_devices("every_option_of_the_architecture", every_option_of_the_architecture);
    suite.on_devices("sampling_follows_its_seed", sampling_follows_its_seed);
    suite.on_devices("a_full_context_spares_its_neighbours", a_full_context_spares_its_neighbours);
    suite.test("bad_folders_are_named", &[], files::bad_folders_are_named);
    suite.test("bad_prompts_are_named", &[], files::bad_prompts_are_named);
    suite.test("chat_templates_in_every_form", &[], files::chat_templates_in_every_form);
    suite.test("first_tokens_and_stray_bytes", &[], files::first_tokens_and_stray_bytes);
    let weights = [Need::Variable(SMOLLM2)];
    suite.test("cpu::smollm2", &weights, || smollm2(&Device::cpu()));
    suite.on_gpu("smollm2", &weights, smollm2);
    suite.run()
}

fn load<T: Float>(stream: &Stream, folder: &Path) -> Result<Model<T>> {
    Model::load(stream, &Config::read(folder)?, &Weights::read(folder)?)
}

fn prompts(lengths: &[usize]) -> Vec<Vec<u32>> {
    let mut rng = Rng::with_seed(2);
    let mut prompt = |length| (0..length).map(|_| rng.u32(..VOCABULARY as u32)).collect();
    lengths.iter().map(|&length| prompt(length)).collect()
}

/// Generates greedily, and holds every step's logits to the reference. Gives the new tokens.
fn check<T: Float>(
    device: &Device,
    folder: &Path,
    prompts: &[Vec<u32>],
    steps: usize,
    limit: f64,
) -> Result<Vec<Vec<u32>>> {
    let stream = device.stream()?;
    let model = load::<T>(&stream, folder)?;
    let mut session = Session::new(&stream, &model, prompts, steps, Sampling::default())?;
    let (mut replies, mut logits) = (vec![vec![]; prompts.len()], vec![vec![]; prompts.len()]);
    session.prefill(&stream)?;
    let mut is_open = vec![true; prompts.len()];
    while is_open.contains(&true) {
        let all = session.logits(&stream)?;
        let rows = all.chunks(model.config().vocabulary).zip(session.tokens(&stream)?);
        for (index, (row, token)) in rows.enumerate() {
            if is_open[index] {
                assert!(row.iter().all(|&logit| logit <= row[token as usize]));
                replies[index].push(token);
                logits[index].push(row.to_vec());
            }
            is_open[index] = session.has_room(index);
        }
        session.decode(&stream)?;
    }
    let reference = Reference::read(folder);
    for ((prompt, reply), logits) in prompts.iter().zip(&replies).zip(logits) {
        let expected = reference.logits(&[&prompt[..], reply].concat(), prompt.len() - 1);
        for (step, (actual, expected)) in logits.iter().zip(expected).enumerate() {
            let error = relative_error(actual, &expected);
            assert!(error <= limit, "{error:e} at step {step} after {} tokens", prompt.len());
        }
    }
    Ok(replies)
}

/// One prompt crosses into a new page while it is decoded.
fn ragged_batch_in_every_type(device: &Device) -> Outcome {
    let (folder, prompts) = (folder::model(json!({})), prompts(&[62, 1, 130, 7]));
    let replies = check::<f32>(device, folder.path(), &prompts, 6, 1e-5)?;
    assert!(replies.iter().all(|reply| reply.len() == 6));
    check::<f16>(device, folder.path(), &prompts, 6, 4e-3)?;
    check::<bf16>(device, folder.path(), &prompts, 6, 3e-2)?;
    check::<bf16>(device, folder.path(), &prompts[3..], 6, 3e-2).map(drop)
}

fn every_option_of_the_architecture(device: &Device) -> Outcome {
    let folder = folder::model(json!({
        "architectures": ["MistralForCausalLM"], "sliding_window": 9, "head_dim": 22,
        "hidden_size": 50, "intermediate_size": 77, "attention_bias": true, "mlp_bias": true,
        "tie_word_embeddings": false,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 64,
        },
    }));
    check::<f32>(device, folder.path(), &prompts(&[70, 6]), 6, 1e-5)?;
    check::<bf16>(device, folder.path(), &prompts(&[70, 6]), 6, 3e-2).map(drop)
}

fn a_full_context_spares_its_neighbours(device: &Device) -> Outcome {
    let (folder, prompts) = (folder::model(json!({})), prompts(&[CONTEXT, CONTEXT - 2, 3]));
    let replies = check::<f32>(device, folder.path(), &prompts, 8, 1e-5)?;
    assert_eq!(replies.iter().map(Vec::len).collect::<Vec<_>>(), [1, 3, 8]);
    Ok(())
}

fn sampling_follows_its_seed(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let model = load::<f32>(&stream, folder::model(json!({})).path())?;
    let generate = |sampling| -> Result<Vec<u32>> {
        let mut session = Session::new(&stream, &model, &prompts(&[5]), 12, sampling)?;
        session.prefill(&stream)?;
        let step = |_| session.decode(&stream).and_then(|()| Ok(session.tokens(&stream)?[0]));
        (1..12).map(step).collect()
    };
    let warm = Sampling { temperature: 1.0, top_k: Some(50), top_p: Some(0.9), seed: 7 };
    assert_eq!(generate(warm)?, generate(warm)?);
    assert_ne!(generate(warm)?, generate(Sampling { seed: 8, ..warm })?);
    assert_eq!(generate(Sampling { top_k: Some(1), ..warm })?, generate(Sampling::default())?);
    Ok(())
}

fn smollm2(device: &Device) -> Outcome {
    let folder = env::var(SMOLLM2)?;
    let text = Text::read(folder.as_ref())?;
    let prompts = [text.encode_chat("What is the capital of France?")?, text.encode("1, 2, 3,")?];
    let replies = check::<f32>(device, folder.as_ref(), &prompts, 7, 1e-5)?;
    let reply = replies[0].iter().copied().map(text.decoder(&prompts[0])?);
    assert_eq!(reply.collect::<Result<String>>()?, "The capital of France is Paris.");
    Ok(())
}
