//! Attention: the key heads, the query heads for each, the queries, the keys, the dimension, and
//! whether the mask is causal. Some also have whether there is a soft cap, the size of a page (zero
//! for no pages), and an index in [`FAMILIES`].

use anyhow::{Context, Result};
use cudalane::{Buffer, Stream, View, bf16};
use cudalane_ops::{Attention, AttentionExtras, Float, Kernels};
use fastrand::Rng;

use super::{Cases, NOISE, Run, log_uniform};

pub const CASES: Cases = Cases { operation: "attention", draw: draw_f32, prepare };
pub const BF16: Cases<bf16> = Cases { operation: "attention", draw: draw_bf16, prepare };

/// Beside a faster family, the others' plans for large problems are too slow to be timed.
const FAMILIES: [Kernels; 3] = [Kernels::Auto, Kernels::Portable, Kernels::Ampere];
/// In Q, K or V, so that they do not overlap.
const MOST_ELEMENTS: usize = NOISE / 3 / 64 * 64;
const MOST_PRODUCTS: usize = 1 << 33;

fn draw(rng: &mut Rng) -> Option<Vec<usize>> {
    const LENGTHS: [(f64, f64); 5] =
        [(1.0, 4.0), (3.0, 80.0), (20.0, 400.0), (200.0, 3000.0), (1e3, 2e5)];
    let [queries, keys] = [(); 2].map(|()| {
        let range = LENGTHS[rng.usize(..LENGTHS.len())];
        log_uniform(rng, range)
    });
    let keys = if rng.u8(..4) == 0 { queries } else { keys };
    let dimension = match rng.u8(..8) {
        0 | 1 => log_uniform(rng, (2.0, 257.0)),
        2..5 => log_uniform(rng, (4.0, 257.0)).next_multiple_of(4),
        _ => 16 * rng.usize(1..=16),
    };
    let (heads, group) = (log_uniform(rng, (1.0, 20_000.0)), [1, 1, 1, 2, 4, 8][rng.usize(..6)]);
    let (rows, causal) = (group * queries, queries <= keys && rng.bool());
    let fits = heads * rows.max(keys) * dimension <= MOST_ELEMENTS;
    // Tiles are padded, so that few rows and channels take as long as more.
    (fits && heads * rows.max(16) * keys.max(16) * dimension.max(32) <= MOST_PRODUCTS)
        .then(|| vec![heads, group, queries, keys, dimension, causal.into()])
}

/// In place of some problems that are too large come paged ones, for the kernels with options, and
/// a few queries against a KV cache that is longer than the noise.
fn draw_f32(rng: &mut Rng) -> Option<Vec<usize>> {
    if let Some(numbers) = draw(rng) {
        return Some(numbers);
    }
    let rng = &mut rng.clone().fork();
    let (mut numbers, is_paged) = match rng.u8(..16) {
        0 | 1 => (draw_long_cache(rng), rng.u8(..3) == 0),
        2..12 => (draw(rng)?, true),
        _ => return None,
    };
    if is_paged {
        let page_size = [1, 16, 64][rng.usize(..3)].min(numbers[3]);
        numbers[3] -= numbers[3] % page_size;
        numbers.extend([0, page_size]);
    }
    Some(numbers)
}

fn draw_long_cache(rng: &mut Rng) -> Vec<usize> {
    let (heads, group) = (log_uniform(rng, (1.0, 500.0)), [1, 2, 3, 4, 8, 16][rng.usize(..6)]);
    let queries = if rng.bool() { 1 } else { log_uniform(rng, (1.0, 16.0)) };
    let dimension = [16 * rng.usize(2..=16), 64, 128][rng.usize(..3)];
    let elements = log_uniform(rng, (MOST_ELEMENTS as f64, 12.0 * MOST_ELEMENTS as f64));
    vec![heads, group, queries, elements / (heads * dimension), dimension, rng.usize(..2)]
}

fn draw_bf16(rng: &mut Rng) -> Option<Vec<usize>> {
    let family = [0, 0, 0, 0, 0, 1, 2][rng.usize(..7)];
    let softcap = rng.usize(..10) / 9;
    if family == 1 || rng.u8(..4) == 0 {
        return draw(rng).map(|numbers| [&numbers[..], &[softcap, 0, family]].concat());
    }
    // The others are as language models have them, in decode or in prefill.
    let page_size = [0, 0, 16, 64, 256][rng.usize(..5)];
    let dimension = [64, 64, 64, 96, 128, 128, 256][rng.usize(..7)];
    let (heads, group) = (log_uniform(rng, (1.0, 600.0)), [1, 2, 3, 4, 7, 8, 16][rng.usize(..7)]);
    let (queries, keys) = match rng.u8(..4) {
        0 => (1, log_uniform(rng, (100.0, 6e4))),
        1 => (log_uniform(rng, (1.0, 200.0)), log_uniform(rng, (200.0, 2e4))),
        _ => [log_uniform(rng, (60.0, 6000.0)); 2].into(),
    };
    let keys = keys.next_multiple_of(page_size.max(1));
    let (rows, causal) = (group * queries, usize::from(rng.u8(..3) > 0));
    let fits = heads * rows.max(keys) * dimension <= MOST_ELEMENTS;
    (fits && heads * rows.max(16) * keys * dimension <= 4 * MOST_PRODUCTS)
        .then(|| vec![heads, group, queries, keys, dimension, causal, softcap, page_size, family])
}

/// At least `len` elements, which repeat the noise.
fn repeated<T: Float>(stream: &Stream, noise: View<T>, len: usize) -> Result<Buffer<T>> {
    let mut buffer = stream.zeros(len.next_multiple_of(NOISE))?;
    for start in (0..len).step_by(NOISE) {
        stream.copy(noise, buffer.slice_mut(start..start + NOISE)?)?;
    }
    Ok(buffer)
}

fn prepare<'a, T: Float>(
    numbers: &[usize],
    stream: &'a Stream,
    noise: View<'a, T>,
) -> Result<Run<'a>> {
    let numbers: [usize; 9] = std::array::from_fn(|at| numbers.get(at).copied().unwrap_or(0));
    let [heads, group, queries, keys, dimension, causal, softcap, page_size, family] = numbers;
    let attention = Attention::new(1, heads * group, queries, keys, dimension);
    let attention = attention.key_heads(heads).causal(causal > 0);
    let attention = attention.kernels(*FAMILIES.get(family).context("there is no such family")?);
    let attention = if softcap > 0 { attention.softcap(30.0) } else { attention };
    let pages = keys.checked_div(page_size);
    let attention = pages.map_or(attention, |pages| attention.pages(pages, page_size));
    let table = pages.map(|pages| stream.upload(&(0..pages as u32).rev().collect::<Vec<_>>()));
    let table = table.transpose()?;
    let each = MOST_ELEMENTS.max(heads * keys * dimension);
    let long = (each > MOST_ELEMENTS).then(|| repeated(stream, noise, 2 * each)).transpose()?;
    let mut out = stream.zeros(heads * group * queries * dimension)?;
    Ok(Box::new(move || {
        let extras = table.iter().fold(AttentionExtras::new(), AttentionExtras::block_table);
        let cache = long.as_ref().map_or(noise.slice(MOST_ELEMENTS..)?, Buffer::view);
        attention.run_with(stream, noise, cache, cache.slice(each..)?, extras, &mut out)
    }))
}
