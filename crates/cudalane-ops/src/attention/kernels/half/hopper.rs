//! The variants of `hopper.cu`, and their launch.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result, Value, View};

use super::super::super::problem::{Pages, Problem};
use super::super::work::{Work, elements, overlapped};
use super::super::{Call, MAX_BLOCKS, Output, PROBLEM, STRIDES};
use super::{BYTES, Width, head_bytes, sources};
use crate::divisor::DIVISOR;
use crate::jit::{self, Family, Twin, Unit, twin};
use crate::plan::{Costs, SplitK, Target};
use crate::tensor_map::{Swizzle, TensorMap};

const WARPGROUP: usize = 128;
const CONSUMER_ROWS: usize = 64;
/// The channels in one TMA copy.
const PANEL: usize = 64;
/// The keys after which the swizzle repeats. A copy has a multiple of them.
const SWIZZLE_KEYS: usize = 8;
/// The cap multiplies the error of the kernel's tanh.
const SOFTCAPS: RangeInclusive<f32> = 1e-6..=256.0;
/// Zeroing a counter takes about as long as one tile, so it pays only when a block has many.
const COUNTED_TILES: f64 = 64.0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Schedule {
    query_heads: u32,
    section_heads: u32,
    head_tasks: u32,
    box_keys: u32,
}

/// How blocks come by their tasks.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Fixed,
    /// From a counter, which evens out tasks of unequal length.
    Counted,
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::Counted { "counted" } else { "" })
    }
}

/// Q, K or V as a tensor map describes it.
struct Array {
    sizes: [usize; 4],
    strides: [usize; 4],
}

impl Array {
    /// A head or a batch entry that is broadcast appears once.
    fn new(channels: usize, [outer, heads, positions]: [usize; 3], strides: [usize; 3]) -> Self {
        let [outer_stride, head_stride, position_stride] = strides;
        let distinct = |size, stride| if stride == 0 { 1 } else { size };
        Self {
            sizes: [
                channels,
                positions,
                distinct(heads, head_stride),
                distinct(outer, outer_stride),
            ],
            strides: [1, position_stride, head_stride, outer_stride],
        }
    }

    fn all(problem: &Problem) -> [Self; 3] {
        let &Problem { batch, heads_per_batch, keys, dimension, .. } = problem;
        let queries = problem.packed_queries.unwrap_or(problem.queries);
        let Pages { count, size } = problem.pages.unwrap_or(Pages { count: batch, size: keys });
        [
            Self::new(dimension, [batch, heads_per_batch * problem.group, queries], problem.q),
            Self::new(dimension, [count, heads_per_batch, size], problem.k),
            Self::new(problem.value_dimension, [count, heads_per_batch, size], problem.v),
        ]
    }

    /// Given that it starts aligned.
    fn suits(&self) -> bool {
        (self.strides[1] > 0 || self.sizes[1] == 1)
            && TensorMap::suits::<u16, 4>(0, self.sizes, self.strides)
    }

    fn map(&self, memory: View<u8>, rows: usize) -> Result<Value<TensorMap>> {
        let (memory, tile) = (memory.cast::<u16>()?, [PANEL, rows, 1, 1]);
        TensorMap::tiled(memory, self.sizes, self.strides, tile, Swizzle::Bytes128).map(Value)
    }
}

pub struct Tile {
    pub unit: Unit,
    width: Width,
    tile_keys: usize,
    consumers: usize,
    pub(super) shared_bytes: usize,
}

pub static TILES: LazyLock<Vec<Tile>> = LazyLock::new(|| {
    let tiles = |width: Width| {
        // The keys in a tile, the consumers, the tiles each of K and V, and the buffers for Q.
        let shapes: &[_] = match width.channels {
            64 => &[[128, 2, 4, 2], [128, 3, 4, 2]],
            128 => &[[128, 2, 2, 2]],
            _ => &[[80, 2, 2, 1]],
        };
        shapes.iter().map(move |&shape| Tile::new(width, shape))
    };
    Width::all().flat_map(tiles).collect()
});

impl Tile {
    fn new(width: Width, [tile_keys, consumers, stages, q_stages]: [usize; 4]) -> Self {
        const TWINS: &[Twin] = &[
            DIVISOR,
            STRIDES,
            PROBLEM,
            twin!(Schedule { query_heads, section_heads, head_tasks, box_keys }),
        ];
        const TASKS_BYTES: usize = 4 * 48;
        let rows = q_stages * consumers * CONSUMER_ROWS + 2 * stages * tile_keys;
        let barriers = 3 * q_stages + 4 * stages + 1;
        let shared_bytes =
            rows * width.channels * BYTES + TASKS_BYTES + barriers * size_of::<u64>();
        let unit = Unit::new(
            Family::Hopper,
            "attention-half-hopper",
            sources!["hopper.cu", "row_tile.cuh"],
        );
        let unit = width
            .variant(unit)
            .twins(TWINS)
            .define("TILE_KEYS", tile_keys)
            .define("CONSUMERS", consumers)
            .define("STAGES", stages)
            .define("Q_STAGES", q_stages)
            .expects("THREADS", (consumers + 1) * WARPGROUP)
            .expects("BLOCK_ROWS", consumers * CONSUMER_ROWS)
            .expects("PANEL", PANEL)
            .expects("CAPS", Self::caps(consumers).into())
            .expects("sizeof(Shared)", shared_bytes);
        Self { unit, width, tile_keys, consumers, shared_bytes }
    }

