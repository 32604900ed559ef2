//! The memory that graphs keep for their temporaries.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::Graph;
use crate::memory::{Allocation, Backing, Frame, Lease, PoolCore};
use crate::order::Ledger;
use crate::sync::lock;
use crate::{Device, Result, Stream};

/// Memory for the temporaries of several graphs, such as one model's for each batch size.
///
/// It grows to what the largest of them needs. Their replays take turns, on whichever streams they are
/// queued. Buffers that outlive a capture are not in the arena, so the graphs can be replayed in any
/// order. Clones share it, and it lasts until they and its graphs are dropped.
///
/// ```
/// # use cudalane::{Device, Profile};
/// let device = Device::dry_run(Profile::h100());
/// let arena = device.arena();
/// let _small = arena.capture(|stream| stream.zeros::<u8>(1 << 20).map(drop))?;
/// let _large = arena.capture(|stream| stream.zeros::<u8>(8 << 20).map(drop))?;
/// assert_eq!(device.usage().unwrap().peak_bytes, 8 << 20);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "graph pool", alias = "graph_pool_handle")]
pub struct Arena(Arc<Inner>);

struct Inner {
    device: Device,
    /// Orders the replays of different graphs. A graph that has an arena to itself needs none.
    token: Option<Arc<Allocation>>,
    shelves: Mutex<Vec<Shelf>>,
}

/// What an arena holds of one pool.
struct Shelf {
    pool: Arc<PoolCore>,
    bytes: usize,
    leases: Vec<Lease>,
    frames: Vec<Arc<Frame>>,
}

impl Device {
    /// A new, empty arena.
    pub fn arena(&self) -> Arena {
        let token = Allocation::new(self, 0, Ledger::default(), Backing::Nothing);
        Arena::new(self, Some(Arc::new(token)))
    }
}

impl Arena {
    /// Like [`Device::capture`], with the graph's temporaries in this arena.
    pub fn capture(&self, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        self.capture_returning(record).map(|(graph, ())| graph)
    }

    /// Like [`Device::capture_returning`], with the graph's temporaries in this arena.
    pub fn capture_returning<R>(
        &self,
        record: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<(Graph, R)> {
        Graph::capture(self.clone(), record)
    }

    fn new(device: &Device, token: Option<Arc<Allocation>>) -> Self {
        Self(Arc::new(Inner { device: device.clone(), token, shelves: Mutex::default() }))
    }

    pub(super) fn private(device: &Device) -> Self {
        Self::new(device, None)
    }

    pub(super) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(super) fn token(&self) -> Option<Arc<Allocation>> {
        self.0.token.clone()
    }

    /// The bytes and the frames that it already holds of `pool`.
    pub(super) fn stock(&self, pool: &Arc<PoolCore>) -> (usize, Vec<Arc<Frame>>) {
        let shelves = lock(&self.0.shelves);
        let shelf = shelves.iter().find(|shelf| Arc::ptr_eq(&shelf.pool, pool));
        shelf.map_or_else(Default::default, |shelf| (shelf.bytes, shelf.frames.clone()))
    }

    /// Holds at least `bytes` of `pool` from now on, and `frames`.
    pub(super) fn grow(
        &self,
        pool: &Arc<PoolCore>,
        bytes: usize,
        frames: impl Iterator<Item = Arc<Frame>>,
    ) -> Result<()> {
        let mut shelves = lock(&self.0.shelves);
        let index = shelves.iter().position(|shelf| Arc::ptr_eq(&shelf.pool, pool));
        let index = index.unwrap_or_else(|| {
            shelves.push(Shelf { pool: pool.clone(), bytes: 0, leases: vec![], frames: vec![] });
            shelves.len() - 1
        });
        let shelf = &mut shelves[index];
        if bytes > shelf.bytes {
            shelf.leases.push(pool.lease(self.device(), bytes - shelf.bytes)?);
            shelf.bytes = bytes;
        }
        shelf.frames.extend(frames);
        shelf.frames.sort_unstable_by_key(Arc::as_ptr);
        shelf.frames.dedup_by_key(|frame| Arc::as_ptr(frame));
        Ok(())
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Arena").field("device", self.device()).finish_non_exhaustive()
    }
}
