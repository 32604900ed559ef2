//! Arrays with a shape: in a safetensors file, and on the device.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use bytemuck::Pod;
use cudalane::{Buffer, Result, Stream, View, ViewMut};
use safetensors::{Dtype, SafeTensors};

/// An array of four dimensions on the device. Its buffer always has exactly that size.
pub struct Tensor {
    shape: [usize; 4],
    values: Buffer<f32>,
}

impl Tensor {
    pub fn zeros(stream: &Stream, shape: [usize; 4]) -> Result<Self> {
        Ok(Self { shape, values: stream.zeros(shape.iter().product())? })
    }

    /// Adds trailing dimensions of one if `array` has fewer than four.
    pub fn upload(stream: &Stream, array: &Array<f32>) -> anyhow::Result<Self> {
        ensure!(array.shape.len() <= 4, "the shape {:?} has too many dimensions", array.shape);
        let shape: [usize; 4] = std::array::from_fn(|i| array.shape.get(i).copied().unwrap_or(1));
        ensure!(!shape.contains(&0), "the shape {:?} is empty", array.shape);
        ensure!(
            array.values.len() == shape.iter().product::<usize>(),
            "values do not fill {shape:?}"
        );
        Ok(Self { shape, values: stream.upload(&array.values)? })
    }

    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    pub fn view(&self) -> View<'_, f32> {
        self.values.view()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, f32> {
        self.values.view_mut()
    }
}

/// An array on the host.
pub struct Array<T> {
    pub shape: Vec<usize>,
    pub values: Vec<T>,
}

/// The contents of a safetensors file.
pub struct Archive(Vec<u8>);

impl Archive {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        SafeTensors::deserialize(&bytes)
            .with_context(|| format!("{} is not a safetensors file", path.display()))?;
        Ok(Self(bytes))
    }

    pub fn contains(&self, name: &str) -> bool {
        SafeTensors::deserialize(&self.0).is_ok_and(|tensors| tensors.tensor(name).is_ok())
    }

    /// The array called `name`, whose elements have to be `dtype`, which is `T`.
    pub fn read<T: Pod>(&self, name: &str, dtype: Dtype) -> anyhow::Result<Array<T>> {
        let tensor = SafeTensors::deserialize(&self.0)?.tensor(name)?;
        ensure!(tensor.dtype() == dtype, "`{name}` is {}, not {dtype}", tensor.dtype());
        let values = tensor.data().chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned);
        Ok(Array { shape: tensor.shape().to_vec(), values: values.collect() })
    }
}
