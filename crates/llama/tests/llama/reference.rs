//! The Llama forward pass in f64, written plainly from its definition. It shares no code with the
//! example, and reads the folder itself.

use std::collections::HashMap;
use std::f64::consts::TAU;
use std::fs;
use std::path::Path;

use bytemuck::pod_collect_to_vec;
use cudalane_ops::bf16;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

type Rows = Vec<Vec<f64>>;

pub struct Reference {
    config: Value,
    tensors: HashMap<String, Vec<f32>>,
}

impl Reference {
    pub fn read(folder: &Path) -> Self {
        let mut tensors = HashMap::new();
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.extension() != Some("safetensors".as_ref()) {
                continue;
            }
            for (name, tensor) in SafeTensors::deserialize(&fs::read(path).unwrap()).unwrap().iter()
            {
                assert_eq!(tensor.dtype(), Dtype::BF16);
                let values: Vec<bf16> = pod_collect_to_vec(tensor.data());
                tensors.insert(name.into(), values.into_iter().map(f32::from).collect());
            }
        }
        let config = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap());
        Self { config: config.unwrap(), tensors }
    }

    /// The logits after each token from `first` on.
    pub fn logits(&self, tokens: &[u32], first: usize) -> Rows {
        let embedding = &self.tensors["model.embed_tokens.weight"];
        let width = self.size("hidden_size");
        let row =
            |&token: &u32| embedding[token as usize * width..][..width].iter().map(|&x| x.into());
        let mut x: Rows = tokens.iter().map(|token| row(token).collect()).collect();
        for layer in 0..self.size("num_hidden_layers") {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            let normed = self.norm(&x, &name("input_layernorm"));
            let [q, k, v] = ["q", "k", "v"]
                .map(|x| self.linear(&normed, &name(&format!("self_attn.{x}_proj"))));
            let seen = self.attend(&self.rotate(q), &self.rotate(k), &v);
            x = zip(&x, &self.linear(&seen, &name("self_attn.o_proj")), |x, y| x + y);

            let normed = self.norm(&x, &name("post_attention_layernorm"));
            let [gate, up] =
                ["mlp.gate_proj", "mlp.up_proj"].map(|x| self.linear(&normed, &name(x)));
            let inner = zip(&gate, &up, |gate, up| gate / (1.0 + (-gate).exp()) * up);
            x = zip(&x, &self.linear(&inner, &name("mlp.down_proj")), |x, y| x + y);
        }
        let is_tied = self.config["tie_word_embeddings"] == true;
        let head = if is_tied { "model.embed_tokens" } else { "lm_head" };
        self.linear(&self.norm(&x[first..], "model.norm"), head)
    }

    fn size(&self, name: &str) -> usize {
        self.config[name].as_u64().unwrap() as usize
    }

    fn dimension(&self) -> usize {
        let usual = self.size("hidden_size") / self.size("num_attention_heads");
        self.config["head_dim"].as_u64().map_or(usual, |dimension| dimension as usize)
    }

    fn linear(&self, x: &[Vec<f64>], name: &str) -> Rows {
        let bias = self.tensors.get(&format!("{name}.bias"));
        let product = |x: &Vec<f64>| {
            let rows = self.tensors[&format!("{name}.weight")].chunks(x.len()).enumerate();
            let dot = |row: &[f32]| row.iter().zip(x).map(|(&w, x)| f64::from(w) * x).sum::<f64>();
            rows.map(|(i, row)| dot(row) + bias.map_or(0.0, |bias| bias[i].into())).collect()
        };
        x.par_iter().map(product).collect()
    }

    fn norm(&self, x: &[Vec<f64>], name: &str) -> Rows {
        let epsilon = self.config["rms_norm_eps"].as_f64().unwrap();
        let norm = |x: &Vec<f64>| {
            let rms = (x.iter().map(|x| x * x).sum::<f64>() / x.len() as f64 + epsilon).sqrt();
            let weights = &self.tensors[&format!("{name}.weight")];
            x.iter().zip(weights).map(|(x, &weight)| x / rms * f64::from(weight)).collect()
        };
        x.iter().map(norm).collect()
    }

    fn rotate(&self, mut x: Rows) -> Rows {
        let half = self.dimension() / 2;
        for (position, row) in x.iter_mut().enumerate() {
            for head in row.chunks_mut(2 * half) {
                for i in 0..half {
                    let (sin, cos) = (position as f64 * self.frequency(i, half)).sin_cos();
                    (head[i], head[half + i]) = (
                        head[i] * cos - head[half + i] * sin,
                        head[half + i] * cos + head[i] * sin,
                    );
                }
            }
        }
        x
    }

    fn frequency(&self, i: usize, half: usize) -> f64 {
        let plain = 1.0 / self.config["rope_theta"].as_f64().unwrap().powf(i as f64 / half as f64);
        let scaling = &self.config["rope_scaling"];
        if scaling.is_null() {
            return plain;
        }
        let [factor, low, high, context] =
            ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
                .map(|name| scaling[name].as_f64().unwrap());
        match TAU / plain {
            wavelength if wavelength < context / high => plain,
            wavelength if wavelength > context / low => plain / factor,
            wavelength => {
                let smooth = (context / wavelength - low) / (high - low);
                (1.0 - smooth) * plain / factor + smooth * plain
            }
        }
    }

    fn attend(&self, q: &Rows, k: &Rows, v: &Rows) -> Rows {
        let (dimension, group) = (self.dimension(), q[0].len() / k[0].len());
        let window = self.config["sliding_window"].as_u64().unwrap_or(u64::MAX) as usize;
        let head = |position: usize, head: usize, query: &[f64]| {
            let seen = (position + 1).saturating_sub(window)..=position;
            let start = head / group * dimension;
            let score =
                |key: usize| query.iter().zip(&k[key][start..]).map(|(q, k)| q * k).sum::<f64>();
            let weights: Vec<_> =
                seen.map(|key| (key, (score(key) / (dimension as f64).sqrt()).exp())).collect();
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            (start..start + dimension).map(move |i| {
                weights.iter().map(|&(key, weight)| weight / total * v[key][i]).sum::<f64>()
            })
        };
        let row = |(position, q): (usize, &Vec<f64>)| {
            q.chunks(dimension)
                .enumerate()
                .flat_map(|(h, query)| head(position, h, query))
                .collect()
        };
        q.iter().enumerate().map(row).collect()
    }
}

fn zip(x: &Rows, y: &Rows, combine: impl Fn(f64, f64) -> f64) -> Rows {
    x.iter().zip(y).map(|(x, y)| x.iter().zip(y).map(|(&x, &y)| combine(x, y)).collect()).collect()
}
