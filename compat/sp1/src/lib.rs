//! A drop-in for the runtime and DFT functions of `sp1-gpu-sys`. `cudalane_sp1.h` describes each.
//!
//! Every unsafe function here needs its handles to be live, and its pointers to hold the size that
//! it is given until the work has run.

#![allow(missing_docs, clippy::missing_safety_doc)]

mod dft;
mod launch;
mod memory;
mod nvtx;
mod runtime;
mod status;

use std::ffi::{c_char, c_void};

use compat_common::{call_later, device_of, driver, forward, invalid, output};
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
pub unsafe extern "C" fn cuda_get_device_name(text: *mut c_char, room: usize) -> Status {
    finish("cuda_get_device_name", || {
        let device = Device::current()?;
        let Some(most) = room.checked_sub(1) else { return Ok(()) };
        if text.is_null() {
            return Err(invalid("the pointer for the name is null"));
        }
        let name = &device.name().as_bytes()[..most.min(device.name().len())];
        // SAFETY: `text` holds `room` bytes, which is more than the name has.
        unsafe {
            text.copy_from_nonoverlapping(name.as_ptr().cast(), name.len());
            text.add(name.len()).write(0);
        }
        Ok(())
    })
}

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
