//! Counts bytes where the driver does not.

use std::sync::Mutex;

use crate::sync::lock;

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub used: usize,
    pub peak: usize,
    pub total: usize,
}

/// Sums saturate, because a dry run may plan for more than the address space holds.
#[derive(Default)]
pub(crate) struct Meter(Mutex<Counts>);

impl Meter {
    /// Adds `bytes`, unless that passes `limit`; then it returns what is in use.
    pub fn add(&self, bytes: usize, limit: usize) -> Result<(), usize> {
        let mut counts = lock(&self.0);
        let used = counts.used.saturating_add(bytes);
        if used > limit {
            return Err(counts.used);
        }
        *counts =
            Counts { used, peak: counts.peak.max(used), total: counts.total.saturating_add(bytes) };
        Ok(())
    }

    pub fn subtract(&self, bytes: usize) {
        let mut counts = lock(&self.0);
        counts.used = counts.used.saturating_sub(bytes);
    }

    pub fn counts(&self) -> Counts {
        *lock(&self.0)
    }

    pub fn reset_peak(&self) {
        let mut counts = lock(&self.0);
        counts.peak = counts.used;
    }
}
