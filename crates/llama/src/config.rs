//! A model's `config.json`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cudalane_ops::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::files;
use crate::rope::Rope;

const ARCHITECTURES: [&str; 2] = ["LlamaForCausalLM", "MistralForCausalLM"];
const MODEL_TYPES: [&str; 2] = ["llama", "mistral"];

/// The shape of a model.
#[derive(Clone, Debug)]
pub struct Config {
    /// How many tokens the model knows.
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The tokens that end a reply.
    pub end_tokens: Vec<u32>,
    /// The type in which the model was saved, such as `bfloat16`.
    pub dtype: Option<String>,
    pub(crate) layers: usize,
    pub(crate) width: usize,
    pub(crate) inner_width: usize,
    pub(crate) heads: usize,
    pub(crate) key_heads: usize,
    pub(crate) head_dimension: usize,
    pub(crate) epsilon: f32,
    pub(crate) activation: Activation,
    pub(crate) window: Option<usize>,
    pub(crate) has_attention_bias: bool,
    pub(crate) has_mlp_bias: bool,
    pub(crate) has_tied_embedding: bool,
    pub(crate) rope: Rope,
}

/// The file as transformers writes it. What is left out has transformers' default.
#[derive(Deserialize)]
struct File {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: u32,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    sliding_window: Option<usize>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Value>,
    rope_parameters: Option<Value>,
    dtype: Option<String>,
    torch_dtype: Option<String>,
}

impl Config {
    /// Reads `config.json`, and `generation_config.json` if the folder has one.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let json: Value = files::json(&path)?;
        let mut config = Self::parse(&json).with_context(|| format!("in {}", path.display()))?;
        let path = folder.join("generation_config.json");
        if path.exists() {
            config.end_tokens.extend(end_tokens(&files::json(&path)?));
        }
        Ok(config)
    }

    fn parse(json: &Value) -> Result<Self> {
        let mut filled = match architecture(json)? {
            "llama" => json!({ "max_position_embeddings": 2048 }),
            _ => json!({
                "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096,
            }),
        };
        // Only Mistral has a window, whatever the file says.
        let has_window = !filled["sliding_window"].is_null();
        json.as_object().into_iter().flatten().for_each(|(key, value)| filled[key] = value.clone());
        let file = File::deserialize(filled)?;
        let (width, heads) = (file.hidden_size as usize, file.num_attention_heads as usize);
        let key_heads = file.num_key_value_heads.map_or(heads, |heads| heads as usize);
        ensure!(
            heads > 0 && heads.is_multiple_of(key_heads),
            "{heads} attention heads cannot share {key_heads} key and value heads"
        );
        let head_dimension = file.head_dim.map_or(width / heads, |dimension| dimension as usize);
        ensure!(
            head_dimension.is_multiple_of(2) && (2..=256).contains(&head_dimension),
            "the heads' dimension is {head_dimension}; it has to be even, and at most 256"
        );
        let sizes = [file.vocab_size, file.hidden_size, file.intermediate_size];
        ensure!(!sizes.contains(&0), "vocab_size, hidden_size or intermediate_size is zero");
        let activation = match file.hidden_act.as_deref().unwrap_or("silu") {
            "silu" | "swish" => Activation::Silu,
            "gelu" => Activation::Gelu,
            "relu" => Activation::Relu,
            other => bail!("the activation {other} is not supported"),
        };
        Ok(Self {
            vocabulary: file.vocab_size as usize,
            context: file.max_position_embeddings as usize,
            end_tokens: end_tokens(json),
            dtype: file.dtype.or(file.torch_dtype),
            layers: file.num_hidden_layers as usize,
            width,
            inner_width: file.intermediate_size as usize,
            heads,
            key_heads,
            head_dimension,
            epsilon: file.rms_norm_eps.unwrap_or(1e-6),
            activation,
            window: file.sliding_window.filter(|_| has_window),
            has_attention_bias: file.attention_bias.unwrap_or(false),
            has_mlp_bias: file.mlp_bias.unwrap_or(false),
            has_tied_embedding: file.tie_word_embeddings.unwrap_or(false),
            rope: Rope::parse(file.rope_theta, file.rope_scaling.or(file.rope_parameters))?,
        })
    }

    /// Fails unless the model can take every one of `prompts`.
    pub fn check_prompts(&self, prompts: &[Vec<u32>]) -> Result<()> {
        let Self { context, vocabulary, .. } = *self;
        ensure!(!prompts.is_empty(), "there is no prompt");
        for (number, prompt) in (1..).zip(prompts) {
            let (length, highest) =
                (prompt.len(), prompt.iter().max().map_or(0, |&id| id as usize));
            ensure!(length > 0, "prompt {number} is empty");
            ensure!(
                length <= context,
                "prompt {number} has {length} tokens, which is past the model's context of {context}"
            );
            ensure!(
                highest < vocabulary,
                "prompt {number} has token {highest}, but the model's vocabulary is {vocabulary}"
            );
        }
        Ok(())
    }

    /// The width of a token's queries, keys and values, side by side.
    pub(crate) fn packed_width(&self) -> usize {
        (self.heads + 2 * self.key_heads) * self.head_dimension
    }
}

/// One of [`MODEL_TYPES`].
fn architecture(json: &Value) -> Result<&'static str> {
    let (name, known) = match json["architectures"][0].as_str() {
        Some(name) => (name, ARCHITECTURES),
        None => (json["model_type"].as_str().context("no architecture is named")?, MODEL_TYPES),
    };
    let index = known.iter().position(|&known| known == name).with_context(|| {
        format!("the architecture {name} is not supported, only {}", known.join(" and "))
    })?;
    ensure!(json["quantization_config"].is_null(), "quantized models are not supported");
    Ok(MODEL_TYPES[index])
}

/// `eos_token_id` is one token, or a list.
fn end_tokens(json: &Value) -> Vec<u32> {
    let given = &json["eos_token_id"];
    let list = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
    list.iter().filter_map(|token| token.as_u64()?.try_into().ok()).collect()
}
