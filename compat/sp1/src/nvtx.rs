//! NVTX, whose handles the caller may also pass to NVTX's own functions.

use std::ffi::c_char;
use std::ptr::null_mut;

use cudalane::sys::nvtx::{Attributes, DomainHandle, profiler};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvtxDomainCreateARust(name: *const c_char) -> DomainHandle {
    let create = profiler().and_then(|api| api.domain_create).filter(|_| !name.is_null());
    // SAFETY: the name is terminated.
    create.map_or(null_mut(), |create| unsafe { create(name) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvtxDomainDestroyARust(domain: DomainHandle) {
    if let Some(destroy) =
        profiler().and_then(|api| api.domain_destroy).filter(|_| !domain.is_null())
    {
        // SAFETY: the domain is live.
        unsafe { destroy(domain) }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvtx_range_start(message: *const c_char) -> u64 {
    let start = profiler().and_then(|api| api.range_start).filter(|_| !message.is_null());
    // SAFETY: the message is terminated, and null is the default domain.
    start.map_or(0, |start| unsafe { start(null_mut(), &Attributes::new(message)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvtx_range_end(range: u64) {
    if let Some(end) = profiler().and_then(|api| api.range_end) {
        // SAFETY: the range was started in the default domain.
        unsafe { end(null_mut(), range) }
    }
}
