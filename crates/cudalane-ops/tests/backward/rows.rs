//! The backward passes of `Norm`, `Softmax` and `Unary`.

use cudalane::{ErrorKind, Result, Stream};
use cudalane_ops::{Float, Function, Kernels, Norm, NormGradients, NormTerms, Softmax, Unary};
use testkit::{Outcome, Rng, assert_error, gaussian};

use crate::case::{self, Arrays, Buffers, Case};
use crate::common::Target;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Norm { is_centred: bool },
    Softmax { is_log: bool },
    Unary(Option<Function>),
}

#[derive(Clone, Copy, Debug)]
pub struct Rows {
    kind: Kind,
    rows: usize,
    columns: usize,
    /// Of x, and of the output.
    strides: [usize; 2],
}

const SCALE: f32 = 0.5;
const EPSILON: f32 = 1e-3;
const OF_ROWS: [Kind; 4] = [
    Kind::Norm { is_centred: false },
    Kind::Norm { is_centred: true },
    Kind::Softmax { is_log: false },
    Kind::Softmax { is_log: true },
];

fn kinds() -> impl Iterator<Item = Kind> {
    use Function::*;
    let functions = [Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh, Exp, Log, Sqrt, Reciprocal, Abs];
    functions.into_iter().map(Some).chain([None]).map(Kind::Unary).chain(OF_ROWS)
}

fn apply(function: Option<Function>, x: f64) -> f64 {
    match function {
        None => x,
        Some(Function::Relu) => x.max(0.0),
        Some(Function::Gelu) => x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0,
        Some(Function::GeluTanh) => {
            x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
                / 2.0
        }
        Some(Function::Silu) => x / (1.0 + (-x).exp()),
        Some(Function::Sigmoid) => 1.0 / (1.0 + (-x).exp()),
        Some(Function::Tanh) => x.tanh(),
        Some(Function::Exp) => x.exp(),
        Some(Function::Log) => x.ln(),
        Some(Function::Sqrt) => x.sqrt(),
        Some(Function::Reciprocal) => x.recip(),
        Some(Function::Abs) => x.abs(),
        Some(other) => panic!("{other:?} has no reference"),
    }
}

impl Case for Rows {
    const TOLERANCE: f64 = 3e-7;
    type Tables = ();

    fn lengths(&self) -> Vec<usize> {
        let [x, out] = self.strides.map(|stride| self.rows * stride);
        match self.kind {
            Kind::Norm { .. } => vec![x, self.columns, self.columns, out],
            _ => vec![x, out],
        }
    }

    /// A function's argument stays clear of zero, and within its domain.
    fn arrays(&self) -> Arrays {
        let mut rng = Rng::with_seed(self.columns as u64);
        let mut arrays =
            Vec::from_iter(self.lengths().into_iter().map(|len| gaussian(&mut rng, len)));
        arrays[0].iter_mut().for_each(|x| {
            *x = match self.kind {
                Kind::Unary(Some(Function::Log | Function::Sqrt | Function::Reciprocal)) => {
                    x.abs() + 1.0
                }
                Kind::Unary(_) => 2.0 * *x + 0.125f32.copysign(*x),
                _ => *x + 0.5,
            }
        });
        arrays
    }

    fn reference(&self, arrays: &Arrays) -> Vec<Vec<f64>> {
        let (Self { rows, columns, strides, .. }, scale) = (*self, f64::from(SCALE));
        let row_of = |array: &[f32], start| {
            Vec::from_iter(array[start..][..columns].iter().map(|&x| f64::from(x)))
        };
        let sum = |term: &dyn Fn(usize) -> f64| (0..columns).map(term).sum::<f64>();
        let mut sums =
            Vec::from_iter(arrays[..arrays.len() - 1].iter().map(|array| vec![0.0; array.len()]));
        sums[0].fill(f64::NAN);
        for row in 0..rows {
            let (x, dy) = (
                row_of(&arrays[0], row * strides[0]),
                row_of(&arrays[arrays.len() - 1], row * strides[1]),
            );
            let d_x: Vec<f64> = match self.kind {
                Kind::Unary(function) => {
                    let slope = |x: f64| {
                        (apply(function, (x + 1e-5) * scale) - apply(function, (x - 1e-5) * scale))
                            / 2e-5
                    };
                    (0..columns).map(|i| slope(x[i]) * dy[i]).collect()
                }
                Kind::Softmax { is_log } => {
                    let total = sum(&|i| (scale * x[i]).exp());
                    let share = |i: usize| (scale * x[i]).exp() / total;
                    let of_log = |i: usize| if is_log { dy[i] } else { dy[i] * share(i) };
                    let all = sum(&of_log);
                    (0..columns).map(|i| scale * (of_log(i) - share(i) * all)).collect()
                }
                Kind::Norm { is_centred } => {
                    let centre = |term: &dyn Fn(usize) -> f64| {
                        sum(term) / columns as f64 * f64::from(is_centred)
                    };
                    let mean = centre(&|i| x[i]);
                    let deviation = (sum(&|i| (x[i] - mean).powi(2)) / columns as f64
                        + f64::from(EPSILON))
                    .sqrt();
                    let (normal, slope) = (
                        |i: usize| (x[i] - mean) / deviation,
                        |i: usize| dy[i] * f64::from(arrays[1][i]),
                    );
                    for (i, dy) in dy.iter().enumerate() {
                        sums[1][i] += dy * normal(i);
                        sums[2][i] += dy;
                    }
                    let (shift, tilt) =
                        (centre(&slope), sum(&|i| slope(i) * normal(i)) / columns as f64);
                    (0..columns)
                        .map(|i| (slope(i) - shift - normal(i) * tilt) / deviation)
                        .collect()
                }
            };
            sums[0][row * strides[0]..][..columns].copy_from_slice(&d_x);
        }
        sums
    }

