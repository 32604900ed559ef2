//! How scalars are cut into signed digits, for Pippenger's bucket method.
//!
//! A base has `copies` points, each 2^`span` times the one before, and each takes `span` bits of the
//! scalar. Those are cut into `sets` windows, whose widths differ by at most one. A window of w bits
//! has a digit from −2^(w−1) to 2^(w−1), and so a set of 2^(w−1) buckets, which the copies share.

use bytemuck::{Pod, Zeroable};

use crate::jit::{Twin, twin};

/// `MOST_COPIES` in points.cu.
pub(super) const MOST_COPIES: usize = 16;
/// Two passes of the sort cover no more.
const WIDEST: u32 = 22;
/// The cost of a bucket, in additions of a base: it takes two full additions, which are dearer.
const BUCKET_COST: usize = 3;
/// The cost of one doubling at the end, while the rest of a large GPU idles.
const DOUBLING_COST: usize = 7000;

/// Its twin is in `layout.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Windows {
    pub copies: u32,
    pub span: u32,
    pub sets: u32,
    /// Each set has room for 2 to this power of buckets. A narrow window uses half of it.
    pub bucket_bits: u32,
}

impl Windows {
    pub const TWIN: Twin = twin!(Windows { copies, span, sets, bucket_bits });

    /// For each width up to `widest`, the fewest windows that cover `bits` bits.
    pub fn all(bits: u32, copies: usize, widest: u32) -> impl Iterator<Item = Self> {
        let (copies, span) = (copies as u32, bits.div_ceil(copies as u32));
        (3..=widest).map(move |width| {
            let sets = span.div_ceil(width);
            Self { copies, span, sets, bucket_bits: span.div_ceil(sets) - 1 }
        })
    }

    /// The cheapest for a GPU.
    pub fn best(bits: u32, len: usize, copies: usize) -> Self {
        let cheapest = Self::all(bits, copies, WIDEST).min_by_key(|windows| windows.cost(len));
        cheapest.expect("there are several widths")
    }

    /// The cheapest number of copies up to `most`.
    pub fn best_copies(bits: u32, len: usize, most: usize) -> usize {
        let cost = |&copies: &usize| {
            let windows = Self::best(bits, len, copies);
            windows.cost(len).saturating_add(DOUBLING_COST * windows.span as usize)
        };
        (1..=most.min(MOST_COPIES)).min_by_key(cost).unwrap_or(1)
    }

    /// The first bit of a set's window within a span, and its width.
    pub fn window(&self, set: u32) -> (u32, u32) {
        let (narrow, wide_sets) = (self.span / self.sets, self.span % self.sets);
        (set * narrow + set.min(wide_sets), narrow + u32::from(set < wide_sets))
    }

    /// The work for `len` bases, in additions of a base.
    pub fn cost(&self, len: usize) -> usize {
        let buckets: usize = (0..self.sets).map(|set| 1 << (self.window(set).1 - 1)).sum();
        len.saturating_mul((self.copies * self.sets) as usize).saturating_add(BUCKET_COST * buckets)
    }
}
