//! The one error type.

use std::fmt;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to act on. The [`Error`]'s message has the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong: a length, a shape, a name, or memory on another device.
    InvalidInput,
    /// A size does not fit in the address space.
    Overflow,
    /// The call is not allowed here: in a callback, a capture or a forked child, or after a reset.
    Misuse,
    /// There is not enough memory. The device stays usable.
    OutOfMemory,
    /// The driver, a GPU or a library is missing.
    Unavailable,
    /// This device or driver cannot do that.
    Unsupported,
    /// A kernel did not compile or load.
    Compile,
    /// The driver or a library reported a failure. The device stays usable.
    Native,
    /// The device faulted. All later work on it fails.
    Fault,
    /// A callback panicked.
    Callback,
    /// Another rank failed, or did not answer in time.
    Communication,
    /// A file could not be read or written.
    Io,
}

/// A failure, with the operation that met it.
#[derive(Clone, thiserror::Error)]
#[error("{}: {}", .0.operation, .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    operation: &'static str,
    message: String,
    native: Option<(i32, String)>,
    requested: Option<usize>,
}

impl Error {
    /// An error from an operation of your own. `message` should name the cause.
    #[cold]
    pub fn new(kind: ErrorKind, operation: &'static str, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details { kind, operation, message, native: None, requested: None }))
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The call that failed.
    pub fn operation(&self) -> &'static str {
        self.0.operation
    }

    /// The status that the driver or library returned, if the failure was theirs.
    pub fn native_code(&self) -> Option<i32> {
        self.0.native.as_ref().map(|native| native.0)
    }

    /// The name of that status, such as `CUDA_ERROR_INVALID_VALUE`.
    pub fn native_name(&self) -> Option<&str> {
        self.0.native.as_ref().map(|native| native.1.as_str())
    }

    /// The size of the allocation that failed, for [`ErrorKind::OutOfMemory`].
    pub fn requested_bytes(&self) -> Option<usize> {
        self.0.requested
    }

    /// Whether the device is lost for the rest of the process.
    pub fn is_fatal(&self) -> bool {
        self.0.kind == ErrorKind::Fault
    }

    #[cold]
    pub(crate) fn out_of_memory(bytes: usize, cause: fmt::Arguments) -> Self {
        let message = format!("out of memory: {bytes} bytes were requested, and {cause}");
        let mut error = Self::new(ErrorKind::OutOfMemory, "allocate", message);
        error.0.requested = Some(bytes);
        error
    }

    pub(crate) fn with_native(mut self, code: i32, name: impl Into<String>) -> Self {
        self.0.native = Some((code, name.into()));
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Appends `detail` to the message.
    pub(crate) fn noting(mut self, detail: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {detail}", self.0.message);
        self
    }

    /// Attributes a failed native call to the `operation` that made it.
    #[cold]
    pub(crate) fn during(mut self, operation: &'static str) -> Self {
        if self.0.operation != operation {
            self.0.message = self.to_string();
            self.0.operation = operation;
        }
        self
    }
}

// `main` and `unwrap` print this form, so it leads with the message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self} ({:?})", self.0.kind)
    }
}

impl From<cudalane_sys::LoadError> for Error {
    fn from(error: cudalane_sys::LoadError) -> Self {
        Self::new(ErrorKind::Unavailable, "load", error.to_string())
    }
}

impl From<cudalane_sys::MissingSymbol> for Error {
    fn from(error: cudalane_sys::MissingSymbol) -> Self {
        Self::new(ErrorKind::Unsupported, error.name(), error.to_string())
    }
}

/// The failure of a call that takes ownership. It hands the value back, so that nothing is lost.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Rejected<T> {
    value: T,
    error: Error,
}

impl<T> Rejected<T> {
    pub(crate) fn new(value: T, error: Error) -> Self {
        Self { value, error }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value that was passed in, unchanged.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

/// Keeps the code that formats an error out of its caller's, which then stays small enough to inline.
#[cold]
#[inline(never)]
pub(crate) fn out_of_line(make: impl FnOnce() -> Error) -> Error {
    make()
}

/// Makes an [`Error`] from a kind, an operation and a format string.
macro_rules! error {
    ($kind:ident, $operation:expr, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, $operation, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error::out_of_line(|| $crate::error::error!($($error)+)));
        }
    };
}

pub(crate) use {ensure, error};
