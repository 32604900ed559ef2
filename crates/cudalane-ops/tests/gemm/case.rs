//! Lays a product out in memory, runs it, and checks it against sums in f64.

use std::collections::BTreeMap;

use cudalane::{Buffer, Stream};
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{Activation, Epilogue, Float, Gemm, bf16, f16, probe};
use rayon::prelude::*;
use testkit::{Context, Rng, anyhow, ensure, gaussian, relative_error};

use crate::common::Target;

/// Fills all memory that must not be read or written, and C where β is 0.
pub const POISON: f32 = f32::from_bits(0x7fc0_dead);
/// The same in either 16-bit type.
const HALF_POISON: u16 = 0x7fed;
const UNIT: f64 = 1.0 / (1 << 24) as f64;
/// Of the norm.
const EPSILON: f32 = 0.125;
/// Past this many multiply-adds, only a spread of elements is compared with the reference.
const MOST_CHECKED: usize = 40_000_000;

/// No activation has a larger slope.
const STEEPEST: f64 = 1.13;

fn bias_at(column: usize) -> f32 {
    (column % 37) as f32 / 4.0 - 4.5
}

fn residual_at(index: usize) -> f32 {
    (index % 41) as f32 / 8.0 - 2.5
}

fn weight_at(k: usize) -> f32 {
    (k % 13) as f32 / 8.0 - 0.5
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    F32,
    Bf16,
    F16,
}

impl Type {
    pub fn round(self, x: f32) -> f32 {
        match self {
            Self::F32 => x,
            Self::Bf16 => bf16::from_f32(x).into(),
            Self::F16 => f16::from_f32(x).into(),
        }
    }

    /// The most that rounding an f32 to this type moves a value of this `magnitude`.
    pub fn rounding(self, magnitude: f64) -> f64 {
        match self {
            Self::F32 => 0.0,
            Self::Bf16 => magnitude / 256.0,
            Self::F16 => (magnitude / 2048.0).max(UNIT / 2.0),
        }
    }
}

fn narrow<T: Float>(x: f32) -> T {
    let is_poison = size_of::<T>() == 2 && x.to_bits() == POISON.to_bits();
    if is_poison { bytemuck::cast(HALF_POISON) } else { T::narrow(x) }
}

fn widen<T: Float>(x: T) -> f32 {
    if bytemuck::bytes_of(&x) == HALF_POISON.to_ne_bytes() { POISON } else { x.widen() }
}

/// The documented formulas.
pub fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu if x.is_nan() => x,
        Activation::Relu => x.max(0.0),
        Activation::Gelu => x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0,
        Activation::Silu => x / (1.0 + (-x).exp()),
        _ => unreachable!("{activation:?} has no formula here"),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Batching {
    #[default]
    Stacked,
    SideBySide,
    SharedA,
    SharedB,
}

/// Everything about a product but its values.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// `[m, n, k, batches]`.
    pub shape: [usize; 4],
    pub transposes: [bool; 2],
    /// The elements before A, B and C, and after each of their rows and matrices.
    pub offsets: [usize; 3],
    pub gaps: [usize; 3],
    pub batching: Batching,
    pub alpha: f32,
    pub beta: f32,
    pub bias: bool,
    pub residual: bool,
    pub activation: Option<Activation>,
    /// Whether B goes through `Gemm::prepare`.
    pub prepared: bool,
    pub element: Type,
    pub to_f32: bool,
    pub gated: bool,
    pub norm: bool,
}

/// The rows of op(A) and the columns of op(B), each dense as `[batch][row][k]`.
pub struct Inputs {
    pub a: Vec<f32>,
    pub b: Vec<f32>,
}

/// A product's values, dense as `[batch][row][column]`, and their relative L2 error where finite.
pub struct Product {
    pub values: Vec<f32>,
    pub error: f64,
}

/// The exact value of one element, and how far off it may be.
struct Expected {
    index: usize,
    value: f64,
    bound: f64,
}

/// Where one operand's matrices lie.
struct Placement {
    rows: usize,
    length: usize,
    batches: usize,
    transposed: bool,
    offset: usize,
    leading: usize,
    stride: usize,
}

