//! Launches `prepare.cu`, which does the work that depends only on the weights.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Buffer, Grid, Result, Stream, Value, View};

use super::geometry::channel_block;
use super::tensor_cores::{PACKED_CHANNELS, expecting_packed, fields_fit};
use super::tiling::K_GRANULE;
use crate::conv::problem::{Bank, LIMIT};
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::plan::Target;

/// Groups with fewer weights than this run faster in the direct kernel, and would be mostly padding.
const FEWEST_WEIGHTS: usize = 128;

pub(super) static UNIT: LazyLock<Unit> = LazyLock::new(|| {
    const TWINS: &[Twin] =
        &[twin!(Sizes as Bank { groups, outputs, k, taps, channel_block, channels_last })];
    let unit = Unit::new(Family::Portable, "conv-prepare", files!["prepare.cu", "packed.cuh"]);
    expecting_packed(unit).twins(TWINS)
});

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Sizes {
    groups: u32,
    outputs: u32,
    k: u32,
    taps: u32,
    channel_block: u32,
    channels_last: u32,
}

/// Queues `entry`, which has work for `threads` and makes `len` floats from OIHW `filters`.
///
/// # Safety
/// `filters` holds the bank, which is not empty, and `entry` writes exactly `len` floats.
unsafe fn rearrange(
    stream: &Stream,
    entry: &str,
    (bank, filters): (&Bank, View<f32>),
    [threads, len]: [usize; 2],
) -> Result<Buffer<f32>> {
    let sizes = Sizes {
        groups: bank.groups as u32,
        outputs: bank.outputs as u32,
        k: bank.k as u32,
        taps: (bank.k / bank.inputs) as u32,
        channel_block: channel_block(bank) as u32,
        channels_last: bank.channels_last.into(),
    };
    let (kernel, grid) =
        (jit::load(stream.device(), &UNIT, entry)?, Grid::cover(threads.min(LIMIT)));
    // SAFETY: by the caller's promise.
    unsafe {
        let mut made = stream.uninit(len)?;
        stream.launch(&kernel, grid, (filters, &mut made, Value(sizes)))?;
        Ok(made)
    }
}

/// NHWC's layout of `filters`, which holds the bank and is not empty.
pub fn transpose(stream: &Stream, bank: &Bank, filters: View<f32>) -> Result<Buffer<f32>> {
    // SAFETY: the kernel writes each weight once.
    unsafe { rearrange(stream, "conv_transpose", (bank, filters), [filters.len(); 2]) }
}

/// `filters`, which holds the bank, in the layout of `packed.cuh`, if the tensor cores may run it.
pub fn pack(
    stream: &Stream,
    bank: &Bank,
    filters: View<f32>,
    target: &Target,
) -> Result<Option<Buffer<u8>>> {
    let fewest = if target.forced().is_some() { 1 } else { FEWEST_WEIGHTS };
    let allowed = target.allows(Family::Ampere) || target.allows(Family::Hopper);
    if !(allowed && bank.outputs * bank.k >= fewest && fields_fit(bank)) {
        return Ok(None);
    }
    let rows = bank.groups * bank.outputs.next_multiple_of(PACKED_CHANNELS);
    let weights = rows.saturating_mul(bank.k.next_multiple_of(K_GRANULE));
    let sizes = [weights, weights.saturating_mul(2)];
    // SAFETY: the kernel writes both parts of every padded weight.
    let packed = unsafe { rearrange(stream, "conv_pack", (bank, filters), sizes) }?;
    Ok(Some(packed.cast()?))
}

/// Queues the folding of a bias, and of a norm's γ, β, mean and variance, into `affine`.
///
/// # Safety
/// Each array that is there has half as many elements as `affine`, and the norm has all or none.
pub unsafe fn fold(
    stream: &Stream,
    [bias, gamma, beta, mean, variance]: [Option<View<f32>>; 5],
    epsilon: f32,
    affine: &mut Buffer<f32>,
) -> Result<()> {
    let (kernel, channels) = (jit::load(stream.device(), &UNIT, "conv_fold")?, affine.len() / 2);
    let arguments = (bias, gamma, beta, mean, variance, affine, epsilon, channels as u32);
    // SAFETY: by the caller's promise.
    unsafe { stream.launch(&kernel, Grid::cover(channels), arguments) }
}
