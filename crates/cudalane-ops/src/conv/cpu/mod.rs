//! Convolution on the CPU, as a matrix product over small blocks of unfolded input (im2col).
//!
//! A task makes up to [`CHANNELS`] channels of one group at [`PIXELS`] positions, which run on from
//! one image into the next. It unfolds [`K_BLOCK`] of k at a time into a block that stays in the cache.
//! 16-bit inputs become f32 as they are unfolded.

mod nchw;
mod nhwc;

use std::marker::PhantomData;
use std::ops::Range;

use cudalane::{Result, View};
use half::{bf16, f16};
use rayon::prelude::*;

pub(super) use self::nhwc::transpose;
use super::kernels::Call;
use super::problem::{OPERATION, Problem};
use crate::Float;
use crate::cpu_product::Sums;
use crate::float::{ElementType, ViaF32};

const PIXELS: usize = 192;
const CHANNELS: usize = 256;
/// Also the length of a running sum, which bounds its rounding error.
const K_BLOCK: usize = 256;

/// Folds a bias and a norm's γ, β, mean and variance into each channel's scale and shift.
/// `prepare.cu` has its twin.
pub(super) fn fold(
    bias: Option<&[f32]>,
    norm: Option<[&[f32]; 4]>,
    epsilon: f32,
    affine: &mut [f32],
) {
    for (channel, pair) in affine.chunks_exact_mut(2).enumerate() {
        let mut scale = 1.0;
        let mut shift = bias.map_or(0.0, |bias| f64::from(bias[channel]));
        if let Some(norm) = norm {
            let [gamma, beta, mean, variance] = norm.map(|values| f64::from(values[channel]));
            scale = gamma / (variance + f64::from(epsilon)).sqrt();
            shift = (shift - mean) * scale + beta;
        }
        pair.copy_from_slice(&[scale as f32, shift as f32]);
    }
}

/// Queues `call` as work for the host.
pub(super) fn queue(call: Call, sums: Sums) -> Result<()> {
    match call.element {
        ElementType::F32 => queue_as::<f32>(call, sums),
        ElementType::Bf16 => queue_as::<bf16>(call, sums),
        ElementType::F16 => queue_as::<f16>(call, sums),
    }
}

fn queue_as<T: Float>(call: Call, sums: Sums) -> Result<()> {
    let Call { stream, problem, input, filters, affine, residual, output, relu, .. } = call;
    let residual = residual.map(View::cast::<T>).transpose()?;
    let operands = ((input.cast::<T>()?, filters, affine, residual), output.cast::<T>()?);
    stream.compute(OPERATION, operands, move |((input, filters, affine, residual), to)| {
        convolve(&Operands { problem, input, filters, affine, residual, relu, sums }, to);
        Ok(())
    })
}

/// Everything that a convolution reads. The lengths agree with `problem`.
struct Operands<'a, T> {
    problem: Problem,
    input: &'a [T],
    /// OIHW, or for NHWC as [`transpose`] leaves them.
    filters: &'a [f32],
    affine: &'a [f32],
    residual: Option<&'a [T]>,
    relu: bool,
    sums: Sums,
}

#[derive(Default)]
struct Scratch {
    unfolded: Aligned,
    product: Aligned,
    sums: Vec<f32>,
}

/// Memory that starts on a cache line. Products take half as long again where their vectors
/// straddle two.
#[derive(Default)]
struct Aligned(Vec<f32>);

impl Aligned {
    const LINE: usize = 64;

    /// `len` floats, with whatever values they last had.
    fn take(&mut self, len: usize) -> &mut [f32] {
        let room = len + Self::LINE / size_of::<f32>();
        self.0.resize(room.max(self.0.len()), 0.0);
        let skipped = self.0.as_ptr().addr().wrapping_neg() % Self::LINE / size_of::<f32>();
        &mut self.0[skipped..][..len]
    }

    fn zeros(&mut self, len: usize) -> &mut [f32] {
        let values = self.take(len);
        values.fill(0.0);
        values
    }
}

