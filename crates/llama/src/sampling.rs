//! The choice of each next token.

use cudalane::{Buffer, Result, Stream, View};
use cudalane_ops::Sample;

/// How each token is chosen. The default is greedy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    /// What the logits are divided by. Zero takes the likeliest token.
    pub temperature: f32,
    /// Draws from only this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Draws from only the fewest tokens that have this much of the probability.
    pub top_p: Option<f32>,
    /// The first prompt's seed. Each later prompt has the next number.
    pub seed: u64,
}

pub(crate) struct Sampler {
    sample: Sample,
    seeds: Buffer<u64>,
}

impl Sampler {
    pub fn new(
        stream: &Stream,
        sampling: Sampling,
        rows: usize,
        vocabulary: usize,
    ) -> Result<Self> {
        let sample = Sample::new(rows, vocabulary)
            .temperature(sampling.temperature)
            .top_k(sampling.top_k.unwrap_or(0))
            .top_p(sampling.top_p.unwrap_or(1.0));
        let seeds: Vec<_> = (0..rows as u64).map(|row| sampling.seed.wrapping_add(row)).collect();
        Ok(Self { sample, seeds: stream.upload(&seeds)? })
    }

    /// The `positions` count the draws, so that each replay of a graph makes new ones.
    pub fn choose(
        &self,
        stream: &Stream,
        logits: &Buffer<f32>,
        positions: View<u32>,
        tokens: &mut Buffer<u32>,
    ) -> Result<()> {
        self.sample.run(stream, logits, &self.seeds, positions, tokens)
    }
}
