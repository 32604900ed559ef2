//! The variants of `hopper.cu`, and their launch.

use std::sync::LazyLock;

use cudalane::{Grid, Result};

use super::super::problem::Problem;
use super::argument::HEAD_BYTES;
use super::scope::Scope;
use super::work::{Work, elements};
use super::{Call, MAX_BLOCKS, Output, PROBLEM, STRIDES, SUBTILE_CHANNELS, tiled};
use crate::divisor::DIVISOR;
use crate::jit::{self, Family, Twin, Unit, files};
use crate::plan::{Costs, SplitK, Target};

const PACK_THREADS: usize = 256;
const WARPGROUP: usize = 128;
/// Rows for each consumer warpgroup, and for each word of `Redo`.
const CONSUMER_ROWS: usize = 64;

/// A variant, for the dimensions up to its `channels` that no narrower one of its scope covers.
pub struct Tile {
    pub unit: Unit,
    pub scope: Scope,
    channels: usize,
    tile_keys: usize,
    block_rows: usize,
    threads: usize,
    pub shared_bytes: usize,
}

/// By rising width in each scope. Wider rows leave registers and shared memory for less.
pub static TILES: LazyLock<Vec<Tile>> = LazyLock::new(|| {
    let shapes @ [narrow, middle, _, wide] =
        [[1, 64, 3, 8], [2, 64, 3, 4], [3, 64, 2, 2], [4, 32, 2, 3]];
    let full = [narrow, middle, wide].map(|shape| Tile::new(Scope::FULL_F32, shape));
    shapes.map(|shape| Tile::new(Scope::Plain, shape)).into_iter().chain(full).collect()
});

impl Tile {
    fn new(scope: Scope, [subtiles, tile_keys, consumers, stages]: [usize; 4]) -> Self {
        const TWINS: &[Twin] = &[DIVISOR, STRIDES, PROBLEM];
        let (channels, block_rows) = (subtiles * SUBTILE_CHANNELS, consumers * CONSUMER_ROWS);
        let threads = (consumers + 1) * WARPGROUP;
        // The ring and the queries, with two f16 for each channel, two barriers for each stage, and
        // the head.
        let shared_bytes =
            (stages * tile_keys + block_rows) * channels * 4 + stages * 16 + HEAD_BYTES;
        let files = files![
            "hopper.cu",
            "pack.cuh",
            "packed.cuh",
            "tensor_cores.cuh",
            "channels.cuh",
            "redo.cuh",
            "scores.cuh",
            "problem.cuh"
        ];
        let unit = Unit::new(Family::Hopper, "attention-hopper", files)
            .twins(TWINS)
            .define("SUBTILES", subtiles)
            .define("TILE_KEYS", tile_keys)
            .define("CONSUMERS", consumers)
            .define("STAGES", stages)
            .expects("THREADS", threads)
            .expects("PACK_THREADS", PACK_THREADS)
            .expects("BLOCK_ROWS", block_rows)
            .expects("Redo::ROWS", CONSUMER_ROWS)
            .expects("TILE_BYTES", tile_keys * channels * 4)
            .expects("sizeof(ChannelRanges)", 2 * channels * size_of::<u32>())
            .expects("sizeof(Shared)", shared_bytes);
        Self {
            unit: scope.apply(unit),
            scope,
            channels,
            tile_keys,
            block_rows,
            threads,
            shared_bytes,
        }
    }

    /// Its grids must be neither empty nor too large.
    pub fn serves(&self, problem: &Problem) -> bool {
        let tiles = problem.heads.saturating_mul(problem.keys.div_ceil(self.tile_keys));
        let scope = Scope::of(problem);
        let narrowest =
            TILES.iter().find(|tile| tile.scope == scope && tile.channels >= problem.channels());
        narrowest.is_some_and(|tile| std::ptr::eq(tile, self))
            && (1..=MAX_BLOCKS).contains(&tiles)
            && problem.row_blocks(self.block_rows) <= MAX_BLOCKS
    }

    pub fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        let [launch, per_element, per_packed_tile, per_block, per_tile, per_consumer, ..] = *costs;
        let whole = SplitK::whole(problem.keys);
        let work = Work::new(problem, target, [self.block_rows, self.tile_keys], whole);
        let consumers = problem.rows.div_ceil(CONSUMER_ROWS) as f64
            / problem.rows.div_ceil(self.block_rows) as f64;
        launch
            + elements(problem, target) * per_element
            + target.share(problem.heads)
                * problem.seen_keys().div_ceil(self.tile_keys) as f64
                * per_packed_tile
            + work.waiting(1, per_block, per_tile + consumers * per_consumer)
    }

    /// The grids are below 2³¹ blocks, so the sizes are far from overflow.
    pub fn run(&self, call: Call, mut out: Output) -> Result<()> {
        let Call { stream, problem, argument, q, k, v, .. } = call;
        let [measure, pack, attend] = ["attention_measure", "attention_pack", "attention_hopper"]
            .map(|entry| jit::load(stream.device(), &self.unit, entry));
        let (measure, pack, attend) = (measure?, pack?, attend?);

        let tiles = problem.keys.div_ceil(self.tile_keys);
        let head_bytes = 2 * tiles * self.tile_keys * self.channels * 4;
        // SAFETY: attention_pack writes every byte that attention_hopper reads.
        let mut packed = unsafe { stream.uninit::<u8>(problem.heads * head_bytes)? };
        let range_words = problem.heads * 2 * self.channels;
        let mut words = stream.zeros::<u32>(range_words + 1 + problem.row_blocks(CONSUMER_ROWS))?;
        let (mut ranges, mut redo) = words.view_mut().split_at(range_words)?;

        let section_heads = call.section_heads(head_bytes)?;
        let passes = Grid::new((problem.heads * tiles, 2usize), PACK_THREADS);
        let grid = Grid::new(problem.row_blocks(self.block_rows), self.threads);
        let grid = grid.shared_memory(self.shared_bytes).overlap_previous(true);
        // SAFETY: the arguments match pack.cuh and hopper.cu, which stay within the arrays that
        // `Problem` checked and the workspaces sized above. Those that overlap first wait.
        unsafe {
            stream.launch(
                &measure,
                passes,
                (argument, k, v, ranges.view_mut(), call.implicit(None)),
            )?;
            let (ranges, passes) = (ranges.view(), passes.overlap_previous(true));
            stream.launch(
                &pack,
                passes,
                (argument, k, v, ranges, &mut packed, call.implicit(None)),
            )?;
            let (Output { values, log_sum_exp }, redo) = (out.reborrow(), redo.view_mut());
            stream.launch(
                &attend,
                grid,
                (
                    argument,
                    q,
                    &packed,
                    ranges,
                    values,
                    redo,
                    section_heads,
                    call.implicit(log_sum_exp),
                ),
            )?;
        }
        tiled::redo(call, out, redo.view())
    }
}