    fn tables<T: Float>(&self, _: &Stream) -> Result<()> {
        Ok(())
    }

    fn run<T: Float>(
        &self,
        (stream, _): (&Stream, Kernels),
        _: &(),
        buffers: &mut Buffers<T>,
    ) -> Result<()> {
        let (Self { rows, columns, strides: [of_x, of_out], .. }, out) = (*self, &mut buffers.out);
        match (self.kind, &buffers.arrays[..], &mut buffers.gradients[..]) {
            (Kind::Norm { is_centred }, [x, weight, bias, d_out], [d_x, d_weight, d_bias]) => {
                let norm =
                    if is_centred { Norm::layer(rows, columns) } else { Norm::rms(rows, columns) };
                let norm = norm.epsilon(EPSILON).row_strides(of_x, of_out);
                let terms = || NormTerms::new().weight(weight).bias(bias);
                norm.run_with(stream, x, terms(), out)?;
                let gradients = NormGradients::new(d_out).weight(d_weight);
                norm.backward(stream, x, terms(), gradients.x(d_x))?;
                norm.backward(stream, x, NormTerms::new(), NormGradients::new(d_out).bias(d_bias))
            }
            (Kind::Softmax { is_log }, [x, d_out], [d_x]) => {
                let softmax =
                    Softmax::new(rows, columns).scale(SCALE).log(is_log).row_strides(of_x, of_out);
                softmax.run(stream, x, &mut *out)?;
                softmax.backward(stream, &*out, d_out, d_x)
            }
            (Kind::Unary(function), [x, d_out], [d_x]) => {
                let unary = Unary::new(rows, columns).scale(SCALE).row_strides(of_x, of_out);
                let unary = function.into_iter().fold(unary, Unary::function);
                unary.run(stream, x, out)?;
                unary.backward(stream, x, d_out, d_x)
            }
            _ => unreachable!(),
        }
    }
}

pub fn plans() -> impl Iterator<Item = Rows> {
    let shapes = [
        (0, 8, [8, 8]),
        (3, 0, [0, 0]),
        (70, 24, [24, 24]),
        (37, 45, [46, 49]),
        (5, 1200, [1208, 1200]),
    ];
    kinds().flat_map(move |kind| {
        shapes.map(|(rows, columns, strides)| Rows { kind, rows, columns, strides })
    })
}

pub fn every_plan(target: &Target) -> Outcome {
    plans().try_for_each(|rows| case::check(&rows, target))
}

pub fn long_and_many(target: &Target) -> Outcome {
    for (kind, (rows, columns)) in
        OF_ROWS.into_iter().flat_map(|kind| [(kind, (2, 70_001)), (kind, (9000, 32))])
    {
        let case = Rows { kind, rows, columns, strides: [columns; 2] };
        case::check_f32(&case, target, &case.arrays())?;
    }
    Ok(())
}

pub fn finite_differences(target: &Target) -> Outcome {
    kinds().try_for_each(|kind| {
        case::finite_differences(&Rows { kind, rows: 9, columns: 21, strides: [22, 24] }, target)
    })
}

pub fn refusals(Target { stream, .. }: &Target) -> Outcome {
    let (x, mut d_x, mut few) = (stream.zeros::<f32>(6)?, stream.zeros(6)?, stream.zeros(2)?);
    let (norm, none) = (Norm::rms(2, 3), NormTerms::new);
    for (result, words) in [
        (Unary::new(2, 3).backward(stream, &x, &few, &mut d_x), "the gradient of the output has 2"),
        (Unary::new(2, 3).backward(stream, &few, &x, &mut d_x), "x has 2"),
        (Unary::new(2, 3).row_strides(0, 3).backward(stream, &x, &x, &mut d_x), "overlap"),
        (Softmax::new(2, 3).backward(stream, &x, &x, &mut few), "the gradient of x has 2"),
        (Softmax::new(2, 3).backward(stream, &few, &x, &mut d_x), "the output has 2"),
        (Softmax::new(2, 3).scale(0.0).backward(stream, &x, &x, &mut d_x), "the scale"),
        (norm.backward(stream, &few, none(), NormGradients::new(&x)), "x has 2"),
        (
            norm.backward(stream, &x, none(), NormGradients::new(&x).bias(&mut few)),
            "of the bias has 2",
        ),
        (
            norm.backward(stream, &x, none().residual(&mut d_x), NormGradients::new(&x)),
            "no residual",
        ),
    ] {
        assert_error(result, ErrorKind::InvalidInput, &[words]);
    }
    Ok(())
}
