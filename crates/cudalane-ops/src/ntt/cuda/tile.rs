//! Lays out one pass: the shape of its tiles, and where each thread sits in each round.

use std::array::from_fn;

use cudalane::Grid;

use super::pass::{Bits, MEMBER, PREFIX, Pass, ROW, Round, SUFFIX, Side};
use super::shared;
use super::variant::Variant;
use crate::ntt::task::Task;

/// The least that global memory moves at a time.
pub(super) const SECTOR_BYTES: u64 = 32;
/// Twiddles go in a table when 2 to this power of threads use each one.
const LOG_TABLE_SHARING: u32 = 2;

/// Some consecutive stages of a task.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) first_stage: u32,
    pub(super) stages: u32,
    pub(super) source_mirrored: bool,
    pub(super) destination_mirrored: bool,
}

/// A pass with its grid.
#[derive(Clone, Copy, Debug)]
pub(super) struct Launch {
    pub(super) pass: Pass,
    pub(super) blocks: u64,
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
}

impl Launch {
    /// Lays out `span` in tiles of at most 2^`tile_bits` elements.
    pub(super) fn new(task: &Task, variant: &Variant, span: Span, tile_bits: u32) -> Self {
        let member_bits = task.batch.next_power_of_two().ilog2();
        let suffix_bits = task.log_len - span.first_stage - span.stages;
        let pass = Pass {
            bits: [member_bits, span.first_stage, suffix_bits, span.stages],
            last_member: (task.batch - 1) as u32,
            ..Pass::default()
        };
        let mut layout = Layout { task, variant, span, pass };
        layout.address();
        layout.shape_tile(tile_bits);
        layout.seat_rounds();
        let blocks = layout.order_tiles();
        let mut pass = layout.pass;
        let shared_bytes = shared::arrange(&mut pass, variant);
        Self { pass, blocks, threads: 1 << pass.tile_bits.iter().sum::<u32>(), shared_bytes }
    }

    /// Each of the task's limbs gets a row of blocks.
    pub(super) fn grid(&self, task: &Task) -> Grid {
        let grid = Grid::new((self.blocks as usize, task.limbs), self.threads);
        grid.shared_memory(self.shared_bytes as usize).overlap_previous(true)
    }
}

struct Layout<'a> {
    task: &'a Task,
    variant: &'a Variant,
    span: Span,
    pass: Pass,
}

