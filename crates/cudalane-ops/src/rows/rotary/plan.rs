//! The launch of `rotary.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result, Stream, Value};

use super::Operands;
use super::problem::Problem;
use crate::Float;
use crate::float::ElementType;
use crate::jit::{self, Family, Twin, Unit, twin};
use crate::rows::{sources, width};

const THREADS: usize = 128;
/// The pairs whose cosines fill 16 bytes.
const WIDTH: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CacheStrides {
    page: usize,
    head: usize,
    position: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    tokens: usize,
    stride: usize,
    table_rows: usize,
    k: CacheStrides,
    v: CacheStrides,
    slots: usize,
    page_size: u32,
    heads: u32,
    key_heads: u32,
    dimension: u32,
    half: u32,
    is_interleaved: u32,
}

#[rustfmt::skip]
const TWINS: &[Twin] = &[
    twin!(CacheStrides { page, head, position }),
    twin!(Argument as Problem {
        tokens, stride, table_rows, k, v, slots, page_size, heads, key_heads, dimension, half,
        is_interleaved,
    }),
];

fn unit((element, width): (ElementType, usize)) -> Unit {
    let unit = Unit::new(Family::Portable, "rows-rotary", sources!["rotary.cu"]).twins(TWINS);
    unit.element(element).define("WIDTH", width)
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    width::variants(|_| WIDTH).map(unit)
}

pub(super) fn run<T: Float>(
    stream: &Stream,
    problem: &Problem,
    (table, positions, qkv, caches): Operands<T>,
) -> Result<()> {
    let Problem { shape, stride, dimension, pairs, cache, .. } = *problem;
    let [in_k, in_v] = caches.as_ref().map_or([0; 2], |(_, k, v)| [k.address(), v.address()]);
    let width = width::or_one::<f32>(WIDTH, &[pairs], &[table.address()])
        .min(width::or_one::<T>(WIDTH, &[stride, dimension], &[qkv.address()]))
        .min(width::or_one::<T>(WIDTH, cache.strides.as_flattened(), &[in_k, in_v]));
    let kernel = jit::load(stream.device(), &unit((T::ELEMENT_TYPE, width)), "rotary")?;
    let [k, v] = cache.strides.map(|strides| {
        let [page, head, position] = strides.map(|stride| stride / width);
        CacheStrides { page, head, position }
    });
    let argument = Argument {
        tokens: shape.rows,
        stride: stride / width,
        table_rows: problem.table_rows,
        k,
        v,
        slots: cache.slots,
        page_size: cache.page_size as u32,
        heads: problem.heads as u32,
        key_heads: problem.key_heads as u32,
        dimension: (dimension / width) as u32,
        half: (pairs / width) as u32,
        is_interleaved: problem.is_interleaved.into(),
    };
    let items = shape.rows * (shape.columns / dimension) * dimension.div_ceil(2 * width);
    let grid = Grid::new(items.div_ceil(THREADS), THREADS).overlap_previous(true);
    let (slots, caches) = caches.map(|(slots, k, v)| (slots, (k, v))).unzip();
    let (k, v) = caches.unzip();
    // SAFETY: the problem stays within its buffers, whose rows are whole aligned chunks. The kernel
    // uses only positions below `table_rows` and slots below `slots`.
    unsafe { stream.launch(&kernel, grid, (table, positions, slots, qkv, k, v, Value(argument))) }
}
