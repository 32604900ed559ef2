//! How an implicit GEMM is cut among blocks.

use bytemuck::{Pod, Zeroable};

use super::geometry::{AXIS, GEOMETRY};
use crate::conv::problem::Problem;
use crate::divisor::{DIVISOR, Divisor};
use crate::jit::{Twin, twin};
use crate::plan::SplitK;

/// Splits start on a multiple of this, to which packed filters are padded.
pub(super) const K_GRANULE: usize = 32;

pub(super) const TILING: Twin =
    twin!(Argument as Tiling { splits, channel_tiles, pixel_tiles, k_per_split });

/// The structs that a tiled kernel is given.
pub(super) const TWINS: &[Twin] = &[DIVISOR, AXIS, GEOMETRY, TILING];

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub split: SplitK,
    pub channel_tiles: usize,
    /// The blocks that share out the pixels of one group, channel tile and split.
    pub pixel_tiles: usize,
    pub groups: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Argument {
    splits: Divisor,
    channel_tiles: Divisor,
    pixel_tiles: Divisor,
    k_per_split: u64,
}

impl Tiling {
    /// A block for each tile and split, with up to each of the `wanted` numbers of splits. There
    /// are none if k is zero.
    pub fn all(
        problem: &Problem,
        [pixels, channels]: [usize; 2],
        wanted: &'static [usize],
    ) -> impl Iterator<Item = Self> + use<> {
        let (bank, pixel_tiles) = (problem.bank, problem.pixels().div_ceil(pixels));
        let (channel_tiles, groups) = (bank.outputs.div_ceil(channels), bank.groups);
        let splits = super::splits(bank.k, wanted, K_GRANULE).filter(move |_| bank.k > 0);
        splits.map(move |split| Self { split, channel_tiles, pixel_tiles, groups })
    }

    pub fn tiles(&self) -> usize {
        self.groups * self.channel_tiles * self.pixel_tiles
    }

    pub fn blocks(&self) -> usize {
        self.tiles().saturating_mul(self.split.splits)
    }

    pub fn argument(&self) -> Argument {
        Argument {
            splits: Divisor::new(self.split.splits),
            channel_tiles: Divisor::new(self.channel_tiles),
            pixel_tiles: Divisor::new(self.pixel_tiles),
            k_per_split: self.split.k_per_split as u64,
        }
    }
}
