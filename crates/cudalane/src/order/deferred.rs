//! Releases that have to wait: for queued work to finish, or for a callback to return.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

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

/// What running a release can cost.
#[derive(Clone, Copy)]
pub(crate) enum Cost {
    Slight,
    /// The driver may first wait for all of the device's work, so it is left for a call that waits.
    Blocking,
}

/// A program that never waits still runs its blocking releases once there are more than this.
const MOST_BLOCKING: usize = 64;

/// An entry whose fence never passes stays here, which is how unknown completion leaks.
#[derive(Default)]
pub(crate) struct Deferred([Queue; 2]);

#[derive(Default)]
struct Queue {
    entries: Mutex<VecDeque<Entry>>,
    len: AtomicUsize,
}

impl Queue {
    #[inline]
    fn len(&self) -> usize {
        self.len.load(Ordering::Acquire)
    }

    fn update<R>(&self, change: impl FnOnce(&mut VecDeque<Entry>) -> R) -> R {
        let mut entries = lock(&self.entries);
        let result = change(&mut entries);
        self.len.store(entries.len(), Ordering::Release);
        result
    }

    fn release_oldest(&self) {
        while let Some(entry) = self.update(VecDeque::pop_front) {
            if let Some(entry) = entry.try_release() {
                return self.update(|entries| entries.push_front(entry));
            }
        }
    }

    fn release_ready(&self) {
        let mut waiting = Vec::new();
        while let Some(entry) = self.update(VecDeque::pop_front) {
            waiting.extend(entry.try_release());
        }
        self.update(|entries| entries.extend(waiting));
    }
}

impl Context {
    /// Runs a release that cannot block: now, or later if this is a callback. A fork leaks it.
    #[inline]
    pub fn release(&self, release: impl FnOnce() + Send + 'static) {
        if scope::forked() {
            std::mem::forget(release);
        } else if scope::current() == Scope::Callback {
            self.release_after([], Cost::Slight, release);
        } else {
            release();
        }
    }

    /// Queues a release, to run at a later drain once `points` have finished.
    pub fn release_after(
        &self,
        points: impl IntoIterator<Item = Point>,
        cost: Cost,
        release: impl FnOnce() + Send + 'static,
    ) {
        let points = points.into_iter().filter(|(timeline, at)| !timeline.has_completed(*at));
        match points.map(|(timeline, at)| timeline.event_covering(at)).collect() {
            Ok(fence) => {
                let entry = Entry { fence, release: Box::new(release) };
                self.state.deferred.0[cost as usize].update(|entries| entries.push_back(entry));
            }
            Err(_) => std::mem::forget(release),
        }
    }

    /// For a call that should not wait: runs the oldest releases, up to the first that is not ready.
    #[inline]
    pub fn drain_oldest(&self) {
        let [slight, blocking] = &self.state.deferred.0;
        if slight.len() > 0 {
            self.while_no_capture(|| slight.release_oldest());
        }
        if blocking.len() > MOST_BLOCKING {
            self.while_no_capture(|| blocking.release_oldest());
        }
    }

    /// For a call that waits: runs every release that is ready, and those that they queue in turn.
    #[inline]
    pub fn drain(&self) {
        let [slight, blocking] = &self.state.deferred.0;
        if self.is_lost() {
            free_orphaned_callbacks(self);
        } else if slight.len() + blocking.len() > 0 {
            self.while_no_capture(|| {
                [slight, blocking, slight].into_iter().for_each(Queue::release_ready)
            });
        }
    }

    /// Some releases wait for the whole context, which would break a capture.
    fn while_no_capture(&self, drain: impl FnOnce()) {
        if scope::current() == Scope::Free
            && let Ok(captures) = self.state.captures.try_read()
            && *captures == 0
        {
            drain();
        }
    }
}
