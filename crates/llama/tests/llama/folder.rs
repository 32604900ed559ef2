//! Small seeded models, saved as transformers saves them.

use std::fs;
use std::path::Path;

use cudalane_ops::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use testkit::{Rng, gaussian};

pub const VOCABULARY: usize = 203;
pub const CONTEXT: usize = 150;

/// A model in two shards, whose configuration has `changes`.
pub fn model(changes: Value) -> TempDir {
    let mut config = json!({
        "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY, "hidden_size": 96,
        "intermediate_size": 168, "num_hidden_layers": 2, "num_attention_heads": 6,
        "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5, "rope_theta": 1000, "tie_word_embeddings": true, "eos_token_id": [2, 5],
    });
    merge(&mut config, changes);
    let mut rng = Rng::with_seed(1);
    let draw = |(name, shape): (String, Vec<usize>)| {
        let (mean, spread) = match shape[..] {
            [_, inputs] => (0.0, (inputs as f32).sqrt().recip()),
            _ => (f32::from(name.contains("norm")), 0.2),
        };
        let values = gaussian(&mut rng, shape.iter().product()).into_iter();
        (name, shape, values.map(|x| bf16::from_f32(mean + spread * x)).collect::<Vec<_>>())
    };
    let tensors: Vec<_> = shapes(&config).into_iter().map(draw).collect();

    let (folder, mut index) = (TempDir::new().unwrap(), Map::new());
    for shard in 0..2 {
        let file = format!("model-0000{}-of-00002.safetensors", shard + 1);
        let views = tensors.iter().skip(shard).step_by(2).map(|(name, shape, values)| {
            index.insert(name.clone(), file.clone().into());
            (
                name,
                TensorView::new(Dtype::BF16, shape.clone(), bytemuck::cast_slice(values)).unwrap(),
            )
        });
        safetensors::serialize_to_file(views, None, &folder.path().join(&file)).unwrap();
    }
    write(folder.path(), "model.safetensors.index.json", json!({ "weight_map": index }));
    write(folder.path(), "config.json", config);
    folder
}

pub fn write(folder: &Path, name: &str, json: Value) {
    fs::write(folder.join(name), format!("{json:#}")).unwrap();
}

/// Changes a saved model's configuration, and not its weights.
pub fn edit(folder: &Path, changes: Value) {
    let mut config =
        serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    merge(&mut config, changes);
    write(folder, "config.json", config);
}

fn merge(config: &mut Value, changes: Value) {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
}

fn shapes(config: &Value) -> Vec<(String, Vec<usize>)> {
    let size = |name: &str| config[name].as_u64().unwrap() as usize;
    let (width, inner) = (size("hidden_size"), size("intermediate_size"));
    let [queries, keys] =
        ["num_attention_heads", "num_key_value_heads"].map(|x| size(x) * size("head_dim"));
    let mut shapes = vec![
        ("model.embed_tokens.weight".into(), vec![VOCABULARY, width]),
        ("model.norm.weight".into(), vec![width]),
    ];
    if config["tie_word_embeddings"] == false {
        shapes.push(("lm_head.weight".into(), vec![VOCABULARY, width]));
    }
    for layer in 0..size("num_hidden_layers") {
        for norm in ["input_layernorm", "post_attention_layernorm"] {
            shapes.push((format!("model.layers.{layer}.{norm}.weight"), vec![width]));
        }
        for (name, outputs, inputs) in [
            ("self_attn.q", queries, width),
            ("self_attn.k", keys, width),
            ("self_attn.v", keys, width),
            ("self_attn.o", width, queries),
            ("mlp.gate", inner, width),
            ("mlp.up", inner, width),
            ("mlp.down", width, inner),
        ] {
            shapes
                .push((format!("model.layers.{layer}.{name}_proj.weight"), vec![outputs, inputs]));
            if config[if name.starts_with("mlp") { "mlp_bias" } else { "attention_bias" }] == true {
                shapes.push((format!("model.layers.{layer}.{name}_proj.bias"), vec![outputs]));
            }
        }
    }
    shapes
}
