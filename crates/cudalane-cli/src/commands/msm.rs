//! `cudalane msm`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::cast_slice;
use clap::{Args, ValueEnum};
use cudalane_ops::msm::{Bls12_381G1, Bn254G1, Check, Curve, Msm, Scalar};
use rayon::prelude::*;

use crate::device::Choice;
use crate::job::JobOptions;
use crate::npy::Input;

#[derive(Args)]
pub struct Options {
    /// Plain x and y as uint64[n, 2, L], the least significant limb first; (0, 0) is infinity
    #[arg(value_name = "BASES.npy")]
    bases: PathBuf,
    /// Plain values below the group's order, as uint64[n, 4]
    #[arg(value_name = "SCALARS.npy")]
    scalars: PathBuf,
    /// The curve, on whose G1 the bases lie. L is 4 for bn254 and 6 for bls12-381
    #[arg(long)]
    curve: CurveName,
    /// Also refuse a base that is on the curve but not in G1
    #[arg(long)]
    check_subgroup: bool,
    #[command(flatten)]
    job: JobOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum CurveName {
    Bn254,
    #[value(name = "bls12-381")]
    Bls12_381,
}

impl Options {
    pub fn run(self, device: Choice) -> Result<()> {
        match self.curve {
            CurveName::Bn254 => self.run_on(Bn254G1, device),
            CurveName::Bls12_381 => self.run_on(Bls12_381G1, device),
        }
    }

    fn run_on<C: Curve>(self, curve: C, device: Choice) -> Result<()> {
        let ([bases, scalars], []) = Input::open_all([&*self.bases, &self.scalars], [])?;
        let limbs = size_of::<C::Point>() / size_of::<[u64; 2]>();
        let len = match *bases.shape() {
            [len, 2, found] if found == limbs => len,
            _ => bail!("{}: its shape is {:?}, not [n, 2, {limbs}]", bases.name(), bases.shape()),
        };
        ensure!(
            scalars.shape() == [len, 4],
            "{}: its shape is {:?}, not [{len}, 4], as there are {len} bases",
            scalars.name(),
            scalars.shape()
        );

        let job = self.job.start(device)?;
        let (stream, msm, shape) = (&job.stream, Msm::new(curve), [2, limbs]);
        let mut sum = job.result::<u64>(&shape)?;
        if job.is_dry_run() {
            let (bases, scalars) = (job.upload::<u64>(bases)?, job.upload::<u64>(scalars)?);
            msm.run(stream, bases.view().cast()?, scalars.view().cast()?, sum.view_mut().cast()?)?;
            return job.finish(&sum, &shape);
        }
        let (bases_name, scalars_name) = (bases.name(), scalars.name());
        let bases = job.read::<u64>(bases).context(bases_name.clone())?;
        let scalars = job.read::<u64>(scalars).context(scalars_name.clone())?;
        let (bases, scalars) = (cast_slice(&bases), cast_slice::<_, Scalar>(&scalars));

        let field = C::scalar_field();
        if let Some(index) = scalars.par_iter().position_first(|&x| !field.contains(x)) {
            bail!("{scalars_name}: the scalar at index {index} is not below the group's order");
        }
        let check = if self.check_subgroup { Check::InSubgroup } else { Check::OnCurve };
        msm.check_from_host(stream, bases, check).context(bases_name)?;
        msm.run_from_host(stream, bases, scalars, sum.view_mut().cast()?)?;
        job.finish(&sum, &shape)
    }
}
