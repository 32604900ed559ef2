//! One GPU's primary context: the door that every driver call goes through.
//!
//! The door refuses calls from callbacks and forked children, latches faults, and leaves the
//! thread's current context as it found it.

use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use cudalane_sys::driver::*;

use super::driver::{self, Driver};
use crate::error::error;
use crate::sync::{Finally, Handle, get_or_try};
use crate::{Error, Result, scope};

/// Calls a driver function through a [`Primary`], inside an `unsafe` block.
///
/// `on stream` marks a function that finds its context through that stream.
macro_rules! call {
    ($context:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $context.api.$function().map_err($crate::Error::from).and_then(|function| {
            $context.invoke(stringify!($function), || function($($argument),*))
        })
    };
    ($context:expr, on $stream:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $context.api.$function().map_err($crate::Error::from).and_then(|function| {
            $context.invoke_on($stream, stringify!($function), || function($($argument),*))
        })
    };
}
pub(crate) use call;

const HEALTHY: u32 = 0;
const RESET: u32 = u32::MAX;
/// The handles of the default streams are at most this. They mean "of the current context".
const LAST_DEFAULT_STREAM: usize = 2;

pub(crate) struct Primary {
    pub api: &'static Api,
    pub driver_version: i32,
    pub ordinal: usize,
    pub device: CUdevice,
    pub handle: Handle<CUctx_st>,
    /// A reset keeps the handle, but changes this.
    id: u64,
    pub name: String,
    pub total_memory: usize,
    pub capability: (u32, u32),
    /// `HEALTHY`, `RESET` or the status of a fault.
    health: AtomicU32,
    /// Whether calls on a stream work with no current context, which saves binding one.
    contextless: AtomicBool,
    attributes: Box<[OnceLock<i32>]>,
}

impl Primary {
    pub fn open(driver: &Driver, ordinal: usize) -> Result<Self> {
        let api = driver.api;
        let check = |function, status| driver::check(api, function, status);
        let (mut device, mut total_memory, mut handle) = (0, 0, null_mut());
        let (mut major, mut minor, mut id, mut name) = (0, 0, 0, [0; 256]);
        // SAFETY: every output is writable, and the name's last byte stays zero.
        let name = unsafe {
            check("cuDeviceGet", api.cuDeviceGet()?(&mut device, ordinal as i32))?;
            check("cuDeviceGetName", api.cuDeviceGetName()?(name.as_mut_ptr(), 255, device))?;
            check("cuDeviceTotalMem", api.cuDeviceTotalMem()?(&mut total_memory, device))?;
            for (value, attribute) in [
                (&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                let status = api.cuDeviceGetAttribute()?(value, attribute, device);
                check("cuDeviceGetAttribute", status)?;
            }
            let status = api.cuDevicePrimaryCtxRetain()?(&mut handle, device);
            check("cuDevicePrimaryCtxRetain", status)?;
            check("cuCtxGetId", api.cuCtxGetId()?(handle, &mut id))?;
            driver::owned(name.as_ptr())
        };
        Ok(Self {
            api,
            driver_version: driver.version,
            ordinal,
            device,
            handle: Handle(handle),
            id,
            name,
            total_memory,
            capability: (major as u32, minor as u32),
            health: AtomicU32::new(HEALTHY),
            // Observed, not documented, so it is tried only on the drivers where it was seen.
            contextless: AtomicBool::new(driver.version >= 13000),
            attributes: (0..CU_DEVICE_ATTRIBUTE_MAX.0).map(|_| OnceLock::new()).collect(),
        })
    }

    /// Whether nothing restricts this thread's use of the device. One test covers the usual case.
    #[inline]
    pub fn is_open(&self) -> bool {
        scope::is_free() && !self.is_lost()
    }

    /// Fails unless this thread may call the driver for this device.
    #[inline]
    pub fn usable(&self, operation: &'static str) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.check_restrictions(operation) }
    }

    fn check_restrictions(&self, operation: &'static str) -> Result<()> {
        scope::refuse_callback(operation)?;
        scope::refuse_fork(operation)?;
        match self.health.load(Ordering::Relaxed) {
            HEALTHY => Ok(()),
            RESET => Err(error!(Misuse, operation, "the device was reset; open it again")),
            fault => Err(driver::failure(self.api, operation, cudaError_enum(fault))),
        }
    }

    /// Whether the device faulted or was reset, so that its queued work will never finish.
    #[inline]
    pub fn is_lost(&self) -> bool {
        self.health.load(Ordering::Relaxed) != HEALTHY
    }

    pub fn was_reset(&self) -> bool {
        self.health.load(Ordering::Relaxed) == RESET
    }

    pub fn mark_reset(&self) {
        self.health.store(RESET, Ordering::Relaxed);
    }

    /// Whether other code has destroyed the context, as `cudaDeviceReset` does.
    pub fn was_reset_by_others(&self) -> bool {
        match self.id_of(self.handle.0) {
            Ok(id) => id != self.id,
            Err(status) => {
                matches!(status, CUDA_ERROR_CONTEXT_IS_DESTROYED | CUDA_ERROR_INVALID_CONTEXT)
            }
        }
    }

    /// Whether this is the thread's current context, and has never been reset.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.id_of(null_mut()) == Ok(self.id)
    }

