//! The paged KV cache of a batch of sequences.

use std::ops::Range;

use anyhow::{Context, Result};
use cudalane::{Buffer, Stream};
use cudalane_ops::Float;

use crate::Config;

/// The tokens in a page.
pub const PAGE: usize = 64;

pub struct Cache<T: Float> {
    /// Each layer's keys and values, as `[pages, key_heads, PAGE, dimension]`.
    pub layers: Vec<(Buffer<T>, Buffer<T>)>,
    pub pages: usize,
    /// A row for each sequence, which lists its pages.
    pub block_table: Buffer<u32>,
    /// The tokens that a row of the table covers.
    pub longest: usize,
    /// The rotary embedding's cosines and sines for those positions.
    pub angles: Buffer<f32>,
    capacities: Vec<usize>,
    first_pages: Vec<usize>,
}

impl<T: Float> Cache<T> {
    /// Gives each sequence only the pages that its own capacity, in tokens, needs.
    pub fn new(stream: &Stream, config: &Config, capacities: Vec<usize>) -> Result<Self> {
        let longest = capacities.iter().max().unwrap_or(&0).next_multiple_of(PAGE);
        let (mut pages, mut first_pages, mut table) = (0, Vec::new(), Vec::new());
        for capacity in &capacities {
            first_pages.push(pages);
            // Attention never reads a row past its sequence's length.
            table.extend((pages..pages + longest / PAGE).map(|page| page as u32));
            pages += capacity.div_ceil(PAGE);
        }
        let half = || stream.zeros(pages * PAGE * config.key_heads * config.head_dimension);
        let layers = (0..config.layers).map(|_| Ok((half()?, half()?))).collect::<Result<_>>();
        Ok(Self {
            layers: layers.with_context(|| format!("no KV cache for {} tokens", pages * PAGE))?,
            pages,
            block_table: stream.upload(&table)?,
            longest,
            angles: stream.upload(&config.rope.table(longest, config.head_dimension))?,
            capacities,
            first_pages,
        })
    }

    pub fn capacity(&self, sequence: usize) -> usize {
        self.capacities[sequence]
    }

    /// For a step that runs these positions of each sequence: every token's position, then every
    /// token's slot in the cache, then every sequence's length.
    pub fn places(&self, runs: impl Iterator<Item = Range<usize>> + Clone) -> Vec<usize> {
        let slots = runs.clone().zip(&self.first_pages);
        let slots = slots.flat_map(|(run, page)| run.map(move |position| page * PAGE + position));
        runs.clone().flatten().chain(slots).chain(runs.map(|run| run.end)).collect()
    }
}
