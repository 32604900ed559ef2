//! Lays a product out in memory, runs it, and checks it against sums in f64.

use cudalane::{Buffer, Stream};
use cudalane_ops::Gemm;
use rayon::prelude::*;
use testkit::{Context, Rng, anyhow, ensure, gaussian, relative_error};

use crate::common::Target;

/// Fills all memory that must not be read or written, and C where β is 0.
pub const POISON: f32 = f32::from_bits(0x7fc0_dead);
/// Past this many multiply-adds, only a spread of elements is compared with the reference.
const MOST_CHECKED: usize = 40_000_000;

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
}

/// The rows of op(A) and the columns of op(B), each dense as `[batch][line][depth]`.
pub struct Inputs {
    pub a: Vec<f32>,
    pub b: Vec<f32>,
}

/// A product's values, dense as `[batch][row][column]`, and their relative L2 error where finite.
pub struct Product {
    pub values: Vec<f32>,
    pub error: f64,
}

/// Where one operand's matrices lie.
struct Placement {
    lines: usize,
    depth: usize,
    batches: usize,
    transposed: bool,
    offset: usize,
    leading: usize,
    stride: usize,
}

impl Placement {
    /// The address of each element, in the order `[batch][line][depth]`.
    fn addresses(&self) -> impl Iterator<Item = usize> {
        let (line_step, step) = if self.transposed { (1, self.leading) } else { (self.leading, 1) };
        (0..self.batches * self.lines).flat_map(move |line| {
            let start = line / self.lines * self.stride + line % self.lines * line_step;
            (0..self.depth).map(move |depth| self.offset + start + depth * step)
        })
    }

    /// The buffer ends at the last element, so that memcheck sees any overrun.
    fn upload(&self, stream: &Stream, values: &[f32]) -> cudalane::Result<Buffer<f32>> {
        let mut memory = vec![POISON; self.addresses().max().map_or(self.offset, |last| last + 1)];
        self.addresses().zip(values).for_each(|(address, &value)| memory[address] = value);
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
        }
    }

    pub fn gaussian(&self, rng: &mut Rng) -> Inputs {
        let [m, n, k, batches] = self.shape;
        Inputs { a: gaussian(rng, batches * m * k), b: gaussian(rng, batches * n * k) }
    }

    fn placements(&self) -> [Placement; 3] {
        let [m, n, k, batches] = self.shape;
        let [transpose_a, transpose_b] = self.transposes;
        let operands = [
            (0, m, k, transpose_a, self.batching == Batching::SharedA),
            (1, n, k, !transpose_b, self.batching == Batching::SharedB),
            (2, m, n, false, false),
        ];
        operands.map(|(which, lines, depth, transposed, shared)| {
            let (rows, columns) = if transposed { (depth, lines) } else { (lines, depth) };
            let (offset, gap) = (self.offsets[which], self.gaps[which]);
            let width = columns + gap;
            let (batches, leading, stride) = match self.batching {
                _ if shared => (batches.min(1), width, 0),
                Batching::SideBySide => (batches, batches.max(1) * width, width),
                _ => (batches, width, rows * width + gap),
            };
            Placement { lines, depth, batches, transposed, offset, leading, stride }
        })
    }

    /// Runs the product, and fails unless each element keeps to the documented bound and nothing
    /// outside C changes.
    pub fn check(&self, target: &Target, inputs: &Inputs) -> anyhow::Result<Product> {
        let [m, n, _, batches] = self.shape;
        let old = match self.beta {
            0.0 => vec![POISON; batches * m * n],
            _ => (0..batches * m * n).map(|index| (index % 23) as f32 / 8.0 - 1.25).collect(),
        };
        let checked = self.run(target, inputs, &old).and_then(|values| {
            let error = self.compare(inputs, &old, &values)?;
            Ok(Product { values, error })
        });
        checked.with_context(|| format!("{self:?}"))
    }

    fn run(&self, target: &Target, inputs: &Inputs, old: &[f32]) -> anyhow::Result<Vec<f32>> {
        let stream = &target.stream;
        let [m, n, k, batches] = self.shape;
        let [in_a, in_b, in_c] = self.placements();
        let (a, b) = (in_a.upload(stream, &inputs.a)?, in_b.upload(stream, &inputs.b)?);
        let mut c = in_c.upload(stream, old)?;
        Gemm::new(m, n, k)
            .alpha(self.alpha)
            .beta(self.beta)
            .transpose_a(self.transposes[0])
            .transpose_b(self.transposes[1])
            .leading_dimensions(in_a.leading, in_b.leading, in_c.leading)
            .batches(batches)
            .batch_strides(in_a.stride, in_b.stride, in_c.stride)
            .kernels(target.kernels)
            .run(
                stream,
                a.slice(in_a.offset..)?,
                b.slice(in_b.offset..)?,
                c.slice_mut(in_c.offset..)?,
            )?;

        let is_poison = |value: &f32| value.to_bits() == POISON.to_bits();
        let mut memory = stream.download(&c)?;
        let values: Vec<f32> = in_c
            .addresses()
            .map(|address| std::mem::replace(&mut memory[address], POISON))
            .collect();
        ensure!(memory.iter().all(is_poison), "memory outside C changed");
        ensure!(!values.iter().any(is_poison), "an element of C was not written");
        Ok(values)
    }

    fn compare(&self, inputs: &Inputs, old: &[f32], values: &[f32]) -> anyhow::Result<f64> {
        const UNIT: f64 = 1.0 / (1 << 24) as f64;
        let [m, n, k, _] = self.shape;
        let line = |batch: usize, shared: Batching, lines: usize, line: usize| {
            let start = (if self.batching == shared { 0 } else { batch * lines } + line) * k;
            start..start + k
        };
        let compare_element = |index: usize| {
            let (batch, row, column) = (index / (m * n), index / n % m, index % n);
            let a = &inputs.a[line(batch, Batching::SharedA, m, row)];
            let b = &inputs.b[line(batch, Batching::SharedB, n, column)];
            let (mut sum, mut magnitude) = (0.0, 0.0);
            for (&a, &b) in a.iter().zip(b) {
                let product = f64::from(a) * f64::from(b);
                sum += product;
                magnitude += product.abs();
            }
            let kept = if self.beta == 0.0 { 0.0 } else { f64::from(self.beta * old[index]) };
            let expected = f64::from(self.alpha) * sum + kept;
            let bound =
                (k + 16) as f64 * UNIT * (f64::from(self.alpha.abs()) * magnitude + kept.abs());
            let actual = f64::from(values[index]);
            let right = match expected.is_finite() {
                true => (actual - expected).abs() <= bound,
                false => actual == expected || (actual.is_nan() && expected.is_nan()),
            };
            ensure!(
                right,
                "C[{batch}][{row}][{column}] is {actual:e}, not {expected:e} ± {bound:e}"
            );
            Ok((values[index], expected))
        };

        // One element is drawn from each run of `step`.
        let step = (values.len() * k).div_ceil(MOST_CHECKED).max(1);
        let mut rng = Rng::with_seed(0);
        let runs = (0..values.len()).step_by(step);
        let drawn: Vec<_> =
            runs.map(|at| (at + rng.usize(0..step)).min(values.len() - 1)).collect();
        let pairs: Vec<_> =
            drawn.into_par_iter().map(compare_element).collect::<anyhow::Result<_>>()?;
        let (actual, expected): (Vec<_>, Vec<_>) =
            pairs.into_iter().filter(|(_, expected)| expected.is_finite()).unzip();
        Ok(relative_error(&actual, &expected))
    }
}
