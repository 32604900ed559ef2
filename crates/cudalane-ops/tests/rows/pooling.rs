//! `Pooling`.

use cudalane::Stream;
use cudalane_ops::{Float, Pooling};
use testkit::{Context, Outcome, Rng, ensure};

use crate::matrix::{Expected, Layout, Matrix, ROUNDING};
use crate::reduce::max;

#[derive(Clone, Copy, Debug)]
struct Case {
    shape: [usize; 4],
    window: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 4],
    averages: bool,
    counts_padding: bool,
    channels_last: bool,
}

impl Case {
    /// The distances between batch entries, channels, rows and columns.
    fn strides(&self, [_, c, h, w]: [usize; 4]) -> [usize; 4] {
        if self.channels_last { [c * h * w, 1, w * c, c] } else { [c * h * w, h * w, w, 1] }
    }

    fn reference(&self, input: &[f64], [n, c, y, x]: [usize; 4]) -> Expected {
        let taps = |axis: usize, at: usize| {
            let (start, before) = (at * self.stride[axis], self.padding[2 * axis]);
            let places =
                (start..start + self.window[axis]).filter_map(move |at| at.checked_sub(before));
            places.filter(move |&at| at < self.shape[2 + axis])
        };
        let [of_n, of_c, of_y, of_x] = self.strides(self.shape);
        let line = |y| taps(1, x).map(move |x| input[n * of_n + c * of_c + y * of_y + x * of_x]);
        let values: Vec<_> = taps(0, y).flat_map(line).collect();
        let count =
            if self.counts_padding { self.window[0] * self.window[1] } else { values.len() };
        match self.averages {
            true => (values.iter().sum::<f64>() / count as f64, 5.0 * ROUNDING),
            false => (max(&values), 0.0),
        }
    }

    fn check<T: Float>(&self, stream: &Stream, pooling: Pooling, rng: &mut Rng) -> Outcome {
        let side = |axis: usize| {
            let padded = self.shape[2 + axis] + self.padding[2 * axis] + self.padding[2 * axis + 1];
            (padded - self.window[axis]) / self.stride[axis] + 1
        };
        let shape = [self.shape[0], self.shape[1], side(0), side(1)];
        let pooling = pooling.count_padding(self.counts_padding).channels_last(self.channels_last);
        ensure!(pooling.output_shape(self.shape)? == shape);
        let flat = |shape: [usize; 4]| Layout::dense(1, shape.iter().product());
        let input = Matrix::<T>::new(stream, flat(self.shape), |_, at| match at {
            50 => f32::NAN,
            90 => f32::NEG_INFINITY,
            _ => rng.f32() * 8.0 - 5.0,
        })?;
        let mut output = Matrix::blank(stream, flat(shape))?;
        pooling.run(stream, self.shape, input.view(), output.view_mut())?;
        let (values, strides) = (input.row(0), self.strides(shape));
        let index = |at: usize| std::array::from_fn(|axis| at / strides[axis] % shape[axis]);
        output.check(stream, |_| {
            (0..flat(shape).columns).map(|at| self.reference(&values, index(at)))
        })
    }
}

pub fn seeded_shapes<T: Float>(stream: &Stream) -> Outcome {
    let mut rng = Rng::with_seed(11);
    for index in 0..160 {
        let channels = [0, 1, 3, 8, 16, 40][rng.usize(..11).div_ceil(2)];
        let shape = [rng.usize(1..7), channels, rng.usize(1..24), rng.usize(1..24)];
        let (averages, is_global) = (rng.bool(), index % 4 == 0);
        let longest = if index % 4 == 1 { 12 } else { 3 };
        let window = [2, 3].map(|axis| rng.usize(1..=longest).min(shape[axis] + 1));
        let mut case = Case {
            shape,
            window,
            stride: if index % 8 == 2 { window } else { [rng.usize(1..4), rng.usize(1..4)] },
            padding: [0, 0, 1, 1]
                .map(|axis| rng.usize((window[axis] > shape[2 + axis]) as usize..window[axis])),
            averages,
            counts_padding: rng.bool(),
            channels_last: rng.bool(),
        };
        let pooling = if is_global {
            case = Case { window: [shape[2], shape[3]], padding: [0; 4], ..case };
            if averages { Pooling::global_average() } else { Pooling::global_max() }
        } else {
            let pooling = if averages { Pooling::average(window) } else { Pooling::max(window) };
            let pooling = pooling.uneven_padding(case.padding);
            if case.stride == window { pooling } else { pooling.stride(case.stride) }
        };
        case.check::<T>(stream, pooling, &mut rng).with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}
