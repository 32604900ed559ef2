//! The kernels of the backward pass, and their launch. `arrays.cuh` has the formulas.
//!
//! The tensor cores serve dimensions up to 128. `tiled.cu` serves the rest, and then follows them
//! for any head that f16's range does not suit.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Attribute, Grid, Implicit, Result, Stream, Value, View, ViewMut};

use super::super::layout::Strides;
use super::super::problem::{OPERATION, Problem};
use super::super::{AttentionExtras, AttentionGradients};
use super::argument::{Argument, HEAD_BYTES};
use super::{Inputs, MAX_BLOCKS, PROBLEM, STRIDES, SUBTILE_CHANNELS};
use crate::divisor::{DIVISOR, Divisor};
use crate::float::ElementType;
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::plan::Target;
use crate::{Float, Kernels};

const TILE: usize = 64;
const TILED_THREADS: usize = 256;
const TILED_CHANNELS: usize = 128;
const SPLIT_THREADS: usize = 256;
const GROUP_THREADS: usize = 128;
const STATISTICS_BYTES: usize = 2 * TILE * size_of::<f32>();
const BALANCE_WORDS: usize = 64;
/// The split copies are padded to whole tiles. Past a few MiB, that may make them only so many
/// times as large as the arrays.
const MOST_PADDING: usize = 16;
const SPARE_WORKSPACE: usize = 16 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arrays {
    q: u64,
    k: u64,
    v: u64,
    out: u64,
    d_out: u64,
    d_q: u64,
    d_k: u64,
    d_v: u64,
    d_q_strides: Strides,
    d_k_strides: Strides,
    d_v_strides: Strides,
    d_out_strides: Strides,
}

#[rustfmt::skip]
const TWINS: &[Twin] = &[DIVISOR, STRIDES, PROBLEM, twin!(Arrays {
    q, k, v, out, d_out, d_q, d_k, d_v, d_q_strides, d_k_strides, d_v_strides, d_out_strides,
})];

fn common(unit: Unit, element: ElementType) -> Unit {
    let unit = unit.twins(TWINS).element(element).expects("TILE", TILE);
    unit.expects("Balance::WORDS", BALANCE_WORDS)
}

static TILED: LazyLock<[Unit; 3]> = LazyLock::new(|| {
    let files = files!["tiled.cu", "arrays.cuh", "../problem.cuh"];
    let unit = Unit::new(Family::Portable, "attention-backward-tiled", files)
        .expects("THREADS", TILED_THREADS)
        .expects("BLOCK_CHANNELS", TILED_CHANNELS);
    ElementType::ALL.map(|element| common(unit.clone(), element))
});

/// A variant of `hopper.cu` or `ampere.cu`.
struct Variant {
    unit: Unit,
    element: ElementType,
    subtiles: usize,
    /// The tiles that a block keeps.
    groups: usize,
    threads: usize,
    pair_bytes: usize,
    shared_bytes: usize,
}

/// In the order of preference.
static VARIANTS: LazyLock<Vec<Variant>> = LazyLock::new(|| {
    let of = |family, element| [1, 2].map(|subtiles| Variant::new(family, element, subtiles));
    let families = [Family::Hopper, Family::Ampere].into_iter();
    families
        .flat_map(|family| ElementType::ALL.map(|element| of(family, element)))
        .flatten()
        .collect()
});

