//! Starts the driver, and turns its statuses into errors.

use std::ffi::{CStr, c_char};
use std::ptr::null;
use std::sync::OnceLock;

use cudalane_sys::driver::*;

use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result, scope};

/// A driver that has started and has at least one GPU.
pub(crate) struct Driver {
    pub api: &'static Api,
    /// 1000 × major + 10 × minor.
    pub version: i32,
    pub count: usize,
}

/// The outcome of starting the driver, which is tried once.
pub(crate) fn started() -> &'static Result<Driver> {
    static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
    DRIVER.get_or_init(start)
}

pub(crate) fn get(operation: &'static str) -> Result<&'static Driver> {
    scope::refuse_callback(operation)?;
    scope::refuse_fork(operation)?;
    started().as_ref().map_err(Clone::clone)
}

fn start() -> Result<Driver> {
    let api = cudalane_sys::driver()?;
    let (mut version, mut count) = (0, 0);
    // SAFETY: the flags must be zero, and both outputs are writable.
    unsafe {
        check(api, "cuInit", api.cuInit()?(0)).map_err(explain_start)?;
        check(api, "cuDriverGetVersion", api.cuDriverGetVersion()?(&mut version))?;
        check(api, "cuDeviceGetCount", api.cuDeviceGetCount()?(&mut count))?;
    }
    ensure!(count > 0, Unavailable, "cuDeviceGetCount", "the NVIDIA driver found no GPU");
    scope::watch_for_forks();
    Ok(Driver { api, version, count: count as usize })
}

/// Tells a machine that has no GPU from one whose driver is broken.
fn explain_start(error: Error) -> Error {
    match error.native_code().map(|code| cudaError_enum(code as u32)) {
        Some(CUDA_ERROR_NO_DEVICE) => error
            .with_kind(ErrorKind::Unavailable)
            .noting("the NVIDIA driver found no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"),
        Some(CUDA_ERROR_STUB_LIBRARY) => error
            .with_kind(ErrorKind::Unavailable)
            .noting("the toolkit's stub was loaded in place of the NVIDIA driver"),
        _ => error.noting("the NVIDIA driver is installed but did not start; check nvidia-smi"),
    }
}

/// Whether `status` means that the context is lost.
pub(crate) fn is_sticky(status: CUresult) -> bool {
    matches!(status.0, 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
}

pub(crate) fn check(api: &Api, function: &'static str, status: CUresult) -> Result<()> {
    if status == CUDA_SUCCESS { Ok(()) } else { Err(failure(api, function, status)) }
}

#[cold]
pub(crate) fn failure(api: &Api, function: &'static str, status: CUresult) -> Error {
    type Describe = unsafe extern "C" fn(CUresult, *mut *const c_char) -> CUresult;
    let text = |describe: Option<Describe>| {
        let mut text = null();
        // SAFETY: `text` is writable, and on success points to a static string.
        unsafe { (describe?(status, &mut text) == CUDA_SUCCESS).then(|| owned(text)) }
    };
    let name = text(api.cuGetErrorName().ok()).unwrap_or_else(|| format!("error {}", status.0));
    let meaning = text(api.cuGetErrorString().ok()).unwrap_or_default();
    let error = error!(Native, function, "{meaning} ({name})").with_native(status.0 as i32, name);
    match status {
        CUDA_ERROR_OUT_OF_MEMORY => error.with_kind(ErrorKind::OutOfMemory),
        CUDA_ERROR_NOT_SUPPORTED => error.with_kind(ErrorKind::Unsupported),
        _ if is_sticky(status) => {
            error.with_kind(ErrorKind::Fault).noting("the device faulted, and cannot be used again")
        }
        _ => error,
    }
}

/// Copies a library's string.
///
/// # Safety
/// `text` is null or terminated.
pub(crate) unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: it is terminated, by the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
