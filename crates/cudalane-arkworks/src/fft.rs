//! Transforms over arkworks' slices.

use std::marker::PhantomData;

use ark_poly::Radix2EvaluationDomain;
use cudalane::{Result, Stream};
use cudalane_ops::ntt::{Field, Ntt};

use crate::layout::{limbs, limbs_mut};
use crate::{ScalarField, invalid};

/// The transforms of a radix-2 domain or of a coset of one, with the same results as its own.
#[derive(Debug)]
#[doc(alias = "NTT")]
pub struct Fft<F: ScalarField> {
    stream: Stream,
    ntt: Ntt<[u64; 4]>,
    size: usize,
    field: PhantomData<F>,
}

pub(crate) fn field<F: ScalarField>() -> Result<Field<[u64; 4]>> {
    Field::new(F::MODULUS.0, F::GENERATOR.into_bigint().0)
}

impl<F: ScalarField> Fft<F> {
    /// Plans both directions.
    ///
    /// # Errors
    /// If the domain's root of unity is not the one that `F::GENERATOR` gives, or the device fails.
    pub fn new(stream: &Stream, domain: &Radix2EvaluationDomain<F>) -> Result<Self> {
        let (field, size) = (field::<F>()?, domain.size as usize);
        if field.root_of_unity(size)? != domain.group_gen.into_bigint().0 {
            let message =
                "the domain's root of unity is not g^((p − 1)/size) for the field's generator g";
            return Err(invalid("fft", message));
        }
        let ntt = Ntt::new(stream, &field, size)?.with_shift(domain.offset.into_bigint().0)?;
        Ok(Self { stream: stream.clone(), ntt, size, field: PhantomData })
    }

    /// Turns coefficients into evaluations over the domain.
    ///
    /// # Errors
    /// Unless there is a value for each point of the domain.
    pub fn fft_in_place(&self, values: &mut [F]) -> Result<()> {
        self.run(values, false)
    }

    /// Turns evaluations over the domain into coefficients.
    ///
    /// # Errors
    /// Unless there is a value for each point of the domain.
    pub fn ifft_in_place(&self, values: &mut [F]) -> Result<()> {
        self.run(values, true)
    }

    fn run(&self, values: &mut [F], is_inverse: bool) -> Result<()> {
        let Self { stream, ntt, size, .. } = self;
        if values.len() != *size {
            return Err(invalid(
                "fft",
                format!("there are {} values for a domain of {size}", values.len()),
            ));
        }
        let mut data = stream.upload(limbs(values))?;
        match is_inverse {
            true => ntt.inverse_in_place(stream, &mut data)?,
            false => ntt.forward_in_place(stream, &mut data)?,
        }
        stream.download_into(&data, limbs_mut(values))
    }
}
