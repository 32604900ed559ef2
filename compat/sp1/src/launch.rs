//! Launches a kernel that nvcc linked into the program.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::{c_int, c_void};

use compat_common::{device_of, invalid};
use cudalane::sys::driver::{CUkernel, CUstream};
use cudalane::{Device, Grid, Kernel};

use crate::status::{Status, finish};

unsafe extern "C" {
    /// From the program's own CUDA runtime, which is the one that knows its stubs.
    fn cudaGetKernel(kernel: *mut CUkernel, stub: *const c_void) -> c_int;
}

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
        let device = device_of(stream)?;
        let kernel = KERNELS.with_borrow_mut(|kernels| {
            match kernels.entry((device.clone(), stub.addr())) {
                _ if stub.is_null() => Err(invalid("the kernel is null")),
                Entry::Occupied(found) => Ok(found.get().clone()),
                Entry::Vacant(room) => {
                    Ok(room.insert(Kernel::from_host_stub(&device, stub, cudaGetKernel)?).clone())
                }
            }
        })?;
        kernel.launch_raw(stream, Grid::new(blocks, threads).shared_memory(shared), arguments)
    })
}
