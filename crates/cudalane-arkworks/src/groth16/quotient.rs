//! From an assignment z to the coefficients of (Az·Bz − Cz)/(Xⁿ − 1).

use std::sync::atomic::{AtomicUsize, Ordering};

use ark_relations::gr1cs::Matrix;
use cudalane::{Buffer, Result, Stream, View};
use cudalane_ops::field::{Field, Form, Vectors};
use cudalane_ops::msm::Scalar;
use cudalane_ops::ntt::Ntt;
use rayon::prelude::*;

use super::invalid;
use crate::ScalarField;

/// Az, Bz and Cz, if every constraint holds.
pub(super) fn evaluate<F: ScalarField>(matrices: &[Matrix<F>; 3], z: &[F]) -> Result<[Vec<F>; 3]> {
    let dot = |row: &[(F, usize)]| {
        row.iter().try_fold(F::ZERO, |sum, (factor, variable)| {
            z.get(*variable).map(|&x| sum + if *factor == F::ONE { x } else { x * factor })
        })
    };
    let mut products = [(); 3].map(|()| Vec::new());
    for (product, matrix) in products.iter_mut().zip(matrices) {
        let first_unknown = AtomicUsize::new(usize::MAX);
        let value = |(i, row): (usize, &Vec<_>)| {
            dot(row).unwrap_or_else(|| {
                first_unknown.fetch_min(i, Ordering::Relaxed);
                F::ZERO
            })
        };
        matrix.par_iter().enumerate().map(value).collect_into_vec(product);
        if let i @ ..usize::MAX = first_unknown.into_inner() {
            return Err(invalid(format!(
                "constraint {i} names a variable past the assignment's {}",
                z.len()
            )));
        }
    }
    let [a, b, c] = &products;
    match (0..a.len()).into_par_iter().find_first(|&i| a[i] * b[i] != c[i]) {
        Some(i) => Err(invalid(format!("the assignment does not satisfy constraint {i}"))),
        None => Ok(products),
    }
}

/// The transforms over a domain and over its coset, where Xⁿ − 1 is a constant.
pub(super) struct Quotient {
    size: usize,
    domain: Ntt<Scalar>,
    coset: Ntt<Scalar>,
    vectors: Vectors<Field<Scalar>>,
    /// The inverse of that constant.
    scale: Scalar,
}

impl Quotient {
    pub fn new<F: ScalarField>(stream: &Stream, size: usize) -> Result<Self> {
        let field = crate::fft::field::<F>()?;
        let (domain, shift) = (Ntt::new(stream, &field, size)?, field.generator());
        Ok(Self {
            size,
            coset: domain.with_shift(shift)?,
            domain,
            vectors: Vectors::new(&field).with_form(Form::Montgomery),
            scale: field.inverse(field.sub(field.pow(shift, size as u64), [1, 0, 0, 0])),
        })
    }

    /// As libsnark's reduction has it, the `inputs` follow the constraints in Az.
    pub fn run(
        &self,
        stream: &Stream,
        [a, b, c]: [&[Scalar]; 3],
        inputs: View<'_, Scalar>,
    ) -> Result<Buffer<Scalar>> {
        let coefficients = |product: &[Scalar], rest: View<'_, Scalar>| -> Result<_> {
            let (mut values, len) = (stream.zeros(self.size)?, product.len());
            stream.upload_into(product, values.slice_mut(..len)?)?;
            stream.copy(rest, values.slice_mut(len..len + rest.len())?)?;
            self.domain.inverse_in_place(stream, &mut values).map(|()| values)
        };
        let nothing = inputs.slice(..0)?;
        let (mut h, mut b) = (coefficients(a, inputs)?, coefficients(b, nothing)?);
        self.coset.forward_in_place(stream, &mut h)?;
        self.coset.forward_in_place(stream, &mut b)?;
        self.vectors.mul_in_place(stream, &mut h, &b)?;
        drop(b);
        self.coset.inverse_in_place(stream, &mut h)?;
        // The transform is linear, so Cz need not go to the coset and back.
        self.vectors.sub_in_place(stream, &mut h, &coefficients(c, nothing)?)?;
        self.vectors.scale_in_place(stream, &mut h, self.scale).map(|()| h)
    }
}
