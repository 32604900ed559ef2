//! Decode attention over a paged bf16 cache, beside the time that a device copy takes to move as
//! many bytes.

use anyhow::Result;
use cudalane::{Stream, bf16};
use cudalane_ops::AttentionExtras;
use fastrand::Rng;

use super::BF16;
use super::case::{self, Case};
use crate::bench::samples::Values;
use crate::bench::{Bench, Measurement};

const CHECKED_ROWS: usize = 16;
/// The calls in a graph that stands for a model's decode step.
const LAYERS: usize = 32;

/// One query in each batch entry. The pages are in a shuffled order.
#[derive(Clone, Copy)]
struct Decode {
    /// Its keys are those in use.
    case: Case,
    capacity: usize,
    page_size: usize,
    /// Each has a cache of its own, and the time is one layer's.
    layers: usize,
}

impl Decode {
    fn new([batch, heads, key_heads, keys, dimension, page_size]: [usize; 6]) -> Self {
        let case = Case { key_heads, ..Case::new([batch, heads, 1, keys, dimension], false) };
        Self { case, capacity: keys, page_size, layers: 1 }
    }

    fn name(&self) -> String {
        let graph = if self.layers > 1 { " in a graph" } else { "" };
        format!("{}-page{}{graph}", self.case, self.page_size)
    }

    /// Gives the time, and the error against f64.
    fn measure(&self, bench: &mut Bench, values: &[Values<bf16>; 3]) -> Result<(f64, f64)> {
        let (&Self { case, capacity, page_size, layers }, stream) = (self, bench.stream.clone());
        let [batch, heads, _, keys, dimension] = case.sizes;
        let (whole, entry_pages) =
            (Case { sizes: [batch, heads, 1, capacity, dimension], ..case }, capacity / page_size);
        let mut table: Vec<_> = (0..(batch * entry_pages) as u32).collect();
        Rng::with_seed(1).shuffle(&mut table);
        let exact = case.exact_rows(values, CHECKED_ROWS, |row| {
            let (head, key) = (row / keys, row % keys);
            let page = table[head / case.key_heads * entry_pages + key / page_size] as usize;
            (page * case.key_heads + head % case.key_heads) * page_size + key % page_size
        });

        let attention = whole.attention().pages(table.len(), page_size);
        let (lengths, table) = (stream.upload(&vec![keys as u32; batch])?, stream.upload(&table)?);
        let mut arrays =
            (0..layers).map(|_| whole.arrays(&stream, values)).collect::<Result<Vec<_>>>()?;
        let mut attend = |stream: &Stream| {
            arrays.iter_mut().try_for_each(|([q, k, v], out)| {
                let extras = AttentionExtras::new().key_lengths(&lengths).block_table(&table);
                attention.run_with(stream, &*q, &*k, &*v, extras, out)
            })
        };
        let ms = if layers == 1 {
            bench.time_cold(attend)?
        } else {
            attend(&stream)?;
            let graph = stream.device().capture(attend)?;
            bench.time_cold(|stream| stream.replay(&graph))? / layers as f64
        };
        Ok((ms, exact.error(&stream, &arrays[layers - 1].1)?))
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    // On a GPU, each of the large caches is 1 GiB.
    let (shrink, layers) = if bench.is_gpu() { (1, LAYERS) } else { (64, 2) };
    let large = [
        [64, 32, 8, 8192 / shrink, 64, 16],
        [64, 32, 8, 4096 / shrink, 128, 16],
        [256, 64, 8, 1024 / shrink, 128, 16],
        [8, 32, 32, 8192 / shrink, 128, 64],
        [1, 32, 8, 262_144 / shrink, 128, 256],
    ];
    let steps =
        [[1, 9, 3], [1, 32, 8], [32, 9, 3], [32, 32, 8]].map(|[batch, heads, key_heads]| Decode {
            capacity: 640,
            layers,
            ..Decode::new([batch, heads, key_heads, 513, 64, 64])
        });
    let (stream, cache_bytes) = (bench.stream.clone(), (1 << 30) / shrink);
    let mut cases = [&large.map(Decode::new)[..], &steps].concat();
    cases.retain(|decode| bench.begin(&decode.name()));
    if cases.is_empty() {
        return Ok(());
    }

    let values = case::values(&stream)?;
    let (from, mut to) = (stream.zeros::<u8>(cache_bytes)?, stream.zeros(cache_bytes)?);
    // A copy reads each byte and writes it.
    let ms_per_byte = bench.time_cold(|on| on.copy(&from, &mut to))? / (2 * cache_bytes) as f64;
    for decode in cases {
        let name = decode.name();
        bench.begin(&name);
        let (ms, error) = decode.measure(bench, &values)?;
        bench.check(&name, error, BF16.limits[0])?;
        let bytes = 2 * decode.case.lengths()[1] * size_of::<bf16>();
        let copy =
            Measurement::new("at a device copy's bandwidth", bytes as f64 * ms_per_byte, None);
        bench.record(&name, ms, Some(error), &[copy])?;
    }
    Ok(())
}
