//! Every size, order, coset and direction of the transforms, and the vector operations.

#![allow(unexpected_cfgs, reason = "`MontConfig` tests for a feature of its caller")]

use ark_bn254::Fr;
use ark_ff::{Fp256, MontBackend, MontConfig, PrimeField};
use ark_poly::{EvaluationDomain, Radix2EvaluationDomain};
use cudalane::{Device, DeviceKind, ErrorKind};
use cudalane_arkworks::{Fft, ScalarField};
use cudalane_ops::field::{Form, Vectors};
use cudalane_ops::ntt::{Field, Ntt};
use testkit::{Context, Outcome, Suite, assert_error, ensure};

use crate::orders::check;
use crate::raw;

#[derive(MontConfig)]
#[modulus = "28948022309329048855892746252171976963363056481941560715954676764349967630337"]
#[generator = "5"]
struct PallasConfig;
type Pallas = Fp256<MontBackend<PallasConfig, 4>>;

pub fn add(suite: &mut Suite) {
    suite.on_devices("ntt::bn254", |device| transforms::<Fr>(device, Field::bn254(), 21));
    suite.on_devices("ntt::bls12_381", |device| {
        transforms::<ark_bls12_381::Fr>(device, Field::bls12_381(), 19)
    });
    suite.on_devices("ntt::pallas", |device| {
        transforms::<Pallas>(device, Field::new(Pallas::MODULUS.0, [5, 0, 0, 0])?, 18)
    });
    suite.on_devices("ntt::vectors", vectors);
    suite.test("ntt::misuse_is_named", &[], misuse);
}

/// The lengths to try: up to 2^`most_bits` on a GPU, and a sixteenth of that on the CPU.
fn lengths(device: &Device, most_bits: u32) -> impl Iterator<Item = usize> {
    let fewer = if device.kind() == DeviceKind::Cpu { 4 } else { 0 };
    (0..=most_bits - fewer).map(|bits| 1 << bits)
}

fn transforms<F: ScalarField>(device: &Device, field: Field<[u64; 4]>, most_bits: u32) -> Outcome {
    let stream = device.stream()?;
    for len in lengths(device, most_bits) {
        let next = |x: &F| Some(x.square() + F::ONE);
        let x: Vec<F> =
            std::iter::successors(Some(-F::from(3 + len as u64)), next).take(len).collect();
        for shift in [F::ONE, x[len / 2]] {
            let domain = Radix2EvaluationDomain::new_coset(len, shift).context("no such domain")?;
            let y = domain.fft(&x);
            let plan = Ntt::new(&stream, &field, len)?.with_shift(shift.into_bigint().0)?;
            check(&stream, &plan, raw(&x), raw(&y))?;
            if len.ilog2() % 5 == 0 {
                let (fft, mut values) = (Fft::new(&stream, &domain)?, x.clone());
                fft.fft_in_place(&mut values)?;
                ensure!(values == y, "{fft:?}");
                fft.ifft_in_place(&mut values)?;
                ensure!(values == x, "inverse, {fft:?}");
            }
        }
    }
    Ok(())
}

/// Divides each prefix product by its last factor, in Montgomery form.
fn vectors(device: &Device) -> Outcome {
    let x: Vec<_> =
        std::iter::successors(Some(Fr::from(3u64)), |x| Some(x * x + x)).take(100).collect();
    let (stream, ops) =
        (&device.stream()?, Vectors::new(&Field::bn254()).with_form(Form::Montgomery));
    let (mut factors, mut products) = (stream.upload(raw(&x))?, stream.zeros(x.len())?);
    ops.prefix_product(stream, &factors, &mut products)?;
    ops.invert_in_place(stream, &mut factors)?;
    ops.mul_in_place(stream, &mut products, &factors)?;
    let expected: Vec<Fr> = (0..x.len()).map(|i| x[..i].iter().product()).collect();
    ensure!(stream.download(&products)? == raw::<_, [u64; 4]>(&expected));
    Ok(())
}

fn misuse() -> Outcome {
    let stream = Device::cpu().stream()?;
    let mut domain = Radix2EvaluationDomain::<Fr>::new(8).context("no such domain")?;
    let result = Fft::new(&stream, &domain)?.fft_in_place(&mut [Fr::from(1u64); 7]);
    assert_error(result, ErrorKind::InvalidInput, &["7 values", "8"]);
    domain.group_gen = domain.group_gen_inv;
    assert_error(Fft::new(&stream, &domain), ErrorKind::InvalidInput, &["root of unity"]);
    Ok(())
}
