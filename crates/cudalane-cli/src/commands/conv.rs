//! `cudalane conv`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use cudalane_ops::{BatchNorm, Conv, ConvWeights, Float, bf16, f16};

use crate::device::Choice;
use crate::job::JobOptions;
use crate::npy::{Dtype, Element, Input};

#[derive(Args)]
pub struct Options {
    /// Images, as [batch, channels, height, width]
    #[arg(value_name = "X.npy")]
    images: PathBuf,
    /// Filters, as [output channels, channels / groups, height, width]
    #[arg(value_name = "W.npy")]
    filters: PathBuf,
    /// A batch norm, as [4, output channels]: gamma, beta, mean and variance
    #[arg(long, value_name = "N.npy")]
    norm: Option<PathBuf>,
    /// What the batch norm adds to the variance
    #[arg(long, value_name = "E", default_value = "1e-5", allow_hyphen_values = true)]
    eps: f32,
    /// A bias for each output channel, added before the norm
    #[arg(long, value_name = "B.npy")]
    bias: Option<PathBuf>,
    /// An array of the output's shape, added before the ReLU
    #[arg(long, value_name = "R.npy")]
    residual: Option<PathBuf>,
    /// The distance from one window to the next
    #[arg(long, value_name = "H[,W]", default_value = "1", value_parser = pair, allow_hyphen_values = true)]
    stride: [usize; 2],
    /// The zeros added to both ends of each side
    #[arg(long, value_name = "H[,W]", default_value = "0", value_parser = pair, allow_hyphen_values = true)]
    pad: [usize; 2],
    /// The distance from one tap of a filter to the next
    #[arg(long, value_name = "H[,W]", default_value = "1", value_parser = pair, allow_hyphen_values = true)]
    dilation: [usize; 2],
    /// The number of independent groups of channels
    #[arg(long, value_name = "G", default_value_t = 1, allow_negative_numbers = true)]
    groups: usize,
    /// Keep negative results
    #[arg(long)]
    no_relu: bool,
    /// The type that the inputs are converted to, and that of the result
    #[arg(long, value_name = "TYPE", value_enum, default_value_t)]
    dtype: Dtype,
    #[command(flatten)]
    job: JobOptions,
}

fn pair(text: &str) -> Result<[usize; 2], &'static str> {
    let (height, width) = text.split_once(',').unwrap_or((text, text));
    match (height.trim().parse(), width.trim().parse()) {
        (Ok(height), Ok(width)) => Ok([height, width]),
        _ => Err("expected a whole number that is not negative, or two with a comma between"),
    }
}

/// An optional file has to have the shape `expected`.
fn with_shape(input: Option<Input>, role: &str, expected: &[usize]) -> Result<Option<Input>> {
    let Some(input) = input else { return Ok(None) };
    let (name, shape) = (input.name(), input.shape());
    ensure!(shape == expected, "{name} has the shape {shape:?}, but the {role} needs {expected:?}");
    Ok(Some(input))
}

impl Options {
    pub fn run(self, device: Choice) -> Result<()> {
        match self.dtype {
            Dtype::Float32 => self.run_in::<f32>(device),
            Dtype::Float16 => self.run_in::<f16>(device),
            Dtype::Bfloat16 => self.run_in::<bf16>(device),
        }
    }

    fn run_in<T: Float + Element>(self, device: Choice) -> Result<()> {
        let optional = [&self.norm, &self.bias, &self.residual].map(Option::as_deref);
        let ([images, filters], [norm, bias, residual]) =
            Input::open_all([&self.images, &self.filters], optional)?;
        let shape = images.dimensions(["batch", "channels", "height", "width"])?;
        let bank = filters.dimensions(["output channels", "input channels", "height", "width"])?;
        let conv = Conv::new(bank).stride(self.stride).padding(self.pad).dilation(self.dilation);
        let conv = conv.groups(self.groups).relu(!self.no_relu);
        let (output_shape, channels) = (conv.output_shape(shape)?, bank[0]);
        let norm = with_shape(norm, "norm", &[4, channels])?;
        let bias = with_shape(bias, "bias", &[channels])?;
        let residual = with_shape(residual, "residual", &output_shape)?;

        let job = self.job.start(device)?;
        // The result comes first, so that one that is too large is refused before any file is read.
        let mut y = job.result::<T>(&output_shape)?;
        let upload = |input: Option<Input>| input.map(|input| job.upload(input)).transpose();
        let layer = {
            let (filters, bias, norm) = (job.upload(filters)?, upload(bias)?, upload(norm)?);
            let mut weights = ConvWeights::new(&filters);
            if let Some(bias) = &bias {
                weights = weights.bias(bias);
            }
            if let Some(norm) = &norm {
                let row = |index: usize| norm.slice(index * channels..(index + 1) * channels);
                let norm = BatchNorm::new(row(0)?, row(1)?, row(2)?, row(3)?);
                weights = weights.norm(norm.epsilon(self.eps));
            }
            conv.prepare(&job.stream, weights)?
        };
        let x = job.upload(images)?;
        match upload(residual)? {
            Some(residual) => layer.run_with_residual(&job.stream, shape, &x, &residual, &mut y)?,
            None => layer.run(&job.stream, shape, &x, &mut y)?,
        }
        job.finish(&y, &output_shape)
    }
}
