//! `cudalane attention`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use cudalane::{Device, Profile};
use cudalane_ops::Attention;

use crate::device::Choice;
use crate::job::JobOptions;
use crate::npy::Input;

#[derive(Args)]
pub struct Options {
    /// The queries: [batch, heads, queries, dimension]
    #[arg(value_name = "Q.npy")]
    q: PathBuf,
    /// The keys: [batch, key heads, keys, dimension], where the key heads divide the heads
    #[arg(value_name = "K.npy")]
    k: PathBuf,
    /// The values, with the shape of the keys
    #[arg(value_name = "V.npy")]
    v: PathBuf,
    /// The factor of Q·Kᵀ; by default 1/√dimension
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    scale: Option<f32>,
    /// Hide later keys from each query, so that the last query sees them all
    #[arg(long)]
    causal: bool,
    #[command(flatten)]
    job: JobOptions,
}

impl Options {
    pub fn run(self, device: Choice) -> Result<()> {
        const AXES: [&str; 4] = ["batch", "heads", "sequence", "dimension"];
        let (q, k, v) = (Input::open(&self.q)?, Input::open(&self.k)?, Input::open(&self.v)?);
        let shape @ [batch, heads, queries, dimension] = q.dimensions(AXES)?;
        let like_k @ [_, key_heads, keys, _] = k.dimensions(AXES)?;
        let like_v = v.dimensions(AXES)?;
        ensure!(
            like_k == [batch, key_heads, keys, dimension],
            "the shapes do not match: {} is {shape:?} and {} is {like_k:?}, but the batch and the \
             dimension must be the same",
            q.name(),
            k.name()
        );
        ensure!(
            like_v == like_k,
            "the shapes do not match: {} is {like_k:?} and {} is {like_v:?}",
            k.name(),
            v.name()
        );
        let attention = Attention::new(batch, heads, queries, keys, dimension);
        let attention = attention.key_heads(key_heads).causal(self.causal);
        let attention = self.scale.map_or(attention, |scale| attention.scale(scale));

        // A dry run makes the operation's own checks, before any time goes into reading files.
        let plan = Device::dry_run(Profile::h100()).stream()?;
        let (like_q, like_k) = (plan.zeros::<f32>(q.len())?, plan.zeros(k.len())?);
        attention.run(&plan, &like_q, &like_k, &like_k, &mut plan.zeros(q.len())?)?;

        let job = self.job.start(device)?;
        let mut out = job.result::<f32>(&shape)?;
        let (q, k, v) = (job.upload(q)?, job.upload(k)?, job.upload(v)?);
        attention.run(&job.stream, &q, &k, &v, &mut out)?;
        job.finish(&out, &shape)
    }
}