impl Variant {
    fn new(family: Family, element: ElementType, subtiles: usize) -> Self {
        macro_rules! unit {
            ($name:literal, $file:literal) => {{
                let files = files![$file, "sweep.cuh", "split.cuh", "arrays.cuh", "../problem.cuh"];
                common(Unit::new(family, $name, files), element)
            }};
        }
        let tile_bytes = TILE * subtiles * SUBTILE_CHANNELS * element.bytes();
        let (unit, groups, threads, stages, barriers) = if family == Family::Hopper {
            let stages = if tile_bytes > 16 << 10 { 3 } else { 8 };
            let unit = unit!("attention-backward-hopper", "hopper.cu");
            (unit, 2, 3 * GROUP_THREADS, stages, 2 * stages + 1)
        } else {
            (unit!("attention-backward-ampere", "ampere.cu"), 1, GROUP_THREADS, 3, 0)
        };
        let stage_bytes = tile_bytes + STATISTICS_BYTES;
        let shared_bytes =
            2 * groups * tile_bytes + stages * stage_bytes + 8 * barriers + HEAD_BYTES;
        let (pair_bytes, shared_bytes) = (2 * stage_bytes, shared_bytes.next_multiple_of(16));
        let unit = unit
            .define("SUBTILES", subtiles)
            .define("STAGES", stages)
            .expects("GROUPS", groups)
            .expects("THREADS", threads)
            .expects("SPLIT_THREADS", SPLIT_THREADS)
            .expects("FUSES", usize::from(subtiles == 1))
            .expects("sizeof(SplitPair)", pair_bytes)
            .expects("sizeof(Shared)", shared_bytes);
        Self { unit, element, subtiles, groups, threads, pair_bytes, shared_bytes }
    }

    fn serves(&self, problem: &Problem, target: &Target) -> bool {
        let pairs = problem.heads.saturating_mul(pairs_of_head(problem));
        let elements =
            problem.heads.saturating_mul((problem.rows + problem.keys) * problem.channels());
        let room = elements.saturating_mul(2 * MOST_PADDING * self.element.bytes());
        self.element == problem.element
            && target.allows(self.unit.family)
            && problem.channels() <= self.subtiles * SUBTILE_CHANNELS
            && self.shared_bytes <= target.shared_bytes
            && pairs <= MAX_BLOCKS / 2
            && pairs * self.pair_bytes <= room.max(SPARE_WORKSPACE)
    }
}

fn pairs_of_head(problem: &Problem) -> usize {
    problem.rows.div_ceil(TILE) + problem.keys.div_ceil(TILE)
}

pub(super) fn units() -> impl Iterator<Item = Unit> {
    TILED.iter().chain(VARIANTS.iter().map(|variant| &variant.unit)).cloned()
}

/// `strides` are those of the gradients of Q, K, V and the output. There is something to write.
pub(in crate::attention) fn run<'a, T: Float>(
    stream: &Stream,
    (problem, strides): (&Problem, [Strides; 4]),
    kernels: Kernels,
    qkv: [View<'a, T>; 3],
    extras: AttentionExtras<'a, T>,
    gradients: AttentionGradients<'a, T>,
) -> Result<()> {
    let target = Target::new(OPERATION, stream.device(), T::ELEMENT_TYPE, kernels)?;
    let AttentionGradients { out, log_sum_exp, d_out, wanted, .. } = gradients;
    let [d_q, d_k, d_v] = wanted.map(|wanted| wanted.map(ViewMut::cast).transpose());
    let (inputs, saved) = (Inputs::new(qkv, &extras)?, (out.cast()?, d_out.cast()?, log_sum_exp));
    launch(stream, (problem, strides), &target, inputs, saved, [d_q?, d_k?, d_v?])
}

