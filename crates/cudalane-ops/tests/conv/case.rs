//! One convolution with its data: how to run it, and what the formula says it gives.

use cudalane::{Buffer, Stream, View};
use cudalane_ops::{BatchNorm, Conv, ConvWeights, Kernels, PreparedConv};
use testkit::{Context, Outcome, Rng, anyhow::Result, ensure, gaussian, relative_error};

use crate::common::Target;
use crate::real::Real;

const EPSILON: f32 = 1e-3;
/// The most multiply-adds that the reference spends on a case. Past this, it samples the outputs.
const REFERENCE_WORK: usize = 4_000_000;
/// The relative L2 error of a result of `MANY` outputs or more, unless the f32 peer has half of it.
/// In 16 bits, it is a tenth more than that of rounding the peer's result.
const L2_LIMIT: f64 = 1e-6;
const MANY: usize = 200;
/// The error of each output, relative to the sum of its terms' magnitudes.
const ELEMENT_LIMIT: f64 = 2e-6;
/// What each term adds to that in 16 bits, where the sums stay in the tensor cores, which truncate.
const TRUNCATION: f64 = 1.0 / (1 << 27) as f64;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub input: [usize; 4],
    pub filters: [usize; 4],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    /// More zeros at the top, bottom, left and right.
    pub uneven: [usize; 4],
    pub dilation: [usize; 2],
    pub groups: usize,
    pub channels_last: bool,
    pub bias: bool,
    pub norm: bool,
    pub residual: bool,
    pub relu: bool,
    /// How far into its buffer the input, the residual, the output and each other array starts.
    pub offsets: [usize; 4],
}

/// Its images are NCHW whatever the case's layout.
#[derive(Clone)]
pub struct Data {
    pub input: Vec<f32>,
    pub filters: Vec<f32>,
    pub bias: Vec<f32>,
    /// γ, β, mean and variance.
    pub norm: [Vec<f32>; 4],
    pub residual: Vec<f32>,
}

impl Data {
    /// The values that a layer of `T` is given.
    pub fn rounded<T: Real>(mut self) -> Self {
        let arrays = [&mut self.input, &mut self.filters, &mut self.bias, &mut self.residual];
        for array in arrays.into_iter().chain(&mut self.norm) {
            array.iter_mut().for_each(|value| *value = T::rounded(*value));
        }
        self
    }
}

/// What the formula gives for one output.
struct Exact {
    /// In NCHW.
    index: usize,
    expected: f64,
    /// The sum of its terms' magnitudes.
    size: f64,
    /// The f32 peer's value. It has exact sums, and rounds only in the steps after them.
    rounded: f32,
}

/// An array on the device, between two stretches of poison.
struct Fenced<T: Real> {
    buffer: Buffer<T>,
    range: std::ops::Range<usize>,
}

impl<T: Real> Fenced<T> {
    fn new(stream: &Stream, values: &[f32], offset: usize) -> Result<Self> {
        let buffer =
            T::upload(stream, &[&vec![T::POISON; offset], values, &[T::POISON; 64]].concat())?;
        Ok(Self { buffer, range: offset..offset + values.len() })
    }

    fn view(&self) -> Result<View<'_, T>> {
        Ok(self.buffer.slice(self.range.clone())?)
    }
}

impl Case {
    /// A bare cross-correlation, whose padding keeps the size of the image.
    pub fn new(input: [usize; 4], channels: usize, [height, width]: [usize; 2]) -> Self {
        Self {
            input,
            filters: [channels, input[1], height, width],
            stride: [1; 2],
            padding: [height / 2, width / 2],
            uneven: [0; 4],
            dilation: [1; 2],
            groups: 1,
            channels_last: false,
            bias: false,
            norm: false,
            residual: false,
            relu: false,
            offsets: [0; 4],
        }
    }

    pub fn grouped(mut self, groups: usize) -> Self {
        self.filters[1] = self.input[1] / groups;
        Self { groups, ..self }
    }

    pub fn strided(self, stride: usize) -> Self {
        Self { stride: [stride; 2], ..self }
    }

    /// With a bias, a norm, a residual and ReLU.
    pub fn fused(self) -> Self {
        Self { bias: true, norm: true, residual: true, relu: true, ..self }
    }

    /// In NCHW and in NHWC.
    pub fn layouts(self) -> [Self; 2] {
        [false, true].map(|channels_last| Self { channels_last, ..self })
    }

    /// Where the case's layout keeps element `index` of NCHW images of this shape.
    pub fn place(&self, [_, channels, height, width]: [usize; 4], index: usize) -> usize {
        let (plane, position) = (index / (height * width), index % (height * width));
        match self.channels_last {
            true => (plane / channels * height * width + position) * channels + plane % channels,
            false => index,
        }
    }

