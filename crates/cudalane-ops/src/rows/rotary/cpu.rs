//! Rotary embedding on the CPU.

use super::problem::{Cache, Problem};
use crate::Float;
use crate::float::ViaF32;
use crate::rows::host;

pub(super) fn rotate<T: Float>(problem: &Problem, table: &[f32], positions: &[u32], qkv: &mut [T]) {
    let Problem { shape, dimension, pairs, .. } = *problem;
    // Pair i is channels i · step and i · step + gap.
    let (step, gap) = if problem.is_interleaved { (2, 1) } else { (1, pairs) };
    let tokens = host::rows_mut(qkv, shape, problem.stride);
    host::for_each(tokens, shape.columns, |scratch, token, heads| {
        let position = positions[token] as usize;
        let angles = (position < problem.table_rows).then(|| &table[position * 2 * pairs..]);
        for head in heads.chunks_exact_mut(dimension).take(problem.heads + problem.key_heads) {
            let channels = &mut head[..2 * pairs];
            let Some(angles) = angles else {
                channels.fill(T::narrow(f32::NAN));
                continue;
            };
            let values = host::widened(channels, scratch);
            for (pair, (cosine, sine)) in angles[..pairs].iter().zip(&angles[pairs..]).enumerate() {
                let (x, y) = (values[pair * step], values[pair * step + gap]);
                values[pair * step] = x * cosine - y * sine;
                values[pair * step + gap] = y * cosine + x * sine;
            }
            T::narrow_slice(values, channels);
        }
    });
}

pub(super) fn append<T: Float>(problem: &Problem, slots: &[u32], qkv: &[T], caches: [&mut [T]; 2]) {
    let Problem { shape, heads, key_heads, dimension, .. } = *problem;
    let Cache { page_size, strides, .. } = problem.cache;
    for (index, cache) in caches.into_iter().enumerate() {
        let [of_page, of_head, of_position] = strides[index];
        let slots = slots[..shape.rows].iter().map(|&slot| slot as usize).enumerate();
        for (token, slot) in slots.filter(|&(_, slot)| slot < problem.cache.slots) {
            let from = &qkv[token * problem.stride + (heads + index * key_heads) * dimension..];
            for (head, channels) in from.chunks_exact(dimension).take(key_heads).enumerate() {
                let at =
                    slot / page_size * of_page + head * of_head + slot % page_size * of_position;
                cache[at..][..dimension].copy_from_slice(channels);
            }
        }
    }
}
