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

/// The last use of any kind and the last write, on one stream. Stamps only rise.
struct Stamps {
    timeline: Arc<Timeline>,
    used: AtomicU64,
    written: AtomicU64,
}

impl Stamps {
    fn new(timeline: Arc<Timeline>, used: u64, written: u64) -> Self {
        Self { timeline, used: used.into(), written: written.into() }
    }

    #[inline]
    fn raise(&self, used: u64, written: u64) {
        self.used.fetch_max(used, Ordering::AcqRel);
        if written > 0 {
            self.written.fetch_max(written, Ordering::AcqRel);
        }
    }

    /// The last operation that a read, or a write, has to follow.
    #[inline]
    fn conflict(&self, write: bool) -> u64 {
        if write { &self.used } else { &self.written }.load(Ordering::Acquire)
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
        Self { home: Some(Stamps::new(timeline.clone(), number, number)), ..Self::default() }
    }

    /// A ledger with the same history, which then goes its own way.
    pub fn inherit(&self) -> Self {
        let home = self.home.as_ref().map(|home| Stamps::new(home.timeline.clone(), 0, 0));
        let heir = Self { home, ..Self::default() };
        heir.absorb(self);
        heir
    }

    pub fn absorb(&self, other: &Self) {
        other.each(|stamps| {
            self.raise(&stamps.timeline, stamps.conflict(true), stamps.conflict(false))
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
    #[inline]
    pub fn order(&self, timeline: &Arc<Timeline>, write: bool) -> Result<()> {
        if self.home_on(timeline).is_some() && !self.has_others.load(Ordering::Acquire) {
            return Ok(());
        }
        self.order_across_streams(timeline, write)
    }

    fn order_across_streams(&self, timeline: &Timeline, write: bool) -> Result<()> {
        let conflicts = self.conflicts_unless(write, |other, at| timeline.follows(other, at));
        conflicts.iter().try_for_each(|(other, number)| timeline.follow(other, *number))
    }

    #[inline]
    pub fn stamp(&self, timeline: &Arc<Timeline>, number: u64, write: bool) {
        self.raise(timeline, number, if write { number } else { 0 })
    }

    #[inline]
    fn raise(&self, timeline: &Arc<Timeline>, used: u64, written: u64) {
        match self.home_on(timeline) {
            Some(home) => home.raise(used, written),
            None => self.raise_other(timeline, used, written),
        }
    }

    fn raise_other(&self, timeline: &Arc<Timeline>, used: u64, written: u64) {
        let mut others = lock(&self.others);
        if let Some(stamps) = others.iter().find(|other| Arc::ptr_eq(&other.timeline, timeline)) {
            return stamps.raise(used, written);
        }
        let poll = others.len() >= POLL_FROM && others.len().is_power_of_two();
        others.retain(|other| {
            let finished = other.timeline.has_completed(other.conflict(true));
            !(finished || poll && other.timeline.poll_retired())
        });
        others.push(Stamps::new(timeline.clone(), used, written));
        self.has_others.store(true, Ordering::Release);
    }
}
