//! The weights on a device, and the forward pass.

use anyhow::Result;
use cudalane::{Buffer, Stream, View};
use cudalane_ops::{
    Attention, AttentionExtras, Epilogue, Float, Gather, Gemm, PreparedGemm, Rotary,
};

use crate::cache::{Cache, PAGE};
use crate::{Config, Weights};

/// A model whose weights and activations are `T`.
pub struct Model<T: Float> {
    config: Config,
    embedding: Buffer<T>,
    layers: Vec<Layer<T>>,
    norm: Buffer<T>,
    /// The output embedding, unless it is tied to the input's.
    head: Option<Buffer<T>>,
}

struct Layer<T: Float> {
    attention_norm: Buffer<T>,
    qkv: Linear<T>,
    output: Linear<T>,
    mlp_norm: Buffer<T>,
    gate_up: Linear<T>,
    down: Linear<T>,
}

struct Linear<T: Float> {
    product: PreparedGemm<T>,
    bias: Option<Buffer<T>>,
}

/// The tokens of one step. Everything that changes from step to step is on the device.
pub(crate) struct Batch<'a> {
    pub tokens: View<'a, u32>,
    /// As [`Cache::places`] lays them out.
    pub places: View<'a, u32>,
    /// Without it, each sequence has one token.
    pub packing: Option<Packing<'a>>,
}

/// Where each sequence's tokens lie in a batch.
#[derive(Clone, Copy)]
pub(crate) struct Packing<'a> {
    pub offsets: View<'a, u32>,
    pub last_rows: View<'a, u32>,
    pub longest: usize,
}

