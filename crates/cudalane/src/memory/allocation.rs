//! Untyped memory with its ledger, and how it is given back.

use std::any::Any;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudalane_sys::driver::CUstream;

use super::pool_core::Lease;
use crate::backend::{Backend, Context};
use crate::error::{ensure, error};
use crate::order::{Cost, Gate, Ledger};
use crate::stream::Reach;
use crate::sync::{get_or_try, lock};
use crate::{Device, Result, Stream, StreamOptions};

#[derive(Clone, Copy)]
pub(crate) enum Place {
    Device,
    Host {
        /// The address for the host and for copies. A kernel's can differ.
        address: u64,
        mapped: bool,
        portable: bool,
    },
}

/// What an allocation's drop releases.
pub(crate) enum Backing {
    /// Someone else's memory, or none.
    Nothing,
    /// Memory from a driver's pool, which is freed in stream order. A GPU's default pool is never
    /// freed and counts nothing, so it needs no lease.
    Pooled(Option<Lease>),
    /// A range of another allocation, which takes over these stamps and is freed last.
    Part(Arc<Allocation>),
    /// A value whose drop may block. On a GPU it is dropped once every use has finished.
    Held(Box<dyn Any + Send + Sync>),
    /// The same, for host memory that goes back to a cache or the heap, which does not block.
    Recyclable(Box<dyn Any + Send + Sync>),
}

pub(crate) struct Allocation {
    pub device: Device,
    /// The address that a kernel uses.
    pub address: u64,
    pub place: Place,
    pub ledger: Ledger,
    pub gate: Gate,
    pub backing: Backing,
    planned_write: AtomicBool,
}

impl Allocation {
    #[inline]
    pub fn new(device: &Device, address: u64, ledger: Ledger, backing: Backing) -> Self {
        let (device, gate, planned_write) = (device.clone(), Gate::default(), false.into());
        Self { device, address, place: Place::Device, ledger, gate, backing, planned_write }
    }

    /// An allocation of no memory, whose ledger orders the uses of `resource` and delays its drop.
    pub fn token(device: &Device, resource: impl Any + Send + Sync) -> Arc<Self> {
        Arc::new(Self::new(device, 0, Ledger::default(), Backing::Held(Box::new(resource))))
    }

    /// The allocation that owns this one's memory.
    pub fn root(self: &Arc<Self>) -> &Arc<Self> {
        if let Backing::Part(root) = &self.backing { root } else { self }
    }

    /// Fails unless `device` can use this memory in the given way.
    #[inline]
    pub fn check_reach(
        self: &Arc<Self>,
        operation: &'static str,
        device: &Device,
        reach: Reach,
    ) -> Result<()> {
        match self.place {
            Place::Device if self.device == *device => Ok(()),
            _ => self.check_distant_reach(operation, device, reach),
        }
    }

    fn check_distant_reach(
        self: &Arc<Self>,
        operation: &'static str,
        device: &Device,
        reach: Reach,
    ) -> Result<()> {
        let owner = &self.device;
        owner.usable(operation)?;
        let refuse = |remedy: &str| {
            let cause = format_args!("the memory belongs to {owner}, and the stream to {device}");
            Err(error!(InvalidInput, operation, "{cause}; {remedy}"))
        };
        match self.place {
            _ if owner.kind() != device.kind() => refuse("download it and upload it"),
            Place::Host { portable: false, .. } if owner != device => refuse("pin it as portable"),
            _ if reach != Reach::Direct => Ok(()),
            Place::Host { mapped, .. } => {
                ensure!(mapped, InvalidInput, operation, "the pinned memory is not mapped");
                Ok(())
            }
            Place::Device if self.root().has_peer(device) => Ok(()),
            Place::Device => refuse("copy it, or enable peer access"),
        }
    }

    fn has_peer(&self, device: &Device) -> bool {
        let Some(context) = self.device.context() else { return false };
        let pool = match &self.backing {
            Backing::Pooled(lease) => {
                lease.as_ref().map(|lease| &lease.pool).or(context.state.pool.get())
            }
            _ => None,
        };
        let peers = pool.map_or(&context.state.peers, |pool| &pool.peers);
        device.ordinal().is_some_and(|ordinal| lock(peers).contains(&ordinal))
    }

    pub fn note_planned_write(&self) {
        self.planned_write.store(true, Ordering::Relaxed);
    }

    /// Whether a dry run skipped a write to this memory.
    pub fn missed_a_write(&self) -> bool {
        self.planned_write.load(Ordering::Relaxed)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Backend::Cuda(context) = self.device.0 else { return };
        if matches!(self.backing, Backing::Pooled(_)) && context.is_open() {
            return drop(context.free_after(self.address, &mut self.ledger));
        }
        self.release(context);
    }
}

impl Allocation {
    #[inline(never)]
    fn release(&mut self, context: &'static Context) {
        let (address, mut ledger) = (self.address, mem::take(&mut self.ledger));
        let backing = mem::replace(&mut self.backing, Backing::Nothing);
        context.release(move || match backing {
            Backing::Nothing => {}
            // A free that cannot be ordered is a leak, and there is no one to tell.
            Backing::Pooled(_lease) => drop(context.free_after(address, &mut ledger)),
            Backing::Part(root) => root.ledger.absorb(&ledger),
            Backing::Held(value) => {
                context.release_after(ledger.conflicts(true), Cost::Blocking, || drop(value))
            }
            Backing::Recyclable(value) => {
                context.release_after(ledger.conflicts(true), Cost::Slight, || drop(value))
            }
        });
    }
}

impl Context {
    /// Frees pooled memory after every use in `ledger`, without making a user's stream wait.
    #[inline]
    fn free_after(&'static self, address: u64, ledger: &mut Ledger) -> Result<()> {
        // SAFETY: the stream is live, and all uses of the memory were on it.
        let free = |stream| unsafe { self.free_on(stream, address) };
        match ledger.sole_user().and_then(|home| home.if_live(free)) {
            Some(result) => result,
            None => self.free_after_others(address, ledger),
        }
    }

    /// # Safety
    /// The memory has no other owner, and the stream is live and follows its uses.
    #[inline(always)]
    unsafe fn free_on(&self, stream: CUstream, address: u64) -> Result<()> {
        let free = self.api.cuMemFreeAsync()?;
        // SAFETY: by the caller's promise.
        self.invoke_anywhere(stream, "cuMemFreeAsync", move |_| unsafe { free(address, stream) })
    }

    #[inline(never)]
    fn free_after_others(&'static self, address: u64, ledger: &Ledger) -> Result<()> {
        // SAFETY: each call below is on a live stream that follows every use.
        let free = |stream| unsafe { self.free_on(stream, address) };
        let uses = ledger.conflicts(true);
        for (last, _) in uses.iter().filter(|(last, _)| last.device == self.device()) {
            if uses.iter().all(|(other, number)| last.follows(other, *number))
                && let Some(result) = last.if_live(free)
            {
                return result;
            }
        }
        let reaper = self.reaper()?;
        ledger.order(reaper.timeline(), true)?;
        free(reaper.handle())
    }

    fn reaper(&'static self) -> Result<&'static Stream> {
        get_or_try(&self.state.reaper, || {
            Stream::create(&self.device(), StreamOptions::new(), None)
        })
    }
}
