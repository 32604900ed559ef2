//! The CPU body.
//!
//! A transform splits depth first, so that its halves run on different threads and soon fit the
//! cache. A small enough block, a leaf, then runs stage by stage in loops that vectorise. An
//! interleaved batch is one transform whose positions hold whole rows.

use rayon::prelude::*;

use super::reverse::reverse_rows;
use super::task::Task;
use super::twiddles::{MAX_STAGES, Roots, Shifts};
use crate::field::{Element, Modulus, vectorised};

/// A leaf fits the first-level cache. It is also the least work that a thread takes.
const LEAF_BYTES: usize = 16 << 10;
const _: () = assert!(LEAF_BYTES / size_of::<u32>() <= 1 << MAX_STAGES);

/// A task with its constants.
pub(super) struct Transform<'a, E: Element> {
    pub(super) task: Task,
    pub(super) modulus: &'a Modulus<E>,
    pub(super) roots: &'a Roots<E>,
    pub(super) shifts: &'a Shifts<E>,
}

impl<E: Element> Transform<'_, E> {
    const LEAF: usize = LEAF_BYTES / size_of::<E>();

    /// Transforms `input` into `output`, or `output` in place. Neither is empty.
    pub(super) fn run(&self, input: Option<&[E]>, output: &mut [E]) {
        let Task { log_len, log_factor, input_mirrored, output_mirrored, .. } = self.task;
        let width = self.task.width();
        let (matrix, coset) = (width << log_len, width << self.task.stages());

        let cosets = output.par_chunks_mut(coset).with_min_len(Self::LEAF / coset).enumerate();
        cosets.for_each(|(i, data)| {
            self.load(input.map(|input| &input[(i >> log_factor) * coset..][..coset]), data);
            if input_mirrored {
                reverse_rows(data, width);
            }
            self.descend(data, log_factor, i % (1 << log_factor));
        });
        if output_mirrored {
            let matrices = output.par_chunks_mut(matrix).with_min_len(Self::LEAF / matrix);
            matrices.for_each(|data| reverse_rows(data, width));
        }
    }

    fn load(&self, input: Option<&[E]>, data: &mut [E]) {
        if data.len() > 16 * Self::LEAF {
            let (low, high) = data.split_at_mut(data.len() / 2);
            let (from_low, from_high) = input.map(|input| input.split_at(low.len())).unzip();
            rayon::join(|| self.load(from_low, low), || self.load(from_high, high));
            return;
        }
        if let Some(input) = input {
            data.copy_from_slice(input);
        }
        data.iter_mut().for_each(|x| *x = x.canonical(self.modulus));
    }

    /// Runs the stages from `stage` on, over one block of that stage.
    fn descend(&self, data: &mut [E], stage: u32, block: usize) {
        if stage == self.task.log_len {
            return;
        }
        if data.len() <= Self::LEAF {
            return self.leaf(data, stage, block);
        }
        let (low, high) = data.split_at_mut(data.len() / 2);
        let w = self.factor(stage, block).prepare(self.modulus);
        let this_stage = |low: &mut [E], high: &mut [E]| {
            let pieces = low.par_chunks_mut(Self::LEAF).zip(high.par_chunks_mut(Self::LEAF));
            pieces.for_each(|(low, high)| {
                vectorised(
                    #[inline(always)]
                    || self.butterflies(low, high, &w),
                );
                self.scale(low, stage);
            });
        };
        if !self.task.inverse {
            this_stage(low, high);
        }
        rayon::join(
            || self.descend(low, stage + 1, 2 * block),
            || self.descend(high, stage + 1, 2 * block + 1),
        );
        if self.task.inverse {
            this_stage(low, high);
        }
    }

    fn leaf(&self, data: &mut [E], first_stage: u32, block: usize) {
        let depths = self.task.log_len - first_stage;
        for step in 0..depths {
            let depth = if self.task.inverse { depths - 1 - step } else { step };
            let factor = self.factor(first_stage + depth, block << depth);
            vectorised(
                #[inline(always)]
                || match data.len() >> (depth + 1) {
                    // With a short span known, vectors can run across the blocks.
                    1 if size_of::<E>() == 4 => self.leaf_stage(data, 1, factor),
                    2 if size_of::<E>() == 4 => self.leaf_stage(data, 2, factor),
                    4 if size_of::<E>() == 4 => self.leaf_stage(data, 4, factor),
                    span => self.leaf_stage(data, span, factor),
                },
            );
        }
        let half = data.len() / 2;
        self.scale(&mut data[..half], first_stage);
    }

    #[inline(always)]
    fn leaf_stage(&self, data: &mut [E], span: usize, factor: E) {
        let modulus = *self.modulus;
        for (block, root) in data.chunks_exact_mut(2 * span).zip(&self.roots.tables) {
            let (low, high) = block.split_at_mut(span);
            self.butterflies(low, high, &factor.mul(root, &modulus).prepare(&modulus));
        }
    }

    /// The twiddle of a block, in Montgomery form.
    fn factor(&self, stage: u32, block: usize) -> E {
        self.roots.times(self.shifts.stages[stage as usize], block, self.modulus)
    }

    #[inline(always)]
    fn butterflies(&self, low: &mut [E], high: &mut [E], w: &E::Twiddle) {
        let modulus = &{ *self.modulus };
        if self.task.inverse {
            for (a, b) in low.iter_mut().zip(high) {
                (*a, *b) = (a.add(*b, modulus), a.sub(*b, modulus).mul(w, modulus));
            }
        } else {
            for (a, b) in low.iter_mut().zip(high) {
                let product = b.mul(w, modulus);
                (*a, *b) = (a.add(product, modulus), a.sub(product, modulus));
            }
        }
    }

    /// Divides the sums of the inverse's last stage by n. Its twiddle has divided the differences.
    fn scale(&self, sums: &mut [E], stage: u32) {
        if self.task.inverse && stage == 0 {
            let (scale, modulus) = (self.shifts.scale, *self.modulus);
            vectorised(
                #[inline(always)]
                || sums.iter_mut().for_each(|x| *x = x.mul(&scale, &modulus)),
            );
        }
    }
}
