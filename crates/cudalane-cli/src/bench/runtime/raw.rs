//! The same work through the bare driver, as a C program would do it. What it makes lasts until
//! the process ends.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use cudalane::sys::driver::*;
use cudalane::{Device, Stream};

pub struct Raw<'a> {
    api: &'static Api,
    stream: &'a Stream,
    handle: CUstream,
    function: CUfunction,
    pool: CUmemoryPool,
}

#[inline]
fn ok(status: CUresult) -> Result<()> {
    ensure!(status == CUDA_SUCCESS, "a raw driver call returned {}", status.0);
    Ok(())
}

/// Runs `work` with the device's context current, which every method of [`Raw`] expects.
pub fn with_context<R>(device: &Device, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut result = None;
    device.call_driver("raw calls", |_| {
        result = Some(work());
        Ok(CUDA_SUCCESS)
    })?;
    result.unwrap_or_else(|| anyhow::bail!("the raw calls did not run"))
}

impl<'a> Raw<'a> {
    pub fn new(stream: &'a Stream, ptx: &str, kernel: &CStr) -> Result<Self> {
        let (api, ptx) = (cudalane::sys::driver()?, CString::new(ptx)?);
        let (mut library, mut found, mut function) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the strings are terminated, and each output is writable and then live.
        with_context(stream.device(), || unsafe {
            let (load, code) = (api.cuLibraryLoadData()?, ptx.as_ptr().cast());
            ok(load(&mut library, code, null_mut(), null_mut(), 0, null_mut(), null_mut(), 0))?;
            ok(api.cuLibraryGetKernel()?(&mut found, library, kernel.as_ptr()))?;
            ok(api.cuKernelGetFunction()?(&mut function, found))
        })?;
        // The driver's time depends on what else a pool holds, so both contenders use the same one.
        let pool = stream.device().pool()?.as_raw();
        Ok(Self { api, stream, handle: stream.as_raw(), function, pool })
    }

    /// # Safety
    /// The addresses suit the kernel.
    pub unsafe fn launch(&self, mut addresses: [u64; 3]) -> Result<()> {
        let mut parameters = addresses.each_mut().map(|address| std::ptr::from_mut(address).cast());
        let (launch, parameters) = (self.api.cuLaunchKernel()?, parameters.as_mut_ptr());
        // SAFETY: by the caller's promise.
        ok(unsafe {
            launch(self.function, 1, 1, 1, 1, 1, 1, 0, self.handle, parameters, null_mut())
        })
    }

    /// # Safety
    /// Both addresses hold `bytes`.
    pub unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        ok(unsafe { self.api.cuMemcpyAsync()?(to, from, bytes, self.handle) })
    }

    pub fn allocate_and_free(&self, bytes: usize) -> Result<()> {
        let mut address = 0;
        // SAFETY: the pool and the stream are live, and the memory is not used.
        unsafe {
            ok(self.api.cuMemAllocFromPoolAsync()?(&mut address, bytes, self.pool, self.handle))?;
            ok(self.api.cuMemFreeAsync()?(address, self.handle))
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        ok(unsafe { self.api.cuStreamSynchronize()?(self.handle) })
    }

    pub fn capture(&self, record: impl FnOnce() -> Result<()>) -> Result<RawGraph> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is live, and each output is writable and then live.
        with_context(self.stream.device(), || unsafe {
            ok(self.api.cuStreamBeginCapture()?(self.handle, CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let recorded = record();
            ok(self.api.cuStreamEndCapture()?(self.handle, &mut graph)).and(recorded)?;
            ok(self.api.cuGraphInstantiateWithFlags()?(&mut executable, graph, 0))
        })?;
        Ok(RawGraph(executable))
    }

    pub fn replay(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the graph and the stream are live, and its launches were vouched for at capture.
        ok(unsafe { self.api.cuGraphLaunch()?(graph.0, self.handle) })
    }
}

#[derive(Clone, Copy)]
pub struct RawGraph(CUgraphExec);
