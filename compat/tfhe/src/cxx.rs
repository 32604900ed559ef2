//! The functions with C++ linkage, under their Itanium names. `cudalane_tfhe.hpp` declares them.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudalane::Device;
use cudalane::sys::driver::CUstream;

macro_rules! aliases {
    ($($symbol:literal => $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[unsafe(export_name = $symbol)]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the contract is the same.
            unsafe { crate::$name($($argument),*) }
        }
    )*};
}

aliases! {
    "_Z15cuda_drop_asyncPvP11CUstream_stj" => cuda_drop_async(memory: *mut c_void, stream: CUstream, gpu: u32);
    "_Z36cuda_malloc_with_size_tracking_asyncmP11CUstream_stjRmb" =>
        cuda_malloc_with_size_tracking_async(size: u64, stream: CUstream, gpu: u32, tracker: Option<&mut u64>, allocate: bool)
            -> *mut c_void;
    "_Z43cuda_memcpy_with_size_tracking_async_to_gpuPvPKvmP11CUstream_stjb" =>
        cuda_memcpy_with_size_tracking_async_to_gpu(dest: *mut c_void, src: *const c_void, size: u64, stream: CUstream, gpu: u32, allocated: bool);
    "_Z47cuda_memcpy_with_size_tracking_async_gpu_to_gpuPvPKvmP11CUstream_stjb" =>
        cuda_memcpy_with_size_tracking_async_gpu_to_gpu(dest: *mut c_void, src: *const c_void, size: u64, stream: CUstream, gpu: u32, allocated: bool);
    "_Z36cuda_memset_with_size_tracking_asyncPvmmP11CUstream_stjb" =>
        cuda_memset_with_size_tracking_async(dest: *mut c_void, value: u64, size: u64, stream: CUstream, gpu: u32, allocated: bool);
}

/// Unlike the C form, this has no tracker.
#[unsafe(export_name = "_Z34cuda_drop_with_size_tracking_asyncPvP11CUstream_stjb")]
pub unsafe extern "C" fn cuda_drop_with_size_tracking_async(
    memory: *mut c_void,
    stream: CUstream,
    gpu: u32,
    allocated: bool,
) {
    // SAFETY: the contract is the same.
    unsafe { crate::cuda_drop_with_size_tracking_async(memory, stream, gpu, null_mut(), allocated) }
}

/// The original learns this as a side effect of functions that this library replaces.
#[unsafe(export_name = "_Z26cuda_all_gpus_support_sm80v")]
pub extern "C" fn cuda_all_gpus_support_sm80() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        crate::or_abort("cuda_all_gpus_support_sm80", || {
            let count = Device::count()?;
            (0..count).try_fold(count > 0, |all, gpu| {
                Ok(all && Device::cuda(gpu)?.capability() >= Some((8, 0)))
            })
        })
    });
    *ANSWER
}
