//! A product with its memory, on its way to a device.

use cudalane::{Buffer, Result, Stream, View, ViewMut};

use super::problem::Problem;
use crate::float::ElementType;
use crate::plan::Target;

/// How many bytes larger than A and B, as they would be in f32, the workspace may be.
const SPARE_WORKSPACE: usize = 1 << 20;

/// What a call has to work with.
#[derive(Clone, Copy)]
pub(super) struct Resources {
    pub target: Target,
    pub workspace_bytes: usize,
}

impl Resources {
    pub fn new(problem: &Problem, target: Target) -> Self {
        let inputs = problem.inputs().saturating_mul(size_of::<f32>());
        Self { target, workspace_bytes: inputs.saturating_add(SPARE_WORKSPACE) }
    }
}

/// An RMSNorm that has yet to be applied to the rows of A.
#[derive(Clone, Copy)]
pub(super) struct RmsNorm<'a> {
    /// It has k elements.
    pub weight: View<'a, u8>,
    pub epsilon: f32,
}

/// The problem stays within each of these buffers. They hold the type `element`, but for a C that
/// the problem says is f32.
pub(super) struct Call<'a> {
    pub stream: &'a Stream,
    pub problem: Problem,
    pub element: ElementType,
    pub a: View<'a, u8>,
    pub b: View<'a, u8>,
    /// B again, if it was packed beforehand.
    pub packed_b: Option<View<'a, u8>>,
    /// Whether B is a `PreparedGemm`'s own copy, which no kernel ever writes.
    pub b_is_constant: bool,
    pub norm: Option<RmsNorm<'a>>,
    pub bias: Option<View<'a, u8>>,
    pub residual: Option<View<'a, u8>>,
    pub c: ViewMut<'a, u8>,
}

impl Call<'_> {
    /// See [`Problem::oriented`].
    pub fn oriented(self, swaps: bool) -> Self {
        let (a, b) = if swaps { (self.b, self.a) } else { (self.a, self.b) };
        let problem = self.problem.oriented(swaps);
        Self { problem, a, b, packed_b: None, b_is_constant: false, ..self }
    }

    /// Room for `count` elements of `bytes` each, from the stream's pool.
    ///
    /// # Safety
    /// No result depends on a byte before it is written.
    pub unsafe fn workspace(&self, count: usize, bytes: usize) -> Result<Buffer<u8>> {
        // SAFETY: by the caller's promise.
        unsafe { self.stream.uninit(count.saturating_mul(bytes)) }
    }

    /// Gives each half of C to `run`, as a call of its own.
    pub fn in_halves(mut self, mut run: impl FnMut(Call) -> Result<()>) -> Result<()> {
        let (first, second, offsets) = self.problem.halves();
        let [in_a, in_b, in_residual, in_bias] = offsets.map(|at| at * self.element.bytes());
        let in_c = if first.c_is_f32() { offsets[2] * size_of::<f32>() } else { in_residual };
        // A packed operand cannot be cut.
        let packed_b = self.packed_b.filter(|_| in_b == 0 && in_bias == 0);
        run(Call { problem: first, packed_b, c: self.c.view_mut(), ..self })?;
        run(Call {
            problem: second,
            a: self.a.slice(in_a..)?,
            b: self.b.slice(in_b..)?,
            packed_b,
            bias: self.bias.map(|bias| bias.slice(in_bias..)).transpose()?,
            residual: self.residual.map(|residual| residual.slice(in_residual..)).transpose()?,
            c: self.c.into_slice(in_c..)?,
            ..self
        })
    }
}
