//! The backward pass of [`Unary`](super::Unary), on each device.

use std::f32::consts::FRAC_1_SQRT_2;

use cudalane::{Result, Stream, Value, View, ViewMut};
use rayon::prelude::*;

use super::Function;
use super::plan::{batch, expecting_functions};
use super::problem::{self, Formula};
use crate::Float;
use crate::float::{ElementType, ViaF32};
use crate::jit::{self, Family, Unit};
use crate::rows::gradient::{self, Layout};
use crate::rows::host::{self, PIECE};
use crate::rows::shape::Checks;
use crate::rows::sources;
use crate::rows::team::Tiling;

const CHECKS: Checks = Checks("unary");

pub(super) fn unit(variant: (ElementType, usize)) -> Unit {
    let files = sources!["backward.cu", "function.cuh"];
    let unit = expecting_functions(Unit::new(Family::Portable, "rows-unary-backward", files));
    gradient::variant(unit, variant).define("BATCH", batch(variant.1))
}

pub(super) fn queue<T: Float>(
    stream: &Stream,
    (given, formula): (&problem::Layout, Formula),
    [x, d_out]: [View<T>; 2],
    d_x: ViewMut<T>,
) -> Result<()> {
    let (shape, Formula { scale, offset, function, .. }) = (given.shape, formula);
    CHECKS.input("x", shape, given.strides[0], x.len())?;
    let mut layout = Layout::check(CHECKS, shape, given.strides, (Some(d_x.len()), d_out.len()))?;
    if shape.is_empty() {
        return Ok(());
    }
    if [layout.x_stride, layout.out_stride] == [shape.columns; 2] {
        let all = shape.rows * shape.columns;
        layout = Layout { rows: 1, chunks: all, x_stride: all, out_stride: all };
    }
    if host::takes::<T>(stream, d_x.len()) {
        return stream.compute(CHECKS.0, (x, d_out, d_x), move |(x, d_out, d_x)| {
            let rows = host::rows_mut(d_x, layout.shape(), layout.x_stride);
            host::for_each(rows, layout.chunks, |_, row, d_x| {
                let pairs = layout.of_x(x, row).par_iter().zip(layout.of_out(d_out, row));
                pairs.zip(d_x).with_min_len(PIECE).for_each(|((x, dy), d_x)| {
                    let inner = scale.mul_add(x.widen(), offset);
                    *d_x = T::narrow(scale * chain(function, inner, dy.widen()));
                });
            });
            Ok(())
        });
    }
    let (width, layout) = layout.in_chunks::<T>(&[x.address(), d_out.address(), d_x.address()]);
    let kernel = jit::load(stream.device(), &unit((T::ELEMENT_TYPE, width)), "unary_backward")?;
    let (tiling, grid) = Tiling::new(layout.rows, layout.chunks, batch(width));
    let function = Function::number(function);
    let arguments = (x, d_out, d_x, Value(tiling), Value(layout), scale, offset, function);
    // SAFETY: the layout stays within its buffers, whose rows are whole aligned chunks.
    unsafe { stream.launch(&kernel, grid, arguments) }
}

/// function′(x)·dy.
fn chain(function: Option<Function>, x: f32, dy: f32) -> f32 {
    let sigmoid = |x: f32| (1.0 + (-x).exp()).recip();
    // It cancels in neither tail.
    let sigmoid_slope = |x: f32| sigmoid(x) * sigmoid(-x);
    match function {
        Some(Function::Relu) if x <= 0.0 => 0.0,
        None | Some(Function::Relu) => dy,
        Some(Function::Gelu) => {
            dy * (0.5 * libm::erfcf(x * -FRAC_1_SQRT_2) + x * 0.3989423 * (-0.5 * x * x).exp())
        }
        Some(Function::GeluTanh) => {
            let [inner, gain] =
                [x * (x * x * 0.07135482 + 1.5957692), x * x * 0.21406445 + 1.5957692];
            dy * (sigmoid(inner) + x * sigmoid_slope(inner) * gain)
        }
        Some(Function::Silu) => dy * (sigmoid(x) + x * sigmoid_slope(x)),
        Some(Function::Sigmoid) => dy * sigmoid_slope(x),
        Some(Function::Tanh) => dy * (4.0 * sigmoid_slope(2.0 * x)),
        Some(Function::Exp) => dy * x.exp(),
        Some(Function::Log) => dy / x,
        Some(Function::Sqrt) => dy / (2.0 * x.sqrt()),
        Some(Function::Reciprocal) => -dy / x / x,
        Some(Function::Abs) => dy * (f32::from(x > 0.0) - f32::from(x < 0.0)),
    }
}
