//! Evaluates an arkworks polynomial on a coset, with no conversion on the way in or out.

use ark_bn254::Fr;
use ark_ff::{FftField, PrimeField};
use ark_poly::{EvaluationDomain, Radix2EvaluationDomain};
use cudalane::Device;
use cudalane_ops::ntt::{Field, Ntt};

const LEN: usize = 1 << 16;

/// The elements as they lie in memory, in Montgomery form.
fn limbs(elements: &mut [Fr]) -> &mut [[u64; 4]] {
    const { assert!(size_of::<Fr>() == 32 && align_of::<Fr>() == 8) };
    // SAFETY: an `Fr` holds only an array of four limbs, which fills it, and any limbs are sound.
    unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), elements.len()) }
}

fn main() -> cudalane::Result<()> {
    let mut values: Vec<Fr> = (0..LEN as u64).map(|j| Fr::from(j * j + 1)).collect();
    let shift = Fr::GENERATOR;
    let coset = Radix2EvaluationDomain::new_coset(LEN, shift).expect("BN254 has this domain");
    let expected = coset.fft(&values);

    let stream = Device::auto()?.stream()?;
    // Unlike the data, the shift is a plain integer.
    let ntt = Ntt::new(&stream, &Field::bn254(), LEN)?.with_shift(shift.into_bigint().0)?;
    let mut data = stream.upload(limbs(&mut values))?;
    ntt.forward_in_place(&stream, &mut data)?;
    stream.download_into(&data, limbs(&mut values))?;

    assert!(values == expected);
    println!("{LEN} evaluations on {} match arkworks", stream.device());
    Ok(())
}
