//! Releases that have to wait: for queued work to finish, or for a callback to return.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::Point;
use crate::backend::Context;
use crate::scope::{self, Scope};
use crate::stream::{Event, free_orphaned_callbacks};
use crate::sync::lock;

struct Entry {
    fence: SmallVec<[Event; 1]>,
    release: Box<dyn FnOnce() + Send>,
}

impl Entry {
    /// Runs the release if its fence has passed, or else hands the entry back.
    fn try_release(self) -> Option<Self> {
        if self.fence.iter().all(|event| event.poll().unwrap_or(false)) {
            (self.release)();
            return None;
        }
        Some(self)
    }
}

/// An entry whose fence never passes stays here, which is how unknown completion leaks.
#[derive(Default)]
pub(crate) struct Deferred {
    entries: Mutex<VecDeque<Entry>>,
    pending: AtomicBool,
}

impl Deferred {
    fn update<R>(&self, change: impl FnOnce(&mut VecDeque<Entry>) -> R) -> R {
        let mut entries = lock(&self.entries);
        let result = change(&mut entries);
        self.pending.store(!entries.is_empty(), Ordering::Release);
        result
    }
}

impl Context {
    /// Runs a release that cannot block: now, or later if this is a callback. A fork leaks it.
    #[inline]
    pub fn release(&self, release: impl FnOnce() + Send + 'static) {
        if scope::forked() {
            std::mem::forget(release);
        } else if scope::current() == Scope::Callback {
            self.release_after([], release);
        } else {
            release();
        }
    }

    /// Queues a release that may block, to run at a later drain once `points` have finished.
    pub fn release_after(
        &self,
        points: impl IntoIterator<Item = Point>,
        release: impl FnOnce() + Send + 'static,
    ) {
        let points = points.into_iter().filter(|(timeline, at)| !timeline.has_completed(*at));
        match points.map(|(timeline, at)| timeline.event_covering(at)).collect() {
            Ok(fence) => {
                let entry = Entry { fence, release: Box::new(release) };
                self.state.deferred.update(|entries| entries.push_back(entry));
            }
            Err(_) => std::mem::forget(release),
        }
    }

    /// Runs the oldest releases, up to the first that is not ready. Cheap enough for allocations.
    #[inline]
    pub fn drain_oldest(&self) {
        if self.state.deferred.pending.load(Ordering::Acquire) {
            self.while_no_capture(|deferred| {
                while let Some(entry) = deferred.update(VecDeque::pop_front) {
                    if let Some(entry) = entry.try_release() {
                        return deferred.update(|entries| entries.push_front(entry));
                    }
                }
            });
        }
    }

    /// Runs every release that is ready, and those that they queue in turn.
    #[inline]
    pub fn drain(&self) {
        if self.is_lost() {
            free_orphaned_callbacks(self);
        } else if self.state.deferred.pending.load(Ordering::Acquire) {
            self.while_no_capture(|deferred| {
                let mut waiting = Vec::new();
                while let Some(entry) = deferred.update(VecDeque::pop_front) {
                    waiting.extend(entry.try_release());
                }
                deferred.update(|entries| entries.extend(waiting));
            });
        }
    }

    /// Some releases wait for the whole context, which would break a capture.
    fn while_no_capture(&self, drain: impl FnOnce(&Deferred)) {
        if scope::current() == Scope::Free
            && let Ok(captures) = self.state.captures.try_read()
            && *captures == 0
        {
            drain(&self.state.deferred);
        }
    }
}
