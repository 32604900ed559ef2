//! The launch of `product.cu`, which streams B past a few rows of A.
//!
//! Its time is that of reading B, so a rule replaces an estimate: it takes every product that it
//! can spread over the GPU.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result, Value, View};

use super::WARP;
use crate::float::ElementType;
use crate::gemm::call::Call;
use crate::gemm::norm;
use crate::gemm::problem::{Operand, Problem};
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::plan::Target;

const K_BLOCK: usize = 64;
const ROW_BYTES: usize = 128;
/// The elements in a 16-byte copy.
const VECTOR: usize = 8;
/// The limit of a grid's y.
const MOST_BATCHES: usize = 65535;
/// The kernel keeps k in 31 bits, with room to look ahead.
const SIZE_LIMIT: usize = 1 << 30;
/// A grid that leaves multiprocessors idle is still quick if a warp has only this many k-blocks.
const FEW_STEPS: usize = 8;

/// The macros of `product.cu`.
struct Shape {
    groups: usize,
    tiles: usize,
    warps: usize,
    stages: usize,
}

/// By their rows of A, and then from the widest. A wider block reads A fewer times.
const SHAPES: [Shape; 3] = [
    Shape { groups: 1, tiles: 1, warps: 8, stages: 4 },
    Shape { groups: 4, tiles: 4, warps: 4, stages: 2 },
    Shape { groups: 4, tiles: 1, warps: 8, stages: 2 },
];

static UNITS: LazyLock<[[Unit; 3]; 2]> =
    LazyLock::new(|| ElementType::HALVES.map(|element| SHAPES.map(|shape| shape.unit(element))));

pub fn units() -> impl Iterator<Item = &'static Unit> {
    UNITS.iter().flatten()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Options {
    slots: u32,
    split_shift: u32,
    b_is_constant: u32,
    epsilon: f32,
}

impl Shape {
    fn unit(&self, element: ElementType) -> Unit {
        const OPTIONS: Twin = twin!(Options { slots, split_shift, b_is_constant, epsilon });
        let files = files!["product.cu", "output.cuh", "../epilogue.cuh", "../problem.cuh"];
        Unit::new(Family::Ampere, "gemm-few-rows", files)
            .element(element)
            .define("GROUPS", self.groups)
            .define("TILES", self.tiles)
            .define("WARPS", self.warps)
            .define("STAGES", self.stages)
            .twins(&[Operand::TWIN, Problem::TWIN, OPTIONS])
            .expects("K_BLOCK", K_BLOCK)
            .expects("FIRST_A_ROW * ROW_VECTORS * 16", self.slot_bytes(0))
            .expects("INBOX_BYTES", self.inbox_bytes())
    }

    fn slot_bytes(&self, rows: usize) -> usize {
        (16 * self.tiles + 1 + rows) * ROW_BYTES
    }

    fn inbox_bytes(&self) -> usize {
        8 * self.groups * (8 * self.tiles + 2) * size_of::<[f32; 2]>()
    }
}

/// One way to run a product.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// An index into [`SHAPES`].
    shape: usize,
    /// The blocks in a cluster: a power of two, and no more than a block's warps.
    splits: usize,
}

impl Launch {
    /// Wide blocks if there are plenty, or else narrow ones with as much split-K as pays. There is
    /// none for a long k that would leave the GPU idle.
    pub fn choose(call: &Call, target: &Target) -> Option<Self> {
        if !serves(call) || !target.allows(Family::Ampere) {
            return None;
        }
        let problem = &call.problem;
        let share = |launch: &Self| target.share(launch.blocks(problem) * problem.batches);
        let pays = |launch: &Self| match (launch.shape(), launch.splits) {
            (Shape { tiles: 1, .. }, 1) => true,
            // With more rows of A, one block cannot keep a multiprocessor busy.
            (&Shape { tiles: 1, groups, .. }, _) => {
                launch.steps(problem) >= FEW_STEPS / 2 && share(launch) <= groups.min(2) as f64
            }
            (_, splits) => splits == 1 && share(launch) >= 1.5,
        };
        let paying = Self::all(problem, target).filter(pays);
        let best = paying.min_by_key(|launch| (launch.shape, Reverse(launch.splits)))?;
        (share(&best) >= 0.75 || best.steps(problem) <= FEW_STEPS).then_some(best)
    }

