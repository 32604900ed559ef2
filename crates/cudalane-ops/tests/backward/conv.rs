//! `Conv::backward`.

use cudalane::{Device, ErrorKind, Profile, Result, Stream};
use cudalane_ops::{Conv, ConvGradients, ConvWeights, Float, Kernels, bf16};
use testkit::{Outcome, Rng, assert_error, ensure};

use crate::case::{self, Arrays, Buffers, Case};
use crate::common::Target;

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    images: [usize; 4],
    filters: [usize; 4],
    stride: [usize; 2],
    dilation: [usize; 2],
    padding: [usize; 4],
    groups: usize,
    channels_last: bool,
}

impl Layer {
    fn new(images: [usize; 4], outputs: usize, side: usize, stride: usize) -> Self {
        let (filters, padding) = ([outputs, images[1], side, side], [side / 2; 4]);
        Self {
            images,
            filters,
            stride: [stride; 2],
            dilation: [1; 2],
            padding,
            groups: 1,
            channels_last: false,
        }
    }

    fn conv(&self) -> Conv {
        let conv =
            Conv::new(self.filters).stride(self.stride).dilation(self.dilation).groups(self.groups);
        conv.uneven_padding(self.padding).channels_last(self.channels_last)
    }

    fn output(&self) -> [usize; 4] {
        self.conv().output_shape(self.images).expect("the layer is valid")
    }

    fn offset(&self, [_, channels, height, width]: [usize; 4], [n, c, y, x]: [usize; 4]) -> usize {
        match self.channels_last {
            true => ((n * height + y) * width + x) * channels + c,
            false => ((n * channels + c) * height + y) * width + x,
        }
    }

    fn in_both_layouts(self) -> [Self; 2] {
        [false, true].map(|channels_last| Self { channels_last, ..self })
    }
}

fn indices([a, b, c, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..a * b * c * d).map(move |at| [at / d / c / b, at / d / c % b, at / d % c, at % d])
}

impl Case for Layer {
    const TOLERANCE: f64 = 8e-7;
    type Tables = ();

    fn lengths(&self) -> Vec<usize> {
        let shapes = [self.images, self.filters, [self.filters[0], 1, 1, 1], self.output()];
        shapes.iter().map(|shape| shape.iter().product()).collect()
    }

    fn reference(&self, arrays: &Arrays) -> Vec<Vec<f64>> {
        let ([outputs, inputs, height, width], output) = (self.filters, self.output());
        let mut sums = Vec::from_iter(arrays[..3].iter().map(|array| vec![0.0; array.len()]));
        let taps = Vec::from_iter(indices([1, inputs, height, width]));
        for at @ [n, o, down, across] in indices(output) {
            let slope = f64::from(arrays[3][self.offset(output, at)]);
            sums[2][o] += slope;
            let first = o / (outputs / self.groups) * inputs;
            for (&[_, c, r, s], weight) in taps.iter().zip(o * taps.len()..) {
                let under = |axis: usize, output: usize, tap: usize| {
                    let padded = output * self.stride[axis] + tap * self.dilation[axis];
                    padded
                        .checked_sub(self.padding[2 * axis])
                        .filter(|&at| at < self.images[2 + axis])
                };
                let Some((y, x)) = under(0, down, r).zip(under(1, across, s)) else { continue };
                let pixel = self.offset(self.images, [n, first + c, y, x]);
                sums[0][pixel] += slope * f64::from(arrays[1][weight]);
                sums[1][weight] += slope * f64::from(arrays[0][pixel]);
            }
        }
        sums
    }

    fn tables<T: Float>(&self, _: &Stream) -> Result<()> {
        Ok(())
    }

