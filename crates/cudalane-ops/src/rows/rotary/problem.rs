//! The checks of a rotary embedding.

use cudalane::Result;

use super::{Operands, Rotary};
use crate::Float;
use crate::rows::shape::{Checks, Shape};

pub(super) const CHECKS: Checks = Checks("rotary");
/// The kernel indexes within a token in 32 bits.
const LONGEST_TOKEN: usize = 1 << 31;

/// A checked call.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    /// The tokens, and the elements of each that are used.
    pub shape: Shape,
    pub stride: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub dimension: usize,
    pub pairs: usize,
    pub is_interleaved: bool,
    pub table_rows: usize,
    pub cache: Cache,
}

#[derive(Clone, Copy)]
pub(super) struct Cache {
    pub slots: usize,
    /// At least 1.
    pub page_size: usize,
    /// Between the pages, heads and positions of K, and of V.
    pub strides: [[usize; 3]; 2],
}

impl Problem {
    pub fn check<T: Float>(
        rotary: &Rotary,
        (table, positions, qkv, caches): &Operands<T>,
    ) -> Result<Self> {
        let Rotary { tokens, heads, key_heads, dimension, rotary_dimension, .. } = *rotary;
        CHECKS.require(rotary_dimension % 2 == 0 && rotary_dimension <= dimension, || {
            format!(
                "the rotary dimension is {rotary_dimension}; it must be even and at most the \
                 dimension, {dimension}"
            )
        })?;
        let up_to = |arrays: usize| {
            key_heads.saturating_mul(arrays).saturating_add(heads).saturating_mul(dimension)
        };
        CHECKS.at_most("the number of elements in a token", up_to(2), LONGEST_TOKEN)?;
        CHECKS.each_row("positions", positions.len(), tokens)?;
        let shape = Shape { rows: tokens, columns: up_to(if caches.is_some() { 2 } else { 1 }) };
        let stride = Some(rotary.stride.unwrap_or(up_to(2)));
        let stride = CHECKS.output("the array of Q, K and V", shape, stride, qkv.len())?;
        let cache = match caches {
            Some((slots, k, v)) => {
                CHECKS.each_row("slots", slots.len(), tokens)?;
                Cache::check(rotary, [k.len(), v.len()])?
            }
            None => Cache { slots: 0, page_size: 1, strides: [[0; 3]; 2] },
        };
        Ok(Self {
            shape,
            stride,
            heads,
            key_heads,
            dimension,
            pairs: rotary_dimension / 2,
            is_interleaved: rotary.is_interleaved,
            table_rows: table.len().checked_div(rotary_dimension).unwrap_or(0),
            cache,
        })
    }
}

impl Cache {
    fn check(rotary: &Rotary, lengths: [usize; 2]) -> Result<Self> {
        CHECKS.require(rotary.cache.is_some(), || {
            "the caches have no shape: call `pages(pages, page_size)`".into()
        })?;
        let [pages, page_size] = rotary.cache.unwrap_or_default();
        CHECKS.at_most("the page size", page_size, u32::MAX as usize)?;
        let sizes = [pages, rotary.key_heads, page_size, rotary.dimension];
        let head = page_size.saturating_mul(rotary.dimension);
        let dense = [head.saturating_mul(rotary.key_heads), head, rotary.dimension];
        let strides = rotary.cache_strides.map(|strides| strides.unwrap_or(dense));
        for (index, name) in ["K's cache", "V's cache"].into_iter().enumerate() {
            let [page, head, position] = strides[index];
            CHECKS.fits(name, sizes, [page, head, position, 1], lengths[index])?;
            CHECKS.is_disjoint(name, sizes, [page, head, position, 1])?;
        }
        Ok(Self { slots: pages.saturating_mul(page_size), page_size: page_size.max(1), strides })
    }
}
