//! A drop-in for the runtime, NTT and MSM functions of bellman-cuda. `cudalane_zksync.h` describes each.
//!
//! Every unsafe function here needs its handles to be live, and its pointers to hold the size that
//! it is given until the work has run. C's structs of one pointer are passed as that pointer is.

#![allow(missing_docs, clippy::missing_safety_doc)]

mod execution;
mod memory;
mod msm;
mod ntt;
mod pools;

use std::ffi::{c_int, c_void};

use compat_common::{call_later, complain, device_of, driver, forward, guard, output};
use cudalane::sys::driver::*;
use cudalane::{Device, ErrorKind, Result, StreamOptions};

/// 0, or the CUDA runtime's code, which for these errors is the driver's too.
type Status = c_int;

fn finish(function: &'static str, body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = guard(function, body) else { return 0 };
    let status = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Overflow | ErrorKind::Misuse => {
            CUDA_ERROR_INVALID_VALUE
        }
        ErrorKind::OutOfMemory => CUDA_ERROR_OUT_OF_MEMORY,
        ErrorKind::Unavailable => CUDA_ERROR_NO_DEVICE,
        ErrorKind::Unsupported => CUDA_ERROR_NOT_SUPPORTED,
        ErrorKind::Native | ErrorKind::Fault => return error.native_code().unwrap_or(999),
        _ => CUDA_ERROR_UNKNOWN,
    };
    status.0 as Status
}

/// For the functions whose wrong arguments a code alone would not explain.
fn finish_aloud(function: &'static str, body: impl FnOnce() -> Result<()>) -> Status {
    finish(function, || body().inspect_err(|error| complain(function, error)))
}

fn device(ordinal: c_int) -> Result<Device> {
    Device::cuda(ordinal.try_into().unwrap_or(usize::MAX))
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_get_device_count(count: Option<&mut c_int>) -> Status {
    finish("bc_get_device_count", || {
        let count = output(count)?;
        Device::count().map(|found| *count = found as c_int)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_get_device(ordinal: Option<&mut c_int>) -> Status {
    finish("bc_get_device", || {
        let ordinal = output(ordinal)?;
        Device::current().map(|current| *ordinal = current.ordinal().unwrap_or(0) as c_int)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_set_device(ordinal: c_int) -> Status {
    finish("bc_set_device", || device(ordinal)?.make_current())
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_mem_get_info(free: Option<&mut usize>, total: Option<&mut usize>) -> Status {
    finish("bc_mem_get_info", || {
        let (free, total, device) = (output(free)?, output(total)?, Device::current()?);
        device.free_memory().map(|bytes| (*free, *total) = (bytes, device.total_memory()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_device_enable_peer_access(owner: c_int) -> Status {
    finish("bc_device_enable_peer_access", || {
        Device::current()?.enable_peer_access(&device(owner)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_device_disable_peer_access(owner: c_int) -> Status {
    finish("bc_device_disable_peer_access", || {
        Device::current()?.disable_peer_access(&device(owner)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_stream_create(stream: Option<&mut CUstream>, blocking_sync: bool) -> Status {
    finish("bc_stream_create", || {
        let (stream, device) = (output(stream)?, Device::current()?);
        let new = device.stream_with(StreamOptions::new().blocking(true))?;
        if blocking_sync {
            let policy = CUlaunchAttributeValue { syncPolicy: CU_SYNC_POLICY_BLOCKING_SYNC };
            let attribute = CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY;
            // SAFETY: the stream is live, and the value is of the attribute's kind.
            unsafe { driver!(device, cuStreamSetAttribute(new.as_raw(), attribute, &policy)) }?;
        }
        *stream = new.into_raw();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_event_create(
    event: Option<&mut CUevent>,
    blocking_sync: bool,
    disable_timing: bool,
) -> Status {
    finish("bc_event_create", || {
        let event = output(event)?;
        let flags = (u32::from(blocking_sync) * CU_EVENT_BLOCKING_SYNC.0)
            | (u32::from(disable_timing) * CU_EVENT_DISABLE_TIMING.0);
        // SAFETY: `event` is writable.
        unsafe { driver!(Device::current()?, cuEventCreate(event, flags)) }
    })
}

forward! {
    finish -> Status;
    fn bc_stream_destroy(stream: CUstream) on device_of(stream) => cuStreamDestroy(stream);
    fn bc_stream_query(stream: CUstream) on device_of(stream) => cuStreamQuery(stream);
    fn bc_stream_synchronize(stream: CUstream) on device_of(stream) => cuStreamSynchronize(stream);
    fn bc_stream_wait_event(stream: CUstream, event: CUevent) on device_of(stream) =>
        cuStreamWaitEvent(stream, event, 0);
    fn bc_event_record(event: CUevent, stream: CUstream) on device_of(stream) => cuEventRecord(event, stream);
    fn bc_event_destroy(event: CUevent) on Device::current() => cuEventDestroy(event);
    fn bc_event_synchronize(event: CUevent) on Device::current() => cuEventSynchronize(event);
    fn bc_event_query(event: CUevent) on Device::current() => cuEventQuery(event);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_event_elapsed_time(
    ms: Option<&mut f32>,
    start: CUevent,
    end: CUevent,
) -> Status {
    finish("bc_event_elapsed_time", || {
        let ms = output(ms)?;
        // SAFETY: both events are live, and `ms` is writable.
        unsafe { driver!(Device::current()?, cuEventElapsedTime(ms, start, end)) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_launch_host_fn(
    stream: CUstream,
    function: CUhostFn,
    data: *mut c_void,
) -> Status {
    // SAFETY: the stream is live, and the function accepts `data`.
    finish("bc_launch_host_fn", || unsafe {
        call_later(&device_of(stream)?, stream, function, data)
    })
}
