//! Convolution + batch norm + ReLU beside PyTorch, which runs cuDNN in the faster of its layouts.

use anyhow::Result;
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{BatchNorm, Conv, ConvWeights, Float, Kernels, bf16, f16};
use fastrand::Rng;
use rayon::prelude::*;

use super::data::gaussian;
use super::samples::{Stretches, Values, log_uniform};
use super::{Bench, Measurement};

const PEER: &str = "torch/conv.py";
/// Results are checked in this many stretches of the output, each this long.
const STRETCHES: usize = 64;
const STRETCH: usize = 16;
/// The relative error that is always allowed. Twice the f32 peer's is allowed too.
const ERROR_LIMIT: f64 = 1e-6;
/// In 16 bits, the error may be this many times the smallest of the peer's.
const HALF_ERROR_RATIO: f64 = 1.5;
const EPSILON: f32 = 1e-5;

/// Layers of ResNet-50: input and output channels, the sides of the image and filter, and stride.
const LAYERS: [[usize; 5]; 7] = [
    [3, 64, 224, 7, 2],
    [64, 64, 56, 3, 1],
    [128, 128, 28, 3, 1],
    [256, 256, 14, 3, 1],
    [512, 512, 7, 3, 1],
    [64, 256, 56, 1, 1],
    [1024, 256, 14, 1, 1],
];

/// Depthwise layers of MobileNet and ConvNeXt, and a grouped one of ResNeXt, with their groups.
const NARROW_LAYERS: [([usize; 5], usize); 3] =
    [([144, 144, 56, 3, 1], 144), ([384, 384, 14, 7, 1], 384), ([256, 256, 28, 3, 1], 32)];

/// Its padding keeps the size of the image, but for the stride.
#[derive(Clone, Copy)]
struct Case {
    input: [usize; 4],
    filters: [usize; 4],
    stride: usize,
    dilation: usize,
    channels_last: bool,
    kernels: Kernels,
}

impl Case {
    fn layer(batch: usize, [inputs, outputs, side, filter, stride]: [usize; 5]) -> Self {
        let (input, filters) = ([batch, inputs, side, side], [outputs, inputs, filter, filter]);
        Self { input, filters, stride, dilation: 1, channels_last: false, kernels: Kernels::Auto }
    }

    fn grouped(mut self, groups: usize) -> Self {
        self.filters[1] /= groups;
        self
    }

    fn groups(&self) -> usize {
        self.input[1] / self.filters[1]
    }

    fn padding(&self) -> [usize; 2] {
        [2, 3].map(|axis| self.filters[axis] / 2 * self.dilation)
    }

    fn conv(&self) -> Conv {
        let conv = Conv::new(self.filters).stride([self.stride; 2]).dilation([self.dilation; 2]);
        let conv = conv.padding(self.padding()).groups(self.groups()).relu(true);
        conv.channels_last(self.channels_last).kernels(self.kernels)
    }

    fn k(&self) -> usize {
        self.filters[1..].iter().product()
    }

    /// The name by which the peer knows the layer.
    fn sizes(&self) -> String {
        let [input, filters] =
            [self.input, self.filters].map(|shape| shape.map(|size| size.to_string()).join("x"));
        let (Self { stride, dilation, .. }, [down, across]) = (self, self.padding());
        format!("{input} {filters} s{stride} p{down},{across} d{dilation} g{}", self.groups())
    }

