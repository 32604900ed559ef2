//! The arkworks types that lie in memory as cudalane's do, and so need no conversion.

use std::mem::offset_of;
use std::slice;

use ark_ec::AffineRepr;
use ark_ec::short_weierstrass::{Affine, SWCurveConfig};
use ark_ff::{BigInt, FftField, Fp256, MontBackend, MontConfig, PrimeField};
use cudalane::Pod;
use cudalane_ops::field::Form;
use cudalane_ops::msm::{self, Msm};

/// Stored as `Limbs` are.
///
/// # Safety
/// Both have the same size and alignment, and any limbs are a sound `Self`.
pub unsafe trait Stored: Sized {
    type Limbs: Pod;
}

pub fn limbs<T: Stored>(values: &[T]) -> &[T::Limbs] {
    const { assert!(size_of::<T>() == size_of::<T::Limbs>()) };
    // SAFETY: `Stored` promises the layout.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), values.len()) }
}

pub fn limbs_mut<T: Stored>(values: &mut [T]) -> &mut [T::Limbs] {
    const { assert!(size_of::<T>() == size_of::<T::Limbs>()) };
    // SAFETY: `Stored` promises the layout, and that whatever is written is sound.
    unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), values.len()) }
}

// SAFETY: it holds only an array of four limbs, which is public.
unsafe impl Stored for BigInt<4> {
    type Limbs = [u64; 4];
}

// SAFETY: it holds only a `BigInt<4>`, which safe code may set to anything.
unsafe impl<C: MontConfig<4>> Stored for Fp256<MontBackend<C, 4>> {
    type Limbs = [u64; 4];
}

/// A prime field of four limbs in Montgomery form, as `#[derive(MontConfig)]` makes. The scalars of
/// BN254, BLS12-381 and the Pasta curves are among them.
///
/// This trait is sealed.
pub trait ScalarField:
    PrimeField<BigInt = BigInt<4>> + FftField + Stored<Limbs = [u64; 4]>
{
}

impl<C: MontConfig<4>> ScalarField for Fp256<MontBackend<C, 4>> {}

/// An affine point of G1 or G2, of `ark_bn254` or `ark_bls12_381`.
///
/// This trait is sealed.
pub trait Curve: AffineRepr<ScalarField: ScalarField> + Twinned {}

pub trait Twinned: Stored<Limbs = <Self::Twin as msm::Curve>::Point> {
    type Twin: msm::Curve + Default;
}

/// The operation for points as arkworks stores them.
pub fn on_curve<G: Curve>(scalar_form: Form) -> Msm<G::Twin> {
    Msm::new(G::Twin::default()).with_point_form(Form::Montgomery).with_scalar_form(scalar_form)
}

macro_rules! curve {
    ($config:ty, $twin:ty, $($first:ident).+) => {
        // SAFETY: with a flag of no size, it holds only x and y, which are public arrays of limbs.
        // The assertions hold them to their order.
        unsafe impl Stored for Affine<$config> {
            type Limbs = <$twin as msm::Curve>::Point;
        }
        const _: () = {
            assert!(size_of::<<$config as SWCurveConfig>::ZeroFlag>() == 0);
            assert!(offset_of!(Affine<$config>, $($first).+) == 0);
        };

        impl Twinned for Affine<$config> {
            type Twin = $twin;
        }

        impl Curve for Affine<$config> {}
    };
}

curve!(ark_bn254::g1::Config, msm::Bn254G1, x);
curve!(ark_bn254::g2::Config, msm::Bn254G2, x.c0);
curve!(ark_bls12_381::g1::Config, msm::Bls12_381G1, x);
curve!(ark_bls12_381::g2::Config, msm::Bls12_381G2, x.c0);