    /// NCHW `values` in the case's layout.
    pub fn stored(&self, shape: [usize; 4], values: &[f32]) -> Vec<f32> {
        let mut stored = vec![0.0; values.len()];
        values
            .iter()
            .enumerate()
            .for_each(|(index, &value)| stored[self.place(shape, index)] = value);
        stored
    }

    /// The zeros at the top, bottom, left and right.
    fn pads(&self) -> [usize; 4] {
        std::array::from_fn(|edge| self.padding[edge / 2] + self.uneven[edge])
    }

    pub fn output(&self) -> [usize; 4] {
        let side = |i: usize| {
            let span = self.dilation[i] * (self.filters[2 + i] - 1) + 1;
            (self.input[2 + i] + self.pads()[2 * i] + self.pads()[2 * i + 1] - span)
                / self.stride[i]
                + 1
        };
        [self.input[0], self.filters[0], side(0), side(1)]
    }

    pub fn outputs(&self) -> usize {
        self.output().iter().product()
    }

    pub fn k(&self) -> usize {
        self.filters[1..].iter().product()
    }

    pub fn gaussian(&self, rng: &mut Rng) -> Data {
        let mut norm = [(); 4].map(|()| gaussian(rng, self.filters[0]));
        norm[3].iter_mut().for_each(|variance| *variance = variance.abs() + 0.5);
        Data {
            input: gaussian(rng, self.input.iter().product()),
            filters: gaussian(rng, self.filters.iter().product()),
            bias: gaussian(rng, self.filters[0]),
            norm,
            residual: gaussian(rng, if self.residual { self.outputs() } else { 0 }),
        }
    }

    pub fn conv(&self, kernels: Kernels) -> Conv {
        let conv = Conv::new(self.filters).padding(self.padding);
        let conv = if self.uneven == [0; 4] { conv } else { conv.uneven_padding(self.pads()) };
        conv.stride(self.stride)
            .channels_last(self.channels_last)
            .dilation(self.dilation)
            .groups(self.groups)
            .relu(self.relu)
            .kernels(kernels)
    }

    pub fn prepare<T: Real>(&self, target: &Target, data: &Data) -> Result<PreparedConv<T>> {
        let fenced = |values: &Vec<f32>| Fenced::new(&target.stream, values, self.offsets[3]);
        let (filters, bias) = (fenced(&data.filters)?, fenced(&data.bias)?);
        let norm = data.norm.iter().map(fenced).collect::<Result<Vec<_>>>()?;
        let mut weights = ConvWeights::new(filters.view()?);
        if self.bias {
            weights = weights.bias(bias.view()?);
        }
        if self.norm {
            let array = |i: usize| norm[i].view();
            let norm = BatchNorm::new(array(0)?, array(1)?, array(2)?, array(3)?);
            weights = weights.norm(norm.epsilon(EPSILON));
        }
        Ok(self.conv(target.kernels).prepare(&target.stream, weights)?)
    }

    /// Returns the output as it is stored, and fails if anything around it changed.
    pub fn run<T: Real>(
        &self,
        stream: &Stream,
        layer: &PreparedConv<T>,
        data: &Data,
    ) -> Result<Vec<f32>> {
        ensure!(layer.output_shape(self.input)? == self.output(), "the output's shape is wrong");
        let input = Fenced::new(stream, &self.stored(self.input, &data.input), self.offsets[0])?;
        let Fenced { mut buffer, range } =
            Fenced::new(stream, &vec![T::POISON; self.outputs()], self.offsets[2])?;
        let output = buffer.slice_mut(range.clone())?;
        if self.residual {
            let residual =
                Fenced::new(stream, &self.stored(self.output(), &data.residual), self.offsets[1])?;
            layer.run_with_residual(stream, self.input, input.view()?, residual.view()?, output)?;
        } else {
            layer.run(stream, self.input, input.view()?, output)?;
        }
        let mut fence = T::download(stream, &buffer)?;
        let values = fence.drain(range).collect();
        ensure!(fence.iter().all(|&value| value == T::POISON), "memory around the output changed");
        Ok(values)
    }

    /// Runs the case in both layouts.
    pub fn check<T: Real>(&self, target: &Target, data: Data) -> Outcome {
        let data = &data.rounded::<T>();
        let reference = self.reference::<T>(data);
        self.layouts().into_iter().try_for_each(|case| {
            let check = || {
                case.compare::<T>(
                    &case.run(&target.stream, &case.prepare::<T>(target, data)?, data)?,
                    &reference,
                )
            };
            check().with_context(|| format!("{case:?}"))
        })
    }

    /// Holds `actual` to the formula, as a whole and element by element.
    pub fn verify<T: Real>(&self, actual: &[f32], data: &Data) -> Outcome {
        self.compare::<T>(actual, &self.reference::<T>(&data.clone().rounded::<T>()))
    }