    fn caps(consumers: usize) -> bool {
        consumers == 2
    }

    fn block_rows(&self) -> usize {
        self.consumers * CONSUMER_ROWS
    }

    /// The problem in which each query head has a key head of its own, as the tasks take it.
    fn ungrouped(problem: &Problem) -> Problem {
        Problem {
            heads: problem.heads * problem.group,
            group: 1,
            rows: problem.queries,
            ..*problem
        }
    }

    fn tasks(&self, problem: &Problem) -> usize {
        Self::ungrouped(problem).row_blocks(self.block_rows())
    }

    fn work(&self, problem: &Problem, target: &Target) -> Work {
        let (tile, whole) = ([self.block_rows(), self.tile_keys], SplitK::whole(problem.keys));
        Work::new(&Self::ungrouped(problem), target, tile, whole)
    }

    /// It divides both a tile and a page.
    fn box_keys(&self, problem: &Problem) -> usize {
        let common = |pages: Pages| 1 << (self.tile_keys | pages.size).trailing_zeros();
        problem.pages.map_or(self.tile_keys, common)
    }

    /// How many query heads are taken together. A fixed order is even only if all of its causal
    /// tasks are sorted by length, and a counted one if a section has several for each block.
    fn section_heads(&self, call: Call, order: Order) -> Result<usize> {
        let Call { problem, target, .. } = call;
        let key_heads = match order {
            _ if !problem.causal => 1,
            Order::Fixed => problem.heads,
            Order::Counted => {
                let head_tasks = self.tasks(problem) / problem.heads;
                let in_cache = call.section_heads(head_bytes(problem))? as usize;
                in_cache.max((2 * target.multiprocessors).div_ceil(head_tasks)).min(problem.heads)
            }
        };
        Ok(key_heads * problem.group)
    }

    pub(super) fn serves(&self, width: Width, problem: &Problem) -> bool {
        width == self.width
            && problem.mask.is_none()
            && problem
                .softcap
                .is_none_or(|cap| Self::caps(self.consumers) && SOFTCAPS.contains(&cap))
            && self.box_keys(problem) >= SWIZZLE_KEYS
            && self.tasks(problem) <= MAX_BLOCKS
            && Array::all(problem).iter().all(Array::suits)
    }

    pub fn order(&self, problem: &Problem, target: &Target) -> Order {
        let work = self.work(problem, target);
        let is_uneven =
            problem.causal || problem.has_key_lengths || problem.packed_queries.is_some();
        let is_long = work.blocks > 2.0 && work.blocks * work.mean_tiles >= COUNTED_TILES;
        if is_uneven && is_long { Order::Counted } else { Order::Fixed }
    }

    pub fn estimate(&self, problem: &Problem, order: Order, target: &Target, costs: &Costs) -> f64 {
        let [launch, per_counter, per_element, per_task, per_tile, per_capped, per_box, ..] =
            *costs;
        let work = self.work(problem, target);
        let per_tile = per_tile
            + f64::from(problem.softcap.is_some()) * per_capped
            + (self.tile_keys / self.box_keys(problem) - 1) as f64 * per_box;
        // Short tasks fill the gaps that long ones leave.
        let tasks = if work.mean_tiles < work.most_tiles {
            target.share(self.tasks(problem))
        } else {
            work.blocks
        };
        let busy =
            work.blocks * per_task + (tasks * work.mean_tiles).max(work.most_tiles) * per_tile;
        launch
            + f64::from(order == Order::Counted) * per_counter
            + overlapped([busy, elements(problem, target) * per_element, 0.0])
    }

    pub fn run(&self, call: Call, order: Order, out: Output) -> Result<()> {
        let Call { stream, target, problem, argument, q, k, v, .. } = call;
        let kernel = jit::load(stream.device(), &self.unit, "attention_half_hopper")?;
        let ([of_q, of_k, of_v], box_keys) = (Array::all(problem), self.box_keys(problem));
        let q_map = of_q.map(q, self.block_rows())?;
        let (k_map, v_map) = (of_k.map(k, box_keys)?, of_v.map(v, box_keys)?);
        // None of these is above the number of tasks.
        let schedule = Value(Schedule {
            query_heads: (problem.heads * problem.group) as u32,
            section_heads: self.section_heads(call, order)? as u32,
            head_tasks: problem.queries.div_ceil(self.block_rows()) as u32,
            box_keys: box_keys as u32,
        });
        let mut counter = (order == Order::Counted).then(|| stream.zeros::<u32>(1)).transpose()?;
        let blocks = self.tasks(problem).min(target.multiprocessors);
        let grid = Grid::new(blocks, (self.consumers + 1) * WARPGROUP);
        let grid = grid.shared_memory(self.shared_bytes).overlap_previous(true);
        let (counter, implicit) = (counter.as_mut(), call.implicit(out.log_sum_exp));
        let arguments =
            (q_map, k_map, v_map, argument, schedule, q, k, v, out.values, counter, implicit);
        // SAFETY: the arguments match hopper.cu, which first waits for the previous kernel. It and
        // the maps stay within the arrays that `Problem` checked.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}
