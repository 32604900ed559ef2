//! The compiled kernels, and the tiles that suit each.

use super::pass::{Bits, Pass, Round, Side};
use super::rns;
use super::short::Short;
use crate::field::{Constants, Pointwise};
use crate::jit::{Family, Twin, Unit, files};
use crate::ntt::twiddles::MAX_STAGES;

/// How the kernel for one size of element is built and tiled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    pub(super) element_bytes: u32,
    pub(super) twiddle_bytes: u32,
    /// A thread holds 2 to this power of elements.
    pub(super) log_points: u32,
    /// The length at which a tile's contiguous pieces move at full speed.
    pub(super) piece_bytes: u32,
    /// The usual size of a tile, and the largest.
    pub(super) tile_bits: u32,
    pub(super) most_tile_bits: u32,
    /// The usual and the most stages in a pass whose rows are far apart.
    pub(super) strided_stages: [u32; 2],
    /// The same for a pass whose tiles need no more than one column to coalesce.
    pub(super) contiguous_stages: [u32; 2],
    /// The longest transform that `short.cuh` takes has 2 to this power of elements.
    pub(super) most_short_bits: u32,
    /// It takes longer ones in two launches, up to this many elements in all.
    pub(super) most_halved_elements: usize,
    /// Of the largest blocks, on one multiprocessor. This sets a thread's registers.
    resident_blocks: u32,
}

pub(super) const NARROW: Variant = Variant {
    element_bytes: 4,
    twiddle_bytes: 4,
    log_points: 5,
    piece_bytes: 128,
    tile_bits: 12,
    most_tile_bits: 13,
    strided_stages: [8, 10],
    contiguous_stages: [9, 13],
    most_short_bits: 10,
    most_halved_elements: 0,
    resident_blocks: 4,
};

pub(super) const MEDIUM: Variant = Variant {
    element_bytes: 8,
    twiddle_bytes: 8,
    log_points: 4,
    piece_bytes: 128,
    tile_bits: 11,
    most_tile_bits: 12,
    strided_stages: [8, 9],
    contiguous_stages: [8, 12],
    most_short_bits: 10,
    most_halved_elements: 0,
    resident_blocks: 3,
};

pub(super) const WIDE: Variant = Variant {
    element_bytes: 32,
    twiddle_bytes: 64,
    log_points: 2,
    piece_bytes: 64,
    tile_bits: 9,
    most_tile_bits: 9,
    strided_stages: [6, 6],
    contiguous_stages: [6, 8],
    most_short_bits: 9,
    most_halved_elements: 1 << 16,
    resident_blocks: 5,
};

/// The `TRIMS` with which `Prime256` serves every prime.
const MOST_TRIMS: usize = 2;

/// The files of a unit that includes `stages.cuh`.
macro_rules! with_headers {
    ($($path:literal),+) => {
        files![
            $($path,)+
            "../../field/kernels/carry.cuh",
            "../../field/kernels/fields.cuh",
            "../../field/kernels/pieces.cuh",
            "../kernels/butterfly.cuh",
            "../kernels/pass.cuh",
            "../kernels/rows.cuh",
            "../kernels/stages.cuh",
        ]
    };
}

impl Variant {
    /// What every unit that includes `stages.cuh` needs.
    fn with_passes(&self, unit: Unit, field: &str) -> Unit {
        unit.expects("sizeof(Element)", self.element_bytes as usize)
            .expects("sizeof(Twiddle)", self.twiddle_bytes as usize)
            .define("FIELD", field)
            .define("LOG_POINTS", self.log_points)
            .define("MAX_THREADS", 1 << (self.most_tile_bits - self.log_points))
            .define("MIN_BLOCKS", self.resident_blocks)
    }

    fn unit(&self, name: &'static str, field: &str) -> Unit {
        const TWINS: &[Twin] =
            &[Bits::TWIN, Side::TWIN, Round::TWIN, Pass::TWIN, Short::TWIN, Constants::TWIN];
        let files = with_headers!["../kernels/ntt.cu", "../kernels/short.cuh"];
        self.with_passes(Unit::new(Family::Portable, name, files).twins(TWINS), field)
            .expects("sizeof(Shifts)", (MAX_STAGES * self.element_bytes) as usize)
            .define("MOST_SHORT_THREADS", 1 << self.most_short_bits)
    }
}

fn prime_31() -> Unit {
    NARROW.unit("ntt", "Prime31")
}

fn prime_64(is_goldilocks: bool) -> Unit {
    MEDIUM.unit("ntt", if is_goldilocks { "Goldilocks" } else { "Prime64" })
}

fn prime_256(trims: usize) -> Unit {
    WIDE.unit("ntt-wide", "Prime256").define("TRIMS", trims)
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    [prime_31(), prime_64(true), prime_64(false)].into_iter().chain((0..=MOST_TRIMS).map(prime_256))
}

/// The kernels of a ring whose words have this size.
pub(super) fn for_rns(word_bytes: usize) -> (&'static Variant, Unit) {
    let (variant, field) =
        if word_bytes == 4 { (&NARROW, "Prime31") } else { (&MEDIUM, "Prime64") };
    let unit = Unit::new(Family::Portable, "ntt-rns", with_headers!["../kernels/rns.cu"])
        .twins(&rns::TWINS)
        .expects("ADD", Pointwise::Add as usize)
        .expects("MUL", Pointwise::Mul as usize);
    (variant, variant.with_passes(unit, field))
}

pub(crate) fn rns_units() -> impl Iterator<Item = Unit> {
    [4, 8].into_iter().map(|word_bytes| for_rns(word_bytes).1)
}

/// The fastest kernel for a modulus.
pub(super) fn choose(element_bytes: usize, modulus: &Constants) -> (&'static Variant, Unit) {
    match element_bytes {
        4 => (&NARROW, prime_31()),
        8 => (&MEDIUM, prime_64(modulus.is_goldilocks())),
        _ => (&WIDE, prime_256(modulus.trims())),
    }
}