    fn run<T: Float>(
        &self,
        (stream, kernels): (&Stream, Kernels),
        _: &(),
        buffers: &mut Buffers<T>,
    ) -> Result<()> {
        let Buffers { arrays, out, gradients } = buffers;
        let ([x, w, bias, d_out], [d_x, d_w, d_bias]) = (&arrays[..], &mut gradients[..]) else {
            unreachable!()
        };
        let conv = self.conv().kernels(kernels);
        conv.prepare(stream, ConvWeights::new(w).bias(bias))?.run(stream, self.images, x, out)?;
        let gradients = ConvGradients::new(d_out).input(d_x).filters(d_w).bias(d_bias);
        conv.backward(stream, self.images, x, w, gradients)
    }
}

fn seeded(rng: &mut Rng) -> Layer {
    let groups = [1, 1, 2, 7][rng.usize(..4)];
    let [inputs, outputs] = [1, 8 / groups].map(|least| rng.usize(least..40 / groups));
    let mut pair = |most: usize| [(); 2].map(|()| if rng.bool() { 1 } else { rng.usize(1..=most) });
    let (sides, stride, dilation) = (pair(5), pair(4), pair(3));
    let [height, width] = [0, 1].map(|axis| (sides[axis] - 1) * dilation[axis] + rng.usize(1..16));
    Layer {
        images: [rng.usize(1..5), groups * inputs, height, width],
        filters: [groups * outputs, inputs, sides[0], sides[1]],
        padding: if rng.bool() { [(); 4].map(|()| rng.usize(..4)) } else { [0; 4] },
        channels_last: rng.bool(),
        stride,
        dilation,
        groups,
    }
}

/// They take each way to each gradient.
pub fn plans() -> impl Iterator<Item = Layer> {
    let layers = [
        ([3, 3, 50, 48], 7, 2),
        ([2, 16, 24, 24], 1, 1),
        ([3, 24, 7, 7], 3, 1),
        ([2, 20, 9, 9], 1, 2),
    ];
    layers
        .into_iter()
        .flat_map(|(images, side, stride)| Layer::new(images, 16, side, stride).in_both_layouts())
}

pub fn every_plan(target: &Target) -> Outcome {
    let wide = Layer::new([5, 16, 20, 20], 200, 3, 1).in_both_layouts();
    plans().chain(wide).try_for_each(|layer| case::check_f32(&layer, target, &layer.arrays()))
}

pub fn seeded_layers(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(1);
    plans()
        .chain((0..60).map(|_| seeded(&mut rng)))
        .try_for_each(|layer| case::check(&layer, target))
}

/// PyTorch's own CPU kernels reach 9e-8 on these layers.
pub fn sums_in_f64_on_the_cpu() -> Outcome {
    let target = Target::new(&Device::cpu(), Kernels::Auto)?;
    let layers =
        [([2, 40, 14, 14], 72, 1, 1), ([1, 96, 14, 14], 16, 3, 1), ([2, 200, 14, 14], 130, 1, 2)];
    let layers =
        layers.map(|(images, outputs, side, stride)| Layer::new(images, outputs, side, stride));
    layers.into_iter().flat_map(Layer::in_both_layouts).try_for_each(|layer| {
        let arrays = layer.arrays();
        case::compare(
            &case::results::<f32>(&layer, &target, &arrays)?,
            layer.reference(&arrays),
            1e-7,
        )
    })
}

pub fn finite_differences(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(2);
    (0..8).try_for_each(|_| case::finite_differences(&seeded(&mut rng), target))
}

/// The columns of these images are more than the workspace holds.
pub fn several_runs(target: &Target) -> Outcome {
    let layer = Layer::new([5, 8, 400, 400], 2, 7, 2);
    let grouped = Layer { groups: 2, filters: [2, 4, 7, 7], ..layer };
    let mut layers = layer.in_both_layouts().into_iter().chain([grouped]);
    layers.try_for_each(|layer| case::check_f32(&layer, target, &layer.arrays()))
}

