//! Layers: the batch, the groups, a group's input and output channels, the sides of the image and
//! of the filter, the stride, the dilation, whether the images are NHWC, and an index in [`FAMILIES`].

use anyhow::{Context, Result};
use cudalane::{Stream, View, bf16};
use cudalane_ops::{Conv, ConvWeights, Float, Kernels};
use fastrand::Rng;

use super::{Cases, NOISE, Run, log_uniform};

pub const CASES: Cases = Cases { operation: "conv", draw, prepare };
pub const BF16: Cases<bf16> = Cases { operation: "conv", draw, prepare };

/// Beside a faster family, the others' plans for large layers are too slow to be timed.
const FAMILIES: [Kernels; 3] = [Kernels::Auto, Kernels::Portable, Kernels::Ampere];
const MOST_ELEMENTS: usize = NOISE / 2;
const MOST_PRODUCTS: usize = 6 << 30;

fn draw(rng: &mut Rng) -> Option<Vec<usize>> {
    // Half are layers as networks have them, with round numbers of channels and many outputs.
    let usual = rng.bool();
    let channels = |rng: &mut Rng, most| match usual {
        true => log_uniform(rng, (most / 40.0, most)).next_multiple_of(8),
        false => log_uniform(rng, (1.0, most)),
    };
    let [groups, inputs, outputs] = match rng.u8(..8) {
        0 | 1 => [channels(rng, 1500.0), 1, log_uniform(rng, (1.0, 4.0))],
        2 => [log_uniform(rng, (2.0, 50.0)), channels(rng, 40.0), channels(rng, 40.0)],
        3 if usual => [1, rng.usize(1..7), channels(rng, 400.0)],
        _ => [1, channels(rng, 1800.0), channels(rng, 1800.0)],
    };
    let least = if usual { 5.0 } else { 1.0 };
    let (batch, side) = (log_uniform(rng, (least, 200.0)), log_uniform(rng, (least, 400.0)));
    let filter = [1, 1, 2, 3, 3, 3, 5, 7][rng.usize(..8)];
    let [height, width, rows, columns] = match rng.u8(..if usual { 16 } else { 5 }) {
        0 => [1, log_uniform(rng, (4.0, 6e4)), 1, log_uniform(rng, (1.0, 150.0))],
        1 => [log_uniform(rng, (4.0, 3000.0)), rng.usize(1..10), rng.usize(1..10), rng.usize(1..4)],
        _ => [side, side + rng.usize(..2), filter, filter],
    };
    let (stride, dilation) =
        (1 + usize::from(rng.u8(..3) == 0), [1, 1, 1, 1, 2, 3][rng.usize(..6)]);
    let layout = usize::from(rng.u8(..5) < 2);
    let family = [0, 0, 0, 0, 0, 1, 1, 2][rng.usize(..8)];

    let pixels = batch * (height / stride + 1) * (width / stride + 1);
    let (images, k) = (batch * groups * inputs * height * width, inputs * rows * columns);
    let fits = images.max(groups * outputs * pixels.max(k)) <= MOST_ELEMENTS;
    (fits && pixels * groups * outputs * k <= MOST_PRODUCTS).then(|| {
        let sizes = [batch, groups, inputs, outputs, height, width, rows, columns];
        [&sizes[..], &[stride, dilation, layout, family]].concat()
    })
}

fn prepare<'a, T: Float>(
    numbers: &[usize],
    stream: &'a Stream,
    noise: View<'a, T>,
) -> Result<Run<'a>> {
    let numbers: [usize; 12] = numbers.try_into()?;
    let [batch, groups, inputs, outputs, height, width, rows, columns, ..] = numbers;
    let [.., stride, dilation, layout, family] = numbers;
    let kernels = *FAMILIES.get(family).context("there is no such family")?;
    let (shape, filters) =
        ([batch, groups * inputs, height, width], [groups * outputs, inputs, rows, columns]);
    let conv = Conv::new(filters).groups(groups).stride([stride; 2]).dilation([dilation; 2]);
    let conv = conv.padding([rows, columns].map(|side| side / 2 * dilation)).relu(true);
    let conv = conv.channels_last(layout > 0).kernels(kernels);
    let count = |sizes: [usize; 4]| sizes.iter().product::<usize>();
    let layer = conv.prepare(stream, ConvWeights::new(noise.slice(NOISE - count(filters)..)?))?;
    let (x, mut y) =
        (noise.slice(..count(shape))?, stream.zeros(count(conv.output_shape(shape)?))?);
    Ok(Box::new(move || layer.run(stream, shape, x, &mut y)))
}
