//! Launches a kernel that nvcc linked into the program.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::c_void;

use compat_common::{device_of, invalid};
use cudalane::sys::driver::CUstream;
use cudalane::{Device, Error, ErrorKind, Grid, Kernel};

use crate::runtime::RUNTIME;
use crate::status::{Status, finish};

#[repr(C)]
pub struct Dim3([u32; 3]);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_launch_kernel(
    stub: *const c_void,
    Dim3(blocks): Dim3,
    Dim3(threads): Dim3,
    arguments: *mut *mut c_void,
    shared: usize,
    stream: CUstream,
) -> Status {
    thread_local! {
        static KERNELS: RefCell<HashMap<(Device, usize), Kernel>> = RefCell::default();
    }
    // SAFETY: the stream is live, the stub is a kernel's, and the arguments suit that kernel.
    finish("cuda_launch_kernel", || unsafe {
        // Only the program's own runtime knows its stubs.
        let get_kernel = RUNTIME.get_kernel.ok_or_else(|| {
            let cause = "the program does not link the CUDA runtime, 12.1 or later";
            Error::new(ErrorKind::Unavailable, "cudaGetKernel", cause)
        })?;
        let device = device_of(stream)?;
        if stub.is_null() {
            return Err(invalid("the kernel is null"));
        }
        let find = || Kernel::from_host_stub(&device, stub, get_kernel);
        let cached = KERNELS.try_with(|kernels| {
            match kernels.borrow_mut().entry((device.clone(), stub.addr())) {
                Entry::Occupied(found) => Ok(found.get().clone()),
                Entry::Vacant(room) => Ok(room.insert(find()?).clone()),
            }
        });
        // The cache has gone by the time that a program's static destructors run.
        let kernel = cached.unwrap_or_else(|_| find())?;
        kernel.launch_raw(stream, Grid::new(blocks, threads).shared_memory(shared), arguments)
    })
}