impl Placement {
    /// The address of each element, in the order `[batch][row][k]`.
    fn addresses(&self) -> impl Iterator<Item = usize> {
        let (row_step, step) = if self.transposed { (1, self.leading) } else { (self.leading, 1) };
        (0..self.batches * self.rows).flat_map(move |row| {
            let start = row / self.rows * self.stride + row % self.rows * row_step;
            (0..self.length).map(move |length| self.offset + start + length * step)
        })
    }

    /// The buffer ends at the last element, so that memcheck sees any overrun.
    fn upload<T: Float>(&self, stream: &Stream, values: &[f32]) -> cudalane::Result<Buffer<T>> {
        let mut memory =
            vec![narrow(POISON); self.addresses().max().map_or(self.offset, |last| last + 1)];
        self.addresses().zip(values).for_each(|(address, &value)| memory[address] = narrow(value));
        stream.upload(&memory)
    }
}

impl Case {
    pub fn dense(shape: [usize; 4]) -> Self {
        Self {
            shape,
            transposes: [false; 2],
            offsets: [0; 3],
            gaps: [0; 3],
            batching: Batching::Stacked,
            alpha: 1.0,
            beta: 0.0,
            bias: false,
            residual: false,
            activation: None,
            prepared: false,
            element: Type::F32,
            to_f32: false,
            gated: false,
            norm: false,
        }
    }

    /// Every option drawn at random.
    pub fn scrambled(shape: [usize; 4], rng: &mut Rng) -> Self {
        use Batching::*;
        Self {
            shape,
            transposes: [rng.bool(), rng.bool()],
            offsets: [(); 3].map(|()| rng.usize(0..3)),
            gaps: [(); 3].map(|()| rng.usize(0..5)),
            batching: [Stacked, SideBySide, SharedA, SharedB][rng.usize(0..4)],
            alpha: [1.0, -0.75, 3.0][rng.usize(0..3)],
            beta: [0.0, 1.0, -1.5][rng.usize(0..3)],
            prepared: rng.u8(..3) == 0,
            ..Self::dense(shape)
        }
    }

    /// Like [`scrambled`](Self::scrambled), with an epilogue.
    pub fn fused(shape: [usize; 4], rng: &mut Rng) -> Self {
        use Activation::*;
        Self {
            bias: rng.u8(..4) > 0,
            residual: rng.bool(),
            activation: [None, Some(Relu), Some(Gelu), Some(Silu)][rng.usize(..4)],
            ..Self::scrambled(shape, rng)
        }
    }

    pub fn gaussian(&self, rng: &mut Rng) -> Inputs {
        let [m, _, k, batches] = self.shape;
        let [a, b] = [m, self.b_rows()].map(|rows| {
            gaussian(rng, batches * rows * k).into_iter().map(|x| self.element.round(x)).collect()
        });
        Inputs { a, b }
    }

    fn b_rows(&self) -> usize {
        self.shape[1] << u8::from(self.gated)
    }

    pub fn output_type(&self) -> Type {
        if self.to_f32 { Type::F32 } else { self.element }
    }

    fn placements(&self) -> [Placement; 3] {
        let [m, n, k, batches] = self.shape;
        let [transpose_a, transpose_b] = self.transposes;
        let operands = [
            (0, m, k, transpose_a, self.batching == Batching::SharedA),
            (1, self.b_rows(), k, !transpose_b, self.batching == Batching::SharedB),
            (2, m, n, false, false),
        ];
        operands.map(|(which, rows, length, transposed, shared)| {
            let (stored, columns) = if transposed { (length, rows) } else { (rows, length) };
            let (offset, gap) = (self.offsets[which], self.gaps[which]);
            let width = columns + gap;
            let (batches, leading, stride) = match self.batching {
                _ if shared => (batches.min(1), width, 0),
                Batching::SideBySide => (batches, batches.max(1) * width, width),
                _ => (batches, width, stored * width + gap),
            };
            Placement { rows, length, batches, transposed, offset, leading, stride }
        })
    }

    /// Runs the product, and fails unless each element keeps to the documented bound and nothing
    /// outside C changes. Then does the same with each tensor-core kernel that could have served,
    /// and returns the planner's own product with the largest error of them all.
    pub fn check(&self, target: &Target, inputs: &Inputs) -> anyhow::Result<Product> {
        let checked = match self.element {
            Type::F32 => self.check_kernels::<f32>(target, inputs),
            Type::Bf16 => self.check_kernels::<bf16>(target, inputs),
            Type::F16 => self.check_kernels::<f16>(target, inputs),
        };
        checked.with_context(|| format!("{self:?}"))
    }

