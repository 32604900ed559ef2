//! What one call computes, apart from its field and its data.
//!
//! Every device runs the same graph of butterflies. Its *positions* hold coefficients in natural
//! order before the first stage, and evaluations in bit-reversed order after the last. An array in
//! the other order is *mirrored*: its index is the position with the bits reversed.

/// No transform has more than 2 to this power of evaluations. The kernels need the bound.
pub(super) const MAX_LOG_LEN: u32 = 36;
/// The kernels count the members of a batch, and the cosets of an extension, in 32 bits.
pub(super) const MAX_BATCH: usize = 1 << 32;
pub(super) const MAX_LOG_FACTOR: u32 = 32;
/// The limbs of a ring lie along a grid's y.
pub(super) const MAX_LIMBS: usize = 65_535;

/// A batch of transforms in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Task {
    /// The number of evaluations in one transform.
    pub(super) log_len: u32,
    /// A forward transform may have this many bits fewer coefficients. Its first stages would only
    /// copy them, so they are skipped.
    pub(super) log_factor: u32,
    /// A transform that is not mirrored may leave out this many of its last stages.
    pub(super) log_residue: u32,
    pub(super) batch: usize,
    /// Each member of a contiguous batch is this many transforms, with a modulus each.
    pub(super) limbs: usize,
    pub(super) interleaved: bool,
    pub(super) inverse: bool,
    pub(super) input_mirrored: bool,
    pub(super) output_mirrored: bool,
}

impl Task {
    /// One forward transform of one element.
    pub(super) const ONE: Self = Self {
        log_len: 0,
        log_factor: 0,
        log_residue: 0,
        batch: 1,
        limbs: 1,
        interleaved: false,
        inverse: false,
        input_mirrored: false,
        output_mirrored: false,
    };

    /// The number of neighbouring elements that share a position.
    pub(super) fn width(&self) -> usize {
        if self.interleaved { self.batch } else { 1 }
    }

    pub(super) fn stages(&self) -> u32 {
        self.log_len - self.log_factor - self.log_residue
    }
}
