//! The launch of `pack.cu`, which scales and splits operands for the 3xF16 kernels.

use std::sync::LazyLock;

use cudalane::{Grid, Result, Stream, Value, View, ViewMut};

use super::tensor_tile::tensor_files;
use super::{K_BLOCK, K_BLOCK_BYTES, TWINS};
use crate::gemm::problem::{Operand, Problem};
use crate::jit::{self, Family, Unit};
use crate::plan::Target;

pub const PANEL: usize = 32;
const THREADS: usize = 256;
const SAMPLE_BLOCKS: usize = 32;
const LARGEST_CLUSTER: usize = 8;
/// The most k-blocks of a panel that leave room for three blocks in a Hopper multiprocessor.
const MOST_HELD: usize = 17;
/// A panel is not shared out more finely than this just to fill the GPU.
const FEWEST_HELD: usize = 2;
/// The last tile of an operand may overhang it by up to this many rows.
const OVERHANG: usize = 128;

static UNITS: LazyLock<[Unit; 2]> = LazyLock::new(|| {
    let files = tensor_files!["pack.cu", "extremes.cuh", "packed.cuh", "sample.cuh"];
    [Family::Ampere, Family::Hopper].map(|family| {
        Unit::new(family, "gemm-pack", files)
            .define("CLUSTERS", u8::from(family == Family::Hopper))
            .twins(TWINS)
            .expects("THREADS", THREADS)
            .expects("PANEL", PANEL)
            .expects("SAMPLE_BLOCKS", SAMPLE_BLOCKS)
            .expects("PANEL * pitch_for(1) * sizeof(float)", shared_bytes(1))
            .expects("PANEL * pitch_for(9) * sizeof(float)", shared_bytes(9))
    })
});

pub fn units() -> impl Iterator<Item = &'static Unit> {
    UNITS.iter()
}

fn shared_bytes(held_k_blocks: usize) -> usize {
    PANEL * (held_k_blocks * K_BLOCK + 1) * size_of::<f32>()
}

pub fn panels(problem: &Problem, operand: &Operand) -> usize {
    problem.matrices(operand) * operand.rows.div_ceil(PANEL)
}

/// The size of a packed operand, as `packed.cuh` lays it out. It is a multiple of 128.
pub fn bytes(problem: &Problem, operand: &Operand) -> usize {
    let k_blocks = problem.matrices(operand) * operand.rows * problem.k.div_ceil(K_BLOCK);
    panels(problem, operand) * PANEL * size_of::<f32>() + (k_blocks + OVERHANG) * K_BLOCK_BYTES
}

/// Where the kernel writes. It leaves out the work for whichever is missing.
#[derive(Default)]
pub struct Outputs<'a> {
    pub a: Option<ViewMut<'a, u8>>,
    pub b: Option<ViewMut<'a, u8>>,
    /// Takes the samples of the product.
    pub fallback: Option<ViewMut<'a, u8>>,
}

/// # Safety
/// The problem stays within `a` and `b`, each packed operand has its [`bytes`], and the fallback
/// has room for its header.
pub unsafe fn run(
    stream: &Stream,
    (family, target): (Family, &Target),
    problem: &Problem,
    [a, b]: [View<u8>; 2],
    to: Outputs,
) -> Result<()> {
    let a_panels = to.a.as_ref().map_or(0, |_| panels(problem, &problem.a));
    let all_panels = a_panels + to.b.as_ref().map_or(0, |_| panels(problem, &problem.b));
    let samplers = to.fallback.as_ref().map_or(0, |_| SAMPLE_BLOCKS);
    let has_clusters = family == Family::Hopper;

    let k_blocks = problem.k.div_ceil(K_BLOCK);
    let to_hold = k_blocks.div_ceil(MOST_HELD);
    let to_fill = (2 * target.multiprocessors / all_panels).min(k_blocks / FEWEST_HELD);
    let largest = if has_clusters { LARGEST_CLUSTER } else { 1 };
    let cluster = to_hold.max(to_fill).min(largest).next_power_of_two();
    // A share that has to go through in pieces is cut evenly.
    let share = k_blocks.div_ceil(cluster);
    let held = share.div_ceil(share.div_ceil(MOST_HELD));

    let kernel = jit::load(stream.device(), &UNITS[usize::from(has_clusters)], "gemm_pack")?;
    let grid = Grid::new(samplers + all_panels * cluster, THREADS)
        .shared_memory(shared_bytes(held))
        .overlap_previous(true);
    let grid = if has_clusters { grid.cluster(cluster) } else { grid };
    let arguments = (a, b, Value(*problem), to.a, to.b, to.fallback, a_panels as u32, held as u32);
    // SAFETY: the caller vouches for the sizes.
    unsafe { stream.launch(&kernel, grid, arguments) }
}
