//! Statuses, which callers tell apart by the address of their message.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

use cudalane::sys::driver::{CUDA_ERROR_NOT_READY, CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS};
use cudalane::{ErrorKind, Result};

use crate::runtime::RUNTIME;

/// Messages are never freed, so only this many different ones are kept.
const MOST_MESSAGES: usize = 4096;

#[repr(C)]
pub struct Status {
    message: *const c_char,
}

/// A status that callers compare with. It changes only while the program loads.
#[repr(transparent)]
pub struct Known(AtomicPtr<c_char>);

impl Known {
    const fn new(message: &'static CStr) -> Self {
        Self(AtomicPtr::new(message.as_ptr().cast_mut()))
    }
}

#[unsafe(no_mangle)]
pub static CUDA_SUCCESS_CSL: Known = Known::new(c"no error");
#[unsafe(no_mangle)]
pub static CUDA_OUT_OF_MEMORY: Known = Known::new(c"out of memory");
#[unsafe(no_mangle)]
pub static CUDA_ERROR_NOT_READY_SLOP: Known = Known::new(c"device not ready");

/// The functions that SP1 keeps return the CUDA runtime's own strings, and callers
/// compare those with the same three statuses.
extern "C" fn share_the_runtimes_messages() {
    let Some(describe) = RUNTIME.get_error_string else { return };
    for (known, code) in [
        (&CUDA_SUCCESS_CSL, CUDA_SUCCESS),
        (&CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY),
        (&CUDA_ERROR_NOT_READY_SLOP, CUDA_ERROR_NOT_READY),
    ] {
        known.0.store(describe(code.0 as c_int).cast_mut(), Ordering::Relaxed);
    }
}

/// It is in the statuses' module so that it is linked whenever they are.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = share_the_runtimes_messages;

pub fn finish(function: &'static str, body: impl FnOnce() -> Result<()>) -> Status {
    let known = match compat_common::guard(function, body) {
        Ok(()) => &CUDA_SUCCESS_CSL,
        Err(error) if error.kind() == ErrorKind::OutOfMemory => &CUDA_OUT_OF_MEMORY,
        Err(error) if error.native_code() == Some(CUDA_ERROR_NOT_READY.0 as i32) => {
            &CUDA_ERROR_NOT_READY_SLOP
        }
        Err(error) => return Status { message: keep(format!("{function}: {error}")).as_ptr() },
    };
    Status { message: known.0.load(Ordering::Relaxed) }
}

fn keep(message: String) -> &'static CStr {
    static KEPT: Mutex<BTreeSet<&CStr>> = Mutex::new(BTreeSet::new());

    let message = CString::new(message).unwrap_or_default();
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    match kept.get(&*message) {
        Some(found) => found,
        None if kept.len() == MOST_MESSAGES => c"a CUDA call failed",
        None => {
            let new = Box::leak(message.into_boxed_c_str());
            kept.insert(new);
            new
        }
    }
}
