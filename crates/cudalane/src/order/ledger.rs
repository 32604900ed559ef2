//! Which streams last read and wrote an allocation.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::Timeline;
use crate::Result;
use crate::sync::{lock, unpoison};

/// An operation: a timeline and a number on it.
pub(crate) type Point = (Arc<Timeline>, u64);

/// From this many other streams, adding one asks the driver which of the dropped ones are done.
const POLL_FROM: usize = 8;

/// The last read and the last write, on one stream. Stamps only rise.
struct Stamps {
    timeline: Arc<Timeline>,
    read: AtomicU64,
    written: AtomicU64,
}

impl Stamps {
    #[inline]
    fn new(timeline: Arc<Timeline>, written: u64) -> Self {
        Self { timeline, read: 0.into(), written: written.into() }
    }

    #[inline]
    fn raise(&self, number: u64, write: bool) {
        if write { &self.written } else { &self.read }.fetch_max(number, Ordering::AcqRel);
    }

    /// The last operation that a read, or a write, has to follow.
    fn conflict(&self, write: bool) -> u64 {
        let read = if write { self.read.load(Ordering::Acquire) } else { 0 };
        read.max(self.written.load(Ordering::Acquire))
    }
}

/// The allocating stream's stamps are inline, so that work on it takes no lock.
#[derive(Default)]
pub(crate) struct Ledger {
    home: Option<Stamps>,
    has_others: AtomicBool,
    others: Mutex<Vec<Stamps>>,
}

impl Ledger {
    /// For memory that the last operation on `timeline` allocated, which counts as a write.
    #[inline]
    pub fn born_on(timeline: &Arc<Timeline>) -> Self {
        let number = timeline.advance();
        Self { home: Some(Stamps::new(timeline.clone(), number)), ..Self::default() }
    }

    /// A ledger with the same history, which then goes its own way.
    pub fn inherit(&self) -> Self {
        let home = self.home.as_ref().map(|home| Stamps::new(home.timeline.clone(), 0));
        let heir = Self { home, ..Self::default() };
        heir.absorb(self);
        heir
    }

    pub fn absorb(&self, other: &Self) {
        other.each(|stamps| {
            self.stamp(&stamps.timeline, stamps.conflict(true), false);
            self.stamp(&stamps.timeline, stamps.conflict(false), true);
        });
    }

    #[inline]
    fn each(&self, mut visit: impl FnMut(&Stamps)) {
        self.home.iter().for_each(&mut visit);
        if self.has_others.load(Ordering::Acquire) {
            lock(&self.others).iter().for_each(visit);
        }
    }

    #[inline]
    fn home_on(&self, timeline: &Arc<Timeline>) -> Option<&Stamps> {
        self.home.as_ref().filter(|home| Arc::ptr_eq(&home.timeline, timeline))
    }

    /// Whether the memory came from a pool on this stream, and no other has used it.
    #[inline]
    pub fn is_private_to(&self, timeline: &Arc<Timeline>) -> bool {
        self.home_on(timeline).is_some() && !self.has_others.load(Ordering::Acquire)
    }

    /// The allocating stream, if no other has used the memory.
    #[inline]
    pub fn sole_user(&mut self) -> Option<&Timeline> {
        let alone = unpoison(self.others.get_mut()).is_empty();
        self.home.as_ref().filter(|_| alone).map(|home| &*home.timeline)
    }

    /// The unfinished operations that a read, or a write, has to follow.
    pub fn conflicts(&self, write: bool) -> SmallVec<[Point; 2]> {
        self.conflicts_unless(write, Timeline::has_completed)
    }

    fn conflicts_unless(
        &self,
        write: bool,
        covered: impl Fn(&Timeline, u64) -> bool,
    ) -> SmallVec<[Point; 2]> {
        let mut conflicts = SmallVec::new();
        self.each(|stamps| {
            let number = stamps.conflict(write);
            if !covered(&stamps.timeline, number) {
                conflicts.push((stamps.timeline.clone(), number));
            }
        });
        conflicts
    }

    /// Makes the next operation on `timeline` follow every use that it conflicts with.
    pub fn order(&self, timeline: &Arc<Timeline>, write: bool) -> Result<()> {
        if self.is_private_to(timeline) {
            return Ok(());
        }
        let conflicts = self.conflicts_unless(write, |other, at| timeline.follows(other, at));
        conflicts.iter().try_for_each(|(other, number)| timeline.follow(other, *number))
    }

    #[inline]
    pub fn stamp(&self, timeline: &Arc<Timeline>, number: u64, write: bool) {
        match self.home_on(timeline) {
            Some(home) => home.raise(number, write),
            None => self.stamp_other(timeline, number, write),
        }
    }

    fn stamp_other(&self, timeline: &Arc<Timeline>, number: u64, write: bool) {
        let mut others = lock(&self.others);
        if let Some(stamps) = others.iter().find(|other| Arc::ptr_eq(&other.timeline, timeline)) {
            return stamps.raise(number, write);
        }
        let poll = others.len() >= POLL_FROM && others.len().is_power_of_two();
        others.retain(|other| {
            let finished = other.timeline.has_completed(other.conflict(true));
            !(finished || poll && other.timeline.poll_retired())
        });
        let stamps = Stamps::new(timeline.clone(), 0);
        stamps.raise(number, write);
        others.push(stamps);
        self.has_others.store(true, Ordering::Release);
    }
}
