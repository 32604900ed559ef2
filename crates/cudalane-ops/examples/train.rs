//! Trains a small network on the built-in operations alone, with plain gradient descent.
//!
//! Each image is noise with one bright bar, and the network learns which of four ways the bar runs.
//! A convolution makes 16 tokens of it. They pass a GELU, a LayerNorm and self-attention, and a
//! product and a softmax give the classes.
//!
//! ```sh
//! cargo run --release --example train
//! ```

use cudalane::{Buffer, Device, Result, Stream};
use cudalane_ops::{
    Attention, AttentionExtras, AttentionGradients, Binary, Conv, ConvGradients, ConvWeights,
    Function, Gemm, Norm, NormGradients, NormTerms, Reduce, Softmax, Unary,
};
use fastrand::Rng;

const BATCH: usize = 64;
const SIDE: usize = 8;
const TOKENS: usize = SIDE * SIDE / 4;
const WIDTH: usize = 16;
const CLASSES: usize = 4;
const IMAGES: [usize; 4] = [BATCH, 1, SIDE, SIDE];
const RATE: f32 = 0.05;

/// Images, and the gradient of their mean loss by the logarithms of the classes' probabilities.
fn batch(stream: &Stream, rng: &mut Rng) -> Result<[Buffer<f32>; 2]> {
    let mut images = Vec::from_iter((0..BATCH * SIDE * SIDE).map(|_| rng.f32() - 0.5));
    let mut slopes = vec![0.0; BATCH * CLASSES];
    for (image, slopes) in images.chunks_mut(SIDE * SIDE).zip(slopes.chunks_mut(CLASSES)) {
        let (class, shift) = (rng.usize(..CLASSES), rng.usize(..SIDE));
        for at in 0..SIDE {
            let [y, x] =
                [[shift, at], [at, shift], [at, at + shift], [at, SIDE + shift - at]][class];
            image[y * SIDE + x % SIDE] += 2.0;
        }
        slopes[class] = -1.0 / BATCH as f32;
    }
    Ok([stream.upload(&images)?, stream.upload(&slopes)?])
}

/// A parameter, with room for its gradient.
struct Parameter {
    values: Buffer<f32>,
    gradient: Buffer<f32>,
}

/// The filters, their bias, the norm's weight, and the projections to Q, K, V and the classes.
type Network = [Parameter; 7];

fn network(stream: &Stream, rng: &mut Rng) -> Result<Network> {
    let mut parameter = |len: usize, mean: f32, spread: f32| -> Result<Parameter> {
        let values = Vec::from_iter((0..len).map(|_| mean + spread * (2.0 * rng.f32() - 1.0)));
        Ok(Parameter { values: stream.upload(&values)?, gradient: stream.zeros(len)? })
    };
    Ok([
        parameter(WIDTH * 9, 0.0, 0.5)?,
        parameter(WIDTH, 0.0, 0.0)?,
        parameter(WIDTH, 1.0, 0.0)?,
        parameter(WIDTH * WIDTH, 0.0, 0.4)?,
        parameter(WIDTH * WIDTH, 0.0, 0.4)?,
        parameter(WIDTH * WIDTH, 0.0, 0.4)?,
        parameter(TOKENS * WIDTH * CLASSES, 0.0, 0.05)?,
    ])
}

/// For y = x·w, where x is m × k and y is m × n: writes the gradient of w, and adds to that of x.
fn product_backward(
    stream: &Stream,
    [m, n, k]: [usize; 3],
    (x, d_x): (&Buffer<f32>, &mut Buffer<f32>),
    w: &mut Parameter,
    d_y: &Buffer<f32>,
) -> Result<()> {
    Gemm::new(k, n, m).transpose_a(true).run(stream, x, d_y, &mut w.gradient)?;
    Gemm::new(m, k, n).transpose_b(true).beta(1.0).run(stream, d_y, &w.values, d_x)
}

