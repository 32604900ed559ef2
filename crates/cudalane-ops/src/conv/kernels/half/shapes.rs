//! The compilations of `hopper.cu` and `ampere.cu`, and how each spends its shared memory.

use std::sync::LazyLock;

use super::filters::{CHANNEL_SET, PACKING, PIECE_BYTES, ROW_BYTES, expecting_packing};
use super::patches::{PATCHES, Patches, Rings, TABLE_PIECES};
use crate::conv::kernels::for_layout;
use crate::conv::kernels::geometry::{AXIS, GEOMETRY};
use crate::conv::kernels::tiling::TILING;
use crate::divisor::DIVISOR;
use crate::jit::{Family, Unit, files};
use crate::plan::Target;

const WARPGROUP: usize = 128;
const WARPGROUP_PIXELS: usize = 64;
const SWIZZLE_ALIGNMENT: usize = 1024;
const MOST_RINGS: Rings = Rings { buffers: 8, stages: 24 };
/// With fewer, nothing would overlap.
const DOUBLE: Rings = Rings { buffers: 2, stages: 2 };
/// Loads into registers need room in the L1 cache while they are in flight. So in NCHW, rings that
/// are past `AMPLE` stop at this many bytes.
const MODEST_BYTES: usize = 131 << 10;
const AMPLE: Rings = Rings { buffers: 2, stages: 4 };
/// The shared memory that the GPU itself takes for each block.
const RESERVED_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub family: Family,
    pub pixels: usize,
    pub channels: usize,
    pub threads: usize,
    pub channels_last: bool,
    /// The blocks whose registers fit in a multiprocessor.
    blocks: usize,
}

const NCHW: bool = false;
const NHWC: bool = true;

const fn hopper(
    warpgroups: usize,
    channels: usize,
    loader_groups: usize,
    channels_last: bool,
) -> Shape {
    let (pixels, threads) =
        (warpgroups * WARPGROUP_PIXELS, (warpgroups + loader_groups) * WARPGROUP);
    Shape { family: Family::Hopper, pixels, channels, threads, blocks: 1, channels_last }
}

const fn ampere(channels: usize, blocks: usize, channels_last: bool) -> Shape {
    Shape { family: Family::Ampere, pixels: 128, channels, threads: 128, blocks, channels_last }
}

/// TMA needs no second group of loaders.
const SHAPES: &[Shape] = &[
    hopper(3, 128, 1, NCHW),
    hopper(2, 128, 2, NCHW),
    hopper(1, 128, 2, NCHW),
    hopper(3, 64, 2, NCHW),
    hopper(3, 32, 2, NCHW),
    hopper(3, 128, 1, NHWC),
    hopper(1, 128, 1, NHWC),
    hopper(3, 64, 1, NHWC),
    hopper(2, 64, 2, NHWC),
    hopper(3, 32, 2, NHWC),
    ampere(64, 3, NCHW),
    ampere(32, 4, NCHW),
    ampere(128, 2, NHWC),
    ampere(64, 3, NHWC),
    ampere(32, 4, NHWC),
];

impl Shape {
    /// Whether a block walks over many tiles.
    pub fn is_persistent(&self) -> bool {
        self.family == Family::Hopper
    }

    /// The static shared memory.
    fn fixed_bytes(&self) -> usize {
        let barriers = 2 * (MOST_RINGS.buffers + MOST_RINGS.stages) * size_of::<u64>();
        let octets =
            if self.channels_last { 0 } else { self.pixels * CHANNEL_SET * size_of::<u16>() };
        TABLE_PIECES * size_of::<u32>()
            + self.channels * size_of::<[f32; 2]>()
            + if self.is_persistent() { barriers + octets } else { 0 }
    }

    /// The dynamic shared memory.
    pub fn shared_bytes(&self, patch_bytes: usize, rings: Rings) -> usize {
        let alignment = if self.is_persistent() { SWIZZLE_ALIGNMENT } else { 0 };
        alignment
            + rings.stages * self.channels * ROW_BYTES
            + rings.buffers * patch_bytes
            + PIECE_BYTES
    }

