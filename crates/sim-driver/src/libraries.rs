//! Just enough of cuBLAS and of an NVTX profiler to test how they are found and called.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::memory::Access;
use crate::schedule::Work;
use crate::world::{Locked, Outcome, World, enter};

/// Runs a cuBLAS call, which needs a current context. Any failure is its "execution failed".
fn blas(function: &'static str, body: impl FnOnce(&mut Locked) -> Outcome) -> c_uint {
    13 * c_uint::from(enter(function, |world| world.current().and_then(|_| body(world))).0 != 0)
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: &mut usize) -> c_uint {
    blas("cublasCreate", |world| {
        *handle = world.new_handle();
        world.blas.insert(*handle, 0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: usize) -> c_uint {
    blas("cublasDestroy", |world| {
        world.blas.remove(&handle).map(drop).ok_or_else(|| world.stale("cuBLAS", handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: usize, stream: usize) -> c_uint {
    blas("cublasSetStream", |world| {
        world.blas.insert(handle, stream).map(drop).ok_or_else(|| world.stale("cuBLAS", handle))
    })
}

macro_rules! accepted {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_uint {
            blas(stringify!($name), |_| Ok(()))
        }
    )*};
}
accepted!(cublasSetMathMode, cublasSetWorkspace_v2, cublasSetPointerMode_v2);

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusName(_: c_uint) -> *const c_char {
    c"CUBLAS_STATUS_EXECUTION_FAILED".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasSscal_v2(handle: usize, n: c_int, &alpha: &f32, x: u64, step: c_int) -> c_uint {
    blas("cublasSscal", |world| {
        let len = 4 * ((n - 1) * step + 1).max(0) as usize;
        let work = Work::new(
            "scal",
            vec![Access { address: x, len, write: true }],
            true,
            move |world, _| {
                let mut bytes = world.read(x, len);
                for value in bytes.as_chunks_mut().0.iter_mut().step_by(step as usize) {
                    *value = (alpha * f32::from_ne_bytes(*value)).to_ne_bytes();
                }
                world.write(x, &bytes);
            },
        );
        let stream = world.blas[&handle];
        world.submit(stream, work)
    })
}

/// `nvtxEventAttributes_t`, as far as its message.
#[repr(C)]
struct Attributes {
    before: [u64; 5],
    message: *const c_char,
}

fn log(event: &str, domain: usize, text: *const c_char) -> usize {
    // SAFETY: NVTX's messages and names are terminated.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let trace = &mut World::lock().trace;
    trace.push(format!("{event} {domain} {text}").trim_end().into());
    trace.len()
}

/// Fills in the slots that a profiler would. A domain or a range is its line in the trace, from 1.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjectionNvtx2(
    export_table: extern "C" fn(u32) -> &'static Callbacks,
) -> c_int {
    extern "C" fn mark(domain: usize, attributes: &Attributes) {
        log("mark", domain, attributes.message);
    }
    extern "C" fn start(domain: usize, attributes: &Attributes) -> usize {
        log("start", domain, attributes.message)
    }
    extern "C" fn end(domain: usize, range: usize) {
        log(&format!("end-{range}"), domain, c"".as_ptr());
    }
    extern "C" fn push(domain: usize, attributes: &Attributes) -> usize {
        log("push", domain, attributes.message)
    }
    extern "C" fn pop(domain: usize) -> usize {
        log("pop", domain, c"".as_ptr())
    }
    extern "C" fn create(name: *const c_char) -> usize {
        log("create", 0, name)
    }
    extern "C" fn destroy(domain: usize) {
        log("destroy", domain, c"".as_ptr());
    }

    const DOMAIN_MODULE: c_int = 5;
    let (mut table, mut size) = (std::ptr::null(), 0);
    let found = (export_table(1).module_table)(DOMAIN_MODULE, &mut table, &mut size);
    let slots = [1, 2, 3, 4, 5, 12, 14];
    let functions: [*const c_void; 7] =
        [mark as _, start as _, end as _, push as _, pop as _, create as _, destroy as _];
    for (slot, function) in slots.into_iter().zip(functions).filter(|(slot, _)| *slot < size) {
        // SAFETY: the table has `size` pointers to writable slots.
        unsafe { **table.add(slot as usize) = function };
    }
    found
}

#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: extern "C" fn(c_int, &mut *const *mut *const c_void, &mut c_uint) -> c_int,
}