    #[inline]
    fn id_of(&self, context: CUcontext) -> Result<u64, CUresult> {
        let (get, mut id) = (self.api.cuCtxGetId().map_err(|_| CUDA_ERROR_NOT_FOUND)?, 0);
        // SAFETY: `id` is writable. The context is null, for the current one, or retained for ever.
        match unsafe { get(context, &mut id) } {
            CUDA_SUCCESS => Ok(id),
            status => Err(status),
        }
    }

    /// Runs `work` with this context current.
    #[inline]
    pub fn bound<R>(&self, operation: &'static str, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.usable(operation)?;
        self.bound_over(self.current()?, work)
    }

    #[inline]
    fn bound_over<R>(&self, found: CUcontext, work: impl FnOnce() -> Result<R>) -> Result<R> {
        if found == self.handle.0 {
            return work();
        }
        let set = self.api.cuCtxSetCurrent()?;
        // SAFETY: the primary context is retained for ever.
        self.check("cuCtxSetCurrent", unsafe { set(self.handle.0) })?;
        let _restore = Finally(|| {
            // SAFETY: `found` was current a moment ago, or is null.
            unsafe { set(found) };
        });
        work()
    }

    #[inline]
    fn current(&self) -> Result<CUcontext> {
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        self.check("cuCtxGetCurrent", unsafe { self.api.cuCtxGetCurrent()?(&mut current) })?;
        Ok(current)
    }

    pub fn invoke(&self, function: &'static str, call: impl FnOnce() -> CUresult) -> Result<()> {
        self.bound(function, || self.check(function, call()))
    }

    #[inline]
    pub fn invoke_on(
        &self,
        stream: CUstream,
        function: &'static str,
        mut call: impl FnMut() -> CUresult,
    ) -> Result<()> {
        self.usable(function)?;
        let found = self.current()?;
        if found.is_null() && self.needs_no_context(stream) {
            match call() {
                CUDA_ERROR_INVALID_CONTEXT => self.contextless.store(false, Ordering::Relaxed),
                status => return self.check(function, status),
            }
        }
        self.bound_over(found, || self.check(function, call()))
    }

    /// Like [`invoke_on`](Self::invoke_on), for the functions that take their context from the
    /// stream even if another is current: launching a kernel's handle, and allocating and freeing in
    /// stream order. It saves asking which is current. `call` is told whether this one was bound.
    #[inline(always)]
    pub fn invoke_anywhere(
        &self,
        stream: CUstream,
        function: &'static str,
        call: impl Fn(bool) -> CUresult,
    ) -> Result<()> {
        if self.is_open() && self.needs_no_context(stream) {
            match call(false) {
                CUDA_ERROR_INVALID_CONTEXT => self.contextless.store(false, Ordering::Relaxed),
                status => return self.check(function, status),
            }
        }
        self.invoke_bound(function, &call)
    }

    #[inline(never)]
    fn invoke_bound(&self, function: &'static str, call: &dyn Fn(bool) -> CUresult) -> Result<()> {
        self.invoke(function, || call(true))
    }

    #[inline]
    fn needs_no_context(&self, stream: CUstream) -> bool {
        stream.addr() > LAST_DEFAULT_STREAM && self.contextless.load(Ordering::Relaxed)
    }

    /// Runs a query, whose `NOT_READY` is an answer and not a failure.
    pub fn query(&self, function: &'static str, call: impl FnOnce() -> CUresult) -> Result<bool> {
        self.bound(function, || match call() {
            CUDA_ERROR_NOT_READY => Ok(false),
            status => self.check(function, status).map(|()| true),
        })
    }

    #[inline]
    pub fn check(&self, function: &'static str, status: CUresult) -> Result<()> {
        if status == CUDA_SUCCESS { Ok(()) } else { Err(self.fail(function, status)) }
    }

    #[cold]
    fn fail(&self, function: &'static str, status: CUresult) -> Error {
        if driver::is_sticky(status) {
            let order = Ordering::Relaxed;
            // The first fault is the one that is reported from now on.
            let _ = self.health.compare_exchange(HEALTHY, status.0, order, order);
        }
        driver::failure(self.api, function, status)
    }

    /// For a background thread, whose queries would otherwise break any capture that another
    /// library has begun in CUDA's global mode.
    pub fn ignore_others_captures(&self) {
        // Without this the thread still does its job.
        let _ = self.exchange_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
    }

    /// Sets which captures restrict this thread's calls, and returns the setting that it had.
    pub fn exchange_capture_mode(
        &self,
        mut mode: CUstreamCaptureMode,
    ) -> Result<CUstreamCaptureMode> {
        // SAFETY: `mode` is writable.
        unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) }.map(|()| mode)
    }

    /// # Safety
    /// `stream` is a live stream of this context.
    pub unsafe fn is_capturing(&self, stream: CUstream) -> Result<bool> {
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live, by the caller's promise, and `status` is writable.
        unsafe { call!(self, cuStreamIsCapturing(stream, &mut status)) }?;
        Ok(status != CU_STREAM_CAPTURE_STATUS_NONE)
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<i32> {
        let ask = || {
            let mut value = 0;
            // SAFETY: `value` is writable.
            unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, self.device)) }?;
            Ok(value)
        };
        match self.attributes.get(attribute.0 as usize) {
            Some(cached) => get_or_try(cached, ask).copied(),
            None => ask(),
        }
    }
}

/// Turns the failure with `status` into success.
pub(crate) fn allow(status: CUresult, result: Result<()>) -> Result<()> {
    match result {
        Err(error) if error.native_code() == Some(status.0 as i32) => Ok(()),
        other => other,
    }
}
