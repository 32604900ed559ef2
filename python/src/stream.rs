//! A stream of our own, for libraries that lend none.

use cudalane::sys::driver::CUstream;
use cudalane::{Device, Stream};
use pyo3::prelude::*;

use crate::error::exception;

#[pyclass(frozen)]
pub struct OwnStream(pub Stream);

#[pymethods]
impl OwnStream {
    #[new]
    fn new(py: Python, gpu: usize) -> PyResult<Self> {
        py.detach(|| Device::cuda(gpu)?.stream()).map(Self).map_err(exception)
    }

    #[getter]
    fn handle(&self) -> usize {
        self.0.as_raw() as usize
    }

    /// Makes the stream that DLPack calls `consumer` wait for all that is queued on this one.
    fn hand_over(&self, py: Python, consumer: usize) -> PyResult<()> {
        let wait = || {
            // SAFETY: DLPack's consumer names a live stream of the array's device.
            unsafe { Stream::from_raw(self.0.device(), consumer as CUstream) }?
                .wait(&self.0.record()?)
        };
        py.detach(wait).map_err(exception)
    }
}