    /// Those that the GPU can run.
    fn all(problem: &Problem, target: &Target) -> impl Iterator<Item = Self> {
        let most_splits = if target.capability == (9, 0) { 4 } else { 1 };
        let splits = move |shape| [1, 2, 4].map(|splits| Self { shape, splits });
        (0..SHAPES.len()).flat_map(splits).filter(move |launch| {
            problem.a.rows <= 8 * launch.shape().groups
                && launch.splits <= most_splits
                && launch.shared_bytes(problem) <= target.shared_bytes
        })
    }

    fn shape(self) -> &'static Shape {
        &SHAPES[self.shape]
    }

    fn blocks(self, problem: &Problem) -> usize {
        problem.ungated().b.rows.div_ceil(16 * self.shape().tiles) * self.splits
    }

    /// The most k-blocks that a warp has.
    fn steps(self, problem: &Problem) -> usize {
        problem.k.div_ceil(K_BLOCK * self.shape().warps * self.splits)
    }

    fn slots(self, problem: &Problem) -> usize {
        self.steps(problem).min(self.shape().stages)
    }

    fn shared_bytes(self, problem: &Problem) -> usize {
        let shape = self.shape();
        let rings = shape.warps * self.slots(problem) * shape.slot_bytes(problem.a.rows);
        rings + if self.splits > 1 { shape.inbox_bytes() } else { 0 }
    }

    /// The call is one that the kernel [`serves`].
    pub fn run(self, call: Call) -> Result<()> {
        match call.element {
            ElementType::Bf16 => self.launch(call, &UNITS[0]),
            _ => norm::before(call, |call| self.launch(call, &UNITS[1])),
        }
    }

    fn launch(self, call: Call, units: &[Unit]) -> Result<()> {
        let Call { stream, problem, a, b, b_is_constant, norm, bias, residual, c, .. } = call;
        let kernel = jit::load(stream.device(), &units[self.shape], "gemm_few_rows")?;
        let mut grid =
            Grid::new((self.blocks(&problem), problem.batches), self.shape().warps * WARP)
                .shared_memory(self.shared_bytes(&problem))
                .overlap_previous(true);
        if self.splits > 1 {
            grid = grid.cluster(self.splits);
        }
        let options = Options {
            slots: self.slots(&problem) as u32,
            split_shift: self.splits.ilog2(),
            b_is_constant: b_is_constant.into(),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        };
        let weight = norm.map(|norm| norm.weight);
        let arguments = (a, b, weight, c, bias, residual, Value(problem), Value(options));
        // SAFETY: the problem stays within its buffers, and `serves` has checked their alignment.
        // B is read before the wait for the previous kernel only if no kernel writes it.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}

/// Whether the operands are 16-bit, k-major and in whole aligned vectors, and fit the indices.
fn serves(call: &Call) -> bool {
    let Problem { a, b, k, batches, .. } = call.problem;
    let is_aligned = |view: View<u8>| view.address().is_multiple_of(16);
    let suits = |operand: Operand| {
        operand.is_k_major()
            && (operand.rows == 1 || operand.row_stride.is_multiple_of(VECTOR))
            && (batches == 1 || operand.batch_stride.is_multiple_of(VECTOR))
    };
    ElementType::HALVES.contains(&call.element)
        && [a, call.problem.ungated().b].into_iter().all(suits)
        && [call.a, call.b].into_iter().chain(call.norm.map(|norm| norm.weight)).all(is_aligned)
        && k.is_multiple_of(VECTOR)
        && (1..SIZE_LIMIT).contains(&k)
        && b.rows < SIZE_LIMIT / 4
        && batches <= MOST_BATCHES
}
