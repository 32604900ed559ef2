//! The twins of `problem.cuh`.

use bytemuck::{Pod, Zeroable};
use cudalane::View;

use super::super::problem::{MAX_LENGTH, Pages, Problem};
use super::Inputs;
use crate::divisor::Divisor;
use crate::jit::{Twin, twin};

/// `sizeof(Head)`.
pub const HEAD_BYTES: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Strides {
    batch: u64,
    head: u64,
    position: u64,
}

/// A problem as the kernels take it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Argument {
    q: Strides,
    k: Strides,
    v: Strides,
    out: Strides,
    heads: u64,
    heads_per_batch: Divisor,
    group: Divisor,
    queries: u32,
    rows: u32,
    keys: u32,
    dimension: u32,
    causal: u32,
    scale: f32,
    pub aligned: u32,
    value_dimension: u32,
    window: u32,
    mask_kind: u32,
    softcap: f32,
    softcap_reciprocal: f32,
    rescores: u32,
    table_width: u32,
    last_page: u32,
    packed_queries: u32,
    key_lengths: u64,
    query_offsets: u64,
    block_table: u64,
    mask: u64,
    log_sum_exp: u64,
    batch: u64,
    page_size: Divisor,
    log_sum_exp_strides: Strides,
    mask_strides: Strides,
    mask_key_stride: u64,
}

pub const STRIDES: Twin = twin!(Strides { batch, head, position });
pub const PROBLEM: Twin = twin!(Argument as Problem {
    q, k, v, out, heads, heads_per_batch, group, queries, rows, keys, dimension, causal, scale,
    aligned, value_dimension, window, mask_kind, softcap, softcap_reciprocal, rescores, table_width,
    last_page, packed_queries, key_lengths, query_offsets, block_table, mask, log_sum_exp, batch,
    page_size, log_sum_exp_strides, mask_strides, mask_key_stride,
});

impl Argument {
    /// It takes the addresses of the output and of the log-sum-exp, which is zero if there is none.
    pub(super) fn new(problem: &Problem, inputs: Inputs, [out, log_sum_exp]: [u64; 2]) -> Self {
        let (key_lengths, query_offsets, block_table, mask) = inputs.tables;
        let address = |table: Option<View<u32>>| table.map_or(0, |table| table.address());
        let strides = |strides: [usize; 3]| bytemuck::cast(strides.map(|stride| stride as u64));
        let [mask_strides @ .., mask_key_stride] = problem.mask.map_or([0; 4], |mask| mask.strides);
        let Pages { count, size } = problem.pages.unwrap_or(Pages { count: 1, size: MAX_LENGTH });
        // No word of a table can name more than this.
        let saturated = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        // The problem's limits keep each narrowed value in range.
        Self {
            q: strides(problem.q),
            k: strides(problem.k),
            v: strides(problem.v),
            out: strides(problem.out),
            log_sum_exp_strides: strides(problem.log_sum_exp.unwrap_or_default()),
            mask_strides: strides(mask_strides),
            mask_key_stride: mask_key_stride as u64,
            key_lengths: address(key_lengths),
            query_offsets: address(query_offsets),
            block_table: address(problem.pages.and(block_table)),
            mask: problem.mask.and(mask).map_or(0, |mask| mask.address()),
            log_sum_exp,
            batch: problem.batch as u64,
            heads: problem.heads as u64,
            heads_per_batch: Divisor::new(problem.heads_per_batch),
            group: Divisor::new(problem.group),
            page_size: Divisor::new(size.min(MAX_LENGTH)),
            table_width: problem.keys.div_ceil(size) as u32,
            last_page: saturated(count - 1),
            packed_queries: problem.packed_queries.map_or(0, saturated),
            queries: problem.queries as u32,
            rows: problem.rows as u32,
            keys: problem.keys as u32,
            dimension: problem.dimension as u32,
            value_dimension: problem.value_dimension as u32,
            causal: problem.causal.into(),
            window: problem.window.unwrap_or(MAX_LENGTH) as u32,
            mask_kind: problem.mask.map_or(0, |mask| 1 + u32::from(mask.is_additive)),
            scale: problem.scale,
            softcap: problem.softcap.unwrap_or(0.0),
            softcap_reciprocal: problem.softcap.map_or(0.0, |cap| cap.recip().min(f32::MAX)),
            aligned: (inputs.start_aligned_with(out) && problem.has_aligned_rows()).into(),
            rescores: problem.rescores().into(),
        }
    }
}
