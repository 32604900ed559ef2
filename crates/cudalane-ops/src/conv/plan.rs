//! Gives a convolution to the GPU kernel with the lowest estimated time.
//!
//! The estimates are in microseconds on an H100. Only their order matters, and they depend on
//! nothing but the shape and the number of multiprocessors, so a call always takes the same path.

use cudalane::{Attribute, Result, Stream, View, ViewMut};

use super::shape::{OPERATION, Shape};
use super::{direct, tensor, tiled};
use crate::Kernels;

/// A checked convolution whose output is not empty.
pub(super) struct Call<'a> {
    pub stream: &'a Stream,
    pub shape: Shape,
    pub input: View<'a, f32>,
    pub filters: View<'a, f32>,
    /// Each output channel's scale and shift.
    pub affine: View<'a, f32>,
    pub residual: Option<View<'a, f32>>,
    pub output: ViewMut<'a, f32>,
    pub relu: bool,
}

/// One way to run a call, and how long it should take.
pub(super) struct Estimate<P> {
    pub plan: P,
    pub microseconds: f64,
}

pub(super) fn fastest<P>(estimates: impl IntoIterator<Item = Estimate<P>>) -> Option<Estimate<P>> {
    estimates.into_iter().min_by(|a, b| a.microseconds.total_cmp(&b.microseconds))
}

/// `packed` is there if the filters were prepared for the tensor cores.
pub(super) fn run(call: Call, packed: Option<View<f32>>, kernels: Kernels) -> Result<()> {
    let (device, shape) = (call.stream.device(), call.shape);
    let processors = device.attribute(Attribute::MULTIPROCESSOR_COUNT)?.max(1) as usize;
    let direct = direct::estimate(&shape, processors);
    let tiled = tiled::estimate(&shape, processors);
    let tiled = tiled.filter(|tiled| tiled.microseconds < direct.microseconds);
    let portable = tiled.as_ref().map_or(direct.microseconds, |tiled| tiled.microseconds);

    if let Some(packed) = packed
        && let Some(tensor) = tensor::estimate(&shape, processors)
        && (kernels == Kernels::Hopper || tensor.microseconds < portable)
        && kernels.allows_hopper(OPERATION, device, [tensor.plan.unit()])?
    {
        return tensor.plan.run(call, packed);
    }
    match tiled {
        Some(tiled) => tiled.plan.run(call),
        None => direct.plan.run(call),
    }
}
