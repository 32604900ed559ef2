//! Errors as Python's exceptions.

use cudalane::{Error, ErrorKind};
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};

pub fn exception(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Overflow => PyValueError::new_err(error.to_string()),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// Raises `$exception` unless `$condition` holds.
macro_rules! require {
    ($condition:expr, $exception:ident, $($message:tt)+) => {
        if !$condition {
            return Err(pyo3::exceptions::$exception::new_err(format!($($message)+)));
        }
    };
}
pub(crate) use require;
