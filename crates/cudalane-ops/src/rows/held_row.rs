//! The variants of a kernel that is built on `held_row.cuh`, and the choice among them.

use cudalane::Grid;

use super::shape::Shape;
use super::team::{self, MOST_BLOCKS, MOST_THREADS, Team, WARP, tune};
use super::width;
use crate::float::ElementType;
use crate::jit::{Family, Unit};
use crate::plan::Target;

/// How much of a row each thread holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Holding {
    /// One vector, for the least latency.
    One,
    /// Enough to keep memory busy.
    Several,
    /// As much as it can, in a cluster.
    Most,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    element: ElementType,
    width: usize,
    holding: Holding,
}

impl Variant {
    pub fn all() -> impl Iterator<Item = Self> {
        width::variants(width::vector).flat_map(|(element, width)| {
            let holdings = [Holding::Several, Holding::Most].into_iter();
            let holdings = holdings.chain((width > 1).then_some(Holding::One));
            holdings.map(move |holding| Self { element, width, holding })
        })
    }

    /// The variant and the grid for rows that are read `width` elements at a time.
    pub fn choose(shape: Shape, width: usize, target: &Target) -> (Self, Grid) {
        let chunks = shape.columns / width;
        let holding = |holding| Self { element: target.element, width, holding };
        let is_one_wave = shape.rows * chunks <= target.multiprocessors * tune("T_WAVE", 1024);
        let several = holding(Holding::Several);
        let (variant, team) = if width > 1 && chunks <= MOST_THREADS && (is_one_wave || chunks < 4)
        {
            (holding(Holding::One), Team::in_block(chunks))
        } else if chunks > several.held() * tune("T_FROM", 1024) && target.allows(Family::Hopper) {
            let most = holding(Holding::Most);
            let threads = chunks.div_ceil(most.held());
            let blocks = threads.div_ceil(tune("T_AIM", 256)).clamp(2, MOST_BLOCKS);
            let threads = threads.div_ceil(blocks).next_multiple_of(WARP).min(most.most_threads());
            (most, Team { threads: threads.max(2 * WARP), blocks })
        } else {
            (several, Team::in_block(chunks.div_ceil(several.held()).max(2)))
        };
        (variant, team.grid(shape.rows, 1))
    }

    /// The chunks in each thread.
    fn held(self) -> usize {
        match (self.holding, self.width) {
            (Holding::One, _) => 1,
            (Holding::Several, 1) => 16,
            (Holding::Several, _) => tune("T_HELD", 4),
            (Holding::Most, 1) => 32,
            (Holding::Most, _) => tune("T_MOST", 8),
        }
    }

    fn most_threads(self) -> usize {
        if self.holding == Holding::Most { tune("T_THREADS", 512) } else { MOST_THREADS }
    }

    pub fn unit(self, of_family: impl FnOnce(Family) -> Unit) -> Unit {
        let is_clustered = self.holding == Holding::Most;
        team::unit(is_clustered, |family| {
            let unit = of_family(family).element(self.element).define("WIDTH", self.width);
            unit.define("HELD", self.held())
                .define("MOST_THREADS", self.most_threads())
                .define("LEAST_BLOCKS", if is_clustered { tune("T_BLOCKS", 2) } else { 1 })
        })
    }
}
