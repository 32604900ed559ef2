//! A drop-in for the runtime functions of `sp1-gpu-sys`. `cudalane_sp1.h` describes each.
//!
//! Every unsafe function here needs its handles to be live, and its pointers to hold the size that
//! it is given until the work has run.

#![allow(missing_docs, clippy::missing_safety_doc)]

mod launch;
mod nvtx;
mod runtime;
mod status;

use std::ffi::c_void;
use std::ptr::null_mut;

use compat_common::{address, call_later, copy, device_of, driver, forward, output, pointer, set};
use cudalane::Device;
use cudalane::sys::driver::*;

use crate::status::{Status, finish};

// A null stream. It is weak because SP1's header defines it too, in any file that includes that.
std::arch::global_asm!(
    ".pushsection .rodata.DEFAULT_STREAM, \"a\"",
    ".balign 8",
    ".weak DEFAULT_STREAM",
    ".type DEFAULT_STREAM, %object",
    ".size DEFAULT_STREAM, 8",
    "DEFAULT_STREAM:",
    ".quad 0",
    ".popsection",
);

#[unsafe(no_mangle)]
pub extern "C" fn cuda_device_synchronize() -> Status {
    finish("cuda_device_synchronize", || Device::current()?.synchronize())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_stream_create(stream: Option<&mut CUstream>) -> Status {
    finish("cuda_stream_create", || {
        let stream = output(stream)?;
        Device::current()?.stream().map(|new| *stream = new.into_raw())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_event_create(event: Option<&mut CUevent>) -> Status {
    finish("cuda_event_create", || {
        let event = output(event)?;
        // SAFETY: `event` is writable.
        unsafe { driver!(Device::current()?, cuEventCreate(event, CU_EVENT_DEFAULT.0)) }
    })
}

forward! {
    finish -> Status;
    fn cuda_stream_destroy(stream: CUstream) on device_of(stream) => cuStreamDestroy(stream);
    fn cuda_stream_query(stream: CUstream) on device_of(stream) => cuStreamQuery(stream);
    fn cuda_stream_synchronize(stream: CUstream) on device_of(stream) => cuStreamSynchronize(stream);
    fn cuda_stream_wait_event(stream: CUstream, event: CUevent) on device_of(stream) =>
        cuStreamWaitEvent(stream, event, 0);
    fn cuda_event_record(event: CUevent, stream: CUstream) on device_of(stream) => cuEventRecord(event, stream);
    fn cuda_event_destroy(event: CUevent) on Device::current() => cuEventDestroy(event);
    fn cuda_event_query(event: CUevent) on Device::current() => cuEventQuery(event);
    fn cuda_event_synchronize(event: CUevent) on Device::current() => cuEventSynchronize(event);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_event_elapsed_time(
    ms: Option<&mut f32>,
    start: CUevent,
    end: CUevent,
) -> Status {
    finish("cuda_event_elapsed_time", || {
        let ms = output(ms)?;
        // SAFETY: both events are live, and `ms` is writable.
        unsafe { driver!(Device::current()?, cuEventElapsedTime(ms, start, end)) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_malloc_async(
    memory: Option<&mut *mut c_void>,
    size: usize,
    stream: CUstream,
) -> Status {
    finish("cuda_malloc_async", || {
        let memory = output(memory)?;
        // SAFETY: the stream is live.
        unsafe { device_of(stream)?.pool()?.allocate_raw(size, stream) }
            .map(|new| *memory = pointer(new))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_free_async(memory: *mut c_void, stream: CUstream) -> Status {
    // SAFETY: the stream is live, and the memory is the caller's to free.
    finish("cuda_free_async", || unsafe {
        device_of(stream)?.pool()?.free_raw(address(memory), stream)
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
    // SAFETY: the default stream is always live, and `to` holds `count` bytes.
    finish("cuda_mem_set", || unsafe {
        let device = Device::current()?;
        set(&device, to, value, count, null_mut())?;
        // The caller's streams do not wait for the default one.
        driver!(device, cuStreamSynchronize(null_mut()))
    })
}

macro_rules! copies {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(to: *mut c_void, from: *const c_void, count: usize, stream: CUstream) -> Status {
            // SAFETY: the stream is live, and both pointers hold `count` bytes.
            finish(stringify!($name), || unsafe { copy(&device_of(stream)?, to, from, count, stream) })
        }
    )*};
}

copies!(
    cuda_mem_copy_device_to_device_async,
    cuda_mem_copy_host_to_device_async,
    cuda_mem_copy_device_to_host_async,
    cuda_mem_copy_host_to_host_async
);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_launch_host_function(
    stream: CUstream,
    function: CUhostFn,
    data: *mut c_void,
) -> Status {
    // SAFETY: the stream is live, and the function accepts `data`.
    finish("cuda_launch_host_function", || unsafe {
        call_later(&device_of(stream)?, stream, function, data)
    })
}
