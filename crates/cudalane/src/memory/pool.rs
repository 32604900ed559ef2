//! Pools: where a stream's allocations come from.

use std::fmt;
use std::sync::{Arc, LazyLock};

use cudalane_sys::driver::*;

use super::PoolCore;
use super::native_pool::{NativePool, access};
use crate::backend::call;
use crate::device::{Backend, Context};
use crate::sync::{get_or_try, lock};
use crate::{Device, Result};

/// How to make a [`Pool`].
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolOptions {
    limit: Option<usize>,
    release_threshold: Option<usize>,
}

impl PoolOptions {
    /// No limit, and freed memory is kept for reuse.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses, as out-of-memory, an allocation that would put more than `bytes` in use.
    ///
    /// It does so at once. A buffer stops counting when it is dropped.
    #[must_use]
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// See [`Pool::set_release_threshold`].
    #[must_use]
    pub fn release_threshold(mut self, bytes: usize) -> Self {
        self.release_threshold = Some(bytes);
        self
    }
}

/// A pool's counts, in bytes. Peaks run from the last [`Pool::reset_peaks`].
///
/// On a GPU, the peak of what graphs hold is added to that of the rest, even if they did not coincide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStatistics {
    /// In live allocations.
    pub used: usize,
    /// The most that was in use.
    pub peak_used: usize,
    /// Held from the device, in use or not.
    pub reserved: usize,
    /// The most that was held.
    pub peak_reserved: usize,
}

/// Stream-ordered device memory, which makes allocating and freeing cheap. Clones share the pool.
///
/// Streams use their device's [default pool](Device::pool) unless given
/// [another](crate::Stream::with_pool). A pool lives until its last allocation is freed. Where the
/// driver has no pools, and off a GPU, it keeps nothing idle but still counts and limits.
#[derive(Clone)]
pub struct Pool {
    device: Device,
    pub(crate) core: Arc<PoolCore>,
}

impl Device {
    /// The default pool. It keeps freed memory until it is trimmed or memory runs out.
    pub fn pool(&self) -> Result<Pool> {
        static CPU: LazyLock<Arc<PoolCore>> =
            LazyLock::new(|| Arc::new(PoolCore::counted(None, None)));

        self.usable("pool")?;
        let core = match &self.0 {
            Backend::Cuda(context) => {
                get_or_try(&context.state.pool, || Ok(self.create_pool(PoolOptions::new())?.core))?
            }
            Backend::Cpu { .. } => &CPU,
            Backend::DryRun(planner) => &planner.pool,
        };
        Ok(Pool { device: self.clone(), core: core.clone() })
    }

    /// A new pool.
    pub fn create_pool(&self, options: PoolOptions) -> Result<Pool> {
        self.usable("create pool")?;
        let PoolOptions { limit, release_threshold } = options;
        let core = match &self.0 {
            Backend::Cuda(context) => {
                if context.state.pools.any_retired() {
                    // The driver learns that frees have run only in a wait. This one is short.
                    context.service()?.timeline().synchronize()?;
                    context.release_excess();
                }
                PoolCore::on_gpu(context, limit, release_threshold.unwrap_or(usize::MAX))?
            }
            Backend::Cpu { .. } => PoolCore::counted(limit, None),
            Backend::DryRun(planner) => PoolCore::counted(limit, Some(planner.meter.clone())),
        };
        Ok(Pool::new(self, core))
    }
}

impl Context {
    /// Takes over the default pool from before a reset by other code, which leaves pools as they are.
    pub fn inherit_pool(&'static self, old: &Context) {
        let Some(pool) = old.state.pool.get().and_then(|pool| pool.native) else { return };
        let core = Pool::new(&self.device(), PoolCore::borrowed(self, pool.handle.0)).core;
        // If this fails, the idle memory is still there for reuse.
        let _ = self.state.pool.get_or_init(|| core).trim(0);
    }
}

impl Pool {
    pub(crate) fn new(device: &Device, core: PoolCore) -> Self {
        let core = Arc::new(core);
        device.context().inspect(|context| context.state.pools.add(&core));
        Self { device: device.clone(), core }
    }

