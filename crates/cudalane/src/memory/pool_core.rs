//! Allocation on each backend, and recovery from out-of-memory.

use std::sync::{Arc, Mutex};

use cudalane_sys::driver::*;

use super::native_pool::NativePool;
use super::pages::Mappings;
use super::{ALIGNMENT, Allocation, Backing, Meter};
use crate::backend::call;
use crate::backend::host::{self, HeapBlock};
use crate::device::{Backend, Context};
use crate::order::{Ledger, Timeline};
use crate::sync::Handle;
use crate::{Device, Error, ErrorKind, Result};

/// A pool's state. It holds no `Device`, so that a dry-run device can own one.
pub(crate) struct PoolCore {
    pub native: Option<NativePool>,
    /// Whether dropping this leaves the driver's pool alone.
    borrowed: bool,
    pub limit: Option<usize>,
    /// Unused by a driver's pool with no limit, which is the case that has to be fast.
    pub meter: Meter,
    /// A dry run's count of all its pools.
    device_meter: Option<Arc<Meter>>,
    /// The ordinals of the GPUs that can reach this pool's memory.
    pub peers: Mutex<Vec<usize>>,
    /// The memory of captures, which belongs to the pool but does not come from the driver's.
    pub mappings: Mappings,
}

/// Bytes counted against a pool, which this keeps alive.
pub(crate) struct Lease {
    pub pool: Arc<PoolCore>,
    counted: usize,
}

impl PoolCore {
    /// A pool that only counts.
    pub fn counted(limit: Option<usize>, device_meter: Option<Arc<Meter>>) -> Self {
        let (meter, peers, mappings) = Default::default();
        Self { native: None, borrowed: false, limit, meter, device_meter, peers, mappings }
    }

    /// A driver's pool that exists already.
    pub fn borrowed(context: &'static Context, handle: CUmemoryPool) -> Self {
        let mut pool = Self::counted(None, None);
        (pool.native, pool.borrowed) = (Some(NativePool { context, handle: Handle(handle) }), true);
        pool
    }

    /// A driver's pool, where the GPU has them.
    pub fn on_gpu(context: &'static Context, limit: Option<usize>, keep: usize) -> Result<Self> {
        let mut pool = Self::counted(limit, None);
        if context.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0 {
            let native = pool.native.insert(NativePool::new(context)?);
            native.set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, keep)?;
        }
        Ok(pool)
    }

    pub fn trim(&self, keep: usize) -> Result<()> {
        self.native.map_or(Ok(()), |pool| pool.trim(keep))
    }

    /// Memory that is ready for the next operation on `timeline`, whose stream is live.
    #[inline]
    pub fn allocate(
        self: &Arc<Self>,
        timeline: &Arc<Timeline>,
        bytes: usize,
    ) -> Result<Arc<Allocation>> {
        match self.native {
            Some(NativePool { context, .. }) if bytes > 0 && self.is_default(context) => {
                // SAFETY: the stream is live.
                let take = || unsafe { self.take(context, bytes, timeline.stream.0) };
                let address = context.allocate(bytes, take)?;
                let (ledger, backing) = (Ledger::born_on(timeline), Backing::Pooled(None));
                Ok(Arc::new(Allocation::new(&timeline.device, address, ledger, backing)))
            }
            _ => self.allocate_counted(timeline, bytes).map(Arc::new),
        }
    }

    #[inline]
    fn is_default(self: &Arc<Self>, context: &Context) -> bool {
        context.state.pool.get().is_some_and(|own| Arc::ptr_eq(own, self))
    }

    #[inline(never)]
    fn allocate_counted(
        self: &Arc<Self>,
        timeline: &Arc<Timeline>,
        bytes: usize,
    ) -> Result<Allocation> {
        let device = &timeline.device;
        let held = |address, value| {
            Allocation::new(device, address, Ledger::default(), Backing::Held(value, bytes))
        };
        if let Backend::Cuda(context) = device.0 {
            // Memory that was dropped in a callback counts until its release has run.
            context.release_slight();
        }
        let lease = self.lease(device, bytes)?;
        match &device.0 {
            Backend::Cuda(context) => self.allocate_on_gpu(context, timeline, bytes, lease),
            Backend::Cpu { .. } => {
                let block = HeapBlock::new(bytes)?;
                Ok(held(block.address(), Box::new((block, lease))))
            }
            Backend::DryRun(planner) => Ok(held(planner.allocate(bytes), Box::new(lease))),
        }
    }

    pub fn allocate_on_gpu(
        &self,
        context: &'static Context,
        timeline: &Arc<Timeline>,
        bytes: usize,
        lease: Lease,
    ) -> Result<Allocation> {
        let new =
            |address, ledger, backing| Allocation::new(&timeline.device, address, ledger, backing);
        if bytes == 0 {
            return Ok(new(ALIGNMENT as u64, Ledger::default(), Backing::Nothing));
        }
        if self.native.is_none() {
            context.release_excess();
        }
        // SAFETY: the stream is live.
        let take = || unsafe { self.take(context, bytes, timeline.stream.0) };
        let address = context.allocate(bytes, take)?;
        Ok(match self.native {
            Some(_) => new(address, Ledger::born_on(timeline), Backing::Pooled(Some(lease))),
            None => new(address, Ledger::default(), Backing::Unpooled(lease, bytes)),
        })
    }

    /// Takes uncounted memory from the driver.
    ///
    /// # Safety
    /// `stream` is a live stream of `context`.
    #[inline]
    pub unsafe fn take(&self, context: &Context, bytes: usize, stream: CUstream) -> Result<u64> {
        let mut address = 0;
        let out = &raw mut address;
        if let Some(NativePool { handle, .. }) = self.native {
            let allocate = context.api.cuMemAllocFromPoolAsync()?;
            // SAFETY: `out` is writable, and the pool and the stream are live.
            let call = move |_| unsafe { allocate(out, bytes, handle.0, stream) };
            context.invoke_anywhere(stream, "cuMemAllocFromPoolAsync", call)?;
        } else {
            // SAFETY: `out` is writable.
            unsafe { call!(context, cuMemAlloc(out, bytes)) }?;
        }
        Ok(address)
    }

    /// Counts `bytes` as in use on `device`. A limit refuses them at once: waiting would not help.
    pub fn lease(self: &Arc<Self>, device: &Device, bytes: usize) -> Result<Lease> {
        let counted = if self.native.is_none() || self.limit.is_some() { bytes } else { 0 };
        if counted > 0 {
            let on_host = matches!(device.0, Backend::Cpu { .. });
            let capacity = if on_host { host::total_memory() } else { usize::MAX };
            let limit = self.limit.map_or(capacity, |limit| limit.min(capacity));
            self.meter.add(bytes, limit).map_err(|used| {
                Error::out_of_memory(bytes, format_args!("{used} of a limit of {limit} are in use"))
            })?;
            self.device_meter.iter().for_each(|meter| meter.count(bytes));
        }
        Ok(Lease { pool: self.clone(), counted })
    }
}

