//! The RMSNorm of A as a pass of its own, for kernels that do not fuse it.

use cudalane::{Buffer, Result, View};
use half::{bf16, f16};

use super::call::{Call, RmsNorm};
use super::kernels::copy::Lines;
use super::problem::Problem;
use crate::float::ElementType;
use crate::{Float, Norm};

/// Completes `call`, given a way to `multiply` without a norm.
pub(super) fn before(call: Call, multiply: impl FnOnce(Call) -> Result<()>) -> Result<()> {
    let Some(norm) = call.norm else { return multiply(call) };
    let lines = Lines::new(&call.problem, call.problem.a, true, 1);
    let normalised = match call.element {
        ElementType::F32 => normalise::<f32>(&call, lines, norm),
        ElementType::Bf16 => normalise::<bf16>(&call, lines, norm),
        ElementType::F16 => normalise::<f16>(&call, lines, norm),
    }?;
    let problem = Problem { a: lines.copied(), ..call.problem };
    multiply(Call { problem, a: normalised.view(), norm: None, ..call })
}

fn normalise<T: Float>(call: &Call, lines: Lines, norm: RmsNorm) -> Result<Buffer<u8>> {
    let ([k, rows, matrices], [k_stride, row_stride, batch_stride]) = lines.axes();
    let is_one_matrix = matrices == 1 || rows.checked_mul(row_stride) == Some(batch_stride);
    // SAFETY: these lines have nothing after them.
    let dense = (k_stride != 1 || !is_one_matrix).then(|| unsafe { lines.copy(call, call.a) });
    let dense = dense.transpose()?;
    let (a, stride): (View<u8>, _) = dense.as_ref().map_or((call.a, row_stride), |a| (a.view(), k));
    // SAFETY: the norm writes all of it.
    let mut out = unsafe { call.workspace(lines.elements(), size_of::<T>())? };
    let rms = Norm::rms(matrices * rows, k).epsilon(norm.epsilon).row_strides(stride, k);
    rms.run::<T>(call.stream, a.cast()?, norm.weight.cast()?, out.view_mut().cast()?)?;
    Ok(out)
}
