//! Generation from a ragged batch of prompts.

use anyhow::{Context, Result};
use cudalane::{Buffer, Graph, Stream};
use cudalane_ops::Float;

use crate::cache::Cache;
use crate::model::{Activations, Batch, Model, Packing};
use crate::sampling::{Sampler, Sampling};

/// Sequences that grow together, a token each at a step.
///
/// Call [`prefill`](Self::prefill) for each one's first token, and [`decode`](Self::decode) for each
/// later one. Neither waits for the device.
pub struct Session<'a, T: Float> {
    model: &'a Model<T>,
    sampler: Sampler,
    cache: Cache<T>,
    activations: Activations<T>,
    /// How many tokens of each sequence are in the cache, once it is prefilled.
    lengths: Vec<usize>,
    prompts: Prompts,
    /// The positions, slots and lengths of a decode step.
    places: Buffer<u32>,
    logits: Buffer<f32>,
    tokens: Buffer<u32>,
    decode: Graph,
}

/// The prompts' tokens, packed.
struct Prompts {
    tokens: Buffer<u32>,
    places: Buffer<u32>,
    offsets: Buffer<u32>,
    last_rows: Buffer<u32>,
    last_positions: Buffer<u32>,
    longest: usize,
}

impl<'a, T: Float> Session<'a, T> {
    /// Makes room for `new_tokens` after each prompt, or as many as the context holds.
    pub fn new(
        stream: &Stream,
        model: &'a Model<T>,
        prompts: &[Vec<u32>],
        new_tokens: usize,
        sampling: Sampling,
    ) -> Result<Self> {
        let config = model.config();
        config.check_prompts(prompts)?;
        let (count, lengths) = (prompts.len(), prompts.iter().map(Vec::len).collect::<Vec<_>>());
        // A sequence's last token is never run, so it needs no room.
        let room =
            |length: &usize| length.saturating_add(new_tokens.max(1) - 1).min(config.context);
        let mut cache = Cache::new(stream, config, lengths.iter().map(room).collect())?;

        let ends = lengths.iter().scan(0, |end, length| {
            *end += length;
            Some(*end)
        });
        let offsets: Vec<usize> = [0].into_iter().chain(ends).collect();
        let before = |ends: &[usize]| ends.iter().map(|end| end - 1).collect::<Vec<_>>();
        let upload = |values: &[usize]| -> Result<_> { Ok(stream.upload(&narrow(values)?)?) };
        let prompts = Prompts {
            tokens: stream.upload(&prompts.concat())?,
            places: upload(&cache.places(lengths.iter().map(|&length| 0..length)))?,
            offsets: upload(&offsets)?,
            last_rows: upload(&before(&offsets[1..]))?,
            last_positions: upload(&before(&lengths))?,
            longest: lengths.iter().copied().max().unwrap_or(0),
        };

        let sampler = Sampler::new(stream, sampling, count, config.vocabulary)?;
        let mut activations = Activations::new(stream, config, prompts.tokens.len(), count)?;
        let places = stream.zeros(3 * count)?;
        let mut tokens = stream.zeros(count)?;
        let mut logits = stream.zeros(count * config.vocabulary)?;
        let decode = stream.device().capture(|stream| {
            let batch = Batch { tokens: tokens.view(), places: places.view(), packing: None };
            model.forward(stream, &batch, &mut cache, &mut activations, &mut logits)?;
            sampler.choose(stream, &logits, places.slice(..count)?, &mut tokens)
        })?;
        Ok(Self {
            model,
            sampler,
            cache,
            activations,
            lengths,
            prompts,
            places,
            logits,
            tokens,
            decode,
        })
    }

    /// Queues the prompts, as one packed batch.
    pub fn prefill(&mut self, stream: &Stream) -> cudalane::Result<()> {
        let Prompts { tokens, places, offsets, last_rows, last_positions, longest } = &self.prompts;
        let packing =
            Packing { offsets: offsets.view(), last_rows: last_rows.view(), longest: *longest };
        let batch = Batch { tokens: tokens.view(), places: places.view(), packing: Some(packing) };
        self.model.forward(
            stream,
            &batch,
            &mut self.cache,
            &mut self.activations,
            &mut self.logits,
        )?;
        self.sampler.choose(stream, &self.logits, last_positions.view(), &mut self.tokens)
    }

    /// Whether `sequence` can take another [`decode`](Self::decode).
    pub fn has_room(&self, sequence: usize) -> bool {
        self.lengths[sequence] < self.cache.capacity(sequence)
    }

    /// Queues one step, as one graph. A sequence without room gives meaningless tokens.
    pub fn decode(&mut self, stream: &Stream) -> Result<()> {
        for (sequence, length) in self.lengths.iter_mut().enumerate() {
            *length = self.cache.capacity(sequence).min(*length + 1);
        }
        let places = self.cache.places(self.lengths.iter().map(|&length| length - 1..length));
        stream.upload_into(&narrow(&places)?, &mut self.places)?;
        Ok(stream.replay(&self.decode)?)
    }

    /// The token that the last step chose for each sequence.
    pub fn tokens(&self, stream: &Stream) -> Result<Vec<u32>> {
        Ok(stream.download(&self.tokens)?)
    }

    /// Goes on from `tokens`, in place of those that were chosen.
    pub fn force(&mut self, stream: &Stream, tokens: &[u32]) -> Result<()> {
        Ok(stream.upload_into(tokens, &mut self.tokens)?)
    }

    /// The last step's logits, a row for each sequence.
    pub fn logits(&self, stream: &Stream) -> Result<Vec<f32>> {
        Ok(stream.download(&self.logits)?)
    }
}

fn narrow(values: &[usize]) -> Result<Vec<u32>> {
    let narrow = values.iter().map(|&value| u32::try_from(value));
    narrow.collect::<Result<_, _>>().context("the batch has more than 2³² tokens")
}
