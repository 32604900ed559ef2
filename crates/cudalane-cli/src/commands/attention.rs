//! `cudalane attention`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use cudalane::{Device, Profile};
use cudalane_ops::{Attention, AttentionExtras, Float, bf16, f16};

use crate::device::Choice;
use crate::job::JobOptions;
use crate::npy::{Dtype, Element, Input, Seen, Term, element_count};

#[derive(Args)]
pub struct Options {
    /// The queries: [batch, heads, queries, dimension]. The batch, or it and the heads, may be left out
    #[arg(value_name = "Q.npy")]
    q: PathBuf,
    /// The keys: [batch, key heads, keys, dimension], where the key heads divide the heads
    #[arg(value_name = "K.npy")]
    k: PathBuf,
    /// The values, with the shape of the keys but for their dimension, which is the result's
    #[arg(value_name = "V.npy")]
    v: PathBuf,
    /// The factor of Q·Kᵀ; by default 1/√dimension
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = super::factor)]
    scale: Option<f32>,
    /// Hide later keys from each query, so that the last query sees them all
    #[arg(long)]
    causal: bool,
    /// Let a query see only its own position and the N - 1 before. It implies --causal
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    window: Option<usize>,
    /// Replace each score by X·tanh(score / X), before the mask
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = super::factor)]
    softcap: Option<f32>,
    /// Booleans, where true is seen, or floats to add to the scores. It is broadcast to [batch, heads, queries, keys]
    #[arg(long, value_name = "M.npy")]
    mask: Option<PathBuf>,
    /// How many keys each batch entry has. The causal mask and the window align to that
    #[arg(long, value_name = "L.npy")]
    key_lengths: Option<PathBuf>,
    /// The type that the inputs are converted to, and that of the result
    #[arg(long, value_name = "TYPE", value_enum, default_value_t)]
    dtype: Dtype,
    #[command(flatten)]
    job: JobOptions,
}

/// The shape, with ones for the leading axes that it leaves out.
fn four_axes(input: &Input) -> Result<[usize; 4]> {
    match *input.shape() {
        [sequence, dimension] => Ok([1, 1, sequence, dimension]),
        [heads, sequence, dimension] => Ok([1, heads, sequence, dimension]),
        [batch, heads, sequence, dimension] => Ok([batch, heads, sequence, dimension]),
        ref shape => bail!(
            "{}: its shape is {shape:?}, but it needs 2 to 4 dimensions: [batch, heads, sequence, dimension]",
            input.name()
        ),
    }
}

/// The strides that broadcast `mask` to the shape of the `scores`, by NumPy's rule.
fn mask_strides(mask: &Input, scores: [usize; 4]) -> Result<[usize; 4]> {
    let (shape, mut strides, mut step) = (mask.shape(), [0; 4], 1usize);
    let mut aligned = shape.iter().rev().zip(scores.iter().rev());
    ensure!(
        shape.len() <= 4 && aligned.all(|(&size, &wanted)| size == 1 || size == wanted),
        "{}: its shape is {shape:?}, which does not broadcast to the scores' {scores:?}: \
         [batch, heads, queries, keys]",
        mask.name()
    );
    for (stride, &size) in strides.iter_mut().rev().zip(shape.iter().rev()) {
        *stride = if size == 1 { 0 } else { step };
        step = step.saturating_mul(size);
    }
    Ok(strides)
}

fn check_key_lengths(lengths: &[u32], keys: usize) -> Result<()> {
    match lengths.iter().enumerate().find(|&(_, &length)| length as usize > keys) {
        Some((index, length)) => bail!("the value at index {index}, {length}, is too long"),
        None => Ok(()),
    }
}

impl Options {
    pub fn run(self, device: Choice) -> Result<()> {
        match self.dtype {
            Dtype::Float32 => self.run_in::<f32>(device),
            Dtype::Float16 => self.run_in::<f16>(device),
            Dtype::Bfloat16 => self.run_in::<bf16>(device),
        }
    }