    fn check_kernels<T: Float>(&self, target: &Target, inputs: &Inputs) -> anyhow::Result<Product> {
        let [m, n, _, batches] = self.shape;
        let old = match self.beta {
            0.0 => vec![POISON; batches * m * n],
            _ => (0..batches * m * n).map(|index| (index % 23) as f32 / 8.0 - 1.25).collect(),
        };
        let [in_a, in_b, _] = self.placements();
        let operands =
            [in_a.upload(&target.stream, &inputs.a)?, in_b.upload(&target.stream, &inputs.b)?];
        let reference = self.reference(inputs, &old);
        let run = || {
            let values = self.run::<T>(target, &operands, &old)?;
            anyhow::Ok(Product { error: self.compare(&reference, &values)?, values })
        };

        let (chosen, weighed) = probe::weighed(run);
        let (mut product, mut kernels) = (chosen?, BTreeMap::<_, Vec<_>>::new());
        for name in weighed.iter().map(|plan| &plan.name) {
            if name.contains("hopper") || name.contains("ampere") {
                let kind =
                    (name.split(' ').next(), name.contains("paired"), name.contains("clustered"));
                kernels.entry(kind).or_default().push(name);
            }
        }
        // One of each kernel's plans is drawn, by the case's own numbers.
        let draw: usize = self.shape.iter().chain(&self.gaps).chain(&self.offsets).sum();
        for name in kernels.into_values().map(|names| names[draw % names.len()]) {
            product.error =
                product.error.max(probe::forcing(name, run).context(name.clone())?.error);
        }
        Ok(product)
    }

    fn run<T: Float>(
        &self,
        target: &Target,
        [a, b]: &[Buffer<T>; 2],
        old: &[f32],
    ) -> anyhow::Result<Vec<f32>> {
        let stream = &target.stream;
        let [m, n, k, batches] = self.shape;
        let [in_a, in_b, in_c] = self.placements();
        let bias =
            stream.upload(&(0..self.b_rows()).map(bias_at).map(T::narrow).collect::<Vec<_>>())?;
        let weight = stream.upload(&(0..k).map(weight_at).map(T::narrow).collect::<Vec<_>>())?;
        let residual = (0..old.len()).map(residual_at);
        let residual = self.residual.then(|| in_c.upload(stream, &residual.collect::<Vec<_>>()));
        let (residual, mut epilogue) = (residual.transpose()?, Epilogue::new());
        if self.bias {
            epilogue = epilogue.bias(&bias);
        }
        if let Some(residual) = &residual {
            epilogue = epilogue.residual(residual.slice(in_c.offset..)?);
        }
        if let Some(activation) = self.activation {
            epilogue = epilogue.activation(activation);
        }
        if self.norm {
            epilogue = epilogue.rms_norm(&weight, EPSILON);
        }
        let gemm = Gemm::new(m, n, k)
            .gated(self.gated)
            .alpha(self.alpha)
            .beta(self.beta)
            .transpose_a(self.transposes[0])
            .transpose_b(self.transposes[1])
            .leading_dimensions(in_a.leading, in_b.leading, in_c.leading)
            .batches(batches)
            .batch_strides(in_a.stride, in_b.stride, in_c.stride)
            .kernels(target.kernels);
        let (a, b) = (a.slice(in_a.offset..)?, b.slice(in_b.offset..)?);
        let layer = self.prepared.then(|| gemm.prepare(stream, b)).transpose()?;
        let mut memory: Vec<f32> = if self.to_f32 {
            let mut c = in_c.upload(stream, old)?;
            let to = c.slice_mut(in_c.offset..)?;
            match layer {
                Some(layer) => layer.run_to_f32_with(stream, m, a, epilogue, to)?,
                None => gemm.run_to_f32_with(stream, a, b, epilogue, to)?,
            }
            stream.download(&c)?
        } else {
            let mut c = in_c.upload(stream, old)?;
            let to = c.slice_mut(in_c.offset..)?;
            match layer {
                Some(layer) => layer.run_with(stream, m, a, epilogue, to)?,
                None => gemm.run_with(stream, a, b, epilogue, to)?,
            }
            stream.download(&c)?.into_iter().map(widen).collect()
        };

        let is_poison = |value: &f32| value.to_bits() == POISON.to_bits();
        let values: Vec<f32> = in_c
            .addresses()
            .map(|address| std::mem::replace(&mut memory[address], POISON))
            .collect();
        ensure!(memory.iter().all(is_poison), "memory outside C changed");
        ensure!(!values.iter().any(is_poison), "an element of C was not written");
        Ok(values)
    }

