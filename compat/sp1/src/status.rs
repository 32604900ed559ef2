//! Statuses, which callers tell apart by the address of their message.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char};
use std::sync::{Mutex, PoisonError};

use cudalane::sys::driver::CUDA_ERROR_NOT_READY;
use cudalane::{ErrorKind, Result};

/// Messages are never freed, so only this many different ones are kept.
const MOST_MESSAGES: usize = 4096;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    message: &'static c_char,
}

impl Status {
    const fn new(message: &'static CStr) -> Self {
        // SAFETY: a terminated string has a first byte.
        Self { message: unsafe { &*message.as_ptr() } }
    }
}

#[unsafe(no_mangle)]
pub static CUDA_SUCCESS_CSL: Status = Status::new(c"no error");
#[unsafe(no_mangle)]
pub static CUDA_OUT_OF_MEMORY: Status = Status::new(c"out of memory");
#[unsafe(no_mangle)]
pub static CUDA_ERROR_NOT_READY_SLOP: Status = Status::new(c"device not ready");

pub fn finish(function: &'static str, body: impl FnOnce() -> Result<()>) -> Status {
    let known = match compat_common::guard(function, body) {
        Ok(()) => &CUDA_SUCCESS_CSL,
        Err(error) if error.kind() == ErrorKind::OutOfMemory => &CUDA_OUT_OF_MEMORY,
        Err(error) if error.native_code() == Some(CUDA_ERROR_NOT_READY.0 as i32) => {
            &CUDA_ERROR_NOT_READY_SLOP
        }
        Err(error) => return keep(format!("{function}: {error}")),
    };
    // The compiler may copy a constant string, so the address has to come from the static itself.
    *std::hint::black_box(known)
}

fn keep(message: String) -> Status {
    static KEPT: Mutex<BTreeSet<&CStr>> = Mutex::new(BTreeSet::new());

    let message = CString::new(message).unwrap_or_default();
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    Status::new(match kept.get(&*message) {
        Some(found) => found,
        None if kept.len() == MOST_MESSAGES => c"a CUDA call failed",
        None => {
            let new = Box::leak(message.into_boxed_c_str());
            kept.insert(new);
            new
        }
    })
}