    /// The device whose memory this is.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Gives idle memory back at each wait while the pool holds more than `bytes`.
    pub fn set_release_threshold(&self, bytes: usize) -> Result<()> {
        self.core.native.map_or(Ok(()), |pool| pool.set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, bytes))
    }

    /// Takes `bytes` from the device now, so that later allocations do not have to.
    ///
    /// The pool keeps them only up to its release threshold. They count towards its peaks.
    pub fn prewarm(&self, bytes: usize) -> Result<()> {
        if self.core.native.is_none() {
            return Ok(());
        }
        let stream = self.device.stream()?.with_pool(self)?;
        drop(stream.allocate(bytes)?);
        stream.synchronize()
    }

    /// Gives idle memory back until the pool holds at most `keep` bytes, or none is idle.
    ///
    /// Memory is idle once the host has waited for the work that freed it.
    pub fn trim(&self, keep: usize) -> Result<()> {
        self.core.trim(keep)
    }

    /// The pool's counts.
    pub fn statistics(&self) -> Result<PoolStatistics> {
        self.device.usable("pool statistics")?;
        let Some(pool) = self.core.native else {
            let (used, peak) = (self.core.meter.used(), self.core.meter.peak());
            return Ok(PoolStatistics {
                used,
                peak_used: peak,
                reserved: used,
                peak_reserved: peak,
            });
        };
        let mapped = &self.core.mappings.meter;
        Ok(PoolStatistics {
            used: pool.get(CU_MEMPOOL_ATTR_USED_MEM_CURRENT)? + mapped.used(),
            peak_used: pool.get(CU_MEMPOOL_ATTR_USED_MEM_HIGH)? + mapped.peak(),
            reserved: pool.get(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)? + mapped.used(),
            peak_reserved: pool.get(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)? + mapped.peak(),
        })
    }

    /// Starts the peaks again.
    pub fn reset_peaks(&self) -> Result<()> {
        self.device.usable("reset peaks")?;
        self.core.meter.reset_peak();
        self.core.mappings.meter.reset_peak();
        self.core.native.map_or(Ok(()), |pool| {
            pool.set(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)?;
            pool.set(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)
        })
    }

    /// Whether `bytes` more would fit now, within the limit and in free or idle memory.
    ///
    /// Other threads and processes can change the answer at any time.
    pub fn would_fit(&self, bytes: usize) -> Result<bool> {
        let counts = self.statistics()?;
        let room = self.device.free_memory()? + counts.reserved.saturating_sub(counts.used);
        let allowed = self.core.limit.map(|limit| limit.saturating_sub(self.core.meter.used()));
        Ok(bytes <= room.min(allowed.unwrap_or(usize::MAX)))
    }

    /// Lets `peer`'s kernels use this pool's memory. Doing it twice is fine.
    pub fn enable_peer_access(&self, peer: &Device) -> Result<()> {
        self.set_peer_access(peer, true, "enable peer access")
    }

    /// Undoes [`enable_peer_access`](Self::enable_peer_access), once `peer`'s queued work ends.
    pub fn disable_peer_access(&self, peer: &Device) -> Result<()> {
        self.set_peer_access(peer, false, "disable peer access")
    }

    fn set_peer_access(&self, peer: &Device, enabled: bool, operation: &'static str) -> Result<()> {
        let (guest, owner) = peer.peer_of(&self.device, operation)?;
        if !enabled {
            guest.synchronize()?;
        }
        self.core.set_peer_access(owner, guest, enabled)
    }
}

impl PoolCore {
    pub fn set_peer_access(&self, owner: &Context, guest: &Context, enabled: bool) -> Result<()> {
        let Some(NativePool { handle, .. }) = self.native else {
            return guest.set_peer_access(owner, enabled);
        };
        let (mut peers, access) = (lock(&self.peers), access(guest.ordinal, enabled));
        peers.retain(|&ordinal| ordinal != guest.ordinal);
        // SAFETY: the pool is live, and there is one description.
        unsafe { call!(owner, cuMemPoolSetAccess(handle.0, &access, 1)) }?;
        self.mappings.set_access(access)?;
        peers.extend(enabled.then_some(guest.ordinal));
        Ok(())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Pool")
            .field("device", &self.device)
            .field("limit", &self.core.limit)
            .finish()
    }
}