/// Takes one step, and returns the loss before it.
fn step(stream: &Stream, network: &mut Network, [x, d_logs]: &[Buffer<f32>; 2]) -> Result<f32> {
    const ROWS: usize = BATCH * TOKENS;
    let [filters, bias, gain, to_q, to_k, to_v, head] = network;
    let conv = Conv::new([WIDTH, 1, 3, 3]).stride([2, 2]).padding([1, 1]).channels_last(true);
    let (gelu, norm) = (Unary::new(ROWS, WIDTH).function(Function::Gelu), Norm::layer(ROWS, WIDTH));
    let softmax = Softmax::new(BATCH, CLASSES).log(true);
    let attention = Attention::new(BATCH, 1, TOKENS, TOKENS, WIDTH);
    let tokens = || stream.zeros::<f32>(ROWS * WIDTH);

    let (mut patches, mut active, mut normal, mut mixed) =
        (tokens()?, tokens()?, tokens()?, tokens()?);
    let (mut q, mut k, mut v, mut totals) = (tokens()?, tokens()?, tokens()?, stream.zeros(ROWS)?);
    let (mut logs, mut loss) = (stream.zeros(BATCH * CLASSES)?, stream.zeros(1)?);
    let layer = conv.prepare(stream, ConvWeights::new(&filters.values).bias(&bias.values))?;
    layer.run(stream, IMAGES, x, &mut patches)?;
    gelu.run(stream, &patches, &mut active)?;
    norm.run(stream, &active, &gain.values, &mut normal)?;
    for (w, y) in [(&*to_q, &mut q), (to_k, &mut k), (to_v, &mut v)] {
        Gemm::new(ROWS, WIDTH, WIDTH).run(stream, &normal, &w.values, y)?;
    }
    let extras = AttentionExtras::new().log_sum_exp(&mut totals);
    attention.run_with(stream, &q, &k, &v, extras, &mut mixed)?;
    Gemm::new(BATCH, CLASSES, TOKENS * WIDTH).run(stream, &mixed, &head.values, &mut logs)?;
    softmax.run_in_place(stream, &mut logs)?;

    let mut d_scores = stream.zeros(BATCH * CLASSES)?;
    softmax.backward(stream, &logs, d_logs, &mut d_scores)?;
    let (mut d_mixed, mut d_normal) = (tokens()?, tokens()?);
    product_backward(
        stream,
        [BATCH, CLASSES, TOKENS * WIDTH],
        (&mixed, &mut d_mixed),
        head,
        &d_scores,
    )?;
    let (mut d_q, mut d_k, mut d_v) = (tokens()?, tokens()?, tokens()?);
    let gradients =
        AttentionGradients::new(&mixed, &totals, &d_mixed).q(&mut d_q).k(&mut d_k).v(&mut d_v);
    attention.backward(stream, &q, &k, &v, AttentionExtras::new(), gradients)?;
    for (w, d_y) in [(to_q, &d_q), (to_k, &d_k), (to_v, &d_v)] {
        product_backward(stream, [ROWS, WIDTH, WIDTH], (&normal, &mut d_normal), w, d_y)?;
    }
    let (mut d_active, mut d_patches) = (tokens()?, tokens()?);
    let gradients = NormGradients::new(&d_normal).x(&mut d_active).weight(&mut gain.gradient);
    norm.backward(stream, &active, NormTerms::new().weight(&gain.values), gradients)?;
    gelu.backward(stream, &patches, &d_active, &mut d_patches)?;
    let gradients =
        ConvGradients::new(&d_patches).filters(&mut filters.gradient).bias(&mut bias.gradient);
    conv.backward(stream, IMAGES, x, &filters.values, gradients)?;

    for Parameter { values, gradient } in network {
        Unary::new(1, values.len()).scale(RATE).run_in_place(stream, &mut *gradient)?;
        Binary::sub(1, values.len()).run_in_place(stream, values, &*gradient)?;
    }
    Binary::mul(BATCH, CLASSES).run_in_place(stream, &mut logs, d_logs)?;
    Reduce::sum(1, BATCH * CLASSES).run(stream, &logs, &mut loss)?;
    Ok(stream.download(&loss)?[0])
}

/// Each step's loss, on images that the network has not seen.
fn train(steps: usize) -> Result<Vec<f32>> {
    let (stream, mut rng) = (Device::auto()?.stream()?, Rng::with_seed(0));
    let mut network = network(&stream, &mut rng)?;
    (0..steps).map(|_| step(&stream, &mut network, &batch(&stream, &mut rng)?)).collect()
}

fn main() -> Result<()> {
    for (step, loss) in train(301)?.into_iter().enumerate().step_by(25) {
        println!("step {step:3}: loss {loss:.4}");
    }
    Ok(())
}

#[test]
fn the_loss_falls() -> Result<()> {
    let losses = train(150)?;
    assert!(losses[0] > 1.2 && losses[140..].iter().all(|&loss| loss < 0.3), "{losses:?}");
    Ok(())
}
