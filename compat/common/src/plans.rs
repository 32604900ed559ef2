//! Not stable: a cache of the plans that C functions have nowhere to keep.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cudalane::{Device, Result};

/// A plan for each GPU and key. There are few, so they are searched in turn.
pub struct Plans<K, P>(Mutex<Vec<(Device, K, P)>>);

impl<K: PartialEq, P: Clone> Plans<K, P> {
    /// An empty cache.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(Device, K, P)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The plan for `key`, which `make` is asked for once, and again after the GPU is reset.
    pub fn get(&self, device: &Device, key: K, make: impl FnOnce() -> Result<P>) -> Result<P> {
        let mut plans = self.lock();
        if let Some((.., plan)) = plans.iter().find(|known| known.0 == *device && known.1 == key) {
            return Ok(plan.clone());
        }
        plans.retain(|(owner, ..)| owner == device || owner.ordinal() != device.ordinal());
        make().inspect(|plan| plans.push((device.clone(), key, plan.clone())))
    }

    /// Drops a GPU's plans. Work that is queued keeps what it needs.
    pub fn clear(&self, device: &Device) {
        self.lock().retain(|(owner, ..)| owner.ordinal() != device.ordinal());
    }
}
