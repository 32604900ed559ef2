//! The program's own CUDA runtime, if it links one.

use std::ffi::{c_char, c_int, c_void};

use cudalane::sys::driver::CUkernel;

/// A function that the program does not link is `None`.
#[repr(C)]
pub struct Runtime {
    pub get_kernel: Option<unsafe extern "C" fn(*mut CUkernel, *const c_void) -> c_int>,
    pub get_error_string: Option<extern "C" fn(c_int) -> *const c_char>,
}

// Stable Rust has no weak references, so the linker fills in this table.
std::arch::global_asm!(
    ".weak cudaGetKernel, cudaGetErrorString",
    ".pushsection .data.rel.ro.cudalane_sp1_runtime, \"aw\"",
    ".balign 8",
    ".globl cudalane_sp1_runtime",
    ".hidden cudalane_sp1_runtime",
    "cudalane_sp1_runtime:",
    ".quad cudaGetKernel, cudaGetErrorString",
    ".popsection",
);

unsafe extern "C" {
    #[link_name = "cudalane_sp1_runtime"]
    pub safe static RUNTIME: Runtime;
}
