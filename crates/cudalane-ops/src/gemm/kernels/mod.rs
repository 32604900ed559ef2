//! The GPU kernels, each with its launcher and the estimate of its time.

pub mod copy;
pub mod direct;
pub mod f16x3;
pub mod few_rows;
pub mod gate;
pub mod half;
pub mod outer;
pub mod pack;
pub mod reduce;
mod tensor_tile;
pub mod tf32x3;
pub mod tiled;

use super::problem::{Operand, Problem};
use crate::float::ElementType;
use crate::jit::{Twin, Unit};
use crate::plan::Target;

/// The structs of `problem.cuh`.
const TWINS: &[Twin] = &[Operand::TWIN, Problem::TWIN, reduce::SplitArgument::TWIN];

const WARP: usize = 32;
/// The floats in a cache line, and in a sector of one.
const LINE: usize = 32;
const SECTOR: usize = 8;
/// How much of k the f32 tensor-core kernels take at a time.
const K_BLOCK: usize = 32;
const K_BLOCK_BYTES: usize = K_BLOCK * size_of::<f32>();

/// Every compilation that a product can need.
pub fn units() -> impl Iterator<Item = &'static Unit> {
    let tensor_cores = tf32x3::units().chain(f16x3::units()).chain(pack::units());
    let typed = [&direct::UNITS, &gate::UNITS, &reduce::UNITS].into_iter().flat_map(|all| &all.0);
    [&*copy::UNIT, &outer::UNIT]
        .into_iter()
        .chain(typed)
        .chain(tiled::units())
        .chain(tensor_cores)
        .chain(half::units())
        .chain(few_rows::units())
}

/// A portable kernel in each of [`ElementType::ALL`].
pub struct Typed([Unit; 3]);

impl Typed {
    fn new(unit: Unit) -> Self {
        Self(ElementType::ALL.map(|element| typed(unit.clone(), element)))
    }

    pub fn of(&self, element: ElementType) -> &Unit {
        &self.0[element as usize]
    }
}

/// `problem.cuh` takes f32 by default.
fn typed(unit: Unit, element: ElementType) -> Unit {
    match element {
        ElementType::F32 => unit,
        ElementType::Bf16 | ElementType::F16 => unit.element(element),
    }
}

/// The blocks of a kernel that strides over `pieces`.
fn striding(pieces: usize) -> usize {
    pieces.min(1 << 20)
}

/// The time of things that a kernel does at once, such as issuing instructions, waiting for a chain
/// of loads and moving data. They overlap, but not perfectly.
fn overlapped<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time * time).sum::<f64>().sqrt()
}

/// The time to read A and B, and to write the result of each of `splits`.
fn moving(
    problem: &Problem,
    splits: usize,
    target: &Target,
    [per_input, per_output]: [f64; 2],
) -> f64 {
    target.share(problem.inputs()) * per_input
        + target.share(problem.outputs() * splits) * per_output
}