impl<T: Float> Model<T> {
    /// Uploads the weights.
    pub fn load(stream: &Stream, config: &Config, weights: &Weights) -> Result<Self> {
        let upload = |name: &str, shape: &[usize]| {
            weights.upload(stream, &[(format!("{name}.weight"), shape.into())])
        };
        let table = [config.vocabulary, config.width];
        let layers = (0..config.layers).map(|index| Layer::load(stream, config, weights, index));
        Ok(Self {
            config: config.clone(),
            embedding: upload("model.embed_tokens", &table)?,
            layers: layers.collect::<Result<_>>()?,
            norm: upload("model.norm", &[config.width])?,
            head: (!config.has_tied_embedding).then(|| upload("lm_head", &table)).transpose()?,
        })
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Appends `batch` to the cache, and writes the logits after each sequence's last token.
    pub(crate) fn forward(
        &self,
        stream: &Stream,
        batch: &Batch,
        cache: &mut Cache<T>,
        activations: &mut Activations<T>,
        logits: &mut Buffer<f32>,
    ) -> cudalane::Result<()> {
        let Config { width, heads, key_heads, head_dimension, epsilon, .. } = self.config;
        let (rows, packed_width) = (batch.tokens.len(), self.config.packed_width());
        let positions = batch.places.slice(..rows)?;
        let slots = batch.places.slice(rows..2 * rows)?;
        let lengths = batch.places.slice(2 * rows..)?;
        let sequences = lengths.len();

        let rotary = Rotary::new(rows, heads, head_dimension).key_heads(key_heads);
        let rotary = rotary.pages(cache.pages, PAGE);
        let queries = batch.packing.map_or(1, |packing| packing.longest);
        let mut attention =
            Attention::new(sequences, heads, queries, cache.longest, head_dimension)
                .key_heads(key_heads)
                .causal(true)
                .pages(cache.pages, PAGE)
                .q_strides([packed_width, head_dimension, packed_width]);
        if let Some(window) = self.config.window {
            attention = attention.window(window);
        }
        if batch.packing.is_some() {
            attention = attention.packed_queries(rows);
        }

        let Activations { x, qkv, seen, inner, last } = activations;
        Gather::new(rows, width).run(stream, &self.embedding, batch.tokens, &mut *x)?;
        for (layer, (keys, values)) in self.layers.iter().zip(&mut cache.layers) {
            let epilogue = layer.qkv.epilogue().rms_norm(&layer.attention_norm, epsilon);
            layer.qkv.product.run_with(stream, rows, &*x, epilogue, &mut *qkv)?;
            let caches = (&mut *keys, &mut *values);
            rotary.run_and_append(stream, &cache.angles, positions, slots, &mut *qkv, caches)?;
            let mut extras =
                AttentionExtras::new().key_lengths(lengths).block_table(&cache.block_table);
            if let Some(packing) = batch.packing {
                extras = extras.query_offsets(packing.offsets);
            }
            attention.run_with(stream, &*qkv, &*keys, &*values, extras, &mut *seen)?;
            layer.output.product.run_with(
                stream,
                rows,
                &*seen,
                layer.output.epilogue(),
                &mut *x,
            )?;

            let epilogue = layer.gate_up.epilogue().rms_norm(&layer.mlp_norm, epsilon);
            let epilogue = epilogue.activation(self.config.activation);
            layer.gate_up.product.run_with(stream, rows, &*x, epilogue, &mut *inner)?;
            layer.down.product.run_with(stream, rows, &*inner, layer.down.epilogue(), &mut *x)?;
        }

        if let Some(packing) = batch.packing {
            Gather::new(sequences, width).run(stream, &*x, packing.last_rows, &mut *last)?;
        }
        let last = if batch.packing.is_some() { &*last } else { &*x };
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        let epilogue = Epilogue::new().rms_norm(&self.norm, epsilon);
        Gemm::new(sequences, self.config.vocabulary, width)
            .transpose_b(true)
            .run_to_f32_with(stream, last, head, epilogue, logits)
    }
}

/// What a step passes from one operation to the next.
pub(crate) struct Activations<T: Float> {
    /// The residual stream.
    x: Buffer<T>,
    qkv: Buffer<T>,
    seen: Buffer<T>,
    inner: Buffer<T>,
    last: Buffer<T>,
}

impl<T: Float> Activations<T> {
    /// For up to `rows` tokens, of this many `sequences`.
    pub fn new(stream: &Stream, config: &Config, rows: usize, sequences: usize) -> Result<Self> {
        Ok(Self {
            x: stream.zeros(rows * config.width)?,
            qkv: stream.zeros(rows * config.packed_width())?,
            seen: stream.zeros(rows * config.heads * config.head_dimension)?,
            inner: stream.zeros(rows * config.inner_width)?,
            last: stream.zeros(sequences * config.width)?,
        })
    }
}

impl<T: Float> Layer<T> {
    fn load(stream: &Stream, config: &Config, weights: &Weights, index: usize) -> Result<Self> {
        let &Config { width, inner_width: inner, head_dimension, .. } = config;
        let (queries, keys) = (config.heads * head_dimension, config.key_heads * head_dimension);
        let name = |part: &str, kind: &str| format!("model.layers.{index}.{part}.{kind}");
        let norm = |part| weights.upload(stream, &[(name(part, "weight"), vec![width])]);
        // The `parts`, each with its number of outputs, are stacked into one product.
        let linear = |product: Gemm, parts: &[(&str, usize)], inputs, has_bias: bool| {
            let stack = |kind, rest: &[usize]| {
                let part = |&(part, outputs)| (name(part, kind), [&[outputs], rest].concat());
                weights.upload(stream, &parts.iter().map(part).collect::<Vec<_>>())
            };
            anyhow::Ok(Linear {
                product: product.transpose_b(true).prepare(stream, &stack("weight", &[inputs])?)?,
                bias: has_bias.then(|| stack("bias", &[])).transpose()?,
            })
        };
        // These add to the residual stream in place.
        let adding = |part, inputs, has_bias| {
            linear(Gemm::new(0, width, inputs).beta(1.0), &[(part, width)], inputs, has_bias)
        };
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            qkv: linear(
                Gemm::new(0, config.packed_width(), width),
                &[
                    ("self_attn.q_proj", queries),
                    ("self_attn.k_proj", keys),
                    ("self_attn.v_proj", keys),
                ],
                width,
                config.has_attention_bias,
            )?,
            output: adding("self_attn.o_proj", queries, config.has_attention_bias)?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate_up: linear(
                Gemm::new(0, inner, width).gated(true),
                &[("mlp.gate_proj", inner), ("mlp.up_proj", inner)],
                width,
                config.has_mlp_bias,
            )?,
            down: adding("mlp.down_proj", inner, config.has_mlp_bias)?,
        })
    }
}

impl<T: Float> Linear<T> {
    fn epilogue(&self) -> Epilogue<'_, T> {
        self.bias.iter().fold(Epilogue::new(), Epilogue::bias)
    }
}
