//! What the drop-in C libraries share: the boundary with C, and work on raw CUDA handles.
//!
//! C callers own their handles and order their own work, so these skip cudalane's ordering but keep
//! its loading, contexts, pools and errors.

#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod plans;

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use cudalane::sys::driver::*;
use cudalane::{Device, Error, ErrorKind, Result};

/// Calls a driver function with a device's context current, inside an `unsafe` block.
#[macro_export]
macro_rules! driver {
    ($device:expr, $function:ident($($argument:expr),*)) => {
        $device.call_driver(stringify!($function), |api| Ok(api.$function()?($($argument),*)))
    };
}

/// Runs the body of a C function. A panic becomes an error, so that it cannot cross into C.
pub fn guard<T>(function: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let panicked = |_| Err(Error::new(ErrorKind::Native, function, "cudalane panicked"));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked)
}

/// Prints a failure that a C function has no way to return.
pub fn complain(function: &str, error: &Error) {
    // There is nowhere else to report a failure to report.
    let _ = std::io::Write::write_fmt(
        &mut std::io::stderr(),
        format_args!("cudalane: {function}: {error}\n"),
    );
}

/// An error for a wrong argument.
pub fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, "invalid argument", cause)
}

/// Where a C function puts a result. It is checked first, so that a null one leaks nothing.
pub fn output<T>(pointer: Option<&mut T>) -> Result<&mut T> {
    pointer.ok_or_else(|| invalid("the pointer for the result is null"))
}

/// A C pointer as a device address.
pub fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// A device address as a C pointer.
pub fn pointer(address: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

/// Whether two ranges, each an address and a size, share a byte.
pub fn overlap(a: (u64, usize), b: (u64, usize)) -> bool {
    let end = |(start, bytes): (u64, usize)| start.saturating_add(bytes as u64);
    a.0.max(b.0) < end(a).min(end(b))
}

/// The device that `stream` belongs to. A default stream belongs to the current one.
///
/// # Safety
/// `stream` is live.
pub unsafe fn device_of(stream: CUstream) -> Result<Device> {
    let current = Device::current()?;
    if Device::count()? == 1 {
        return Ok(current);
    }
    let (mut owner, mut ordinal) = (null_mut(), 0);
    // SAFETY: the stream is live, and the outputs are writable. The owner's context is current only
    // between the two calls that set one.
    unsafe {
        driver!(current, cuStreamGetCtx(stream, &mut owner))?;
        current.call_driver("cuCtxGetDevice", |api| {
            let (mut found, set, get) = (null_mut(), api.cuCtxSetCurrent()?, api.cuCtxGetDevice()?);
            let statuses =
                [api.cuCtxGetCurrent()?(&mut found), set(owner), get(&mut ordinal), set(found)];
            Ok(statuses.into_iter().find(|&status| status != CUDA_SUCCESS).unwrap_or(CUDA_SUCCESS))
        })?;
    }
    Device::cuda(ordinal as usize)
}

/// What kind of memory an address is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// A GPU's, or managed.
    Device,
    /// The host's, and known to the driver.
    Pinned,
    /// Anything that the driver does not know.
    Pageable,
}

/// Asks the driver what `address` is.
pub fn classify(device: &Device, address: u64) -> Result<Memory> {
    let mut kind = CU_MEMORYTYPE_HOST;
    let answer = (&raw mut kind).cast();
    // SAFETY: `kind` has the attribute's type, and the address is only looked up.
    match unsafe {
        driver!(device, cuPointerGetAttribute(answer, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address))
    } {
        Err(error) if error.native_code() == Some(CUDA_ERROR_INVALID_VALUE.0 as i32) => {
            Ok(Memory::Pageable)
        }
        result => result
            .map(|()| if kind == CU_MEMORYTYPE_HOST { Memory::Pinned } else { Memory::Device }),
    }
}

/// Queues a copy in any direction, between GPUs too.
///
/// # Safety
/// `stream` is live on `device`, and both pointers hold `bytes` until the copy has run.
pub unsafe fn copy(
    device: &Device,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: CUstream,
) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    if to.is_null() || from.is_null() {
        return Err(invalid(format!("a pointer to copy {bytes} bytes with is null")));
    }
    // SAFETY: by the caller's promise.
    unsafe { driver!(device, cuMemcpyAsync(address(to), address(from), bytes, stream)) }
}

/// Queues a fill with one byte.
///
/// # Safety
/// `stream` is live on `device`, and `to` holds `bytes` until the fill has run.
pub unsafe fn set(
    device: &Device,
    to: *mut c_void,
    value: u8,
    bytes: usize,
    stream: CUstream,
) -> Result<()> {
    if bytes == 0 {
        Ok(())
    } else {
        // SAFETY: by the caller's promise.
        unsafe { driver!(device, cuMemsetD8Async(address(to), value, bytes, stream)) }
    }
}

/// Queues a C function.
///
/// # Safety
/// `stream` is live on `device`, and `function` accepts `data` when it runs.
pub unsafe fn call_later(
    device: &Device,
    stream: CUstream,
    function: CUhostFn,
    data: *mut c_void,
) -> Result<()> {
    function.ok_or_else(|| invalid("the host function is null"))?;
    // SAFETY: by the caller's promise.
    unsafe { driver!(device, cuLaunchHostFunc(stream, function, data)) }
}

/// Declares C functions that take a stream or an event, and are each one driver call.
///
/// `$finish` turns a `Result<()>` into the library's `$status`.
#[macro_export]
macro_rules! forward {
    ($finish:ident -> $status:ty; $(
        $(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) on $device:expr => $function:ident($($passed:expr),*);
    )*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// Its handles are live, and its pointers are valid.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $status {
            // SAFETY: by the caller's promise.
            $finish(stringify!($name), || unsafe { $crate::driver!($device?, $function($($passed),*)) })
        }
    )*};
}