impl Layout<'_> {
    fn address(&mut self) {
        let Span { first_stage, stages, source_mirrored, destination_mirrored } = self.span;
        let (size, suffix_bits) = (u64::from(self.variant.element_bytes), self.pass.bits[SUFFIX]);
        let unit = size * self.task.width() as u64;
        // The first pass of an extension reads the same coefficients for every prefix.
        let source_prefix_bits = if first_stage == self.task.log_factor { 0 } else { first_stage };
        // Tiles count prefixes and suffixes in the order of the side that has them lowest.
        let prefixes_reversed = destination_mirrored || source_mirrored && source_prefix_bits > 0;
        let suffixes_reversed = source_mirrored && destination_mirrored;

        let side = |mirrored: bool, prefix_bits: u32| {
            let member = if self.task.interleaved {
                size
            } else {
                (size * self.task.limbs as u64) << (prefix_bits + stages + suffix_bits)
            };
            let mut strides = match mirrored {
                false => [member, unit << (stages + suffix_bits), unit, unit << suffix_bits],
                true => [member, unit, unit << (stages + prefix_bits), unit << prefix_bits],
            };
            if prefix_bits == 0 {
                strides[PREFIX] = 0;
            }
            let reversed =
                [false, mirrored != prefixes_reversed, mirrored != suffixes_reversed, mirrored];
            Side { strides, reversed: reversed.map(u32::from), ..Side::default() }
        };
        self.pass.source = side(source_mirrored, source_prefix_bits);
        self.pass.destination = side(destination_mirrored, first_stage);
        self.pass.prefixes_reversed = prefixes_reversed.into();
    }

    /// The axes from the smallest stride to the largest. Those that go nowhere come last.
    fn axes(&self, side: &Side) -> [usize; 4] {
        let mut axes = [MEMBER, PREFIX, SUFFIX, ROW];
        axes.sort_by_key(|&axis| {
            (self.pass.bits[axis] == 0 || side.strides[axis] == 0, side.strides[axis])
        });
        axes
    }

    /// The bytes that a tile has in one piece on `side`, and the axis that would lengthen them.
    fn piece(&self, side: &Side) -> (u64, Option<usize>) {
        let mut bytes = u64::from(self.variant.element_bytes);
        for axis in self.axes(side) {
            let bits = if axis == ROW { self.span.stages } else { self.pass.tile_bits[axis] };
            bytes <<= bits;
            if bits < self.pass.bits[axis] {
                return (bytes, Some(axis));
            }
        }
        (bytes, None)
    }

    /// Adds columns: first those that memory needs in order to coalesce, then those that share
    /// twiddles, then any.
    fn shape_tile(&mut self, tile_bits: u32) {
        let column_bits = self.span.stages.max(self.variant.log_points);
        self.pass.tile_bits[ROW] = column_bits - self.variant.log_points;
        for _ in column_bits..tile_bits {
            let mut pieces =
                [&self.pass.source, &self.pass.destination].map(|side| self.piece(side));
            pieces.sort();
            let [(shortest, _), _] = pieces;
            let short =
                pieces.into_iter().filter(|&(bytes, _)| bytes < self.variant.piece_bytes.into());
            let mut axes = short.filter_map(|(_, axis)| axis).chain([SUFFIX, MEMBER, PREFIX]);
            let Some(axis) = axes.find(|&axis| {
                let grown = self.pass.tile_bits[axis] + 1;
                grown <= self.pass.bits[axis]
                    && (axis != MEMBER || shortest < SECTOR_BYTES || self.batch_fills(grown))
            }) else {
                break;
            };
            self.pass.tile_bits[axis] += 1;
        }
    }

    /// Whether tiles of 2^`bits` members leave at most an eighth of their seats idle.
    fn batch_fills(&self, bits: u32) -> bool {
        let seats = self.task.batch.next_multiple_of(1 << bits);
        seats - self.task.batch <= seats / 8
    }

    fn seat_rounds(&mut self) {
        let (stages, log_points) = (self.span.stages, self.variant.log_points);
        let tile_bits = self.pass.tile_bits;
        let group_bits = tile_bits[ROW];

        // In forward order. Only the first round may be short of stages.
        let mut rounds = Vec::new();
        let mut first_stage = 0;
        for later in (0..stages.div_ceil(log_points).max(1)).rev() {
            let (end, low_bit) = (stages - later * log_points, group_bits - first_stage);
            let tabled = tile_bits[MEMBER] + tile_bits[SUFFIX] + low_bit >= LOG_TABLE_SHARING;
            if tabled {
                self.pass.tabled_stages = end;
            }
            rounds.push(Round {
                seats: Bits::pack(tile_bits, [MEMBER, SUFFIX, ROW, PREFIX]),
                low_bit,
                first_stage,
                stages: end - first_stage,
                tabled: tabled.into(),
                scales: (self.task.inverse && self.span.first_stage + first_stage == 0 && end > 0)
                    .into(),
                ..Round::default()
            });
            first_stage = end;
        }
        if self.task.inverse {
            rounds.reverse();
        }

        let mut sides = [self.pass.source, self.pass.destination];
        for side in &mut sides {
            self.seat_for_access(&mut rounds, side);
            rounds.reverse();
        }
        [self.pass.source, self.pass.destination] = sides;
        self.pass.rounds[..rounds.len()].copy_from_slice(&rounds);
        self.pass.round_count = rounds.len() as u32;
    }

    /// Seats the first of `rounds` in the order of `side`'s addresses. If a thread's points would
    /// share a sector, a new first round makes the access.
    fn seat_for_access(&self, rounds: &mut Vec<Round>, side: &mut Side) {
        let (stages, mirrored) = (self.span.stages, side.reversed[ROW] != 0);
        let points_far_apart = if mirrored { 0 } else { self.pass.tile_bits[ROW] };
        if side.strides[ROW] < SECTOR_BYTES && rounds[0].low_bit != points_far_apart {
            rounds.insert(0, Round { low_bit: points_far_apart, ..Round::default() });
        }
        let round = &mut rounds[0];
        round.seats = Bits::pack(self.pass.tile_bits, self.axes(side));
        round.groups_reversed =
            (mirrored && side.strides[ROW] < self.variant.piece_bytes.into()).into();

        // A column with fewer rows than a thread has points repeats them, with steps of zero.
        let above_points = self.pass.tile_bits[ROW] - round.low_bit;
        side.steps = from_fn(|k| match above_points + k as u32 {
            from_top if from_top >= stages => 0,
            from_top => {
                side.strides[ROW] << if mirrored { from_top } else { stages - 1 - from_top }
            }
        });
    }

    /// Numbers the tiles in the destination's order, and returns how many blocks that takes.
    fn order_tiles(&mut self) -> u64 {
        let pass = &self.pass;
        let lengths: [u32; 3] = from_fn(|axis| pass.bits[axis] - pass.tile_bits[axis]);
        let order = self.axes(&pass.destination).into_iter().filter(|&axis| axis != ROW);
        let member_tiles = (u64::from(pass.last_member) >> pass.tile_bits[MEMBER]) + 1;
        self.pass.tiles = Bits::pack(lengths, order);
        // Members in the low bits are padded to a power of two, with blocks that exit at once.
        let member_tiles =
            if self.task.interleaved { member_tiles.next_power_of_two() } else { member_tiles };
        member_tiles << (lengths[PREFIX] + lengths[SUFFIX])
    }
}
