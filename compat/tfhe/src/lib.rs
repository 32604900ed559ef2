//! A drop-in for the runtime functions of tfhe-rs's CUDA backend. `cudalane_tfhe.h` describes each.
//!
//! Every unsafe function here needs its streams to be live on the GPU that it is given, and its
//! pointers to hold the size that it is given until the work has run.

#![allow(missing_docs, clippy::missing_safety_doc)]

mod cxx;

use std::ffi::c_void;
use std::ptr::null_mut;

use compat_common::{
    Memory, address, classify, complain, copy, driver, guard, invalid, memory, pointer, set,
};
use cudalane::sys::driver::CUstream;
use cudalane::{Attribute, Device, Result};

/// Runs `body` with the GPU made current, which the caller's own launches rely on.
fn on_gpu<T>(function: &'static str, gpu: u32, body: impl FnOnce(&Device) -> Result<T>) -> T {
    or_abort(function, || {
        let device = Device::cuda(gpu as usize)?;
        device.make_current().and_then(|()| body(&device))
    })
}

fn or_abort<T>(function: &'static str, body: impl FnOnce() -> Result<T>) -> T {
    guard(function, body).unwrap_or_else(|error| {
        complain(function, &error);
        std::process::abort()
    })
}

fn require_device_memory(device: &Device, name: &str, pointer: *const c_void) -> Result<()> {
    match classify(device, address(pointer))? {
        Memory::Device => Ok(()),
        _ => Err(invalid(format!("{name} ({pointer:p}) is not device memory"))),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_is_available() -> u32 {
    guard("cuda_is_available", || Device::cuda(0)?.make_current()).is_ok().into()
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_get_number_of_gpus() -> i32 {
    guard("cuda_get_number_of_gpus", Device::count).unwrap_or(0) as i32
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_get_number_of_sms() -> i32 {
    let count = || Device::cuda(0)?.attribute(Attribute::MULTIPROCESSOR_COUNT);
    or_abort("cuda_get_number_of_sms", count) as i32
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_setup_multi_gpu(gpu: u32) -> i32 {
    on_gpu("cuda_setup_multi_gpu", gpu, |hub| hub.link_peers().and_then(|_| Device::count())) as i32
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_synchronize_device(gpu: u32) {
    on_gpu("cuda_synchronize_device", gpu, Device::synchronize)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_device_total_memory(gpu: u32) -> u64 {
    on_gpu("cuda_device_total_memory", gpu, |device| Ok(device.total_memory() as u64))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_check_valid_malloc(size: u64, gpu: u32) -> bool {
    on_gpu("cuda_check_valid_malloc", gpu, |device| device.pool()?.would_fit(size as usize))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_create_stream(gpu: u32) -> CUstream {
    on_gpu("cuda_create_stream", gpu, |device| Ok(device.stream()?.into_raw()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_create_stream_ffi(gpu: u32) -> CUstream {
    cuda_create_stream(gpu)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_destroy_stream(stream: CUstream, gpu: u32) {
    // SAFETY: the stream is live.
    on_gpu("cuda_destroy_stream", gpu, |device| unsafe { driver!(device, cuStreamDestroy(stream)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_synchronize_stream(stream: CUstream, gpu: u32) {
    // SAFETY: the stream is live.
    on_gpu("cuda_synchronize_stream", gpu, |device| unsafe {
        driver!(device, cuStreamSynchronize(stream))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_malloc(size: u64, gpu: u32) -> *mut c_void {
    on_gpu("cuda_malloc", gpu, |device| memory::allocate(device, size as usize))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_drop(memory: *mut c_void, gpu: u32) {
    on_gpu("cuda_drop", gpu, |device| {
        // The driver waits before it frees plain memory, but not before it frees a pool's.
        device.synchronize()?;
        // SAFETY: the memory is the caller's to free, and this GPU's work on it has finished.
        unsafe { memory::free(device, memory) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_malloc_async(size: u64, stream: CUstream, gpu: u32) -> *mut c_void {
    // SAFETY: the stream is live.
    pointer(on_gpu("cuda_malloc_async", gpu, |device| unsafe {
        device.pool()?.allocate_raw(size as usize, stream)
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_drop_async(memory: *mut c_void, stream: CUstream, gpu: u32) {
    // SAFETY: the stream is live, and the memory is the caller's to free.
    on_gpu("cuda_drop_async", gpu, |device| unsafe {
        device.pool()?.free_raw(address(memory), stream)
    })
}

/// `on_device` says which of the two has to be device memory. No bytes touch no GPU.
unsafe fn checked_copy(
    function: &'static str,
    (dest, src, size): (*mut c_void, *const c_void, u64),
    on_device: [bool; 2],
    (stream, gpu): (CUstream, u32),
) {
    if size > 0 {
        on_gpu(function, gpu, |device| {
            let pointers = [("dest", dest.cast_const()), ("src", src)].into_iter().zip(on_device);
            let mut checked = pointers.filter(|(_, on_device)| *on_device);
            checked.try_for_each(|((name, pointer), _)| {
                require_device_memory(device, name, pointer)
            })?;
            // SAFETY: the stream is live, and both pointers hold `size` bytes.
            unsafe { copy(device, dest, src, size as usize, stream) }
        })
    }
}

macro_rules! copies {
    ($($name:ident: $on_device:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(dest: *mut c_void, src: *const c_void, size: u64, stream: CUstream, gpu: u32) {
            // SAFETY: the contract is the same.
            unsafe { checked_copy(stringify!($name), (dest, src, size), $on_device, (stream, gpu)) }
        }
    )*};
}

copies! {
    cuda_memcpy_async_to_gpu: [true, false];
    cuda_memcpy_async_to_cpu: [false, true];
    cuda_memcpy_async_gpu_to_gpu: [true, true];
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_memcpy_gpu_to_gpu(
    dest: *mut c_void,
    src: *const c_void,
    size: u64,
    gpu: u32,
) {
    if size > 0 {
        // SAFETY: the default stream is always live, and the rest is the caller's promise.
        unsafe {
            checked_copy("cuda_memcpy_gpu_to_gpu", (dest, src, size), [true; 2], (null_mut(), gpu));
            // The caller's streams do not wait for the default one.
            cuda_synchronize_stream(null_mut(), gpu);
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_memset_async(
    dest: *mut c_void,
    value: u64,
    size: u64,
    stream: CUstream,
    gpu: u32,
) {
    if size > 0 {
        on_gpu("cuda_memset_async", gpu, |device| {
            require_device_memory(device, "dest", dest)?;
            // SAFETY: the stream is live, and `dest` holds `size` bytes.
            unsafe { set(device, dest, value as u8, size as usize, stream) }
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_malloc_with_size_tracking_async(
    size: u64,
    stream: CUstream,
    gpu: u32,
    tracker: Option<&mut u64>,
    allocate: bool,
) -> *mut c_void {
    tracker.into_iter().for_each(|total| *total = total.saturating_add(size));
    // SAFETY: the contract is the same.
    if allocate { unsafe { cuda_malloc_async(size, stream, gpu) } } else { null_mut() }
}

/// Declares the forms that do nothing while a job is only being sized.
macro_rules! unless_sizing {
    ($($name:ident => $plain:ident($($argument:ident: $type:ty),*) $(, $unused:ident: $ignored:ty)?;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type,)* $($unused: $ignored,)? allocated: bool) {
            if allocated {
                // SAFETY: the contract is the same.
                unsafe { $plain($($argument),*) }
            }
        }
    )*};
}

unless_sizing! {
    cuda_memcpy_with_size_tracking_async_to_gpu =>
        cuda_memcpy_async_to_gpu(dest: *mut c_void, src: *const c_void, size: u64, stream: CUstream, gpu: u32);
    cuda_memcpy_with_size_tracking_async_gpu_to_gpu =>
        cuda_memcpy_async_gpu_to_gpu(dest: *mut c_void, src: *const c_void, size: u64, stream: CUstream, gpu: u32);
    cuda_memset_with_size_tracking_async =>
        cuda_memset_async(dest: *mut c_void, value: u64, size: u64, stream: CUstream, gpu: u32);
    cuda_drop_with_size_tracking_async =>
        cuda_drop_async(memory: *mut c_void, stream: CUstream, gpu: u32), _tracker: *mut u64;
}