    fn reference<T: Real>(&self, data: &Data) -> Vec<Exact> {
        let work = if size_of::<T>() == 4 { REFERENCE_WORK } else { REFERENCE_WORK / 4 };
        let affordable = (work / self.k().max(8)).max(MANY);
        let mut rng = Rng::with_seed(0);
        let indices: Vec<usize> = match self.outputs() {
            all if all <= affordable => (0..all).collect(),
            all => (0..affordable).map(|_| rng.usize(..all)).chain([0, all - 1]).collect(),
        };
        let exact = |index| {
            let (sum, size) = self.correlate(data, index);
            let (expected, size) = self.finish(data, index, sum, size, |x| x);
            let rounded = self.finish(data, index, sum, 0.0, |x| f64::from(x as f32)).0 as f32;
            Exact { index, expected, size, rounded }
        };
        indices.into_iter().map(exact).collect()
    }

    fn compare<T: Real>(&self, actual: &[f32], reference: &[Exact]) -> Outcome {
        ensure!(!actual.contains(&T::POISON), "an output was not written");
        let (shape, mut ours, mut peer, mut exact) =
            (self.output(), Vec::new(), Vec::new(), Vec::new());
        let is_f32 = size_of::<T>() == 4;
        for &Exact { index, expected, size, rounded } in reference {
            let value = actual[self.place(shape, index)];
            let right = match expected.is_finite() {
                true if is_f32 => (f64::from(value) - expected).abs() <= ELEMENT_LIMIT * size,
                // It is an f32 result, rounded once.
                true => {
                    let slack = (ELEMENT_LIMIT + self.k() as f64 * TRUNCATION) * size;
                    let [low, high] = [-slack, slack].map(|by| T::rounded((expected + by) as f32));
                    (low..=high).contains(&value)
                }
                false => f64::from(value) == expected || (value.is_nan() && expected.is_nan()),
            };
            ensure!(right, "output {index} is {value:e}, not {expected:e}");
            let rounded = T::rounded(rounded);
            if expected.is_finite() && (is_f32 || rounded.is_finite()) {
                ours.push(value);
                peer.push(rounded);
                exact.push(expected);
            }
        }
        let limit = L2_LIMIT.max(if is_f32 { 2.0 } else { 1.1 } * relative_error(&peer, &exact));
        let error = relative_error(&ours, &exact);
        ensure!(ours.len() < MANY || error <= limit, "the relative error is {error:.2e}");
        Ok(())
    }

    /// One output of X ⋆ W in f64, and the sum of its finite terms' magnitudes.
    pub fn correlate(&self, data: &Data, index: usize) -> (f64, f64) {
        let [_, channels, height, width] = self.output();
        let (image, channel) =
            (index / width / height / channels, index / width / height % channels);
        let at = [index / width % height, index % width];
        let [_, inputs, rows, columns] = self.filters;
        let first_plane = image * self.input[1] + channel / (channels / self.groups) * inputs;
        let pads = self.pads();
        let source = |axis: usize, tap: usize| {
            let padded = at[axis] * self.stride[axis] + tap * self.dilation[axis];
            padded.checked_sub(pads[2 * axis]).filter(|&at| at < self.input[2 + axis])
        };

        let (mut sum, mut size) = (0.0, 0.0);
        let mut weights = data.filters[channel * self.k()..].iter();
        for plane in first_plane..first_plane + inputs {
            for y in (0..rows).map(|row| source(0, row)) {
                for (x, &weight) in (0..columns).map(|column| source(1, column)).zip(&mut weights) {
                    let offset = |(y, x)| (plane * self.input[2] + y) * self.input[3] + x;
                    let value = y.zip(x).map_or(0.0, |at| data.input[offset(at)]);
                    let product = f64::from(value) * f64::from(weight);
                    sum += product;
                    size += if product.is_finite() { product.abs() } else { 0.0 };
                }
            }
        }
        (sum, size)
    }

    /// Takes a sum and its size through the fused steps, with `round` after each.
    fn finish(
        &self,
        data: &Data,
        index: usize,
        sum: f64,
        mut size: f64,
        round: fn(f64) -> f64,
    ) -> (f64, f64) {
        let [_, channels, height, width] = self.output();
        let (channel, mut sum) = (index / width / height % channels, round(sum));
        let add = |sum: &mut f64, term: f32| {
            *sum = round(*sum + f64::from(term));
            f64::from(term).abs()
        };
        if self.bias {
            size += add(&mut sum, data.bias[channel]);
        }
        if self.norm {
            let [gamma, beta, mean, variance] = data.norm.each_ref().map(|array| array[channel]);
            let scale = f64::from(gamma) / round((f64::from(variance) + f64::from(EPSILON)).sqrt());
            size = (size + add(&mut sum, -mean)) * scale.abs();
            sum = round(sum * round(scale));
            size += add(&mut sum, beta);
        }
        if self.residual {
            size += add(&mut sum, data.residual[index]);
        }
        (if self.relu && sum < 0.0 { 0.0 } else { sum }, size)
    }
}
