//! Vector clocks.

use std::collections::BTreeMap;

/// An operation: its stream, and its number there.
pub type Point = (usize, u64);

/// For each stream, the last operation that is known to come earlier.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<usize, u64>);

impl Clock {
    pub fn covers(&self, (stream, number): Point) -> bool {
        self.0.get(&stream).copied().unwrap_or(0) >= number
    }

    pub fn include(&mut self, (stream, number): Point) {
        let last = self.0.entry(stream).or_default();
        *last = number.max(*last);
    }

    pub fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|(&stream, &number)| self.include((stream, number)));
    }

    /// Drops what `known` also covers, so that clocks stay small.
    pub fn subtract(&mut self, known: &Self) {
        self.0.retain(|&stream, &mut number| !known.covers((stream, number)));
    }
}
