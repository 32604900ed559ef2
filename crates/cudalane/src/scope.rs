//! Where the calling thread is, which decides what it may call.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Result;
use crate::error::ensure;
use crate::sync::Finally;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Free,
    /// In a host callback, where a CUDA call can deadlock.
    Callback,
    /// In the closure of `Stream::enqueue`.
    Operation,
}

thread_local! {
    static SCOPE: Cell<Scope> = const { Cell::new(Scope::Free) };
}

static FORKED: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn current() -> Scope {
    SCOPE.get()
}

pub(crate) fn within<R>(scope: Scope, work: impl FnOnce() -> R) -> R {
    let outer = SCOPE.replace(scope);
    let _restore = Finally(|| SCOPE.set(outer));
    work()
}

#[inline]
pub(crate) fn refuse_callback(operation: &'static str) -> Result<()> {
    ensure!(current() != Scope::Callback, Misuse, operation, "not allowed inside a callback");
    Ok(())
}

/// Whether this process is a fork of one that had started the driver.
///
/// Check it before taking any lock: another thread may have held that lock at the fork.
#[inline]
pub(crate) fn forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Whether this thread is in no callback, operation or forked child.
#[inline]
pub(crate) fn is_free() -> bool {
    current() == Scope::Free && !forked()
}

#[inline]
pub(crate) fn refuse_fork(operation: &'static str) -> Result<()> {
    ensure!(!forked(), Misuse, operation, "CUDA cannot be used in a forked child; exec first");
    Ok(())
}

pub(crate) fn watch_for_forks() {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which is allowed straight after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}