    /// Those of the f32 suites name their layout only if it is NHWC.
    fn name<T: Float>(&self) -> String {
        let layout = match (self.channels_last, size_of::<T>() == size_of::<f32>()) {
            (true, _) => " nhwc",
            (false, true) => "",
            (false, false) => " nchw",
        };
        let family = match self.kernels {
            Kernels::Portable => " portable",
            Kernels::Ampere => " ampere",
            _ => "",
        };
        format!("{}{layout}{family}", self.sizes())
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    compare::<f32>(bench, in_both_layouts(reference_cases(bench)), &[])
}

pub fn run_bf16(bench: &mut Bench) -> Result<()> {
    compare_half::<bf16>(bench, reference_cases(bench))
}

pub fn run_f16(bench: &mut Bench) -> Result<()> {
    compare_half::<f16>(bench, reference_cases(bench))
}

pub fn run_shapes(bench: &mut Bench) -> Result<()> {
    compare::<f32>(bench, odd_cases(bench, 80), &["--precision", "f32"])
}

pub fn run_bf16_shapes(bench: &mut Bench) -> Result<()> {
    compare_half::<bf16>(bench, odd_cases(bench, 24))
}

fn in_both_layouts(cases: Vec<Case>) -> Vec<Case> {
    let last = cases.iter().map(|&case| Case { channels_last: true, ..case });
    cases.iter().copied().chain(last).collect()
}

fn reference_cases(bench: &Bench) -> Vec<Case> {
    let batch = if bench.is_gpu() { 32 } else { 1 };
    let layers = LAYERS.map(|layer| Case::layer(batch, layer));
    let narrow = NARROW_LAYERS.map(|(layer, groups)| Case::layer(batch, layer).grouped(groups));
    let forced = [Kernels::Ampere, Kernels::Portable].into_iter().filter(|_| bench.is_gpu());
    let forced = forced.flat_map(|kernels| layers.map(|case| Case { kernels, ..case }));
    layers.into_iter().chain(narrow).chain(forced).collect()
}

/// Seeded dense, grouped and depthwise layers of odd sizes, and two benchmark layers at ten times
/// the batch. The CPU takes a quarter of the `count`.
fn odd_cases(bench: &Bench, count: usize) -> Vec<Case> {
    let (count, batch, most_elements, most_products) = match bench.is_gpu() {
        true => (count, 320, 30_000_000, 10_000_000_000),
        false => (count / 4, 10, 1_000_000, 100_000_000),
    };
    let mut rng = Rng::with_seed(1);
    let draw = || {
        let mut up_to = |most| log_uniform(&mut rng, (1.0, most));
        let (groups, inputs, outputs) = match up_to(8.0) {
            1 => (up_to(1024.0), 1, up_to(3.0)),
            2 => (up_to(64.0), up_to(32.0), up_to(32.0)),
            _ => (1, up_to(2048.0), up_to(2048.0)),
        };
        let (batch, side, filter) = (up_to(256.0), up_to(512.0), 2 * up_to(5.0) - 1);
        let ([height, width], [rows, columns]) = match up_to(10.0) {
            1 => ([1, up_to(100_000.0)], [1, up_to(200.0)]),
            2 => ([up_to(4096.0), up_to(8.0)], [up_to(12.0), up_to(4.0)]),
            _ => ([side; 2], [filter; 2]),
        };
        Case {
            input: [batch, groups * inputs, height, width],
            filters: [groups * outputs, inputs, rows, columns],
            stride: up_to(3.0),
            dilation: up_to(2.4).pow(2),
            channels_last: false,
            kernels: Kernels::Auto,
        }
    };
    let drawn = std::iter::repeat_with(draw).filter(|case| {
        let count = |shape: [usize; 4]| shape.into_iter().product::<usize>();
        let outputs = case.conv().output_shape(case.input).map_or(usize::MAX, count);
        outputs.max(count(case.input)).max(count(case.filters)) <= most_elements
            && outputs >= STRETCH
            && outputs * case.k() <= most_products
    });
    let large = [LAYERS[1], LAYERS[4]].map(|layer| Case::layer(batch, layer));
    drawn.take(count).chain(large).collect()
}

/// The peer works on data of the same type, and also times cuDNN's convolution alone.
fn compare_half<T: Float>(bench: &mut Bench, cases: Vec<Case>) -> Result<()> {
    let name = T::ELEMENT_TYPE.name();
    compare::<T>(bench, in_both_layouts(cases), &["--precision", name, "--data", name])
}

/// The largest error that a result may have, given the `peers`, of which the one to beat is first.
fn error_limit<T: Float>(peers: &[Measurement]) -> f64 {
    let mut errors = peers.iter().filter(|peer| is_rival::<T>(peer)).filter_map(|peer| peer.error);
    if size_of::<T>() == size_of::<f32>() {
        return ERROR_LIMIT.max(2.0 * errors.next().unwrap_or(0.0));
    }
    // Without a peer, it is the most that one rounding can lose.
    let halves = std::iter::successors(Some(1.0f32), |step| Some(step / 2.0));
    let rounding = halves.take_while(|step| T::narrow(1.0 + step).widen() > 1.0).last();
    let rounding = f64::from(rounding.unwrap_or(0.0)) / 2.0;
    errors.reduce(f64::min).map_or(rounding, |least| HALF_ERROR_RATIO * least)
}

/// Whether `peer` does the same work in the same type.
fn is_rival<T: Float>(peer: &Measurement) -> bool {
    peer.name.starts_with(T::ELEMENT_TYPE.name()) && !peer.name.contains("bare")
}

fn compare<T: Float>(bench: &mut Bench, mut cases: Vec<Case>, peer_options: &[&str]) -> Result<()> {
    cases.retain(|case| bench.begin(&case.name::<T>()));
    if cases.is_empty() {
        return Ok(());
    }
    let options = peer_options.iter().chain(&["--json"]).map(|&option| option.to_owned());
    let peers = bench.run_peer(PEER, options.chain(cases.iter().map(Case::sizes)))?;
    let stream = bench.stream.clone();
    let values = [Values::<T>::new(&stream, 1)?, Values::new(&stream, 2)?];

    for case in cases {
        let name = case.name::<T>();
        bench.begin(&name);
        // The fastest rival comes first, as the one to beat.
        let mut peers = peers.get(&case.sizes()).cloned().unwrap_or_default();
        peers.sort_by(|a, b| is_rival::<T>(b).cmp(&is_rival::<T>(a)).then(a.ms.total_cmp(&b.ms)));

        let data = Data::new(&case, &values)?;
        let x = data.input.repeated(&stream, case.input.iter().product())?;
        let filters = data.filters.repeated(&stream, case.filters.iter().product())?;
        let upload = |row: usize| stream.upload(&data.norm[row]);
        let (gamma, beta, mean, variance) = (upload(0)?, upload(1)?, upload(2)?, upload(3)?);
        let norm = BatchNorm::new(&gamma, &beta, &mean, &variance).epsilon(EPSILON);
        let layer = case.conv().prepare(&stream, ConvWeights::new(&filters).norm(norm))?;
        let mut y = stream.zeros(data.output.iter().product())?;
        stream.fill(&mut y, T::narrow(f32::NAN))?;
        layer.run(&stream, case.input, &x, &mut y)?;

        let error = data.stretches(&case).error(&stream, &y)?;
        bench.check(&name, error, error_limit::<T>(&peers))?;
        let ms = bench.time_cold(|stream| layer.run(stream, case.input, &x, &mut y))?;
        bench.record(&name, ms, Some(error), &peers)?;
    }
    Ok(())
}

struct Data<'a, T: Float> {
    input: &'a Values<T>,
    filters: &'a Values<T>,
    /// γ, β, mean and variance.
    norm: [Vec<T>; 4],
    output: [usize; 4],
}

