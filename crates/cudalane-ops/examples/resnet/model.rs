//! ResNet-18, with the parameter names that timm and torchvision use.

use anyhow::Context;
use cudalane::{Result, Stream};
use cudalane_ops::{BatchNorm, Conv, ConvWeights, Pooling, PreparedConv};
use safetensors::Dtype;

use crate::tensor::{Archive, Tensor};

const STAGES: usize = 4;
const BLOCKS_PER_STAGE: usize = 2;

/// Two convolutions, and the sum of their result and their input.
struct Block {
    first: PreparedConv<f32>,
    second: PreparedConv<f32>,
    /// Brings the input to the result's shape, in a block that changes it.
    shortcut: Option<PreparedConv<f32>>,
}

/// The network, with its filters prepared on one device.
pub struct ResNet {
    stem: PreparedConv<f32>,
    blocks: Vec<Block>,
    /// The fully connected layer, as a 1 x 1 convolution.
    classifier: PreparedConv<f32>,
}

struct Loader<'a> {
    stream: &'a Stream,
    archive: &'a Archive,
}

impl Loader<'_> {
    fn tensor(&self, layer: &str, part: &str) -> anyhow::Result<Tensor> {
        Tensor::upload(self.stream, &self.archive.read(&format!("{layer}.{part}"), Dtype::F32)?)
    }

    /// A convolution that keeps the image's size but for its stride, with its batch norm.
    fn layer(
        &self,
        conv: &str,
        norm: &str,
        stride: usize,
        relu: bool,
    ) -> anyhow::Result<PreparedConv<f32>> {
        let filters = self.tensor(conv, "weight")?;
        let [gamma, beta, mean, variance] =
            ["weight", "bias", "running_mean", "running_var"].map(|part| self.tensor(norm, part));
        let (gamma, beta, mean, variance) = (gamma?, beta?, mean?, variance?);
        let norm = BatchNorm::new(gamma.view(), beta.view(), mean.view(), variance.view());
        let [_, _, height, width] = filters.shape();
        Conv::new(filters.shape())
            .stride([stride; 2])
            .padding([height / 2, width / 2])
            .relu(relu)
            .prepare(self.stream, ConvWeights::new(filters.view()).norm(norm))
            .with_context(|| format!("cannot prepare `{conv}`"))
    }

    fn block(&self, name: &str, stride: usize) -> anyhow::Result<Block> {
        let layer = |conv, norm, stride, relu| {
            self.layer(&format!("{name}.{conv}"), &format!("{name}.{norm}"), stride, relu)
        };
        let shortcut = (stride > 1).then(|| layer("downsample.0", "downsample.1", stride, false));
        Ok(Block {
            first: layer("conv1", "bn1", stride, true)?,
            second: layer("conv2", "bn2", 1, true)?,
            shortcut: shortcut.transpose()?,
        })
    }
}

impl ResNet {
    pub fn load(stream: &Stream, archive: &Archive) -> anyhow::Result<Self> {
        let loader = Loader { stream, archive };
        let mut blocks = Vec::new();
        for stage in 1..=STAGES {
            for block in 0..BLOCKS_PER_STAGE {
                let stride = if stage > 1 && block == 0 { 2 } else { 1 };
                blocks.push(loader.block(&format!("layer{stage}.{block}"), stride)?);
            }
        }
        let (filters, bias) = (loader.tensor("fc", "weight")?, loader.tensor("fc", "bias")?);
        let weights = ConvWeights::new(filters.view()).bias(bias.view());
        Ok(Self {
            stem: loader.layer("conv1", "bn1", 2, true)?,
            blocks,
            classifier: Conv::new(filters.shape()).prepare(stream, weights)?,
        })
    }

    /// Queues the whole network, and returns the logits as `[batch, classes, 1, 1]`.
    pub fn forward(&self, stream: &Stream, images: &Tensor) -> Result<Tensor> {
        let apply = |layer: &PreparedConv<f32>, x: &Tensor, residual: Option<&Tensor>| {
            let mut y = Tensor::zeros(stream, layer.output_shape(x.shape())?)?;
            match residual {
                Some(r) => {
                    layer.run_with_residual(stream, x.shape(), x.view(), r.view(), y.view_mut())
                }
                None => layer.run(stream, x.shape(), x.view(), y.view_mut()),
            }
            .map(|()| y)
        };
        let pool = |pooling: Pooling, x: &Tensor| {
            let mut y = Tensor::zeros(stream, pooling.output_shape(x.shape())?)?;
            pooling.run(stream, x.shape(), x.view(), y.view_mut()).map(|()| y)
        };
        let halve = Pooling::max([3, 3]).stride([2, 2]).padding([1, 1]);
        let mut x = pool(halve, &apply(&self.stem, images, None)?)?;
        for block in &self.blocks {
            let shortcut =
                block.shortcut.as_ref().map(|layer| apply(layer, &x, None)).transpose()?;
            let inner = apply(&block.first, &x, None)?;
            x = apply(&block.second, &inner, Some(shortcut.as_ref().unwrap_or(&x)))?;
        }
        apply(&self.classifier, &pool(Pooling::global_average(), &x)?, None)
    }
}
