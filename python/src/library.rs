//! The caller's array library, through the `Library` of `_libraries.py`.

use std::sync::{Arc, OnceLock};

use cudalane::sys::driver::CUstream;
use cudalane::{Device, Error, ErrorKind, Result, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::exception;
use crate::stream::OwnStream;

pub type Object<'py> = Bound<'py, PyAny>;
/// The order in which an array's axes nest, slowest first, unless that is C's.
pub type Order = Option<[usize; 4]>;

#[derive(FromPyObject)]
pub struct Library<'py>(Object<'py>);

impl<'py> Library<'py> {
    pub fn array(&self, object: &Object<'py>, name: &'static str) -> PyResult<Array> {
        let export = intern!(self.0.py(), "export");
        Array::new(self.0.call_method1(export, (object, name))?.cast_into()?, name)
    }

    /// A new array, of the type and on the device of `like`.
    pub fn empty(
        &self,
        like: &Object<'py>,
        shape: &[usize],
        order: Order,
    ) -> PyResult<(Object<'py>, Array)> {
        let object = self.0.call_method1(intern!(self.0.py(), "empty"), (like, shape, order))?;
        self.array(&object, "the result").map(|array| (object, array))
    }

    /// Gives `array` and its `layout`. If it has none, it gives those of a dense copy of its `object`,
    /// which is broadcast to `shape`.
    pub fn arrange<Layout>(
        &self,
        (object, array): (&Object<'py>, Array),
        (shape, order): (&[usize], Order),
        layout: impl Fn(&Array) -> Option<Layout>,
    ) -> PyResult<(Array, Layout)> {
        if let Some(layout) = layout(&array) {
            return Ok((array, layout));
        }
        let copy = self.0.call_method1(intern!(self.0.py(), "copy"), (object, shape, order))?;
        let copy = self.array(&copy, array.name)?;
        let unusable = || PyValueError::new_err(format!("a copy of {array} is not dense"));
        let layout = layout(&copy).ok_or_else(unusable)?;
        Ok((copy, layout))
    }

    /// `array`, or a copy of its `object` that is dense in this `order`.
    pub fn dense(&self, object: &Object<'py>, array: Array, order: Order) -> PyResult<Array> {
        let shape = array.shape.clone();
        let is_dense = |array: &Array| match order {
            Some(order) => array.is_dense(order.into_iter()),
            None => array.is_dense(0..shape.len()),
        };
        let layout = |array: &Array| is_dense(array).then_some(());
        Ok(self.arrange((object, array), (&shape, order), layout)?.0)
    }

    /// Runs `work` without the GIL: on the CPU, or on the library's stream and with its allocator.
    pub fn run(
        &self,
        gpu: Option<usize>,
        work: impl FnOnce(&Stream) -> Result<()> + Send,
    ) -> PyResult<()> {
        let py = self.0.py();
        let Some(gpu) = gpu else {
            return py.detach(|| work(&Device::cpu().stream()?)).map_err(exception);
        };
        let stream = self.0.call_method0(intern!(py, "stream"))?;
        if let Ok(own) = stream.cast::<OwnStream>() {
            let stream = &own.get().0;
            return py.detach(|| work(stream)).map_err(exception);
        }
        let (raw, refusal) = (stream.extract::<usize>()?, Arc::new(OnceLock::new()));
        let allocate = allocator(self.0.clone().unbind(), refusal.clone());
        let result = py.detach(|| {
            // SAFETY: it is the library's current stream on this device, on which only this thread
            // would begin or end a capture. The library allocates in its order, and `work` keeps no
            // clone of it.
            unsafe { Stream::with_raw(&Device::cuda(gpu)?, raw as CUstream, allocate, work) }
        });
        result.map_err(|error| refusal.get().map_or(exception(error), |it| it.clone_ref(py)))
    }
}

/// The `refusal` gets the library's own exception, which is the one that its users catch.
fn allocator(
    library: Py<PyAny>,
    refusal: Arc<OnceLock<PyErr>>,
) -> impl Fn(usize) -> Result<(u64, Py<PyAny>)> + Send + Sync {
    move |bytes| {
        let memory = Python::attach(|py| {
            library.bind(py).call_method1(intern!(py, "workspace"), (bytes,))?.extract()
        });
        memory.map_err(|cause| {
            refusal.get_or_init(|| cause);
            Error::new(ErrorKind::OutOfMemory, "allocate", format!("{bytes} bytes were refused"))
        })
    }
}
