//! A gated product in two passes, for kernels that do not fuse the gate.

use std::sync::LazyLock;

use cudalane::{Grid, Result, Value};

use super::{TWINS, Typed, striding};
use crate::gemm::call::Call;
use crate::jit::{self, Family, Unit, files};

pub static UNITS: LazyLock<Typed> = LazyLock::new(|| {
    let files = files!["gate.cu", "epilogue.cuh", "problem.cuh"];
    Typed::new(
        Unit::new(Family::Portable, "gemm-gate", files).twins(TWINS).expects("THREADS", THREADS),
    )
});

const THREADS: usize = 256;

/// Completes `call`, given a way to `multiply` without a gate.
pub fn run(call: Call, multiply: impl FnOnce(Call) -> Result<()>) -> Result<()> {
    let Call { stream, problem, element, residual, .. } = call;
    let whole = problem.to_workspace();
    // SAFETY: with β = 0, `multiply` writes every element before anything reads it.
    let mut products = unsafe { call.workspace(whole.outputs(), size_of::<f32>())? };
    multiply(Call { problem: whole, residual: None, c: products.view_mut(), ..call })?;
    let kernel = jit::load(stream.device(), UNITS.of(element), "gemm_gate")?;
    let grid = Grid::new(striding(problem.outputs().div_ceil(THREADS)), THREADS);
    let arguments = (&products, call.c, residual, Value(problem));
    // SAFETY: the problem stays within its buffers, and `products` has two values for each of C's.
    unsafe { stream.launch(&kernel, grid.overlap_previous(true), arguments) }
}
