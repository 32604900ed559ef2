//! Where one head's data lies, by the tables. `kernels/problem.cuh` has the same rules.

use std::ops::Range;

use super::super::extras::Tables;
use super::super::layout::Strides;
use super::super::problem::{Pages, Problem};

/// The arrays that a call reads.
#[derive(Clone, Copy)]
pub struct Inputs<'a, T> {
    pub q: &'a [T],
    pub k: &'a [T],
    pub v: &'a [T],
    pub key_lengths: Option<&'a [u32]>,
    pub query_offsets: Option<&'a [u32]>,
    pub block_table: Option<&'a [u32]>,
    pub boolean_mask: Option<&'a [u8]>,
    pub additive_mask: Option<&'a [T]>,
}

impl<'a, T> Inputs<'a, T> {
    pub fn new(
        (q, k, v): (&'a [T], &'a [T], &'a [T]),
        tables: Tables<&'a [u32], &'a [u8], &'a [T]>,
    ) -> Self {
        let (key_lengths, query_offsets, block_table, boolean_mask, additive_mask) = tables;
        Self { q, k, v, key_lengths, query_offsets, block_table, boolean_mask, additive_mask }
    }
}

/// One key and value head of one batch entry.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub problem: &'a Problem,
    entry: usize,
    index: usize,
    first_query: usize,
    queries: usize,
    keys: usize,
    /// With the entry's row of the block table.
    pages: Option<(Pages, &'a [u32])>,
}

impl<'a> Head<'a> {
    pub fn new<T>(problem: &'a Problem, inputs: &Inputs<'a, T>, head: usize) -> Self {
        let (entry, index) = (head / problem.heads_per_batch, head % problem.heads_per_batch);
        let packed = inputs.query_offsets.zip(problem.packed_queries);
        let span = packed.map_or(0..problem.queries, |(all, total)| packed_span(all, total, entry));
        let length = inputs.key_lengths.map_or(problem.keys, |all| all[entry] as usize);
        let pages = problem.pages.zip(inputs.block_table);
        Self {
            problem,
            entry,
            index,
            first_query: span.start,
            queries: span.len().min(problem.queries),
            keys: length.min(problem.keys),
            pages: pages
                .map(|(pages, all)| (pages, &all[entry * problem.keys.div_ceil(pages.size)..])),
        }
    }

    pub fn rows(&self) -> usize {
        self.queries * self.problem.group
    }

    /// The keys that the length, the causal mask and the window leave to `row`.
    pub fn visible(&self, row: usize) -> Range<usize> {
        let later_queries = self.queries - 1 - row / self.problem.group;
        let end = self.keys.saturating_sub(if self.problem.causal { later_queries } else { 0 });
        self.problem.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    /// The offsets of `keys` in K or V.
    pub fn keys(&self, strides: Strides, keys: Range<usize>) -> impl Iterator<Item = usize> {
        let size = self.pages.map_or(usize::MAX, |(pages, _)| pages.size);
        (keys.start / size..keys.end.div_ceil(size)).flat_map(move |nth| {
            let page = match self.pages {
                Some((pages, table)) => (table[nth] as usize).min(pages.count - 1),
                None => self.entry,
            };
            let positions = keys.start.saturating_sub(nth * size)..size.min(keys.end - nth * size);
            positions.map(move |position| offset(strides, [page, self.index, position]))
        })
    }

    /// The offset of `row` in Q, the output or the log-sum-exp.
    pub fn row(&self, strides: Strides, row: usize) -> usize {
        self.mask_row(strides, row) + self.first_query * strides[2]
    }

    /// The offset of `row` in the mask, whose queries count from the entry's first.
    pub fn mask_row(&self, strides: Strides, row: usize) -> usize {
        let group = self.problem.group;
        offset(strides, [self.entry, self.index * group + row % group, row / group])
    }
}

fn offset(strides: Strides, index: [usize; 3]) -> usize {
    strides[0] * index[0] + strides[1] * index[1] + strides[2] * index[2]
}

/// Where an entry's queries lie among `total`. Each offset is held between two that a bisection
/// meets before it, which changes no valid one, and keeps any two entries from overlapping.
fn packed_span(offsets: &[u32], total: usize, entry: usize) -> Range<usize> {
    let (mut low, mut high) = (0, offsets.len() - 1);
    let start = total.min(offsets[low] as usize);
    let mut span = start..(offsets[high] as usize).clamp(start, total);
    while high - low > 1 {
        let middle = low.midpoint(high);
        let offset = (offsets[middle] as usize).clamp(span.start, span.end);
        if entry < middle {
            (high, span.end) = (middle, offset);
        } else {
            (low, span.start) = (middle, offset);
        }
    }
    span
}
