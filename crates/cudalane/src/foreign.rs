//! Sharing streams, memory and the current device with code that is not cudalane's.
//!
//! Nothing here is ordered automatically; [`Stream::enqueue`] is the way that is.

use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use cudalane_sys::MissingSymbol;
use cudalane_sys::driver::*;

use crate::backend::{call, driver};
use crate::device::Context;
use crate::error::ensure;
use crate::memory::PoolCore;
use crate::stream::Mark;
use crate::{Device, Event, Pool, Result, Stream};

impl Device {
    /// The GPU whose context is current on this thread, or GPU 0 if none is.
    ///
    /// This is the device that the CUDA runtime's `cudaGetDevice` gives.
    #[inline]
    pub fn current() -> Result<Self> {
        Context::current().map(Context::device)
    }

    /// Makes this GPU the thread's current one, as `cudaSetDevice` does. Only foreign code cares.
    pub fn make_current(&self) -> Result<()> {
        let context = self.require_cuda("make current")?;
        // SAFETY: the primary context is retained for ever.
        let status = unsafe { context.api.cuCtxSetCurrent()?(context.handle.0) };
        context.check("cuCtxSetCurrent", status)
    }

    /// Calls the driver directly, with this GPU's context current, and checks the status as
    /// cudalane's own calls are checked.
    ///
    /// ```no_run
    /// # let device = cudalane::Device::cuda(0)?;
    /// // SAFETY: the function has no arguments.
    /// device.call_driver("cuCtxSynchronize", |api| Ok(unsafe { api.cuCtxSynchronize()?() }))?;
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    pub fn call_driver(
        &self,
        operation: &'static str,
        call: impl FnOnce(&Api) -> Result<CUresult, MissingSymbol>,
    ) -> Result<()> {
        let context = self.require_cuda(operation)?;
        context.bound(operation, || context.check(operation, call(context.api)?))
    }

    /// Destroys everything in the GPU's primary context, as `cudaDeviceReset` does.
    ///
    /// Every handle to this device, and all that was made from one, gives errors from then on and
    /// can be dropped. [`Device::cuda`] opens the GPU afresh. The driver does not reclaim buffers
    /// from pools, so drop those first. A reset does not always recover from a fault.
    ///
    /// # Safety
    /// No other thread is using the GPU, no guard on its pinned memory is alive, and other
    /// libraries in the process never use their old handles again.
    pub unsafe fn reset(&self) -> Result<()> {
        const OPERATION: &str = "reset";
        let context = match self.require_cuda(OPERATION) {
            Err(error) if error.is_fatal() => self.context().ok_or(error)?,
            context => context?,
        };
        // Only what the reset would leak is at stake, and after a fault none of this can succeed.
        let trimmed = self.trim();
        if let (Ok(()), Some(pool)) =
            (trimmed, context.state.pool.get().and_then(|pool| pool.native))
        {
            // SAFETY: its frees have run, and the context is marked below, so nothing reaches it again.
            let _ = unsafe { pool.destroy() };
        }
        context.mark_reset();
        context.release_all();
        // SAFETY: by the caller's promise.
        let status = unsafe { context.api.cuDevicePrimaryCtxReset()?(context.device) };
        driver::check(context.api, OPERATION, status)
    }
}

impl Stream {
    /// The driver's handle, which is also a `cudaStream_t`. It is null off a GPU.
    pub fn as_raw(&self) -> CUstream {
        self.handle()
    }

    /// Gives up the handle, for the caller to destroy once every clone of this stream is dropped.
    pub fn into_raw(self) -> CUstream {
        self.queue.owned.store(false, Ordering::Relaxed);
        self.handle()
    }

    /// Adopts someone else's stream, without taking ownership. Null is the legacy default stream.
    ///
    /// A stream that is being captured is an error; [`with_raw`](Self::with_raw) takes those.
    ///
    /// # Safety
    /// `raw` belongs to `device`'s primary context and outlives every clone of the result, and no
    /// capture begins on it meanwhile. If it is the per-thread default stream, those all stay on this thread.
    pub unsafe fn from_raw(device: &Device, raw: CUstream) -> Result<Self> {
        const OPERATION: &str = "adopt stream";
        // SAFETY: the stream is live, by the caller's promise.
        let is_captured = unsafe { device.require_cuda(OPERATION)?.is_capturing(raw) }?;
        ensure!(!is_captured, Misuse, OPERATION, "it is being captured; use `Stream::with_raw`");
        if raw.is_null() { device.default_stream() } else { Self::wrap(device, raw, None, None) }
    }
}

impl Event {
    /// The driver's handle, to wait on or query but not to record. It is null off a GPU.
    pub fn as_raw(&self) -> CUevent {
        match &self.mark {
            Mark::Driver(marker) => marker.handle.0,
            Mark::Host(_) => null_mut(),
        }
    }
}

impl Pool {
    /// The driver's handle, which is also a `cudaMemPool_t`. It is null where there are no pools.
    pub fn as_raw(&self) -> CUmemoryPool {
        self.core.native.map_or(null_mut(), |pool| pool.handle.0)
    }

    /// Adopts someone else's pool, without taking ownership or changing its settings.
    ///
    /// # Safety
    /// `raw` is a pool whose memory `device` can use. It outlives every clone of the result, and
    /// every stream and buffer that uses one.
    pub unsafe fn from_raw(device: &Device, raw: CUmemoryPool) -> Result<Self> {
        const OPERATION: &str = "adopt pool";
        let context = device.require_cuda(OPERATION)?;
        ensure!(!raw.is_null(), InvalidInput, OPERATION, "the pool is null");
        Ok(Self::new(device, PoolCore::borrowed(context, raw)))
    }

    /// Allocates in `stream`'s order, as `cudaMallocFromPoolAsync` does, for a foreign owner.
    ///
    /// The memory does not count towards the pool's limit. No bytes give address 0.
    ///
    /// # Safety
    /// `stream` is a live stream of this pool's device.
    pub unsafe fn allocate_raw(&self, bytes: usize, stream: CUstream) -> Result<u64> {
        let context = self.device().require_cuda("allocate")?;
        if bytes == 0 {
            return Ok(0);
        }
        // SAFETY: by the caller's promise.
        context.allocate(bytes, || unsafe { self.core.take(context, bytes, stream) })
    }

    /// Frees in `stream`'s order, as `cudaFreeAsync` does. Address 0 is ignored.
    ///
    /// # Safety
    /// `address` came from [`allocate_raw`](Self::allocate_raw) on any pool of this device, or from
    /// CUDA's own allocators. `stream` is live, and follows every use of it.
    pub unsafe fn free_raw(&self, address: u64, stream: CUstream) -> Result<()> {
        let context = self.device().require_cuda("free")?;
        // SAFETY: by the caller's promise.
        unsafe {
            match (address, self.core.native) {
                (0, _) => Ok(()),
                (_, Some(_)) => call!(context, on stream, cuMemFreeAsync(address, stream)),
                (_, None) => call!(context, on stream, cuStreamSynchronize(stream))
                    .and_then(|()| call!(context, cuMemFree(address))),
            }
        }
    }
}
