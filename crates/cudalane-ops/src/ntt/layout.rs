//! How transforms lie in memory.

/// Whether the input, and then the output, is in natural or in bit-reversed order.
///
/// This names the input first in either direction, so the inverse of `Nr` is `Rn`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// Natural in, natural out.
    #[default]
    Nn,
    /// Natural in, bit-reversed out.
    Nr,
    /// Bit-reversed in, natural out.
    Rn,
    /// Bit-reversed in, bit-reversed out.
    Rr,
}

impl Order {
    pub(super) fn new(input_reversed: bool, output_reversed: bool) -> Self {
        [[Self::Nn, Self::Nr], [Self::Rn, Self::Rr]][usize::from(input_reversed)]
            [usize::from(output_reversed)]
    }

    pub(super) fn input_reversed(self) -> bool {
        matches!(self, Self::Rn | Self::Rr)
    }

    pub(super) fn output_reversed(self) -> bool {
        matches!(self, Self::Nr | Self::Rr)
    }
}

/// How many transforms one call does, and how they share a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Batch {
    /// This many, one after another.
    Contiguous(usize),
    /// This many, as the columns of a row-major matrix.
    Interleaved(usize),
}

impl Batch {
    pub(super) fn count(self) -> usize {
        let (Self::Contiguous(count) | Self::Interleaved(count)) = self;
        count
    }
}
