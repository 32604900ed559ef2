//! Memory. What is stream-ordered comes from CUDA's own pool, which SP1's other code uses too.

use std::ffi::c_void;

use compat_common::{copy, device_of, driver, forward, invalid, memory, output, set};
use cudalane::sys::driver::*;
use cudalane::{Device, Pool, Result};

use crate::status::{Status, finish};

#[unsafe(no_mangle)]
pub extern "C" fn cuda_mem_get_info(free: Option<&mut usize>, total: Option<&mut usize>) -> Status {
    finish("cuda_mem_get_info", || {
        let (free, total, device) = (output(free)?, output(total)?, Device::current()?);
        device.free_memory().map(|bytes| (*free, *total) = (bytes, device.total_memory()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_malloc(result: Option<&mut *mut c_void>, size: usize) -> Status {
    finish("cuda_malloc", || {
        let result = output(result)?;
        memory::allocate(&Device::current()?, size).map(|new| *result = new)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_free(pointer: *mut c_void) -> Status {
    // SAFETY: the memory is the caller's to free.
    finish("cuda_free", || unsafe { memory::free(&Device::current()?, pointer) })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_malloc_host(result: Option<&mut *mut c_void>, size: usize) -> Status {
    finish("cuda_malloc_host", || {
        let result = output(result)?;
        memory::allocate_pinned(size).map(|new| *result = new)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_free_host(pointer: *mut c_void) -> Status {
    // SAFETY: the memory is the caller's to free.
    finish("cuda_free_host", || unsafe { memory::free_pinned(pointer) })
}

forward! {
    finish -> Status;
    fn cuda_host_register(pointer: *mut c_void, size: usize) on Device::current() => cuMemHostRegister(pointer, size, 0);
    fn cuda_host_unregister(pointer: *mut c_void) on Device::current() => cuMemHostUnregister(pointer);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_malloc_async(
    result: Option<&mut *mut c_void>,
    size: usize,
    stream: CUstream,
) -> Status {
    finish("cuda_malloc_async", || {
        let result = output(result)?;
        // SAFETY: the stream is live.
        unsafe { memory::allocate_async(size, None, stream) }.map(|new| *result = new)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_free_async(pointer: *mut c_void, stream: CUstream) -> Status {
    // SAFETY: the stream is live, and the memory is the caller's to free.
    finish("cuda_free_async", || unsafe { memory::free_async(pointer, stream) })
}

fn device(ordinal: i32) -> Result<Device> {
    let negative = |_| invalid(format!("there is no GPU {ordinal}"));
    Device::cuda(ordinal.try_into().map_err(negative)?)
}

macro_rules! pools {
    ($($name:ident => $function:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(pool: Option<&mut CUmemoryPool>, ordinal: i32) -> Status {
            finish(stringify!($name), || {
                let pool = output(pool)?;
                // SAFETY: `pool` is writable.
                unsafe { driver!(device(ordinal)?, $function(pool, ordinal)) }
            })
        }
    )*};
}

pools! {
    cuda_device_get_default_mem_pool => cuDeviceGetDefaultMemPool;
    cuda_device_get_mem_pool => cuDeviceGetMemPool;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_mem_pool_set_release_threshold(
    pool: CUmemoryPool,
    bytes: u64,
) -> Status {
    finish("cuda_mem_pool_set_release_threshold", || {
        // SAFETY: the pool is live.
        unsafe { Pool::from_raw(&Device::current()?, pool) }?.set_release_threshold(bytes as usize)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_mem_set_async(
    to: *mut c_void,
    value: u8,
    count: usize,
    stream: CUstream,
) -> Status {
    // SAFETY: the stream is live, and `to` holds `count` bytes.
    finish("cuda_mem_set_async", || unsafe { set(&device_of(stream)?, to, value, count, stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_mem_set(to: *mut c_void, value: u8, count: usize) -> Status {
    // SAFETY: `to` holds `count` bytes.
    finish("cuda_mem_set", || unsafe { memory::set_now(to, value, count) })
}

macro_rules! copies {
    ($($name:ident $(, $blocking:ident)?;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(to: *mut c_void, from: *const c_void, count: usize, stream: CUstream) -> Status {
            // SAFETY: the stream is live, and both pointers hold `count` bytes.
            finish(stringify!($name), || unsafe { copy(&device_of(stream)?, to, from, count, stream) })
        }
        $(
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $blocking(to: *mut c_void, from: *const c_void, count: usize) -> Status {
                // SAFETY: both pointers hold `count` bytes.
                finish(stringify!($blocking), || unsafe { memory::copy_now(to, from, count) })
            }
        )?
    )*};
}

copies! {
    cuda_mem_copy_device_to_device_async, cuda_mem_copy_device_to_device;
    cuda_mem_copy_host_to_device_async, cuda_mem_copy_host_to_device;
    cuda_mem_copy_device_to_host_async, cuda_mem_copy_device_to_host;
    cuda_mem_copy_host_to_host_async;
}