    /// The largest patch that can be double-buffered.
    pub fn patch_room(&self, target: &Target) -> usize {
        target.shared_bytes.saturating_sub(self.fixed_bytes() + self.shared_bytes(0, DOUBLE)) / 2
    }

    /// The rings for a block that takes `passes` of each of `walk` tiles. The one that looks fewer
    /// k-blocks ahead grows, while there is room and a use for it.
    pub fn rings(&self, patches: &Patches, [passes, walk]: [usize; 2], target: &Target) -> Rings {
        let up_to = |most: Rings| Rings {
            buffers: most.buffers.min(passes * walk),
            stages: most.stages.min(passes * patches.pass_blocks()),
        };
        let (mut rings, most) =
            (up_to(DOUBLE), up_to(if self.is_persistent() { MOST_RINGS } else { DOUBLE }));
        let fits = |rings: &Rings| {
            let bytes = self.fixed_bytes() + self.shared_bytes(patches.bytes, *rings);
            rings.is_within(most)
                && bytes <= target.shared_bytes
                && (self.channels_last || rings.is_within(AMPLE) || bytes <= MODEST_BYTES)
        };
        loop {
            let Rings { buffers, stages } = rings;
            let mut grown =
                [Rings { buffers, stages: stages + 1 }, Rings { buffers: buffers + 1, stages }];
            if (buffers - 1) * patches.pass_blocks() < stages {
                grown.reverse();
            }
            match grown.into_iter().find(fits) {
                Some(larger) => rings = larger,
                None => return rings,
            }
        }
    }

    /// The blocks that share a multiprocessor.
    pub fn resident(&self, patch_bytes: usize, rings: Rings, target: &Target) -> usize {
        let bytes = self.fixed_bytes() + self.shared_bytes(patch_bytes, rings);
        self.blocks.min((target.shared_bytes + RESERVED_BYTES) / (bytes + RESERVED_BYTES))
    }

    fn unit(&self) -> Unit {
        macro_rules! with_headers {
            ($kernel:literal) => {
                files![
                    $kernel,
                    "filters.cuh",
                    "loader.cuh",
                    "octets.cuh",
                    "patches.cuh",
                    "writer.cuh",
                    "../epilogue.cuh",
                    "../geometry.cuh",
                    "../tiling.cuh",
                ]
            };
        }
        let unit = if self.is_persistent() {
            let warpgroups = self.pixels / WARPGROUP_PIXELS;
            Unit::new(self.family, "conv-half-hopper", with_headers!("hopper.cu"))
                .expects("MOST_BUFFERS", MOST_RINGS.buffers)
                .expects("MOST_STAGES", MOST_RINGS.stages)
                .define("TILE_CHANNELS", self.channels)
                .define("WARPGROUPS", warpgroups)
                .define("LOADER_GROUPS", self.threads / WARPGROUP - warpgroups)
        } else {
            Unit::new(self.family, "conv-half-ampere", with_headers!("ampere.cu"))
                .define("TILE_CHANNELS", self.channels)
                .define("BLOCKS", self.blocks)
        };
        expecting_packing(unit.twins(&[DIVISOR, AXIS, GEOMETRY, TILING, PACKING, PATCHES]))
            .expects("THREADS", self.threads)
            .expects("TILE_PIXELS", self.pixels)
            .expects("TABLE_PIECES", TABLE_PIECES)
            .expects("sizeof(Fixed)", self.fixed_bytes())
    }
}

pub(super) struct Variant {
    pub unit: Unit,
    pub shape: Shape,
}

/// Each serves both 16-bit types.
pub(super) static VARIANTS: LazyLock<Vec<Variant>> = LazyLock::new(|| {
    let variant =
        |&shape: &Shape| Variant { unit: for_layout(shape.unit(), shape.channels_last), shape };
    SHAPES.iter().map(variant).collect()
});
