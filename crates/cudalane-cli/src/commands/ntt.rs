//! `cudalane ntt` and `cudalane lde`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use cudalane_ops::ntt::{Batch, Element, Field, Lde, Ntt, Order};
use num_bigint::BigUint;
use rayon::prelude::*;

use crate::device::Choice;
use crate::job::JobOptions;
use crate::npy::{self, Input};

#[derive(Args)]
pub struct NttOptions {
    #[command(flatten)]
    common: Common,
    /// Undo the forward transform with the same shift
    #[arg(long)]
    inverse: bool,
}

#[derive(Args)]
pub struct LdeOptions {
    #[command(flatten)]
    common: Common,
    /// How many times more evaluations there are than coefficients: a power of two
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    factor: usize,
}

#[derive(Args)]
struct Common {
    /// Plain values, with an optional leading batch axis: n uint32 for the 31-bit fields, n uint64
    /// for Goldilocks, and otherwise n × 4 uint64, least significant limb first
    #[arg(value_name = "IN.npy")]
    input: PathBuf,
    /// The prime field
    #[arg(long)]
    field: FieldName,
    /// Natural or bit-reversed, for the input and then the output
    #[arg(long, default_value = "nn", value_parser = order_parser())]
    order: Order,
    /// The roots of unity are powers of this, in decimal or 0x hexadecimal; by default the field's
    #[arg(long, value_name = "G", value_parser = parse_integer, allow_negative_numbers = true)]
    generator: Option<BigUint>,
    /// The coset's shift; by default 1 for ntt, and the generator for lde
    #[arg(long, value_name = "S", value_parser = parse_integer, allow_negative_numbers = true)]
    shift: Option<BigUint>,
    #[command(flatten)]
    job: JobOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum FieldName {
    Bn254,
    #[value(name = "bls12-381")]
    Bls12_381,
    Goldilocks,
    Babybear,
    Koalabear,
}

#[derive(Clone, Copy)]
enum Work {
    Forward,
    Inverse,
    Extend { factor: usize },
}

fn order_parser() -> impl TypedValueParser<Value = Order> {
    PossibleValuesParser::new(["nn", "nr", "rn", "rr"]).map(|name| match name.as_str() {
        "nn" => Order::Nn,
        "nr" => Order::Nr,
        "rn" => Order::Rn,
        _ => Order::Rr,
    })
}

fn parse_integer(text: &str) -> Result<BigUint> {
    ensure!(!text.starts_with('-'), "it is negative; add the field's modulus to it");
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    BigUint::parse_bytes(digits.as_bytes(), radix).context("it is not a whole number")
}

fn integer<E: Element>(x: E) -> BigUint {
    BigUint::from_bytes_le(bytemuck::bytes_of(&x))
}

fn element<E: Element>(field: &Field<E>, name: &str, x: &BigUint) -> Result<E> {
    let p = integer(field.modulus());
    ensure!(*x < p, "the {name} {x} is not below the modulus {p}");
    let mut bytes = x.to_bytes_le();
    bytes.resize(size_of::<E>(), 0);
    Ok(bytemuck::pod_read_unaligned(&bytes))
}

impl NttOptions {
    pub fn run(self, device: Choice) -> Result<()> {
        self.common.run(device, if self.inverse { Work::Inverse } else { Work::Forward })
    }
}

impl LdeOptions {
    pub fn run(self, device: Choice) -> Result<()> {
        self.common.run(device, Work::Extend { factor: self.factor })
    }
}

impl Common {
    fn run(&self, device: Choice, work: Work) -> Result<()> {
        match self.field {
            FieldName::Bn254 => self.run_in::<_, u64>(Field::bn254(), device, work),
            FieldName::Bls12_381 => self.run_in::<_, u64>(Field::bls12_381(), device, work),
            FieldName::Goldilocks => self.run_in::<_, u64>(Field::goldilocks(), device, work),
            FieldName::Babybear => self.run_in::<_, u32>(Field::baby_bear(), device, work),
            FieldName::Koalabear => self.run_in::<_, u32>(Field::koala_bear(), device, work),
        }
    }

    /// Files hold each element as one or more `Limb`s.
    fn run_in<E: Element, Limb: npy::Element>(
        &self,
        mut field: Field<E>,
        device: Choice,
        work: Work,
    ) -> Result<()> {
        if let Some(generator) = &self.generator {
            field = field.with_generator(element(&field, "generator", generator)?)?;
        }
        let shift = self.shift.as_ref().map(|shift| element(&field, "shift", shift)).transpose()?;
        let input = Input::open(&self.input)?;
        let mut shape = input.shape().to_vec();
        let axis = length_axis(&input, size_of::<E>() / size_of::<Limb>())?;
        let (len, batch) = (shape[axis], Batch::Contiguous(shape[..axis].iter().product()));

        let job = self.job.start(device)?;
        let stream = &job.stream;
        let axes = shape[..=axis].to_vec();
        let check =
            |limbs: &mut [Limb]| self.check_values(&field, bytemuck::cast_slice(limbs), &axes);
        let result = if let Work::Extend { factor } = work {
            let plan =
                Lde::new(stream, &field, len, factor)?.with_order(self.order).with_batch(batch);
            let plan = shift.map_or(Ok(plan.clone()), |shift| plan.with_shift(shift))?;
            shape[axis] *= factor;
            let mut evaluations = job.result::<Limb>(&shape)?;
            let coefficients = job.upload_checked(input, check)?;
            plan.extend(stream, coefficients.view().cast()?, evaluations.view_mut().cast()?)?;
            evaluations
        } else {
            let plan = Ntt::new(stream, &field, len)?.with_order(self.order).with_batch(batch);
            let plan = shift.map_or(Ok(plan.clone()), |shift| plan.with_shift(shift))?;
            let mut data = job.upload_checked(input, check)?;
            match work {
                Work::Inverse => plan.inverse_in_place(stream, data.view_mut().cast()?)?,
                _ => plan.forward_in_place(stream, data.view_mut().cast()?)?,
            }
            data
        };
        job.finish(&result, &shape)
    }

    /// `shape` is the file's, without any axis of limbs.
    fn check_values<E: Element>(
        &self,
        field: &Field<E>,
        values: &[E],
        shape: &[usize],
    ) -> Result<()> {
        if self.field == FieldName::Goldilocks {
            return Ok(());
        }
        let Some(i) = values.par_iter().position_first(|&x| !field.contains(x)) else {
            return Ok(());
        };
        let index = npy::show_index(shape, i);
        let (x, p) = (integer(values[i]), integer(field.modulus()));
        bail!("the value at index {index}, {x}, is outside the field, whose modulus is {p}")
    }
}

/// The axis along which to transform, in a file whose elements have this many limbs.
fn length_axis(input: &Input, limbs: usize) -> Result<usize> {
    let limb_axes: &[usize] = if limbs > 1 { &[limbs] } else { &[] };
    let tail = if limbs > 1 { format!(", {limbs}") } else { String::new() };
    match input.shape().strip_suffix(limb_axes) {
        Some(axes @ ([_] | [_, _])) => Ok(axes.len() - 1),
        _ => bail!(
            "{}: its shape is {:?}, but this field needs [n{tail}] or [batch, n{tail}]",
            input.name(),
            input.shape()
        ),
    }
}
