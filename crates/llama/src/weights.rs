//! A model's safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cudalane::{Buffer, Stream, ViewMut};
use cudalane_ops::{Convert, Float, bf16, f16};
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::files;

/// A file starts with the length of its header.
const LENGTH_BYTES: usize = 8;

/// Every tensor of a model, in host memory.
pub struct Weights {
    /// Each file, and where its data starts.
    shards: Vec<(Vec<u8>, usize)>,
    /// Each tensor, and which file has it.
    tensors: HashMap<String, (TensorInfo, usize)>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    /// Reads `model.safetensors`, or else the shards that `model.safetensors.index.json` lists.
    pub fn read(folder: &Path) -> Result<Self> {
        let (whole, index) = ("model.safetensors", folder.join("model.safetensors.index.json"));
        let names: BTreeSet<String> = match !folder.join(whole).exists() && index.exists() {
            true => files::json::<Index>(&index)?.weight_map.into_values().collect(),
            false => [whole.into()].into(),
        };
        let mut weights = Self { shards: Vec::new(), tensors: HashMap::new() };
        for path in names.iter().map(|name| folder.join(name)) {
            let bytes = files::bytes(&path)?;
            let (header_bytes, header) = SafeTensors::read_metadata(&bytes)
                .with_context(|| format!("{} is not a whole safetensors file", path.display()))?;
            for (name, tensor) in header.tensors() {
                weights.tensors.insert(name, (tensor.clone(), weights.shards.len()));
            }
            weights.shards.push((bytes, LENGTH_BYTES + header_bytes));
        }
        Ok(weights)
    }

    /// Uploads the tensors of these names and shapes, one after another, as `T`.
    pub(crate) fn upload<T: Float>(
        &self,
        stream: &Stream,
        parts: &[(String, Vec<usize>)],
    ) -> Result<Buffer<T>> {
        let parts = parts.iter().map(|(name, shape)| self.find(name, shape));
        let parts: Vec<_> = parts.collect::<Result<_>>()?;
        let mut all = stream.zeros(parts.iter().map(|part| part.length).sum())?;
        let mut rest = all.view_mut();
        for Part { name, dtype, bytes, length } in parts {
            let to;
            (to, rest) = rest.split_at(length)?;
            match dtype {
                Dtype::F32 => convert::<f32, T>(stream, bytes, to)?,
                Dtype::BF16 => convert::<bf16, T>(stream, bytes, to)?,
                Dtype::F16 => convert::<f16, T>(stream, bytes, to)?,
                other => bail!("{name} is {other}; only F32, BF16 and F16 are supported"),
            }
        }
        Ok(all)
    }

    fn find<'a>(&'a self, name: &'a str, shape: &[usize]) -> Result<Part<'a>> {
        let (tensor, shard) =
            self.tensors.get(name).with_context(|| format!("the weights lack {name}"))?;
        ensure!(
            tensor.shape == shape,
            "{name} has the shape {:?}, but config.json makes it {shape:?}",
            tensor.shape
        );
        let ((bytes, data), (start, end)) = (&self.shards[*shard], tensor.data_offsets);
        let bytes = &bytes[data + start..data + end];
        Ok(Part { name, dtype: tensor.dtype, bytes, length: shape.iter().product() })
    }
}

struct Part<'a> {
    name: &'a str,
    dtype: Dtype,
    bytes: &'a [u8],
    length: usize,
}

/// The bytes may lie anywhere in their file, so they get their type only on the device.
fn convert<Stored: Float, T: Float>(stream: &Stream, bytes: &[u8], to: ViewMut<T>) -> Result<()> {
    let mut stored = stream.zeros::<Stored>(to.len())?;
    stream.upload_into(bytes, stored.view_mut().cast()?)?;
    Ok(Convert::new(1, to.len()).run(stream, &stored, to)?)
}
