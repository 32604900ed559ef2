//! The elements of masks.

use bytemuck::{Pod, Zeroable};
use cudalane::{bf16, f16};

use super::element::{Element, Number};

/// Whether a key is seen. Files have it as a boolean, or as an integer that is 0 or 1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Seen(u8);

impl From<Seen> for u16 {
    fn from(seen: Seen) -> Self {
        seen.0.into()
    }
}

impl Element for Seen {
    /// Wider than it, so that no file is taken as it is, without [`convert`](Self::convert).
    type Stored = u16;
    const NAME: &str = "boolean (0 or 1); a mask to add to the scores has a float type";
    const TAKES_REALS: bool = false;

    fn convert(number: Number) -> Option<Self> {
        match number {
            Number::Integer(value @ (0 | 1)) => Some(Self(value as u8)),
            _ => None,
        }
    }
}

/// What is added to a score. Masks often hold the lowest number of their own type, so one that is
/// too low for `T` becomes its lowest.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Term<T>(T);

macro_rules! terms {
    ($($type:ident),*) => {$(
        impl From<Term<$type>> for f32 {
            fn from(term: Term<$type>) -> Self {
                term.0.into()
            }
        }

        impl Element for Term<$type> {
            type Stored = f32;
            const NAME: &str = $type::NAME;
            const TAKES_REALS: bool = true;

            fn convert(number: Number) -> Option<Self> {
                let is_negative = matches!(number, Number::Real(real) if real < 0.0);
                $type::convert(number).or(is_negative.then_some($type::MIN)).map(Self)
            }
        }
    )*};
}
terms!(f32, bf16, f16);
