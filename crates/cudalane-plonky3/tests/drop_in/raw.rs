//! Every size, order, coset and direction of `cudalane_ops::ntt`, and its vector operations, on
//! Plonky3's data as it lies.

use cudalane::{Device, DeviceKind};
use cudalane_ops::field::{FiniteField, Form, Quartic, Vectors};
use cudalane_ops::ntt::{Basis, Batch, Element, Field, Lde, Ntt};
use p3_baby_bear::BabyBear;
use p3_dft::{Radix2DFTSmallBatch, TwoAdicSubgroupDft};
use p3_field::extension::{BinomialExtensionField, BinomiallyExtendable};
use p3_field::{BasedVectorSpace, PrimeField64, TwoAdicField};
use p3_goldilocks::Goldilocks;
use p3_koala_bear::KoalaBear;
use p3_matrix::dense::RowMajorMatrix;
use testkit::{Context, Outcome, Rng, Suite, ensure};

use crate::orders::check;

pub fn add(suite: &mut Suite) {
    suite.on_devices("raw::baby_bear", |device| {
        transforms::<BabyBear, _>(device, Field::baby_bear(), 22)
    });
    suite.on_devices("raw::koala_bear", |device| {
        transforms::<KoalaBear, _>(device, Field::koala_bear(), 20)
    });
    suite.on_devices("raw::goldilocks", |device| {
        transforms::<Goldilocks, _>(device, Field::goldilocks(), 21)
    });
    suite.on_devices("raw::quartic_vectors", |device| {
        vectors(device, Quartic::baby_bear(), &quartics::<BabyBear>())?;
        vectors(device, Quartic::koala_bear(), &quartics::<KoalaBear>())
    });
}

/// The lengths to try: up to 2^`most_bits` on a GPU, and a sixteenth of that on the CPU.
fn lengths(device: &Device, most_bits: u32) -> impl Iterator<Item = usize> {
    let fewer = if device.kind() == DeviceKind::Cpu { 4 } else { 0 };
    (0..=most_bits - fewer).map(|bits| 1 << bits)
}

/// Field elements as they lie in memory.
fn raw<F, E>(elements: &[F]) -> &[E] {
    assert_eq!((size_of::<F>(), align_of::<F>()), (size_of::<E>(), align_of::<E>()));
    // SAFETY: each `F` here is a wrapper of the integers in an `E`, with no padding.
    unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), elements.len()) }
}

fn transforms<F, E>(device: &Device, field: Field<E>, most_bits: u32) -> Outcome
where
    F: TwoAdicField + PrimeField64,
    E: Element + TryFrom<u64, Error: std::error::Error + Send + Sync + 'static>,
{
    let (stream, dft, mut rng) =
        (device.stream()?, Radix2DFTSmallBatch::default(), Rng::with_seed(1));
    let mut draw =
        |len: usize| (0..len).map(|_| F::from_u64(rng.u64(1..F::ORDER_U64))).collect::<Vec<_>>();
    // Plonky3 leaves Goldilocks results unreduced.
    let canonical = |values: Vec<F>| {
        values.iter().map(|x| F::from_u64(x.as_canonical_u64())).collect::<Vec<_>>()
    };
    for len in lengths(device, most_bits) {
        let x = draw(len);
        for shift in [F::ONE, x[0]] {
            let y = canonical(dft.coset_dft(x.clone(), shift));
            let plan =
                Ntt::new(&stream, &field, len)?.with_shift(shift.as_canonical_u64().try_into()?)?;
            check(&stream, &plan, raw(&x), raw(&y))?;
        }
    }

    let (height, width) = (lengths(device, most_bits - 7).last().context("no lengths")?, 45);
    let trace = draw(height * width);
    let lde = Lde::new(&stream, &field, height, 4)?
        .with_input(Basis::Evaluations)
        .with_batch(Batch::Interleaved(width));
    let mut extended = stream.zeros(4 * trace.len())?;
    lde.extend(&stream, &stream.upload(raw(&trace))?, &mut extended)?;
    let expected = dft.coset_lde_batch(RowMajorMatrix::new(trace, width), 2, F::GENERATOR);
    ensure!(stream.download(&extended)? == raw::<F, E>(&canonical(expected.values)), "{lde:?}");
    Ok(())
}

fn quartics<F: BinomiallyExtendable<4>>() -> Vec<BinomialExtensionField<F, 4>> {
    let mut rng = Rng::with_seed(2);
    let draw = |_| BasedVectorSpace::<F>::from_basis_coefficients_fn(|_| F::from_u64(rng.u64(..)));
    (0..100).map(draw).collect()
}

/// Divides each prefix product by its last factor, in the peer's Montgomery form.
fn vectors<F, T>(device: &Device, field: F, x: &[T]) -> Outcome
where
    F: FiniteField,
    T: Copy + std::iter::Product,
{
    let (stream, ops) = (&device.stream()?, Vectors::new(&field).with_form(Form::Montgomery));
    let (mut factors, mut products) = (stream.upload(raw(x))?, stream.zeros(x.len())?);
    ops.prefix_product(stream, &factors, &mut products)?;
    ops.invert_in_place(stream, &mut factors)?;
    ops.mul_in_place(stream, &mut products, &factors)?;
    let expected: Vec<T> = (0..x.len()).map(|i| x[..i].iter().copied().product()).collect();
    ensure!(stream.download(&products)? == raw::<T, F::Element>(&expected), "{field:?}");
    Ok(())
}
