//! The element types of the floating-point operations.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Each operation matches on this, so that a new type has to be given kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementType {
    F32,
    Bf16,
    F16,
}

impl ElementType {
    pub const ALL: [Self; 3] = [Self::F32, Self::Bf16, Self::F16];
    /// The 16-bit types.
    pub const HALVES: [Self; 2] = [Self::Bf16, Self::F16];

    /// Its name in Rust, and in `element.cuh`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }

    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }
}

// Its items are in scope wherever a user has `T: Float`, so it has no method that could clash.
mod sealed {
    pub trait Sealed {
        const ELEMENT_TYPE: super::ElementType;
    }
}

/// A floating-point type that the operations accept: `f32`, [`bf16`] or [`f16`](struct@f16). It is
/// sealed. Whatever the type, arithmetic is in f32.
///
/// `f64` will never have it, so that a literal such as `1.0` always means an `f32`:
///
/// ```
/// fn bytes<T: cudalane_ops::Float>(_: T) -> usize {
///     size_of::<T>()
/// }
/// assert_eq!(bytes(1.0), 4);
/// ```
pub trait Float: Pod + Send + Sync + sealed::Sealed {}

impl Float for f32 {}
impl Float for bf16 {}
impl Float for f16 {}

impl sealed::Sealed for f32 {
    const ELEMENT_TYPE: ElementType = ElementType::F32;
}

impl sealed::Sealed for bf16 {
    const ELEMENT_TYPE: ElementType = ElementType::Bf16;
}

impl sealed::Sealed for f16 {
    const ELEMENT_TYPE: ElementType = ElementType::F16;
}

/// Conversions to and from f32, in which the CPU bodies compute.
pub trait ViaF32: Float {
    /// Exact.
    #[inline]
    fn widen(self) -> f32 {
        match Self::ELEMENT_TYPE {
            ElementType::F32 => cast(self),
            ElementType::Bf16 => f32::from_bits(u32::from(cast::<_, u16>(self)) << 16),
            ElementType::F16 => cast::<_, f16>(self).to_f32(),
        }
    }

    /// To nearest, with ties to even.
    #[inline]
    fn narrow(value: f32) -> Self {
        match Self::ELEMENT_TYPE {
            ElementType::F32 => cast(value),
            ElementType::Bf16 => cast(bf16::from_f32(value)),
            ElementType::F16 => cast(f16::from_f32(value)),
        }
    }

    /// [`widen`](Self::widen) between slices of one length, in vector instructions.
    fn widen_slice(from: &[Self], to: &mut [f32]) {
        match Self::ELEMENT_TYPE {
            ElementType::F16 => cast_slice::<_, f16>(from).convert_to_f32_slice(to),
            ElementType::F32 | ElementType::Bf16 => {
                to.iter_mut().zip(from).for_each(|(to, from)| *to = from.widen());
            }
        }
    }

    /// [`narrow`](Self::narrow) between slices of one length, in vector instructions.
    fn narrow_slice(from: &[f32], to: &mut [Self]) {
        match Self::ELEMENT_TYPE {
            ElementType::F16 => cast_slice_mut::<_, f16>(to).convert_from_f32_slice(from),
            ElementType::F32 | ElementType::Bf16 => {
                to.iter_mut().zip(from).for_each(|(to, from)| *to = Self::narrow(*from));
            }
        }
    }
}

impl<T: Float> ViaF32 for T {}
