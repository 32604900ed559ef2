//! The shape of a tree, and the checks on the heights that go into one.

use std::ops::Range;

use cudalane::Result;

use super::{DIGEST_LEN, invalid};

/// Indices on the device have 32 bits.
const MOST_LEAVES: usize = 1 << 32;

/// A tree's layers are numbered from the leaves, and follow each other in memory up to the cap.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// The number of leaves.
    pub height: usize,
    /// The cap's layer, which is also the length of a path.
    pub top: u32,
}

impl Shape {
    /// The tree over matrices of these `heights`.
    pub fn new(heights: &[usize], cap_height: usize) -> Result<Self> {
        let height = match heights.iter().max() {
            None | Some(0) => return Err(invalid("a tree needs at least one row".into())),
            Some(&height) if height > MOST_LEAVES => {
                return Err(invalid(format!("a height of {height} is past the limit of 2^32")));
            }
            Some(&height) => height,
        };
        let depth = log_ceil(height);
        let shape = Self { height, top: (depth as usize).saturating_sub(cap_height) as u32 };
        heights.iter().try_for_each(|&height| shape.layer_of(height).map(drop))?;
        Ok(shape)
    }

    /// The layer that takes in matrices of `rows`. It may be above the cap.
    pub fn layer_of(&self, rows: usize) -> Result<u32> {
        let layer = (0..=log_ceil(self.height)).find(|&layer| self.nodes(layer) == rows);
        layer.ok_or_else(|| {
            invalid(format!(
                "a height of {rows} is not the tallest, {}, over a power of two, rounded up",
                self.height
            ))
        })
    }

    pub fn nodes(&self, layer: u32) -> usize {
        self.height.div_ceil(1 << layer)
    }

    /// Where a layer's words lie. A zero digest follows an odd number of nodes, except the root.
    pub fn words(&self, layer: u32) -> Range<usize> {
        let len = |layer| match self.nodes(layer) {
            1 => DIGEST_LEN,
            nodes => nodes.next_multiple_of(2) * DIGEST_LEN,
        };
        let start = (0..layer).map(len).sum();
        start..start + len(layer)
    }
}

fn log_ceil(height: usize) -> u32 {
    height.next_power_of_two().ilog2()
}

/// The layers above the leaves, up to the cap, that take in the digests of shorter matrices' rows.
/// Those digests follow each other in one buffer, lowest layer first.
#[derive(Clone, Copy, Debug)]
pub(super) struct Joins {
    pub shape: Shape,
    /// Bit i is set if layer i takes some in.
    pub layers: u64,
}

impl Joins {
    pub fn new(shape: Shape, heights: &[usize]) -> Self {
        let joined = (1..=shape.top).filter(|&layer| heights.contains(&shape.nodes(layer)));
        Self { shape, layers: joined.map(|layer| 1 << layer).sum() }
    }

    /// Where the words that a layer takes in lie. The range is empty if there are none.
    pub fn words(&self, layer: u32) -> Range<usize> {
        let len =
            |layer| (self.layers >> layer & 1) as usize * self.shape.nodes(layer) * DIGEST_LEN;
        let start = (0..layer).map(len).sum();
        start..start + len(layer)
    }
}
