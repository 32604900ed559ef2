//! Copies of an operand, for kernels that cannot read it as it lies.

use std::sync::LazyLock;

use cudalane::{Buffer, DeviceKind, Grid, Result, Value, View};

use super::{TWINS, striding};
use crate::gemm::OPERATION;
use crate::gemm::call::Call;
use crate::gemm::problem::{Operand, Problem};
use crate::jit::{self, Family, Unit, files};

pub static UNIT: LazyLock<Unit> = LazyLock::new(|| {
    Unit::new(Family::Portable, "gemm-copy", files!["copy.cu", "problem.cuh"])
        .twins(TWINS)
        .expects("THREADS", THREADS)
        .expects("BURST", BURST)
});

const THREADS: usize = 256;
const BURST: usize = 8;

/// An operand as matrices of lines, which a copy stores one after another.
#[derive(Clone, Copy)]
pub struct Lines {
    /// Its rows are the lines, and its `k_stride` runs along them.
    source: Operand,
    along_k: bool,
    matrices: usize,
    length: usize,
    pitch: usize,
}

impl Lines {
    /// The lines run along k or across it, and start on multiples of `alignment` in the copy.
    pub fn new(problem: &Problem, operand: Operand, along_k: bool, alignment: usize) -> Self {
        let Operand { rows, row_stride, k_stride, .. } = operand;
        let (source, length) = match along_k {
            true => (operand, problem.k),
            false => {
                let (row_stride, k_stride) = (k_stride, row_stride);
                (Operand { rows: problem.k, row_stride, k_stride, ..operand }, rows)
            }
        };
        let (matrices, pitch) = (problem.matrices(&operand), length.next_multiple_of(alignment));
        Self { source, along_k, matrices, length, pitch }
    }

    /// The sizes and the strides of the operand, with the lines' own first.
    pub fn axes(&self) -> ([usize; 3], [usize; 3]) {
        let Operand { rows, row_stride, k_stride, batch_stride } = self.source;
        ([self.length, rows, self.matrices], [k_stride, row_stride, batch_stride])
    }

    fn count(&self) -> usize {
        self.matrices.saturating_mul(self.source.rows)
    }

    /// The elements in the copy.
    pub fn elements(&self) -> usize {
        self.count().saturating_mul(self.pitch)
    }

    /// The operand as the copy holds it.
    pub fn copied(&self) -> Operand {
        let Self { source: Operand { rows, .. }, pitch, .. } = *self;
        let batch_stride = if self.matrices == 1 { 0 } else { rows * pitch };
        match self.along_k {
            true => Operand { rows, row_stride: pitch, k_stride: 1, batch_stride },
            false => Operand { rows: self.length, row_stride: 1, k_stride: pitch, batch_stride },
        }
    }

    /// Queues the copy of `from`, which is this operand of `call`.
    ///
    /// # Safety
    /// No result depends on what follows a line in the copy.
    pub unsafe fn copy(self, call: &Call, from: View<u8>) -> Result<Buffer<u8>> {
        let (stream, bytes) = (call.stream, call.element.bytes());
        // SAFETY: each line is written below, and the caller vouches for the rest.
        let mut to = unsafe { call.workspace(self.elements(), bytes)? };
        if stream.device().kind() == DeviceKind::Cpu {
            stream.compute(OPERATION, (from, &mut to), move |(from, to)| {
                self.copy_on_cpu(bytes, from, to);
                Ok(())
            })?;
            return Ok(to);
        }
        let entry = if bytes == 2 { "gemm_copy_16" } else { "gemm_copy_32" };
        let kernel = jit::load(stream.device(), &UNIT, entry)?;
        let along = self.length.min(THREADS * BURST).div_ceil(BURST).next_power_of_two();
        let pieces = self.count().div_ceil(THREADS / along) * self.length.div_ceil(along * BURST);
        let grid = Grid::new(striding(pieces), (along, THREADS / along)).overlap_previous(true);
        let arguments = (from, &mut to, Value(self.source), self.count(), self.length, self.pitch);
        // SAFETY: the operand stays within `from`, and `to` has room for its lines.
        unsafe { stream.launch(&kernel, grid, arguments)? };
        Ok(to)
    }

    fn copy_on_cpu(&self, bytes: usize, from: &[u8], to: &mut [u8]) {
        let Operand { rows, row_stride, k_stride, batch_stride } = self.source;
        for (line, to) in to.chunks_exact_mut(self.pitch * bytes).enumerate() {
            let start = line / rows * batch_stride + line % rows * row_stride;
            for (at, to) in to.chunks_exact_mut(bytes).take(self.length).enumerate() {
                to.copy_from_slice(&from[(start + at * k_stride) * bytes..][..bytes]);
            }
        }
    }
}