fn launch(
    stream: &Stream,
    (problem, strides): (&Problem, [Strides; 4]),
    target: &Target,
    inputs: Inputs,
    saved @ (out, d_out, log_sum_exp): (View<u8>, View<u8>, View<f32>),
    wanted: [Option<ViewMut<u8>>; 3],
) -> Result<()> {
    let mut argument = Argument::new(problem, inputs, [out.address(), log_sum_exp.address()]);
    let steps = strides[3].map(|stride| (stride * problem.element.bytes()) as u64);
    argument.aligned &= u32::from(steps.iter().chain([&d_out.address()]).all(|at| at % 16 == 0));
    let ([q, k, v], out, d_out) =
        (inputs.qkv.map(|it| it.address()), out.address(), d_out.address());
    let [d_q, d_k, d_v] = wanted.each_ref().map(|it| it.as_ref().map_or(0, ViewMut::address));
    let [d_q_strides, d_k_strides, d_v_strides, d_out_strides] = strides;
    #[rustfmt::skip]
    let arrays = Value(Arrays {
        q, k, v, out, d_out, d_q, d_k, d_v, d_q_strides, d_k_strides, d_v_strides, d_out_strides,
    });
    let (argument, [wants_q, wants_k, wants_v]) =
        (Value(argument), [d_q, d_k, d_v].map(|at| at != 0));
    let read = (inputs.qkv[0], inputs.qkv[1], inputs.qkv[2], inputs.tables, saved);
    let mut written = Vec::from_iter(wanted.into_iter().flatten());
    let count = |is_wanted: bool, length: usize, tiles: usize| {
        usize::from(is_wanted) * length.div_ceil(tiles * TILE)
    };

    let mut balances = None;
    if let Some(variant) = VARIANTS.iter().find(|variant| variant.serves(problem, target)) {
        let load = |entry| jit::load(stream.device(), &variant.unit, entry);
        let (split, sweep) = (load("attention_split")?, load("attention_backward")?);
        let head_bytes = pairs_of_head(problem) * variant.pair_bytes;
        // SAFETY: attention_split writes all of it.
        let mut pairs = unsafe { stream.uninit::<u8>(problem.heads * head_bytes)? };
        let balances = balances.insert(stream.zeros::<u32>(1 + problem.heads * BALANCE_WORDS)?);

        let fuses = variant.subtiles == 1;
        let blocks = [
            count(wants_k || (wants_v && fuses), problem.keys, variant.groups),
            count(wants_v && !fuses, problem.keys, variant.groups),
            count(wants_q, problem.rows, variant.groups),
        ];
        let half_cache = stream.device().attribute(Attribute::L2_CACHE_SIZE)? as usize / 2;
        let section_heads = (half_cache / head_bytes.max(1)).clamp(1, problem.heads) as u32;
        let splits = Grid::new((problem.heads * pairs_of_head(problem), 2usize), SPLIT_THREADS);
        let sweeps = Grid::new(problem.heads * blocks.iter().sum::<usize>(), variant.threads);
        let sweeps = sweeps.shared_memory(variant.shared_bytes).overlap_previous(true);
        let blocks = Value(blocks.map(|blocks| blocks as u32));
        let all = Implicit((read, Vec::from_iter(written.iter_mut())));
        // SAFETY: the arguments match split.cuh and the variant, which stay within the arrays that
        // were checked and the workspaces sized above. The one that overlaps first waits.
        unsafe {
            let made = (argument, arrays, &mut pairs, &mut *balances, Implicit(read));
            stream.launch(&split, splits, made)?;
            let arguments = (argument, arrays, &pairs, balances, blocks, section_heads, all);
            stream.launch(&sweep, sweeps, arguments)?;
        }
    }

    let (row_tiles, key_tiles) =
        (count(true, problem.rows, 1), count(wants_k || wants_v, problem.keys, 1));
    let tiles = key_tiles + count(wants_q, problem.rows, 1);
    // After the tensor cores, most calls have nothing left to do.
    let most = if balances.is_some() { 2 * target.multiprocessors } else { MAX_BLOCKS };
    let grid = |tiles: usize, chunks| {
        Grid::new((problem.heads.saturating_mul(tiles).min(most), chunks), TILED_THREADS)
    };
    let tasks = |tiles: usize| Value(Divisor::new(tiles.max(1)));
    let load = |entry| jit::load(stream.device(), &TILED[problem.element as usize], entry);
    let (balances, chunks) = (balances.as_ref(), problem.channels().div_ceil(TILED_CHANNELS));
    // SAFETY: the arguments match tiled.cu, which stays within the arrays that were checked. Its first
    // kernel writes each share that its second reads.
    unsafe {
        let mut shares = stream.uninit::<f32>(problem.heads * problem.rows)?;
        let arguments = (argument, arrays, balances, &mut shares, tasks(row_tiles), Implicit(read));
        stream.launch(&load("attention_shares")?, grid(row_tiles, 1), arguments)?;
        let all = Implicit((read, written));
        let arguments = (argument, arrays, balances, &shares, tasks(tiles), key_tiles as u32, all);
        stream.launch(&load("attention_backward")?, grid(tiles, chunks), arguments)
    }
}
