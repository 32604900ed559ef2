//! Small helpers over `std::sync`.
//!
//! No lock here guards an invariant that a panic can break, so poisoning is ignored.

use std::sync::{LockResult, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::Result;

pub(crate) fn unpoison<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    unpoison(mutex.lock())
}

/// Fills `cell` on first success. The loser of a race drops its value.
pub(crate) fn get_or_try<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

/// A pointer that may cross threads: a driver's handle, or memory whose use is ordered elsewhere.
pub(crate) struct Handle<T>(pub *mut T);

impl<T> Handle<T> {
    /// Reading the field inside a closure would capture the bare pointer; this does not.
    pub fn get(self) -> *mut T {
        self.0
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

// SAFETY: only the address is shared. Each use of it is unsafe, and argues its own case.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// Runs a closure when dropped, so on error and unwind too.
pub(crate) struct Finally<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Finally<F> {
    #[inline]
    fn drop(&mut self) {
        (self.0)()
    }
}
