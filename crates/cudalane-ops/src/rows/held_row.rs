//! The variants of a kernel that is built on `held_row.cuh`, and the choice among them.

use cudalane::Grid;

use super::shape::Shape;
use super::team::{self, MOST_BLOCKS, MOST_THREADS, Team, WARP};
use super::width;
use crate::Float;
use crate::float::ElementType;
use crate::jit::{Family, Unit};
use crate::plan::Target;

/// How much of a row each thread holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Holding {
    /// Single elements, of rows that are not aligned.
    Elements,
    /// One vector, for the least latency.
    Vector,
    /// Enough vectors to keep memory busy.
    Vectors,
    /// As many vectors as it can, of a row that one block cannot hold.
    Clustered,
}

impl Holding {
    fn chunks(self) -> usize {
        match self {
            Self::Elements => 16,
            Self::Vector => 1,
            Self::Vectors => HELD,
            Self::Clustered => 2 * HELD,
        }
    }
}

/// The vectors that a thread holds, unless it is in a cluster or has just one.
const HELD: usize = 4;
/// Up to this many chunks for each multiprocessor, latency counts for more than bandwidth.
const FEW_CHUNKS: usize = 2048;
/// A cluster's blocks have about so many threads, or up to twice that once it is at its largest.
const CLUSTERED_THREADS: usize = 256;

/// The width in which `cut.cuh` can read rows that need not be aligned. That is a vector if each row of
/// the `outputs` is as far off as its input, and is long enough for its team to have a thread for
/// each loose element.
pub(super) fn cut_width<T: Float>(
    shape: Shape,
    [x_stride, out_stride]: [usize; 2],
    x: u64,
    outputs: impl IntoIterator<Item = u64>,
) -> usize {
    let vector = width::vector(T::ELEMENT_TYPE);
    let widest = if shape.columns / (vector * HELD) >= 2 * vector { vector } else { 1 };
    let strides = [x_stride.abs_diff(out_stride)];
    outputs
        .into_iter()
        .fold(widest, |width, out| width::or_one::<T>(width, &strides, &[x.abs_diff(out)]))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    element: ElementType,
    holding: Holding,
}

impl Variant {
    pub fn all() -> impl Iterator<Item = Self> {
        let holdings = [Holding::Elements, Holding::Vector, Holding::Vectors, Holding::Clustered];
        let of = move |element| holdings.map(|holding| Self { element, holding });
        ElementType::ALL.into_iter().flat_map(of)
    }

    /// The variant and the grid for rows that are read `width` elements at a time.
    pub fn choose(shape: Shape, width: usize, target: &Target) -> (Self, Grid) {
        let chunks = shape.columns / width;
        let is_small = shape.rows * chunks <= target.multiprocessors * FEW_CHUNKS;
        let holding = if width == 1 {
            Holding::Elements
        } else if chunks <= HELD || (chunks <= MOST_THREADS && is_small) {
            Holding::Vector
        } else if chunks <= HELD * MOST_THREADS || !target.allows(Family::Hopper) {
            Holding::Vectors
        } else {
            Holding::Clustered
        };
        let threads = chunks.div_ceil(holding.chunks());
        let team = if holding == Holding::Clustered {
            let fewest = threads.div_ceil(CLUSTERED_THREADS).min(MOST_BLOCKS);
            let teams = (fewest..=MOST_BLOCKS).rev().map(|blocks| {
                let threads = threads.div_ceil(blocks).next_multiple_of(WARP);
                Team { threads: threads.min(2 * CLUSTERED_THREADS), blocks }
            });
            // Bandwidth follows the part of a row that a multiprocessor's resident blocks hold.
            let held = |team: &Team| MOST_THREADS / team.threads * (1 << 16) / team.blocks;
            teams.max_by_key(held).expect("there is at least one size")
        } else {
            Team::in_block(threads)
        };
        (Self { element: target.element, holding }, team.grid(shape.rows, 1))
    }

    pub fn has_vectors(self) -> bool {
        self.holding != Holding::Elements
    }

    pub fn unit(self, of_family: impl FnOnce(Family) -> Unit) -> Unit {
        let Self { element, holding } = self;
        let width = if self.has_vectors() { width::vector(element) } else { 1 };
        team::unit(holding == Holding::Clustered, |family| {
            of_family(family)
                .element(element)
                .define("WIDTH", width)
                .define("HELD", holding.chunks())
        })
    }
}
