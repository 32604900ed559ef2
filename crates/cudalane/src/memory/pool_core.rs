//! Allocation on each backend, and recovery from out-of-memory.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudalane_sys::driver::*;

use super::{ALIGNMENT, Allocation, Backing, Meter};
use crate::backend::host::{self, HeapBlock};
use crate::backend::{Backend, Context, call};
use crate::order::{Ledger, Timeline};
use crate::sync::Handle;
use crate::{Error, ErrorKind, Result};

/// A pool's state. It holds no `Device`, so that a dry-run device can own one.
pub(crate) struct PoolCore {
    pub native: Option<NativePool>,
    pub limit: Option<usize>,
    /// Unused by a driver's pool with no limit, which is the case that has to be fast.
    pub meter: Meter,
    /// A dry run's count of all its pools.
    device_meter: Option<Arc<Meter>>,
    /// The ordinals of the GPUs that can reach this pool's memory.
    pub peers: Mutex<Vec<usize>>,
}

#[derive(Clone, Copy)]
pub(crate) struct NativePool {
    pub context: &'static Context,
    pub handle: Handle<CUmemPoolHandle_st>,
}

/// Bytes counted against a pool, which this keeps alive.
pub(crate) struct Lease {
    pub pool: Arc<PoolCore>,
    counted: usize,
}

/// Memory from `cuMemAlloc`, for a GPU without pools.
struct UnpooledBlock(&'static Context, u64);

pub(crate) fn location(ordinal: usize) -> CUmemLocation {
    CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal as i32 }
}

impl PoolCore {
    /// A pool that only counts.
    pub fn counted(limit: Option<usize>, device_meter: Option<Arc<Meter>>) -> Self {
        let (meter, peers) = Default::default();
        Self { native: None, limit, meter, device_meter, peers }
    }

    /// A driver's pool, where the GPU has them.
    pub fn on_gpu(context: &'static Context, limit: Option<usize>, keep: usize) -> Result<Self> {
        let mut pool = Self::counted(limit, None);
        if context.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0 {
            let properties = CUmemPoolProps_st {
                allocType: CU_MEM_ALLOCATION_TYPE_PINNED,
                location: location(context.ordinal),
                ..Default::default()
            };
            let mut handle = null_mut();
            // SAFETY: `handle` is writable, and the unused properties are zero.
            unsafe { call!(context, cuMemPoolCreate(&mut handle, &properties)) }?;
            let native = pool.native.insert(NativePool { context, handle: Handle(handle) });
            native.set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, keep)?;
        }
        Ok(pool)
    }

    pub fn trim(&self, keep: usize) -> Result<()> {
        let Some(NativePool { context, handle }) = self.native else { return Ok(()) };
        // SAFETY: the pool is live.
        unsafe { call!(context, cuMemPoolTrimTo(handle.0, keep)) }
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
                let address = self.with_recovery(context, bytes, take)?;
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
        let held = |address, value| Allocation::new(device, address, Ledger::default(), value);
        match &device.0 {
            Backend::Cuda(_) if bytes == 0 => Ok(held(ALIGNMENT as u64, Backing::Nothing)),
            Backend::Cuda(context) => {
                let (address, lease) = self.with_recovery(context, bytes, || {
                    let lease = self.lease(bytes, usize::MAX)?;
                    // SAFETY: the stream is live.
                    Ok((unsafe { self.take(context, bytes, timeline.stream.0) }?, lease))
                })?;
                Ok(if self.native.is_some() {
                    let ledger = Ledger::born_on(timeline);
                    Allocation::new(device, address, ledger, Backing::Pooled(Some(lease)))
                } else {
                    held(address, Backing::Held(Box::new((UnpooledBlock(context, address), lease))))
                })
            }
            Backend::Cpu { .. } => {
                let lease = self.lease(bytes, host::total_memory())?;
                let block = HeapBlock::new(bytes)?;
                Ok(held(block.address(), Backing::Held(Box::new((block, lease)))))
            }
            Backend::DryRun(planner) => {
                let lease = self.lease(bytes, usize::MAX)?;
                Ok(held(planner.address(bytes), Backing::Held(Box::new(lease))))
            }
        }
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

    /// Runs `attempt`, and if memory is short, again after giving back all that is idle.
    #[inline]
    pub fn with_recovery<R>(
        &self,
        context: &'static Context,
        bytes: usize,
        attempt: impl Fn() -> Result<R>,
    ) -> Result<R> {
        let total = context.total_memory;
        if bytes > total {
            return Err(Error::out_of_memory(bytes, format_args!("the GPU has {total} in all")));
        }
        context.drain_oldest();
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.reclaim(context)?;
                attempt().map_err(|error| describe_shortage(context, bytes, error))
            }
            result => result,
        }
    }

    #[cold]
    fn reclaim(&self, context: &'static Context) -> Result<()> {
        // Deferred releases queue frees of their own, which the second round waits for.
        for _ in 0..2 {
            context.synchronize()?;
            context.drain();
        }
        self.trim(0)?;
        context.state.pool.get().map_or(Ok(()), |pool| pool.trim(0))
    }

    #[inline]
    fn lease(self: &Arc<Self>, bytes: usize, capacity: usize) -> Result<Lease> {
        let counted = if self.native.is_none() || self.limit.is_some() { bytes } else { 0 };
        if counted > 0 {
            let limit = self.limit.map_or(capacity, |limit| limit.min(capacity));
            self.meter.add(bytes, limit).map_err(|used| {
                Error::out_of_memory(bytes, format_args!("{used} of a limit of {limit} are in use"))
            })?;
            if let Some(meter) = &self.device_meter {
                // With no limit, this cannot refuse.
                let _ = meter.add(bytes, usize::MAX);
            }
        }
        Ok(Lease { pool: self.clone(), counted })
    }
}

