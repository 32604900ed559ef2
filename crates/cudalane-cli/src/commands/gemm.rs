//! `cudalane gemm`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use cudalane_ops::Gemm;

use crate::device::Choice;
use crate::job::JobOptions;
use crate::npy::Input;

#[derive(Args)]
pub struct Options {
    /// An m × k matrix
    #[arg(value_name = "A.npy")]
    a: PathBuf,
    /// A k × n matrix
    #[arg(value_name = "B.npy")]
    b: PathBuf,
    /// The factor of A·B
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_hyphen_values = true)]
    alpha: f32,
    /// The factor of C0; by default 0, which ignores its values
    #[arg(long, value_name = "X", requires = "c", allow_hyphen_values = true)]
    beta: Option<f32>,
    /// An m × n matrix to add, times beta
    #[arg(long, value_name = "C0.npy", requires = "beta")]
    c: Option<PathBuf>,
    #[command(flatten)]
    job: JobOptions,
}

impl Options {
    pub fn run(self, device: Choice) -> Result<()> {
        const AXES: [&str; 2] = ["rows", "columns"];
        let (a, b) = (Input::open(&self.a)?, Input::open(&self.b)?);
        let ([m, k], [rows, n]) = (a.dimensions(AXES)?, b.dimensions(AXES)?);
        ensure!(
            k == rows,
            "the shapes do not match: {} is {m} × {k} and {} is {rows} × {n}, so the inner \
             dimensions are {k} and {rows}",
            a.name(),
            b.name()
        );
        let addend = self.c.as_deref().map(Input::open).transpose()?;
        if let Some(addend) = &addend {
            let [rows, columns] = addend.dimensions(AXES)?;
            ensure!(
                [rows, columns] == [m, n],
                "the shapes do not match: {} is {rows} × {columns}, and the product is {m} × {n}",
                addend.name()
            );
        }

        let job = self.job.start(device)?;
        // C comes first, so that one that is too large is refused before any file is read.
        let mut c = match addend {
            Some(addend) => job.upload::<f32>(addend)?,
            None => job.result(&[m, n])?,
        };
        let (a, b) = (job.upload(a)?, job.upload(b)?);
        let gemm = Gemm::new(m, n, k).alpha(self.alpha).beta(self.beta.unwrap_or(0.0));
        gemm.run(&job.stream, &a, &b, &mut c)?;
        job.finish(&c, &[m, n])
    }
}
