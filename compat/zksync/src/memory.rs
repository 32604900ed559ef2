//! Memory that is in no pool, copies and fills.

use std::ffi::{c_int, c_void};

use compat_common::{copy, device_of, forward, memory, output, set};
use cudalane::Device;
use cudalane::sys::driver::CUstream;

use crate::{Status, finish};

#[unsafe(no_mangle)]
pub extern "C" fn bc_malloc(result: Option<&mut *mut c_void>, size: usize) -> Status {
    finish("bc_malloc", || {
        let result = output(result)?;
        memory::allocate(&Device::current()?, size).map(|new| *result = new)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_free(pointer: *mut c_void) -> Status {
    // SAFETY: the memory is the caller's to free.
    finish("bc_free", || unsafe { memory::free(&Device::current()?, pointer) })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_malloc_host(result: Option<&mut *mut c_void>, size: usize) -> Status {
    finish("bc_malloc_host", || {
        let result = output(result)?;
        memory::allocate_pinned(size).map(|new| *result = new)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_free_host(pointer: *mut c_void) -> Status {
    // SAFETY: the memory is the caller's to free.
    finish("bc_free_host", || unsafe { memory::free_pinned(pointer) })
}

forward! {
    finish -> Status;
    fn bc_host_register(pointer: *mut c_void, size: usize) on Device::current() => cuMemHostRegister(pointer, size, 0);
    fn bc_host_unregister(pointer: *mut c_void) on Device::current() => cuMemHostUnregister(pointer);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_memcpy(to: *mut c_void, from: *const c_void, count: usize) -> Status {
    // SAFETY: both pointers hold `count` bytes.
    finish("bc_memcpy", || unsafe { memory::copy_now(to, from, count) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_memcpy_async(
    to: *mut c_void,
    from: *const c_void,
    count: usize,
    stream: CUstream,
) -> Status {
    // SAFETY: the stream is live, and both pointers hold `count` bytes.
    finish("bc_memcpy_async", || unsafe { copy(&device_of(stream)?, to, from, count, stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_memset(to: *mut c_void, value: c_int, count: usize) -> Status {
    // SAFETY: `to` holds `count` bytes.
    finish("bc_memset", || unsafe { memory::set_now(to, value as u8, count) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_memset_async(
    to: *mut c_void,
    value: c_int,
    count: usize,
    stream: CUstream,
) -> Status {
    // SAFETY: the stream is live, and `to` holds `count` bytes.
    finish("bc_memset_async", || unsafe {
        set(&device_of(stream)?, to, value as u8, count, stream)
    })
}
