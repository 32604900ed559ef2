//! `cudalane merkle`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use cudalane_ops::field::Field;
use cudalane_ops::merkle::{DIGEST_LEN, Matrix, Merkle};
use cudalane_ops::poseidon2::Poseidon2;
use rayon::prelude::*;

use crate::device::Choice;
use crate::job::JobOptions;
use crate::npy::{self, Input};

#[derive(Args)]
pub struct Options {
    /// Matrices of plain uint32 values. Each height is the tallest over a power of two, rounded up
    #[arg(value_name = "MATRIX.npy", required = true)]
    inputs: Vec<PathBuf>,
    /// The prime field
    #[arg(long)]
    field: FieldName,
    /// The width of the permutation that hashes rows. Compression's is 16
    #[arg(long, default_value = "16", value_parser = width_parser())]
    width: usize,
    /// Write the layer that is this far below the root, and not the root
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    cap_height: usize,
    #[command(flatten)]
    job: JobOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum FieldName {
    Babybear,
    Koalabear,
}

fn width_parser() -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(["16", "24"]).try_map(|width| width.parse())
}

impl Options {
    pub fn run(self, device: Choice) -> Result<()> {
        let field = match self.field {
            FieldName::Babybear => Field::baby_bear(),
            FieldName::Koalabear => Field::koala_bear(),
        };
        let open = |path: &PathBuf| {
            let input = Input::open(path)?;
            match *input.shape() {
                [rows, columns] => Ok((input, [rows, columns])),
                _ => {
                    bail!("{}: its shape is {:?}, not [rows, columns]", input.name(), input.shape())
                }
            }
        };
        let inputs = self.inputs.iter().map(open).collect::<Result<Vec<_>>>()?;

        let job = self.job.start(device)?;
        let (stream, p) = (&job.stream, u64::from(field.modulus()));
        let upload = |(input, shape): (Input, [usize; 2])| {
            Ok((job.upload_checked(input, |values| encode(values, p, &shape))?, shape))
        };
        let buffers = inputs.into_iter().map(upload).collect::<Result<Vec<_>>>()?;
        let matrices = buffers.iter().map(|(data, [m, n])| Ok(Matrix::row_major(data, *m, *n)?));
        let merkle =
            Merkle::new(&Poseidon2::new(&field, self.width)?, &Poseidon2::new(&field, 16)?)?;
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        let tree = merkle.with_cap_height(self.cap_height).commit(stream, &matrices)?;

        let shape = [tree.cap().len() / DIGEST_LEN, DIGEST_LEN];
        let mut cap = job.result::<u32>(&shape)?;
        if !job.is_dry_run() {
            let inverse = field.pow(((1 << 32) % p) as u32, p - 2);
            let mut words = stream.download(tree.cap())?;
            words.par_iter_mut().for_each(|word| *word = field.mul(*word, inverse));
            stream.upload_into(&words, &mut cap)?;
        }
        job.finish(&cap, &shape)
    }
}

/// Checks a file's plain values, and puts them in Montgomery form.
fn encode(values: &mut [u32], p: u64, shape: &[usize]) -> Result<()> {
    if let Some(i) = values.par_iter().position_first(|&x| u64::from(x) >= p) {
        let (index, x) = (npy::show_index(shape, i), values[i]);
        bail!("the value at index {index}, {x}, is outside the field, whose modulus is {p}");
    }
    values.par_iter_mut().for_each(|x| *x = ((u64::from(*x) << 32) % p) as u32);
    Ok(())
}