    fn reference(&self, inputs: &Inputs, old: &[f32]) -> Vec<Expected> {
        let [m, n, k, _] = self.shape;
        let range = |batch: usize, shared: Batching, rows: usize, row: usize| {
            let start = (if self.batching == shared { 0 } else { batch * rows } + row) * k;
            start..start + k
        };
        let slack = (k + 16) as f64 * UNIT * if self.element == Type::F32 { 1.0 } else { 2.0 };
        // α·op(A)·op(B) + bias, and its bound.
        let affine = |batch: usize, row: usize, column: usize| {
            let a = &inputs.a[range(batch, Batching::SharedA, m, row)];
            let b = &inputs.b[range(batch, Batching::SharedB, self.b_rows(), column)];
            let squares = || a.iter().map(|&a| f64::from(a).powi(2)).sum::<f64>();
            let root = self.norm.then(|| (squares() / k as f64 + f64::from(EPSILON)).sqrt());
            let (mut sum, mut bound) = (0.0, 0.0);
            for (at, (&a, &b)) in a.iter().zip(b).enumerate() {
                let (mut a, b) = (f64::from(a), f64::from(b));
                if let Some(root) = root {
                    a *= f64::from(weight_at(at)) / root;
                    bound += (self.element.rounding(a.abs()) + slack * a.abs()) * b.abs();
                }
                sum += a * b;
                bound += slack * (a * b).abs();
            }
            let (alpha, bias) =
                (f64::from(self.alpha), if self.bias { bias_at(column).into() } else { 0.0f64 });
            (alpha * sum + bias, alpha.abs() * bound + slack * bias.abs())
        };
        let activated = |(value, bound)| match self.activation {
            None => (value, bound),
            Some(activation) => (activate(activation, value), STEEPEST * bound),
        };
        let element = |index: usize| {
            let (batch, row, column) = (index / (m * n), index / n % m, index % n);
            let kept = if self.beta == 0.0 { 0.0 } else { f64::from(self.beta * old[index]) };
            let residual: f64 = if self.residual { residual_at(index).into() } else { 0.0 };
            let added = |(value, bound): (f64, f64)| {
                (value + kept + residual, bound + slack * (kept.abs() + residual.abs()))
            };
            let (value, bound) = if self.gated {
                let (gate, of_gate) = activated(affine(batch, row, column));
                let (value, of_value) = affine(batch, row, n + column);
                added((gate * value, of_gate * (value.abs() + of_value) + gate.abs() * of_value))
            } else {
                activated(added(affine(batch, row, column)))
            };
            Expected {
                index,
                value,
                bound: bound + self.output_type().rounding(value.abs() + bound),
            }
        };

        // One element is drawn from each run of `step`.
        let step = (old.len() * k).div_ceil(MOST_CHECKED).max(1);
        let mut rng = Rng::with_seed(0);
        let runs = (0..old.len()).step_by(step);
        let drawn: Vec<_> = runs.map(|at| (at + rng.usize(0..step)).min(old.len() - 1)).collect();
        drawn.into_par_iter().map(element).collect()
    }

    fn compare(&self, reference: &[Expected], values: &[f32]) -> anyhow::Result<f64> {
        let [m, n, ..] = self.shape;
        for &Expected { index, value: expected, bound } in reference {
            let actual = f64::from(values[index]);
            let right = match expected.is_finite() {
                true => (actual - expected).abs() <= bound,
                false => actual == expected || (actual.is_nan() && expected.is_nan()),
            };
            ensure!(
                right,
                "C[{}][{}][{}] is {actual:e}, not {expected:e} ± {bound:e}",
                index / (m * n),
                index / n % m,
                index % n
            );
        }
        let finite = reference.iter().filter(|one| one.value.is_finite());
        let (actual, expected): (Vec<_>, Vec<_>) =
            finite.map(|one| (values[one.index], one.value)).unzip();
        Ok(relative_error(&actual, &expected))
    }
}
