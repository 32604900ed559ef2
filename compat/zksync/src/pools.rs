//! Pools. Callers hold the driver's handle, so that their own code can allocate from it too.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use compat_common::{address, device_of, invalid, output, pointer};
use cudalane::sys::driver::{CUmemoryPool, CUstream};
use cudalane::{Error, ErrorKind, Pool, PoolOptions, Result};

use crate::{Status, device, finish};

fn pools() -> MutexGuard<'static, BTreeMap<usize, Pool>> {
    static POOLS: Mutex<BTreeMap<usize, Pool>> = Mutex::new(BTreeMap::new());
    POOLS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unknown(handle: CUmemoryPool) -> Error {
    invalid(format!("{handle:p} is not a pool from bc_mem_pool_create"))
}

pub fn find(handle: CUmemoryPool) -> Result<Pool> {
    pools().get(&handle.addr()).cloned().ok_or_else(|| unknown(handle))
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_mem_pool_create(handle: Option<&mut CUmemoryPool>, ordinal: c_int) -> Status {
    finish("bc_mem_pool_create", || {
        let (handle, pool) = (output(handle)?, device(ordinal)?.create_pool(PoolOptions::new())?);
        if pool.as_raw().is_null() {
            return Err(Error::new(ErrorKind::Unsupported, "create pool", "the GPU has no pools"));
        }
        *handle = pool.as_raw();
        pools().insert(handle.addr(), pool);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_mem_pool_destroy(handle: CUmemoryPool) -> Status {
    finish("bc_mem_pool_destroy", || {
        pools().remove(&handle.addr()).map(drop).ok_or_else(|| unknown(handle))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_mem_pool_enable_peer_access(handle: CUmemoryPool, peer: c_int) -> Status {
    finish("bc_mem_pool_enable_peer_access", || {
        let (pool, peer) = (find(handle)?, device(peer)?);
        // Callers loop over every GPU, and the driver accepts a pool's own.
        if *pool.device() == peer { Ok(()) } else { pool.enable_peer_access(&peer) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn bc_mem_pool_disable_peer_access(handle: CUmemoryPool, peer: c_int) -> Status {
    finish("bc_mem_pool_disable_peer_access", || find(handle)?.disable_peer_access(&device(peer)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_malloc_from_pool_async(
    memory: Option<&mut *mut c_void>,
    size: usize,
    handle: CUmemoryPool,
    stream: CUstream,
) -> Status {
    finish("bc_malloc_from_pool_async", || {
        let memory = output(memory)?;
        // SAFETY: the stream is live.
        unsafe { find(handle)?.allocate_raw(size, stream) }.map(|new| *memory = pointer(new))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bc_free_async(memory: *mut c_void, stream: CUstream) -> Status {
    // SAFETY: the stream is live, and the memory is the caller's to free.
    finish("bc_free_async", || unsafe {
        device_of(stream)?.pool()?.free_raw(address(memory), stream)
    })
}
