//! Arranges a block's shared memory: the tile, then each prefix's table and factors.

use std::array::from_fn;

use super::pass::{MEMBER, PREFIX, Pass, ROW, Round, SUFFIX};
use super::variant::Variant;

/// One access to each bank.
const LINE_BYTES: u32 = 128;
/// The widest access. A wider element is kept in planes of this width.
const VECTOR_BYTES: u32 = 16;

/// Fills in the offsets and pitches of `pass`, and returns the bytes that it needs.
pub(super) fn arrange(pass: &mut Pass, variant: &Variant) -> u32 {
    let slots =
        Slots { bytes: variant.element_bytes.min(VECTOR_BYTES), log_points: variant.log_points };
    if pass.round_count > 1 {
        slots.place(pass);
    }
    let prefix_bits = pass.tile_bits[PREFIX];
    // Odd pitches put different prefixes in different banks.
    pass.table_at = pass.plane_bytes * (variant.element_bytes / slots.bytes);
    if pass.tabled_stages > 0 {
        pass.table_pitch = (variant.twiddle_bytes << pass.tabled_stages)
            .next_multiple_of(VECTOR_BYTES)
            | VECTOR_BYTES;
    }
    pass.factors_at = pass.table_at + (pass.table_pitch << prefix_bits);
    pass.factors_pitch = (pass.bits[ROW] * variant.element_bytes) | slots.bytes;
    pass.factors_at + (pass.factors_pitch << prefix_bits)
}

/// The places where threads exchange their points.
struct Slots {
    bytes: u32,
    log_points: u32,
}

impl Slots {
    /// The slots in a line, which is also the number of threads served together.
    fn per_line(&self) -> u32 {
        LINE_BYTES / self.bytes
    }

    /// A row's offset in its column. The padding moves each row bit to a different bank bit.
    fn row(&self, row: u32) -> u32 {
        (row + row / self.per_line() + row / self.per_line().pow(2)) * self.bytes
    }

    fn place(&self, pass: &mut Pass) {
        for round in &mut pass.rounds {
            let top = round.low_bit + self.log_points - 1;
            round.steps = from_fn(|k| self.row((1 << top) >> k));
        }
        let mut extent = self.row((1 << pass.bits[ROW]) - 1) + self.bytes;
        for axis in [MEMBER, SUFFIX, PREFIX] {
            if pass.tile_bits[axis] == 0 {
                continue;
            }
            let pitches = (0..self.per_line()).map(|padding| extent + padding * self.bytes);
            let best = pitches.min_by_key(|&pitch| {
                pass.pitches[axis] = pitch;
                let rounds = &pass.rounds[..pass.round_count as usize];
                rounds.iter().map(|round| self.conflicts(pass, round)).sum::<u32>()
            });
            pass.pitches[axis] = best.unwrap_or(extent);
            extent += pass.pitches[axis] * ((1 << pass.tile_bits[axis]) - 1);
        }
        pass.plane_bytes = extent.next_multiple_of(VECTOR_BYTES);
    }

    /// The most threads that meet in one bank.
    fn conflicts(&self, pass: &Pass, round: &Round) -> u32 {
        let mut visits = [0; (LINE_BYTES / 4) as usize];
        for thread in 0..self.per_line() {
            let seat = round.seats.map(|bits| bits.of(thread));
            let group = match round.groups_reversed {
                0 => seat[ROW],
                _ => seat[ROW].reverse_bits().unbounded_shr(32 - pass.tile_bits[ROW]),
            };
            let below = group % (1 << round.low_bit);
            let column: u32 =
                seat.iter().zip(pass.pitches).map(|(index, pitch)| index * pitch).sum();
            let offset = column + self.row((group - below) << self.log_points | below);
            visits[(offset % LINE_BYTES / self.bytes) as usize] += 1;
        }
        visits.into_iter().max().unwrap_or(0)
    }
}