impl<'a, T: Float> Data<'a, T> {
    fn new(case: &Case, [input, filters]: &'a [Values<T>; 2]) -> Result<Self> {
        let mut norm = [3, 4, 5, 6].map(|seed| gaussian(seed, case.filters[0]));
        // A positive β keeps ReLU from clearing the whole of a small result.
        norm[1].iter_mut().for_each(|beta| *beta = beta.abs());
        norm[3].iter_mut().for_each(|variance| *variance = variance.abs() + 0.5);
        let norm = norm.map(|row| row.into_iter().map(T::narrow).collect());
        Ok(Self { input, filters, norm, output: case.conv().output_shape(case.input)? })
    }

    /// One output in f64.
    fn exact(&self, case: &Case, index: usize) -> f64 {
        let ([_, channels, height, width], [_, inputs, rows, columns]) =
            (self.output, case.filters);
        let (image, within) =
            (index / (channels * height * width), index % (channels * height * width));
        let (channel, position) = match case.channels_last {
            true => (within % channels, within / channels),
            false => (within / (height * width), within % (height * width)),
        };
        let at = [position / width, position % width];
        let first_input = channel / (channels / case.groups()) * inputs;
        let (all_inputs, plane) = (case.input[1], case.input[2] * case.input[3]);
        let offset = |input: usize, position: usize| match case.channels_last {
            true => (image * plane + position) * all_inputs + input,
            false => (image * all_inputs + input) * plane + position,
        };
        let source = |axis: usize, tap: usize| {
            let at =
                (at[axis] * case.stride + tap * case.dilation).checked_sub(case.padding()[axis]);
            at.filter(|&at| at < case.input[2 + axis])
        };
        let products = (0..case.k()).filter_map(|tap| {
            let (y, x) = (source(0, tap / columns % rows)?, source(1, tap % columns)?);
            let input = offset(first_input + tap / (rows * columns), y * case.input[3] + x);
            let weight = self.filters.at(channel * case.k() + tap);
            Some(self.input.at(input) * weight)
        });
        let [gamma, beta, mean, variance] =
            self.norm.each_ref().map(|row| f64::from(row[channel].widen()));
        let normal = (products.sum::<f64>() - mean) / (variance + f64::from(EPSILON)).sqrt();
        (gamma * normal + beta).max(0.0)
    }

    /// They include the first and the last output.
    fn stretches(&self, case: &Case) -> Stretches {
        let stretch = |which: usize| {
            let start = (self.output.iter().product::<usize>() - STRETCH) * which / (STRETCHES - 1);
            (start, (start..start + STRETCH).map(|index| self.exact(case, index)).collect())
        };
        Stretches((0..STRETCHES).into_par_iter().map(stretch).collect())
    }
}