impl Context {
    /// Runs an `attempt` to take `bytes` of the GPU's memory.
    #[inline]
    pub fn allocate<R>(&self, bytes: usize, attempt: impl Fn() -> Result<R>) -> Result<R> {
        self.ensure_could_hold(bytes)?;
        self.release_slight();
        self.with_recovery(attempt).map_err(|error| self.describe_shortage(bytes, error))
    }

    #[inline]
    pub fn ensure_could_hold(&self, bytes: usize) -> Result<()> {
        let total = self.total_memory;
        if bytes > total {
            return Err(Error::out_of_memory(bytes, format_args!("the GPU has {total} in all")));
        }
        Ok(())
    }

    /// Runs `attempt`, and if memory is short, again after giving back all that is idle.
    #[inline]
    pub fn with_recovery<R>(&self, attempt: impl Fn() -> Result<R>) -> Result<R> {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.reclaim().and_then(|()| attempt())
            }
            result => result,
        }
    }

    #[cold]
    fn reclaim(&self) -> Result<()> {
        self.settle()?;
        self.state.pools.trim_all()
    }

    /// Gives the driver's out-of-memory error its sizes.
    #[cold]
    pub fn describe_shortage(&self, bytes: usize, error: Error) -> Error {
        let (ErrorKind::OutOfMemory, Some(code), Some(name)) =
            (error.kind(), error.native_code(), error.native_name())
        else {
            return error;
        };
        let (free, total) = (self.free_memory().unwrap_or(0), self.total_memory);
        Error::out_of_memory(bytes, format_args!("the GPU has {free} free of {total}"))
            .with_native(code, name)
    }
}

impl Drop for PoolCore {
    fn drop(&mut self) {
        if let (Some(native), false) = (self.native, self.borrowed) {
            native.context.release(move || native.context.state.pools.retire(native));
        }
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if let (pool, 1..) = (&self.pool, self.counted) {
            pool.meter.subtract(self.counted);
            pool.device_meter.iter().for_each(|meter| meter.subtract(self.counted));
        }
    }
}