    fn run_in<T: Float + Element>(self, device: Choice) -> Result<()>
    where
        Term<T>: Element,
    {
        let optional = [self.mask.as_deref(), self.key_lengths.as_deref()];
        let ([q, k, v], [mask, lengths]) = Input::open_all([&self.q, &self.k, &self.v], optional)?;
        let [batch, heads, queries, dimension] = four_axes(&q)?;
        let like_k @ [_, key_heads, keys, _] = four_axes(&k)?;
        let mismatch = |a: &Input, b: &Input| {
            let [a, b] = [a, b].map(|input| format!("{} is {:?}", input.name(), input.shape()));
            format!("the shapes do not match: {a} and {b}")
        };
        ensure!(
            k.shape().len() == q.shape().len(),
            "{}, but they need the same axes of [batch, heads, sequence, dimension]",
            mismatch(&q, &k)
        );
        ensure!(
            like_k == [batch, key_heads, keys, dimension],
            "{}, but the batch and the dimension must be the same",
            mismatch(&q, &k)
        );
        let (axes, [.., value_dimension]) = (q.shape().len() - 1, four_axes(&v)?);
        ensure!(
            v.shape()[..v.shape().len() - 1] == k.shape()[..axes],
            "{}, but only their last axes may differ",
            mismatch(&k, &v)
        );
        if let Some(lengths) = &lengths {
            let (name, shape) = (lengths.name(), lengths.shape());
            ensure!(
                lengths.len() == batch && shape.iter().all(|&size| size == 1 || size == batch),
                "{name}: its shape is {shape:?}, but it needs one length for each of {batch} batch entries"
            );
        }
        let shape = &[&q.shape()[..axes], &[value_dimension]].concat();
        let strides = mask.as_ref().map(|mask| mask_strides(mask, [batch, heads, queries, keys]));
        let mut attention = Attention::new(batch, heads, queries, keys, dimension);
        attention =
            attention.key_heads(key_heads).value_dimension(value_dimension).causal(self.causal);
        attention = self.scale.into_iter().fold(attention, Attention::scale);
        attention = self.window.into_iter().fold(attention, Attention::window);
        attention = self.softcap.into_iter().fold(attention, Attention::softcap);
        attention = strides.transpose()?.into_iter().fold(attention, Attention::mask_strides);

        // A dry run makes the operation's own checks, before any time goes into reading files.
        let plan = Device::dry_run(Profile::h100()).stream()?;
        let [like_q, like_k, like_v] = [&q, &k, &v].map(|input| plan.zeros::<T>(input.len()));
        let like_out = element_count(shape).context("the result's size overflows")?;
        attention.run(&plan, &like_q?, &like_k?, &like_v?, &mut plan.zeros(like_out)?)?;

        let job = self.job.start(device)?;
        let mut out = job.result::<T>(shape)?;
        let lengths =
            lengths.map(|all| job.upload_checked(all, |all| check_key_lengths(all, keys)));
        let lengths = lengths.transpose().with_context(|| {
            format!("the key lengths must be integers from 0 to the {keys} keys")
        })?;
        let (booleans, terms) = match mask {
            Some(mask) if mask.check_type::<Seen>().is_ok() => {
                (Some(job.upload::<Seen>(mask)?), None)
            }
            mask => (None, mask.map(|mask| job.upload::<Term<T>>(mask)).transpose()?),
        };
        let mut extras = lengths.iter().fold(AttentionExtras::new(), AttentionExtras::key_lengths);
        if let Some(booleans) = &booleans {
            extras = extras.boolean_mask(booleans.view().cast()?);
        }
        if let Some(terms) = &terms {
            extras = extras.additive_mask(terms.view().cast()?);
        }
        let (q, k, v) = (job.upload(q)?, job.upload(k)?, job.upload(v)?);
        attention.run_with(&job.stream, &q, &k, &v, extras, &mut out)?;
        job.finish(&out, shape)
    }
}