pub fn zero_sizes(target: &Target) -> Outcome {
    let no_pixels = Layer { padding: [2; 4], ..Layer::new([2, 3, 0, 4], 8, 3, 1) };
    let empty = [([0, 3, 5, 5], 8), ([2, 0, 5, 5], 8), ([2, 3, 5, 5], 0)];
    let layers = empty
        .map(|(images, outputs)| Layer::new(images, outputs, 3, 1))
        .into_iter()
        .chain([no_pixels]);
    layers.flat_map(Layer::in_both_layouts).try_for_each(|layer| case::check(&layer, target))
}

/// Every grid is within its limits, whether or not the arrays would fit.
pub fn dry_run() -> Outcome {
    let (stream, mut rng) = (Device::dry_run(Profile::h100()).stream()?, Rng::with_seed(3));
    for _ in 0..100 {
        let [batch, inputs, outputs, side] =
            [12.0, 10.0, 10.0, 10.0].map(|bits| (rng.f64() * bits).exp2() as usize);
        let layer =
            Layer::new([batch, inputs, side, side], outputs, rng.usize(1..6), rng.usize(1..3));
        let layer = layer.in_both_layouts()[rng.usize(..2)];
        let zeros = |lengths: &[usize]| {
            lengths.iter().map(|&len| stream.zeros::<bf16>(len)).collect::<Result<Vec<_>>>()
        };
        let lengths = layer.lengths();
        let (arrays, gradients, out) =
            (zeros(&lengths)?, zeros(&lengths[..3])?, stream.zeros(lengths[3])?);
        layer.run((&stream, Kernels::Auto), &(), &mut Buffers { arrays, out, gradients })?;
    }
    Ok(())
}

/// The images are ones, and only the last output has a gradient.
pub fn past_32_bits(gpu: &Device) -> Outcome {
    let (stream, layer) = (gpu.stream()?, Layer::new([(1 << 13) + 1, 8, 256, 256], 8, 3, 2));
    let [len, weights, _, outputs] = layer.lengths()[..] else { unreachable!() };
    let (mut x, mut d_x, mut d_out) =
        (stream.zeros(len)?, stream.zeros(len)?, stream.zeros(outputs)?);
    let (w, mut d_w) = (stream.upload(&vec![bf16::ONE; weights])?, stream.zeros(weights)?);
    stream.fill(&mut x, bf16::ONE)?;
    stream.fill(d_out.slice_mut(outputs - 1..)?, bf16::PI)?;
    let gradients = ConvGradients::new(&d_out).input(&mut d_x).filters(&mut d_w);
    layer.conv().backward(&stream, layer.images, &x, &w, gradients)?;
    ensure!(stream.download(d_x.slice(len - 4..)?)? == [bf16::ZERO, bf16::PI, bf16::PI, bf16::PI]);
    ensure!(stream.download(&d_w)? == [vec![bf16::ZERO; 7 * 72], vec![bf16::PI; 72]].concat());
    drop((x, d_x, d_out));
    Ok(gpu.trim()?)
}

pub fn refusals(Target { stream, .. }: &Target) -> Outcome {
    let (x, conv) = (stream.zeros::<f32>(4)?, Conv::new([2, 2, 1, 1]));
    let (mut a, mut b, mut c) = (stream.zeros(3)?, stream.zeros(3)?, stream.zeros(3)?);
    for (conv, gradients, words) in [
        (conv, ConvGradients::new(x.slice(1..)?), "the gradient of the output has 3"),
        (conv, ConvGradients::new(&x).input(&mut a), "the gradient of the input has 3"),
        (conv, ConvGradients::new(&x).filters(&mut b), "the gradient of the filters has 3"),
        (conv, ConvGradients::new(&x).bias(&mut c), "the gradient of the bias has 3"),
        (conv.relu(true), ConvGradients::new(&x), "ReLU"),
    ] {
        assert_error(
            conv.backward(stream, [1, 2, 1, 2], &x, &x, gradients),
            ErrorKind::InvalidInput,
            &[words],
        );
    }
    Ok(())
}
