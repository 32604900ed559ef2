//! Each operation on 1 GiB. Its peer is a device copy that moves as many bytes in all.

use anyhow::Result;
use cudalane::{Buffer, Stream};
use cudalane_ops::{Binary, Convert, Float, Function, Norm, NormTerms, Reduce, Softmax, Unary};

use crate::bench::samples::{Stretches, Values};
use crate::bench::{Bench, Measurement};

/// From a head to a vocabulary. Rows of 1,001 and of 50,257 are not aligned.
const LENGTHS: [usize; 10] = [64, 576, 1001, 2048, 4096, 16384, 32000, 49152, 50257, 128256];

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Rms,
    Layer,
    Softmax,
    Sum,
    Max,
    Silu,
    Gelu,
    Add,
    Bias,
    SwiGlu,
}

impl Work {
    /// Each with its name and its lengths of rows.
    const ALL: [(Self, &str, &[usize]); 10] = [
        (Self::Rms, "RMSNorm", &LENGTHS),
        (Self::Layer, "LayerNorm", &LENGTHS),
        (Self::Softmax, "softmax", &LENGTHS),
        (Self::Sum, "sum", &[64, 4096, 50257, 128256]),
        (Self::Max, "max", &[64, 4096, 128256]),
        (Self::Silu, "SiLU", &[4096]),
        (Self::Gelu, "GELU", &[4096]),
        (Self::Add, "add", &[4096]),
        (Self::Bias, "bias", &[64, 576, 4096, 50257]),
        (Self::SwiGlu, "SwiGLU", &[4096]),
    ];

    /// How many matrices it reads and writes.
    fn passes(self) -> f64 {
        match self {
            Self::Sum | Self::Max => 1.0,
            Self::Add | Self::SwiGlu => 3.0,
            _ => 2.0,
        }
    }

    /// The first row of `y` serves as the weights and as the bias.
    fn run<T: Float>(
        self,
        stream: &Stream,
        [rows, columns]: [usize; 2],
        [x, y, out]: &mut [Buffer<T>; 3],
    ) -> cudalane::Result<()> {
        let (x, y, row) = (x.view(), y.view(), y.slice(..columns)?);
        let (unary, affine) = (Unary::new(rows, columns), NormTerms::new().weight(row).bias(row));
        let gated = Binary::mul(rows, columns).function(Function::Silu);
        match self {
            Self::Rms => Norm::rms(rows, columns).run(stream, x, row, out),
            Self::Layer => Norm::layer(rows, columns).run_with(stream, x, affine, out),
            Self::Softmax => Softmax::new(rows, columns).run(stream, x, out),
            Self::Sum => Reduce::sum(rows, columns).run(stream, x, out),
            Self::Max => Reduce::max(rows, columns).run(stream, x, out),
            Self::Silu => unary.function(Function::Silu).run(stream, x, out),
            Self::Gelu => unary.function(Function::Gelu).run(stream, x, out),
            Self::Add => Binary::add(rows, columns).run(stream, x, y, out),
            Self::Bias => Binary::add(rows, columns).broadcast(true).run(stream, x, row, out),
            Self::SwiGlu => gated.run(stream, x, y, out),
        }
    }

    /// The result for a row of `x`, given the same row of `y` and its `first`.
    fn exact(self, x: &[f64], y: &[f64], first: &[f64]) -> Vec<f64> {
        let sum = |term: &dyn Fn(f64) -> f64| x.iter().map(|&x| term(x)).sum::<f64>();
        let mean = if self == Self::Layer { sum(&|x| x) / x.len() as f64 } else { 0.0 };
        let deviation = (sum(&|x| (x - mean).powi(2)) / x.len() as f64 + 1e-5).sqrt();
        let (mass, silu) = (sum(&f64::exp), |x: f64| x / (1.0 + (-x).exp()));
        let each = |value: &dyn Fn(usize) -> f64| (0..x.len()).map(value).collect();
        match self {
            Self::Rms => each(&|i| x[i] / deviation * first[i]),
            Self::Layer => each(&|i| ((x[i] - mean) / deviation + 1.0) * first[i]),
            Self::Softmax => each(&|i| x[i].exp() / mass),
            Self::Sum => vec![sum(&|x| x)],
            Self::Max => vec![x.iter().copied().fold(f64::MIN, f64::max)],
            Self::Silu => each(&|i| silu(x[i])),
            Self::Gelu => each(&|i| x[i] * 0.5 * libm::erfc(-x[i] / 2f64.sqrt())),
            Self::Add => each(&|i| x[i] + y[i]),
            Self::Bias => each(&|i| x[i] + first[i]),
            Self::SwiGlu => each(&|i| silu(x[i]) * y[i]),
        }
    }
}

pub fn run<T: Float>(bench: &mut Bench) -> Result<()> {
    let len = if bench.is_gpu() { 1 << 30 } else { 1 << 23 } / size_of::<T>();
    let (stream, element) = (bench.stream.clone(), T::ELEMENT_TYPE.name());
    let limit = if size_of::<T>() == 2 { 4e-3 } else { 2e-6 };
    let cases = Work::ALL.into_iter().flat_map(|(work, name, lengths)| {
        lengths
            .iter()
            .map(move |&columns| (format!("{name} {element}, rows of {columns}"), work, columns))
    });
    let cases: Vec<_> = cases.filter(|(case, ..)| bench.begin(case)).collect();
    let conversion = format!("convert {element} to f32");
    let converts = size_of::<T>() == 2 && bench.begin(&conversion);
    if cases.is_empty() && !converts {
        return Ok(());
    }

    let (x, y) = (Values::<T>::new(&stream, 1)?, Values::<T>::new(&stream, 2)?);
    let mut arrays = [x.repeated(&stream, len)?, y.repeated(&stream, len)?, stream.zeros(len)?];
    let [from, _, to] = &mut arrays;
    let copy = bench.time(|stream| stream.copy(&*from, &mut *to))?;
    let peer =
        |elements: f64| [Measurement::new("device copy", copy * elements / (2 * len) as f64, None)];
    for (case, work, columns) in cases {
        bench.begin(&case);
        let rows = len / columns;
        let ms = bench.time(|stream| work.run(stream, [rows, columns], &mut arrays))?;
        let stretch = |row: usize| {
            let of = |values: &Values<T>, row| -> Vec<_> {
                (row * columns..).take(columns).map(|index| values.at(index)).collect()
            };
            let exact = work.exact(&of(&x, row), &of(&y, row), &of(&y, 0));
            (row * exact.len(), exact)
        };
        let error =
            Stretches([0, rows / 2, rows - 1].map(stretch).into()).error(&stream, &arrays[2])?;
        bench.check(&case, error, limit)?;
        bench.record(&case, ms, Some(error), &peer(work.passes() * (rows * columns) as f64))?;
    }
    if converts {
        let mut wide = stream.zeros::<f32>(len)?;
        let ms = bench.time(|stream| Convert::new(1, len).run(stream, &arrays[0], &mut wide))?;
        let end = (len - 1000, (len - 1000..len).map(|index| x.at(index)).collect());
        bench.check(&conversion, Stretches(vec![end]).error(&stream, &wide)?, 0.0)?;
        bench.record(&conversion, ms, None, &peer(3.0 * len as f64))?;
    }
    Ok(())
}
