//! Pools. They are the driver's own, so the caller's code and this library can use each other's.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use compat_common::{driver, invalid, memory, output};
use cudalane::sys::driver::*;
use cudalane::{Device, Pool, Result};

use crate::{Status, device, finish};

/// The pools that this library made, and whether the caller has destroyed each.
///
/// Driver 580 can crash after a pool is destroyed with frees pending. So such a pool only gives its
/// memory back, and a later `bc_mem_pool_create` destroys it once it is empty.
fn made() -> MutexGuard<'static, BTreeMap<usize, bool>> {
    static MADE: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());
    MADE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says whether it did.
///
/// # Safety
/// The pool is live, and nothing else will use it.
unsafe fn destroy_if_empty(device: &Device, handle: CUmemoryPool) -> Result<bool> {
    // SAFETY: by the caller's promise.
    let pool = unsafe { Pool::from_raw(device, handle) }?;
    pool.trim(0)?;
    if pool.statistics()?.reserved > 0 {
        return Ok(false);
    }
    drop(pool);
    // SAFETY: as above.
    unsafe { driver!(device, cuMemPoolDestroy(handle)) }.map(|()| true)
}

fn location(ordinal: c_int) -> CUmemLocation {
    CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal }
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_mem_pool_create(result: Option<&mut CUmemoryPool>, ordinal: c_int) -> Status {
    finish("bc_mem_pool_create", || {
        let (result, device, mut made) = (output(result)?, device(ordinal)?, made());
        made.retain(|&handle, destroyed| {
            let handle = with_exposed_provenance_mut(handle);
            // SAFETY: the caller has given the pool up, and it is still live.
            !(*destroyed && unsafe { destroy_if_empty(&device, handle) }.unwrap_or(false))
        });
        let properties = CUmemPoolProps_st {
            allocType: CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location(ordinal),
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: `handle` is writable, the unused properties are zero, and the new pool is live.
        unsafe {
            driver!(device, cuMemPoolCreate(&mut handle, &properties))?;
            Pool::from_raw(&device, handle)?.set_release_threshold(usize::MAX)?;
        }
        made.insert(handle.expose_provenance(), false);
        *result = handle;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_mem_pool_destroy(handle: CUmemoryPool) -> Status {
    // SAFETY: the pool is live, and is the caller's to destroy.
    finish("bc_mem_pool_destroy", || unsafe {
        let device = Device::current()?;
        match made().get_mut(&handle.addr()) {
            Some(true) => Err(invalid(format!("the pool {handle:p} is destroyed already"))),
            Some(destroyed) => {
                *destroyed = true;
                let pool = Pool::from_raw(&device, handle)?;
                pool.set_release_threshold(0).and_then(|()| pool.trim(0))
            }
            None => non_null(handle).and_then(|handle| driver!(device, cuMemPoolDestroy(handle))),
        }
    })
}

fn non_null(handle: CUmemoryPool) -> Result<CUmemoryPool> {
    if handle.is_null() { Err(invalid("the pool is null")) } else { Ok(handle) }
}

macro_rules! access {
    ($($name:ident: $flags:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(handle: CUmemoryPool, peer: c_int) -> Status {
            finish(stringify!($name), || {
                let (handle, guest) = (non_null(handle)?, device(peer)?);
                if $flags == CU_MEM_ACCESS_FLAGS_PROT_NONE {
                    guest.synchronize()?;
                }
                let access = CUmemAccessDesc_st { location: location(peer), flags: $flags };
                // SAFETY: the pool is live, and there is one description.
                unsafe { driver!(guest, cuMemPoolSetAccess(handle, &access, 1)) }
            })
        }
    )*};
}

access! {
    bc_mem_pool_enable_peer_access: CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    bc_mem_pool_disable_peer_access: CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_malloc_from_pool_async(
    result: Option<&mut *mut c_void>,
    size: usize,
    pool: CUmemoryPool,
    stream: CUstream,
) -> Status {
    finish("bc_malloc_from_pool_async", || {
        let result = output(result)?;
        // SAFETY: the pool and the stream are live.
        unsafe { memory::allocate_async(size, Some(pool), stream) }.map(|new| *result = new)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_free_async(pointer: *mut c_void, stream: CUstream) -> Status {
    // SAFETY: the stream is live, and the memory is the caller's to free.
    finish("bc_free_async", || unsafe { memory::free_async(pointer, stream) })
}