#[cold]
fn describe_shortage(context: &Context, bytes: usize, error: Error) -> Error {
    let (ErrorKind::OutOfMemory, Some(code), Some(name)) =
        (error.kind(), error.native_code(), error.native_name())
    else {
        return error;
    };
    let (free, total) = (context.free_memory().unwrap_or(0), context.total_memory);
    Error::out_of_memory(bytes, format_args!("the GPU has {free} free of {total}"))
        .with_native(code, name)
}

impl NativePool {
    pub fn get(self, attribute: CUmemPool_attribute) -> Result<usize> {
        let mut value = 0u64;
        let out = (&raw mut value).cast();
        // SAFETY: the pool is live, and every attribute that is read is a 64-bit count.
        unsafe { call!(self.context, cuMemPoolGetAttribute(self.handle.0, attribute, out)) }?;
        Ok(value as usize)
    }

    pub fn set(self, attribute: CUmemPool_attribute, value: usize) -> Result<()> {
        let mut value = value as u64;
        let value = (&raw mut value).cast();
        // SAFETY: the pool is live, and every attribute that is set is a 64-bit count.
        unsafe { call!(self.context, cuMemPoolSetAttribute(self.handle.0, attribute, value)) }
    }

    /// # Safety
    /// The pool is not used again.
    pub unsafe fn destroy(self) -> Result<()> {
        // SAFETY: by the caller's promise. The driver keeps it until its frees have run.
        unsafe { call!(self.context, cuMemPoolDestroy(self.handle.0)) }
    }
}

impl Drop for PoolCore {
    fn drop(&mut self) {
        if let Some(native) = self.native {
            // SAFETY: this was its last owner.
            native.context.release(move || drop(unsafe { native.destroy() }));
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

impl Drop for UnpooledBlock {
    fn drop(&mut self) {
        // SAFETY: this owns the memory, and is dropped only after every use has finished.
        let _ = unsafe { call!(self.0, cuMemFree(self.1)) };
    }
}
