//! Decides which tasks `short.cuh` takes, and lays them out for it.

use bytemuck::{Pod, Zeroable};
use cudalane::Grid;

use super::variant::Variant;
use crate::jit::{Twin, twin};
use crate::ntt::task::Task;

/// More members begin to repay the passes' better use of each multiprocessor.
const MOST_MEMBERS: usize = 32;

/// One launch. Its twin is in `short.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Short {
    member_stride: u64,
    index_stride: u64,
    log_len: u32,
    pub(super) first_stage: u32,
    pub(super) stages: u32,
    low_root_bits: u32,
    inverse: u32,
    input_mirrored: u32,
    output_mirrored: u32,
    padding: u32,
}

impl Short {
    #[rustfmt::skip]
    pub(super) const TWIN: Twin = twin!(Short {
        member_stride, index_stride, log_len, first_stage, stages, low_root_bits, inverse,
        input_mirrored, output_mirrored, padding,
    });

    pub(super) fn grid(&self, task: &Task, variant: &Variant) -> Grid {
        let shared_bytes = (variant.element_bytes + variant.twiddle_bytes) << self.stages;
        let blocks = [1 << (self.log_len - self.stages), task.batch];
        let grid = Grid::new(blocks, 1u32 << self.stages).shared_memory(shared_bytes as usize);
        grid.overlap_previous(true)
    }
}

/// The launch that takes all of `task`, or the two that take half of its stages each, if it is a few
/// short transforms. Between two, the data has the output's order.
pub(super) fn lay_out(
    task: &Task,
    variant: &Variant,
    low_root_bits: u32,
) -> Option<(Short, Option<Short>)> {
    if task.log_len == 0 || task.log_factor > 0 || task.batch > MOST_MEMBERS {
        return None;
    }
    let size = u64::from(variant.element_bytes);
    let whole = Short {
        member_stride: if task.interleaved { size } else { size << task.log_len },
        index_stride: size * task.width() as u64,
        log_len: task.log_len,
        first_stage: 0,
        stages: task.log_len,
        low_root_bits,
        inverse: task.inverse.into(),
        input_mirrored: task.input_mirrored.into(),
        output_mirrored: task.output_mirrored.into(),
        padding: 0,
    };
    if task.log_len <= variant.most_short_bits {
        return Some((whole, None));
    }
    let early = Short { stages: task.log_len / 2, ..whole };
    let late = Short { first_stage: early.stages, stages: task.log_len - early.stages, ..whole };
    let (first, second) = if task.inverse { (late, early) } else { (early, late) };
    let second = Short { input_mirrored: whole.output_mirrored, ..second };
    (task.batch << task.log_len <= variant.most_halved_elements).then_some((first, Some(second)))
}
