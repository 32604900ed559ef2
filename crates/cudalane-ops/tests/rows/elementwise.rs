//! `Convert`, `Unary` and `Binary`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use cudalane::Stream;
use cudalane_ops::{Activation, Binary, Convert, Float, Function, Unary, bf16, f16};
use testkit::{Context, Outcome, Rng};

use crate::matrix::{Expected, Layout, Matrix, ROUNDING};

const SPECIAL: [f32; 10] =
    [0.0, -0.0, 1.0, -2.5, 65520.0, 1e-7, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];

/// Below this, a result may be flushed to zero.
const TINY: f64 = 1e-35;

fn exactly(values: Vec<f64>) -> impl Iterator<Item = Expected> {
    values.into_iter().map(|value| (value, 0.0))
}

/// Every 16-bit number, and for f32 also the ties between them and their neighbours.
fn every_kind<T: Float>(stream: &Stream, offset: usize) -> testkit::anyhow::Result<Matrix<T>> {
    Matrix::new(stream, Layout { offset, ..Layout::dense(5, 1 << 16) }, |row, column| match row {
        0 => f16::from_bits(column as u16).to_f32(),
        _ => f32::from_bits((column as u32) << 16 | [0, 0x7fff, 0x8000, 0x1000][row - 1]),
    })
}

pub fn conversions<T: Float>(stream: &Stream) -> Outcome {
    fn to<T: Float, U: Float>(stream: &Stream, x: &Matrix<T>, layout: Layout) -> Outcome {
        let mut out = Matrix::<U>::blank(stream, layout)?;
        let convert = Convert::new(layout.rows, layout.columns);
        convert.row_strides(x.layout.stride, layout.stride).run(
            stream,
            x.view(),
            out.view_mut(),
        )?;
        out.check(stream, |row| exactly(x.row(row)))
    }
    let long =
        Matrix::<T>::random(stream, Layout::dense(1, (1 << 20) + 3), &mut Rng::with_seed(1))?;
    for x in [every_kind(stream, 0)?, every_kind(stream, 1)?, long] {
        to::<T, f32>(stream, &x, x.layout.wider())?;
        to::<T, bf16>(stream, &x, x.layout)?;
        to::<T, f16>(stream, &x, x.layout.wider())?;
    }
    Ok(())
}

/// The value, with the bound that docs/operations.md gives.
fn apply(function: Function, x: f64) -> Expected {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let value = match function {
        Function::Relu if x < 0.0 => 0.0,
        Function::Relu => x,
        Function::Gelu => x * (0.5 * libm::erfc(-x * FRAC_1_SQRT_2)),
        Function::GeluTanh => x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))),
        Function::Silu => x * sigmoid(x),
        Function::Sigmoid => sigmoid(x),
        Function::Tanh => x.tanh(),
        Function::Exp => x.exp(),
        Function::Log => x.ln(),
        Function::Sqrt => x.sqrt(),
        Function::Reciprocal => x.recip(),
        Function::Abs => x.abs(),
        _ => panic!("{function:?} has no reference"),
    };
    let decays = [Function::Gelu, Function::GeluTanh, Function::Silu, Function::Sigmoid];
    if decays.contains(&function) && x < 0.0 {
        (value, TINY + ROUNDING * value.abs() * (1.0 + value.abs().max(TINY).ln().abs() / 2.0))
    } else {
        (value, ROUNDING * value.abs())
    }
}

pub fn functions<T: Float>(stream: &Stream) -> Outcome {
    use Function::*;
    let x = every_kind::<T>(stream, 0)?;
    let (mut out, Layout { rows, columns, .. }) = (Matrix::blank(stream, x.layout)?, x.layout);
    let fused = [Activation::Relu, Activation::Gelu, Activation::Silu].map(Function::from);
    assert_eq!(fused, [Relu, Gelu, Silu]);
    for function in [Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh, Exp, Log, Sqrt, Reciprocal, Abs] {
        Unary::new(rows, columns).function(function).run(stream, x.view(), out.view_mut())?;
        out.check(stream, |row| x.row(row).into_iter().map(move |x| apply(function, x)))
            .with_context(|| format!("{function:?}"))?;
    }
    Ok(())
}

pub fn operators<T: Float>(stream: &Stream) -> Outcome {
    type Operator = (fn(usize, usize) -> Binary, fn(f64, f64) -> f64);
    let operators: [Operator; 6] = [
        (Binary::add, |a, b| a + b),
        (Binary::sub, |a, b| a - b),
        (Binary::mul, |a, b| a * b),
        (Binary::div, |a, b| a / b),
        (Binary::max, |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.max(b) }),
        (Binary::min, |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.min(b) }),
    ];
    let mut rng = Rng::with_seed(2);
    for side in [40, 41] {
        let layout = Layout::dense(side, side);
        let mut special = |index| SPECIAL.get(index).copied().unwrap_or_else(|| rng.f32() - 0.5);
        let a = Matrix::<T>::new(stream, layout, |row, _| special(row))?;
        let b = Matrix::new(stream, layout, |_, column| special(column))?;
        let mut out = Matrix::blank(stream, layout)?;
        for (binary, exact) in operators {
            binary(side, side).run(stream, a.view(), b.view(), out.view_mut())?;
            let row = |row| a.row(row).into_iter().zip(b.row(row)).map(|(a, b)| (exact(a, b), 0.0));
            out.check(stream, row).with_context(|| format!("{:?}", binary(side, side)))?;
        }
    }
    Ok(())
}

pub fn layouts<T: Float>(stream: &Stream) -> Outcome {
    let mut rng = Rng::with_seed(3);
    for layout in Layout::all().chain([Layout::dense(3, 350_001)]) {
        let Layout { rows, columns, stride, .. } = layout;
        let mut a = Matrix::<T>::random(stream, layout, &mut rng)?;
        let mut b = Matrix::random(stream, layout.wider(), &mut rng)?;
        let mut out = Matrix::blank(stream, layout)?;

        let gated = Binary::mul(rows, columns).function(Activation::Relu);
        let gated = gated.row_strides(stride, b.layout.stride, stride);
        gated.run(stream, a.view(), b.view(), out.view_mut())?;
        out.check(stream, |row| {
            a.row(row).into_iter().zip(b.row(row)).map(|(a, b)| (a.max(0.0) * b, 0.0))
        })?;

        let bias = Binary::sub(rows, columns).broadcast(true);
        let bias = bias.row_strides(b.layout.stride, stride, b.layout.stride);
        bias.run_in_place(stream, b.view_mut(), a.view())?;
        b.check(stream, |row| b.row(row).into_iter().zip(a.row(0)).map(|(b, a)| (b - a, 0.0)))?;

        let affine = Unary::new(rows, columns).scale(-1.5).offset(2.0).function(Function::Abs);
        affine.row_strides(stride, stride).run_in_place(stream, a.view_mut())?;
        a.check(stream, |row| a.row(row).into_iter().map(|a| ((2.0 - 1.5 * a).abs(), 0.0)))?;
    }
    Ok(())
}
