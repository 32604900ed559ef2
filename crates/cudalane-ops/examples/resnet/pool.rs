//! Pooling as a user's own operation: CUDA source for a GPU, and a closure for the CPU.

use cudalane::{Device, DeviceKind, Grid, Kernel, Result, Stream};
use rayon::prelude::*;

use crate::tensor::Tensor;

const THREADS: usize = 256;

/// The two poolings of a ResNet.
pub enum Pooling {
    Cpu,
    Gpu { max: Kernel, mean: Kernel },
}

impl Pooling {
    pub fn new(device: &Device) -> Result<Self> {
        if device.kind() == DeviceKind::Cpu {
            return Ok(Self::Cpu);
        }
        let module = device.compile(include_str!("pool.cu"))?;
        Ok(Self::Gpu { max: module.kernel("max_pool")?, mean: module.kernel("mean_pool")? })
    }

    /// The largest of each 3 x 3 window, with stride 2 and padding 1.
    pub fn max(&self, stream: &Stream, input: &Tensor) -> Result<Tensor> {
        let [batch, channels, height, width] = input.shape();
        let (rows, columns) = (height.div_ceil(2), width.div_ceil(2));
        let mut output = Tensor::zeros(stream, [batch, channels, rows, columns])?;
        let (from, to) = (input.view(), output.view_mut());
        match self {
            Self::Gpu { max, .. } => {
                let blocks = (batch * channels, (rows * columns).div_ceil(THREADS));
                let arguments = (from, to, height as i32, width as i32);
                // SAFETY: both tensors have the shapes that the kernel derives from the grid and
                // the sides. The launch refuses more than 65,535 blocks a plane, so `i32` suffices.
                unsafe { stream.launch(max, Grid::new(blocks, THREADS), arguments)? }
            }
            Self::Cpu => stream.compute("max_pool", (from, to), move |(from, to)| {
                let planes = to.par_chunks_mut(rows * columns).zip(from.par_chunks(height * width));
                planes.for_each(|(to, from)| {
                    for (position, largest) in to.iter_mut().enumerate() {
                        let (y, x) = (position / columns * 2, position % columns * 2);
                        let around = |at: usize, side| at.saturating_sub(1)..(at + 2).min(side);
                        *largest = around(y, height)
                            .flat_map(|row| &from[row * width..][around(x, width)])
                            .fold(f32::NEG_INFINITY, |largest, &value| largest.max(value));
                    }
                });
                Ok(())
            })?,
        }
        Ok(output)
    }

    /// The mean of each channel of each image.
    pub fn mean(&self, stream: &Stream, input: &Tensor) -> Result<Tensor> {
        let [batch, channels, height, width] = input.shape();
        let (planes, area) = (batch * channels, height * width);
        let mut output = Tensor::zeros(stream, [batch, channels, 1, 1])?;
        let (from, to) = (input.view(), output.view_mut());
        match self {
            // SAFETY: the input has `planes` planes of `area` values, and the output one for each.
            Self::Gpu { mean, .. } => unsafe {
                stream.launch(mean, Grid::cover(planes), (from, to, planes, area))?
            },
            Self::Cpu => stream.compute("mean_pool", (from, to), move |(from, to)| {
                for (mean, plane) in to.iter_mut().zip(from.chunks(area)) {
                    *mean = plane.iter().sum::<f32>() / area as f32;
                }
                Ok(())
            })?,
        }
        Ok(output)
    }
}
