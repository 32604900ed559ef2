//! Attention on the CPU.
//!
//! Threads take blocks of a head's rows, and long runs of keys are halved among them. A tile of
//! keys costs two small products with a vectorised softmax between them. The numerics are those of
//! `tiled.cu`, and the order of the sums does not depend on the number of threads.

pub(super) mod backward;
mod block;
mod head;
mod products;
mod softmax;

use std::sync::{Mutex, PoisonError};

use cudalane::{Result, Stream, View, ViewMut};
use rayon::prelude::*;

use super::AttentionExtras;
use super::problem::{OPERATION, Problem};
use crate::Float;
use crate::float::ViaF32;
use block::Block;
use head::{Head, Inputs};

const BLOCK_ROWS: usize = 96;

pub(super) fn queue<'a, T: Float>(
    stream: &Stream,
    problem: Problem,
    [q, k, v]: [View<'a, T>; 3],
    extras: AttentionExtras<'a, T>,
    out: ViewMut<'a, T>,
) -> Result<()> {
    let operands = ((q, k, v), extras.tables(), out, extras.log_sum_exp);
    stream.compute(OPERATION, operands, move |(qkv, tables, out, log_sum_exp)| {
        run(&problem, Inputs::new(qkv, tables), out, log_sum_exp);
        Ok(())
    })
}

fn run<T: Float>(
    problem: &Problem,
    inputs: Inputs<T>,
    out: &mut [T],
    log_sum_exp: Option<&mut [f32]>,
) {
    // Strides can interleave the blocks' rows, so the blocks take turns to store them.
    let outputs = Mutex::new((out, log_sum_exp));
    let (blocks, channels) = (problem.rows.div_ceil(BLOCK_ROWS), problem.value_dimension);
    (0..problem.row_blocks(BLOCK_ROWS)).into_par_iter().for_each(|task| {
        let (head, first_row) =
            (Head::new(problem, &inputs, task / blocks), task % blocks * BLOCK_ROWS);
        let rows = first_row..head.rows().min(first_row + BLOCK_ROWS);
        if rows.is_empty() {
            return;
        }
        let (results, totals) = Block::new(head, inputs, rows.clone()).run();

        let (out, log_sum_exp) = &mut *outputs.lock().unwrap_or_else(PoisonError::into_inner);
        for (at, row) in rows.enumerate() {
            let target = &mut out[head.row(problem.out, row)..][..channels];
            T::narrow_slice(&results[at * channels..][..channels], target);
            if let Some((all, strides)) = log_sum_exp.as_mut().zip(problem.log_sum_exp) {
                all[head.row(strides, row)] = totals[at];
            }
        }
    });
}
