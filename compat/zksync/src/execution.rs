//! What the NTT's and the MSM's calls share: a stream with a pool, and data in any kind of memory.

use std::ffi::c_void;

use bytemuck::Pod;
use compat_common::{Memory, address, call_later, classify, copy, device_of, driver, invalid};
use cudalane::sys::driver::{CUevent, CUhostFn, CUmemoryPool, CUstream};
use cudalane::{Buffer, Device, Pool, Result, Stream};

/// How both configurations start.
#[repr(C)]
pub struct Queue {
    pool: CUmemoryPool,
    stream: CUstream,
}

impl Queue {
    /// The stream, which allocates from the pool. A default stream is that of `device`.
    ///
    /// # Safety
    /// The stream is live, and the pool is null or live.
    pub unsafe fn open(&self, device: Option<Device>) -> Result<Stream> {
        // SAFETY: by the caller's promise.
        unsafe {
            let device = match device {
                Some(device) if self.stream.addr() <= LAST_DEFAULT_STREAM => device,
                given => match (device_of(self.stream)?, given) {
                    (owner, Some(given)) if owner != given => {
                        return Err(invalid(format!("the stream for {given} is on {owner}")));
                    }
                    (owner, _) => owner,
                },
            };
            let stream = Stream::from_raw(&device, self.stream)?;
            if self.pool.is_null() {
                return Ok(stream);
            }
            stream.with_pool(&Pool::from_raw(&device, self.pool)?)
        }
    }
}

/// The handles of the default streams are at most this.
const LAST_DEFAULT_STREAM: usize = 2;

/// What follows a copy, if it is set.
#[repr(C)]
pub struct Notice {
    event: CUevent,
    callback: CUhostFn,
    data: *mut c_void,
}

impl Notice {
    /// # Safety
    /// The event is null or live, and the callback accepts its data.
    pub unsafe fn give(&self, stream: &Stream) -> Result<()> {
        // SAFETY: by the caller's promise, and the stream is live.
        unsafe {
            if !self.event.is_null() {
                driver!(stream.device(), cuEventRecord(self.event, stream.as_raw()))?;
            }
            self.callback.map_or(Ok(()), |_| {
                call_later(stream.device(), stream.as_raw(), self.callback, self.data)
            })
        }
    }
}

/// The memory at `pointer`, unless that is the host's.
///
/// # Safety
/// It holds `len` values, which the caller orders on `stream`.
pub unsafe fn on_device<T: Pod>(
    stream: &Stream,
    pointer: *const c_void,
    len: usize,
) -> Result<Option<Buffer<T>>> {
    match classify(stream.device(), address(pointer))? {
        // SAFETY: by the caller's promise.
        Memory::Device => unsafe { Buffer::from_raw(stream, address(pointer), len) }.map(Some),
        _ => Ok(None),
    }
}

/// # Safety
/// `from` holds as much as `to` until the copy has run.
pub unsafe fn upload<T: Pod>(
    stream: &Stream,
    from: *const c_void,
    to: &mut Buffer<T>,
) -> Result<()> {
    let bytes = size_of::<T>() * to.len();
    // SAFETY: by the caller's promise.
    stream.enqueue("upload", to, |raw, to| unsafe {
        copy(stream.device(), to.cast(), from, bytes, raw)
    })
}

/// # Safety
/// `to` holds as much as `from` until the copy has run.
pub unsafe fn download<T: Pod>(stream: &Stream, from: &Buffer<T>, to: *mut c_void) -> Result<()> {
    let bytes = size_of::<T>() * from.len();
    // SAFETY: by the caller's promise.
    stream.enqueue("download", from, |raw, from| unsafe {
        copy(stream.device(), to, from.cast(), bytes, raw)
    })
}