/// Where a task's outputs lie.
struct Place {
    /// Among the output channels of all groups.
    channels: Range<usize>,
    /// Among the output positions of all images.
    pixels: Range<usize>,
}

/// The output. Tasks share it, and each writes only the elements of its own [`Place`].
struct Output<'a, T> {
    start: *mut T,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: no two tasks have an element in common.
unsafe impl<T: Send> Sync for Output<'_, T> {}

/// Writes all of `output`, which is not empty.
fn convolve<T: Float>(operands: &Operands<T>, output: &mut [T]) {
    let (bank, pixels) = (operands.problem.bank, operands.problem.pixels());
    assert_eq!(output.len(), bank.channels() * pixels);
    let output = Output { start: output.as_mut_ptr(), borrow: PhantomData };
    // No task crosses a multiple of this many channels.
    let group = if nhwc::is_elementwise(&bank) { bank.channels() } else { bank.outputs };
    let (group_blocks, pixel_blocks) = (group.div_ceil(CHANNELS), pixels.div_ceil(PIXELS));
    let blocks = bank.channels() / group * group_blocks;
    (0..blocks * pixel_blocks).into_par_iter().for_each_init(Scratch::default, |scratch, task| {
        // Neighbouring tasks take neighbouring memory.
        let (block, pixel_block) = match bank.channels_last {
            true => (task % blocks, task / blocks),
            false => (task / pixel_blocks, task % pixel_blocks),
        };
        let (group_start, first_pixel) = (block / group_blocks * group, pixel_block * PIXELS);
        let first_channel = group_start + block % group_blocks * CHANNELS;
        let place = Place {
            channels: first_channel..(first_channel + CHANNELS).min(group_start + group),
            pixels: first_pixel..pixels.min(first_pixel + PIXELS),
        };
        operands.accumulate(&place, scratch);
        let finish = if bank.channels_last { nhwc::finish } else { nchw::finish };
        finish(operands, &place, &mut scratch.sums, &output);
    });
}

/// Cuts `range` at the multiples of `period`. Gives each piece's period, and its place within that.
fn pieces(range: &Range<usize>, period: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / period..range.end.div_ceil(period)).map(move |index| {
        let origin = index * period;
        (index, range.start.saturating_sub(origin)..period.min(range.end - origin))
    })
}

impl<T: Float> Operands<'_, T> {
    /// Leaves a task's sums in `scratch.sums`.
    fn accumulate(&self, place: &Place, scratch: &mut Scratch) {
        let (bank, count) = (self.problem.bank, place.channels.len() * place.pixels.len());
        let multiply = if bank.channels_last { nhwc::multiply } else { nchw::multiply };
        scratch.sums.clear();
        scratch.sums.resize(count, 0.0);
        let part = scratch.product.take(count);
        for first in (0..bank.k).step_by(K_BLOCK) {
            multiply(self, place, first..bank.k.min(first + K_BLOCK), &mut scratch.unfolded, part);
            scratch.sums.iter_mut().zip(&*part).for_each(|(sum, part)| *sum += part);
        }
    }

    /// Adds the residual to `values`, applies ReLU, and writes them from `offset` on.
    ///
    /// # Safety
    /// Those elements lie within the output, and no other thread uses them.
    unsafe fn store(&self, output: &Output<T>, offset: usize, values: &mut [f32]) {
        if let Some(residual) = self.residual {
            let added = residual[offset..].iter().map(|added| added.widen());
            values.iter_mut().zip(added).for_each(|(value, added)| *value += added);
        }
        if self.relu {
            // Unlike `max`, this keeps a NaN.
            values.iter_mut().for_each(|value| *value = if *value < 0.0 { 0.0 } else { *value });
        }
        // SAFETY: by the caller's promise.
        let run = unsafe { std::slice::from_raw_parts_mut(output.start.add(offset), values.len()) };
        T::narrow_slice(values, run);
    }
}
