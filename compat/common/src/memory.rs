//! Not stable: the CUDA runtime's memory functions. No bytes give null, and freeing null does nothing.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudalane::sys::MissingSymbol;
use cudalane::sys::driver::*;
use cudalane::{Attribute, Device, ErrorKind, Pool, Result};

use crate::{address, copy, device_of, driver, invalid, pointer, set};

/// As `cudaMalloc`.
pub fn allocate(device: &Device, bytes: usize) -> Result<*mut c_void> {
    let mut address = 0;
    // SAFETY: `address` is writable.
    let mut attempt = || unsafe { driver!(device, cuMemAlloc(&mut address, bytes)) };
    match (bytes > 0).then(&mut attempt) {
        // The pool may be holding what is needed.
        Some(Err(error)) if error.kind() == ErrorKind::OutOfMemory => {
            device.trim().and_then(|()| attempt())
        }
        result => result.unwrap_or(Ok(())),
    }
    .map(|()| pointer(address))
}

/// As `cudaFree`.
///
/// # Safety
/// The memory is the caller's to free.
pub unsafe fn free(device: &Device, memory: *mut c_void) -> Result<()> {
    // SAFETY: by the caller's promise.
    if memory.is_null() { Ok(()) } else { unsafe { driver!(device, cuMemFree(address(memory))) } }
}

/// As `cudaMallocHost`.
pub fn allocate_pinned(bytes: usize) -> Result<*mut c_void> {
    let mut memory = null_mut();
    if bytes > 0 {
        // SAFETY: `memory` is writable.
        unsafe { driver!(Device::current()?, cuMemHostAlloc(&mut memory, bytes, 0)) }?;
    }
    Ok(memory)
}

/// As `cudaFreeHost`.
///
/// # Safety
/// The memory is the caller's to free.
pub unsafe fn free_pinned(memory: *mut c_void) -> Result<()> {
    if memory.is_null() {
        return Ok(());
    }
    // SAFETY: by the caller's promise.
    unsafe { driver!(Device::current()?, cuMemFreeHost(memory)) }
}

/// A copy on the current GPU's default stream, which has finished when this returns.
///
/// # Safety
/// Both pointers hold `bytes`.
pub unsafe fn copy_now(to: *mut c_void, from: *const c_void, bytes: usize) -> Result<()> {
    // SAFETY: the default stream is always live, and the rest is the caller's promise.
    finished(|device| unsafe { copy(device, to, from, bytes, null_mut()) })
}

/// The same for a fill.
///
/// # Safety
/// `to` holds `bytes`.
pub unsafe fn set_now(to: *mut c_void, value: u8, bytes: usize) -> Result<()> {
    // SAFETY: the default stream is always live, and the rest is the caller's promise.
    finished(|device| unsafe { set(device, to, value, bytes, null_mut()) })
}

/// The caller's streams need not wait for the default one, so the host does.
fn finished(queue: impl FnOnce(&Device) -> Result<()>) -> Result<()> {
    let device = Device::current()?;
    queue(&device)?;
    // SAFETY: the default stream is always live.
    unsafe { driver!(device, cuStreamSynchronize(null_mut())) }
}

/// The pool that `cudaMallocAsync` takes from, or cudalane's where the GPU has no pools.
pub fn cudas_pool(device: &Device) -> Result<Pool> {
    if device.attribute(Attribute::MEMORY_POOLS_SUPPORTED)? == 0 {
        return device.pool();
    }
    let (mut pool, ordinal) = (null_mut(), device.ordinal().unwrap_or(0) as CUdevice_v1);
    // SAFETY: `pool` is writable. A program does not destroy the pool that its GPU is using.
    unsafe {
        driver!(device, cuDeviceGetMemPool(&mut pool, ordinal))?;
        Pool::from_raw(device, pool)
    }
}

/// Whether a call succeeds as it is, with whichever context is current.
///
/// An allocation takes the driver so little time that finding the device first would show. These
/// calls involve nothing that cudalane keeps, so it is needed only to recover from a failure, or to
/// explain one, and it then makes the call again.
#[inline]
fn succeeds(call: impl FnOnce(&Api) -> Result<CUresult, MissingSymbol>) -> bool {
    cudalane::sys::driver().is_ok_and(|api| matches!(call(api), Ok(CUDA_SUCCESS)))
}

/// As `cudaMallocFromPoolAsync`, or without a pool as `cudaMallocAsync`.
///
/// # Safety
/// The pool and the stream are live.
#[inline]
pub unsafe fn allocate_async(
    bytes: usize,
    pool: Option<CUmemoryPool>,
    stream: CUstream,
) -> Result<*mut c_void> {
    if pool.is_some_and(CUmemoryPool::is_null) {
        return Err(invalid("the pool is null"));
    }
    let mut address = 0;
    // SAFETY: `address` is writable, and the rest is the caller's promise.
    unsafe {
        let attempt = |api: &Api| match pool {
            Some(pool) => Ok(api.cuMemAllocFromPoolAsync()?(&mut address, bytes, pool, stream)),
            None => Ok(api.cuMemAllocAsync()?(&mut address, bytes, stream)),
        };
        if bytes > 0 && !succeeds(attempt) {
            let device = device_of(stream)?;
            let pool = pool.map_or_else(|| cudas_pool(&device), |raw| Pool::from_raw(&device, raw));
            address = pool?.allocate_raw(bytes, stream)?;
        }
    }
    Ok(pointer(address))
}

/// As `cudaFreeAsync`.
///
/// # Safety
/// The stream is live, and the memory is the caller's to free.
#[inline]
pub unsafe fn free_async(memory: *mut c_void, stream: CUstream) -> Result<()> {
    let address = address(memory);
    // SAFETY: by the caller's promise.
    unsafe {
        if address == 0 || succeeds(|api| Ok(api.cuMemFreeAsync()?(address, stream))) {
            return Ok(());
        }
        device_of(stream)?.pool()?.free_raw(address, stream)
    }
}
