//! The element types, as the tests see them.

use cudalane_ops::{Float, bf16, f16};

pub trait Number: Float + Into<f32> {
    /// The largest relative error of one rounding.
    const ROUNDING: f64;
    const MOST: f32;

    fn nearest(value: f32) -> Self;

    fn round(value: f32) -> f32 {
        Self::nearest(value).into()
    }

    fn convert(values: &[f32]) -> Vec<Self> {
        values.iter().copied().map(Self::nearest).collect()
    }
}

macro_rules! numbers {
    ($($type:ident by $nearest:expr),*) => {$(
        impl Number for $type {
            const ROUNDING: f64 = 1.0 / (1u32 << $type::MANTISSA_DIGITS) as f64;
            const MOST: f32 = (2.0 - 2.0 * Self::ROUNDING as f32) * (1u128 << ($type::MAX_EXP - 1)) as f32;

            fn nearest(value: f32) -> Self {
                $nearest(value)
            }
        }
    )*};
}
numbers!(f32 by f32::from, bf16 by bf16::from_f32, f16 by f16::from_f32);
