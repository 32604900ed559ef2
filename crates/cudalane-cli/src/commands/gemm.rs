//! `cudalane gemm`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use cudalane_ops::{Float, Gemm, bf16, f16};

use super::broadcast::{Matmul, Run, show_shape};
use crate::device::Choice;
use crate::job::JobOptions;
use crate::npy::{Dtype, Element, Input};

#[derive(Args)]
pub struct Options {
    /// An m × k matrix, a batch of them, or a vector of k
    #[arg(value_name = "A.npy")]
    a: PathBuf,
    /// A k × n matrix, a batch of them, or a vector of k
    #[arg(value_name = "B.npy")]
    b: PathBuf,
    /// The factor of A·B
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_hyphen_values = true, value_parser = super::factor)]
    alpha: f32,
    /// The factor of C0; by default 0, which ignores its values
    #[arg(long, value_name = "X", requires = "c", allow_hyphen_values = true, value_parser = super::factor)]
    beta: Option<f32>,
    /// An array of the product's shape to add, times beta
    #[arg(long, value_name = "C0.npy", requires = "beta")]
    c: Option<PathBuf>,
    /// The type that the inputs are converted to, and that of the result
    #[arg(long, value_name = "TYPE", value_enum, default_value_t)]
    dtype: Dtype,
    #[command(flatten)]
    job: JobOptions,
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
        let ([a, b], [addend]) = Input::open_all([&self.a, &self.b], [self.c.as_deref()])?;
        let product @ Matmul { sizes: [m, n, k], result: shape, .. } = &Matmul::new(&a, &b)?;
        if let Some(addend) = &addend {
            ensure!(
                addend.shape() == shape,
                "the shapes do not match: {} is {}, and the product is {}",
                addend.name(),
                show_shape(addend.shape()),
                show_shape(shape)
            );
        }

        let job = self.job.start(device)?;
        // C comes first, so that one that is too large is refused before any file is read.
        let mut c = match addend {
            Some(addend) => job.upload::<T>(addend)?,
            None => job.result(shape)?,
        };
        let (a, b) = (job.upload(a)?, job.upload(b)?);
        let gemm = Gemm::new(*m, *n, *k).alpha(self.alpha).beta(self.beta.unwrap_or(0.0));
        for Run { count, strides: [step_a, step_b], offsets: [in_a, in_b, in_c] } in product.runs()
        {
            let gemm = gemm.batches(count).batch_strides(step_a, step_b, m * n);
            gemm.run(&job.stream, a.slice(in_a..)?, b.slice(in_b..)?, c.slice_mut(in_c..)?)?;
        }
        job.finish(&c, shape)
    }
}
