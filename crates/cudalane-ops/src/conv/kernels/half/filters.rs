//! The layout of `filters.cuh`, and the launches of `prepare.cu`.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Buffer, Grid, Result, Stream, Value, View};

use crate::conv::problem::{Bank, LIMIT};
use crate::float::ElementType;
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::plan::Target;

pub(super) const ROW_BYTES: usize = 128;
pub(super) const PIECE_BYTES: usize = 16;
/// The channels in a piece, and the pieces in a k-block.
pub(super) const PIECE: usize = 8;
pub(super) const BLOCK_PIECES: usize = ROW_BYTES / PIECE_BYTES;
pub(super) const CHANNEL_SET: usize = 32;
/// Filters that padding would make larger than this many times run faster in the direct kernel.
const MOST_GROWTH: usize = 40;
/// A forced family also takes any filters that pack into this many bytes.
const FORCED_BYTES: usize = 64 << 20;

pub(super) const PACKING: Twin =
    twin!(Packing { inputs, taps, rows, k_blocks, chunk_blocks, piece_bits });

pub(super) static UNIT: LazyLock<Unit> = LazyLock::new(|| {
    let files = files!["prepare.cu", "filters.cuh"];
    expecting_packing(Unit::new(Family::Portable, "conv-half-prepare", files).twins(&[PACKING]))
});

/// Holds a unit that includes `filters.cuh` to these sizes.
pub(super) fn expecting_packing(unit: Unit) -> Unit {
    let unit = unit.expects("ROW_BYTES", ROW_BYTES).expects("PIECE_BYTES", PIECE_BYTES);
    unit.expects("PIECE", PIECE).expects("CHANNEL_SET", CHANNEL_SET)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Packing {
    inputs: u32,
    pub taps: u32,
    rows: u32,
    pub k_blocks: u32,
    pub chunk_blocks: u32,
    piece_bits: u32,
}

impl Packing {
    /// The bank's k is not zero. Each size is then within [`LIMIT`].
    pub fn new(bank: &Bank) -> Self {
        let (taps, all_pieces) = (bank.k / bank.inputs, bank.inputs.div_ceil(PIECE));
        let pieces = all_pieces.next_power_of_two().min(BLOCK_PIECES);
        let chunk_blocks = (taps * pieces).div_ceil(BLOCK_PIECES);
        Self {
            inputs: bank.inputs as u32,
            taps: taps as u32,
            rows: bank.outputs.next_multiple_of(CHANNEL_SET) as u32,
            k_blocks: (all_pieces.div_ceil(pieces) * chunk_blocks) as u32,
            chunk_blocks: chunk_blocks as u32,
            piece_bits: pieces.ilog2(),
        }
    }

    /// The pieces in a chunk.
    pub fn pieces(&self) -> usize {
        1 << self.piece_bits
    }
}

/// The bytes of `filters`, which hold the bank, in the layout of `filters.cuh`, if the tensor cores
/// may run it.
pub fn pack(
    stream: &Stream,
    bank: &Bank,
    filters: View<u8>,
    target: &Target,
) -> Result<Option<Buffer<u8>>> {
    if filters.is_empty() || !(target.allows(Family::Ampere) || target.allows(Family::Hopper)) {
        return Ok(None);
    }
    let packing = Packing::new(bank);
    let rows = bank.groups * packing.rows as usize;
    let bytes = rows.saturating_mul(packing.k_blocks as usize * ROW_BYTES);
    if bytes / MOST_GROWTH > filters.len() && (target.forced().is_none() || bytes > FORCED_BYTES) {
        return Ok(None);
    }
    let (kernel, pieces) =
        (jit::load(stream.device(), &UNIT, "conv_pack_half")?, bytes / PIECE_BYTES);
    // SAFETY: the kernel reads the bank's weights, and writes each of the pieces.
    unsafe {
        let mut packed = stream.uninit(bytes)?;
        let arguments = (filters, &mut packed, pieces as u64, bank.outputs as u32, Value(packing));
        stream.launch(&kernel, Grid::cover(pieces.min(LIMIT)), arguments)?;
        Ok(Some(packed))
    }
}

/// The 16-bit elements whose bytes are `from`, as f32.
pub fn widen(stream: &Stream, from: View<u8>, element: ElementType) -> Result<Buffer<f32>> {
    let (kernel, count) = (jit::load(stream.device(), &UNIT, "conv_widen")?, from.len() / 2);
    // SAFETY: the kernel reads and writes `count` elements.
    unsafe {
        let mut wide = stream.uninit(count)?;
        let arguments = (from, &mut wide, count as u64, u32::from(element == ElementType::F16));
        stream.launch(&kernel, Grid::cover(count.min(LIMIT)), arguments)?;
        Ok(wide)
    }
}
