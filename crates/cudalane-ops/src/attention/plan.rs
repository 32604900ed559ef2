//! Chooses the kernel for a shape, by estimating each candidate's time.
//!
//! Estimates are in microseconds, with constants fitted to an H100. They depend only on the shape
//! and the number of multiprocessors, so a device always makes the same choice.

use super::shape::Shape;
use super::variants::{DIRECT_THREADS, SLAB, Tensor, Tiled, direct_lanes};

/// `direct.cu` sums in one level, which is accurate for short runs only.
pub(super) const DIRECT_KEYS: usize = 64;
/// The most blocks along a grid's first axis.
pub(super) const MAX_BLOCKS: usize = i32::MAX as usize;
/// Split the keys to give each multiprocessor about this many blocks.
const SPLIT_TARGETS: [usize; 6] = [0, 1, 2, 4, 8, 16];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Plan {
    /// A few lanes for each row.
    Direct,
    /// f32 tiles, with the keys cut into `spans` of `span_keys` for separate blocks.
    Tiled { build: Tiled, spans: usize, span_keys: usize },
    /// Tensor cores.
    Tensor(Tensor),
}

impl Plan {
    /// The fastest plan that runs on every GPU.
    pub fn portable(shape: &Shape, processors: usize) -> Self {
        let builds = Tiled::ALL.into_iter().filter(|build| build.slabs * SLAB >= shape.dimension);
        let tiled = builds.flat_map(|build| {
            let spans = move |target| processors * target / shape.row_blocks(build.block_rows());
            SPLIT_TARGETS.map(|target| Self::split(shape, build, spans(target)))
        });
        let direct = shape.keys <= DIRECT_KEYS && direct_blocks(shape) <= MAX_BLOCKS;
        let estimates = tiled.chain(direct.then_some(Self::Direct));
        estimates
            .map(|plan| (plan, plan.estimate(shape, processors)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .map_or(Self::split(shape, Tiled::GENERAL, 1), |(plan, _)| plan)
    }

    /// The build for tensor cores, unless its grids would be empty or too large.
    pub fn tensor(shape: &Shape) -> Option<Tensor> {
        let build = Tensor::for_dimension(shape.dimension);
        let tiles = shape.heads.saturating_mul(shape.keys.div_ceil(build.tile_keys));
        let fits = tiles.max(shape.row_blocks(build.block_rows())) <= MAX_BLOCKS;
        (fits && tiles > 0).then_some(build)
    }

    /// Cuts the keys into at most `spans` of whole tiles.
    pub fn split(shape: &Shape, build: Tiled, spans: usize) -> Self {
        let keys = shape.keys.max(1);
        let span_keys = keys.div_ceil(spans.max(1)).next_multiple_of(Tiled::KEYS);
        Self::Tiled { build, spans: keys.div_ceil(span_keys), span_keys }
    }

    pub fn estimate(self, shape: &Shape, processors: usize) -> f64 {
        let per_processor = |count: usize| count.div_ceil(processors) as f64;
        let slabs = shape.dimension.div_ceil(SLAB) as f64;
        let mean_keys = (shape.visible_keys(0) + shape.keys).div_ceil(2);
        match self {
            Self::Direct => {
                let blocks = per_processor(direct_blocks(shape));
                let block = 1.0 + 0.3 * shape.keys.div_ceil(4) as f64;
                4.8 + block * overlapped(blocks, 4)
            }
            Self::Tiled { build, spans, span_keys } => {
                let blocks = per_processor(shape.row_blocks(build.block_rows()) * spans);
                let seen = mean_keys as f64 / shape.keys.max(1) as f64;
                let tiles = (span_keys / Tiled::KEYS) as f64 * seen;
                let rows = build.thread_rows as f64;
                let block = slabs * (0.13 * rows + tiles * (0.74 + 0.16 * rows));
                let merged = (shape.heads * shape.rows) as f64 * 2.0 * slabs / processors as f64;
                let merge =
                    if spans > 1 { 3.1 + merged * (0.12 + 0.02 * spans as f64) } else { 0.0 };
                4.8 + block * overlapped(blocks, build.resident) + merge
            }
            Self::Tensor(build) => {
                // In units of 64 keys, with the last tile's padding.
                let tiles = |keys: usize| keys.next_multiple_of(build.tile_keys) as f64 / 64.0;
                let busy = build.consumers.min(shape.rows.div_ceil(Tensor::CONSUMER_ROWS)) as f64;
                let block = |keys| slabs * (4.3 + tiles(keys) * (0.18 + 0.49 * busy));
                let pack = 4.4 * shape.heads as f64 * tiles(shape.keys) * slabs / processors as f64;
                let waves = per_processor(shape.row_blocks(build.block_rows()));
                8.7 + pack + block(shape.keys).max(waves * block(mean_keys))
            }
        }
    }
}

/// Blocks in the grid of `direct.cu`.
pub(super) fn direct_blocks(shape: &Shape) -> usize {
    (shape.heads * shape.rows).div_ceil(DIRECT_THREADS / direct_lanes(shape.dimension))
}

/// The time of a multiprocessor's `blocks`, in units of one block's work. Each set of `resident`
/// blocks also waits on memory for longer than it works.
fn overlapped(blocks: f64, resident: usize) -> f64 {
    blocks + 1.3 * (blocks / resident as f64).ceil()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Attention;

    const H100_PROCESSORS: usize = 132;

    fn shape([batch, heads, queries, keys, dimension]: [usize; 5]) -> Shape {
        let options = Attention::new(batch, heads, queries, keys, dimension);
        Shape::check(&options, [usize::MAX; 4]).unwrap().unwrap()
    }

    #[test]
    fn the_conformance_shapes_reach_every_kernel() {
        let shapes = include!("../../tests/attention/shapes.rs").map(shape);
        let plans = shapes.map(|shape| Plan::portable(&shape, H100_PROCESSORS));
        assert!(plans.contains(&Plan::Direct));
        for wanted in Tiled::ALL {
            for split in [false, true] {
                let reached = plans.iter().any(|plan| {
                    matches!(*plan, Plan::Tiled { build, spans, .. } if build == wanted && (spans > 1) == split)
                });
                assert!(reached, "{wanted:?}, split {split}, is not among {plans:#?}");
            }
        }
        for wanted in Tensor::ALL {
            assert!(shapes.iter().any(|shape| Plan::tensor(shape) == Some(wanted)), "{wanted:?}");
        }
    }

    #[test]
    fn one_query_spreads_a_long_cache_over_the_device() {
        let shape = shape([1, 1, 1, 1 << 18, 128]);
        let plan = Plan::portable(&shape, H100_PROCESSORS);
        assert!(matches!(plan, Plan::Tiled { spans: H100_PROCESSORS.., .. }), "{plan:?}");
        let tensor = Plan::Tensor(Plan::tensor(&shape).unwrap());
        assert!(plan.estimate(&shape, H100_PROCESSORS) < tensor.estimate(&shape, H100_PROCESSORS));
    }

    #[test]
    fn every_build_fits_in_shared_memory() {
        assert!(Tiled::ALL.iter().all(|build| build.shared_bytes() <= 64 << 10));
        assert!(Tensor::ALL.iter().all(|build| build.shared_bytes() <= 227 << 10));
    }
}
