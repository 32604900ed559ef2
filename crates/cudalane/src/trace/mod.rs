//! NVTX marks and ranges, which Nsight Systems shows beside the GPU's work.
//!
//! No library is needed. Without a profiler, each call is one load and a branch.
//!
//! ```
//! let _range = cudalane::trace::range("prove");
//! cudalane::trace::mark("witness ready");
//! ```

#[cfg(feature = "tracing")]
mod layer;

use std::ffi::CString;
use std::ptr::null_mut;

use cudalane_sys::nvtx::{Attributes, profiler};
#[cfg(feature = "tracing")]
pub use layer::NvtxLayer;

use crate::sync::Handle;

/// A named group of marks and ranges, which a profiler shows apart from others.
pub struct Domain(Handle<std::ffi::c_void>);

static DEFAULT: Domain = Domain(Handle(null_mut()));

/// A span of time that ends when this is dropped, on any thread.
#[derive(Debug)]
#[must_use = "the range ends when this is dropped"]
pub struct Range<'a> {
    domain: &'a Domain,
    id: Option<u64>,
}

/// Marks this moment in the default domain.
#[inline]
pub fn mark(message: &str) {
    DEFAULT.mark(message)
}

/// Starts a range in the default domain.
#[inline]
pub fn range(message: &str) -> Range<'static> {
    DEFAULT.range(message)
}

fn terminated(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

impl Domain {
    /// A domain with this name.
    pub fn new(name: &str) -> Self {
        let create = profiler().and_then(|api| api.domain_create);
        // SAFETY: the name is terminated, and the profiler copies it.
        Self(Handle(
            create.map_or(null_mut(), |create| unsafe { create(terminated(name).as_ptr()) }),
        ))
    }

    /// Marks this moment.
    #[inline]
    pub fn mark(&self, message: &str) {
        if let Some(mark) = profiler().and_then(|api| api.mark) {
            // SAFETY: the domain is live, and the message outlives the call.
            unsafe { mark(self.0.0, &Attributes::new(terminated(message).as_ptr())) };
        }
    }

    /// Starts a range.
    #[inline]
    pub fn range(&self, message: &str) -> Range<'_> {
        let id = profiler().and_then(|api| api.range_start).map(|start| {
            // SAFETY: the domain is live, and the message outlives the call.
            unsafe { start(self.0.0, &Attributes::new(terminated(message).as_ptr())) }
        });
        Range { domain: self, id }
    }
}

impl Drop for Range<'_> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(id), Some(end)) = (self.id, profiler().and_then(|api| api.range_end)) {
            // SAFETY: this range was started in this domain, which is still live.
            unsafe { end(self.domain.0.0, id) };
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        let destroy = profiler().and_then(|api| api.domain_destroy);
        if let Some(destroy) = destroy.filter(|_| !self.0.0.is_null()) {
            // SAFETY: the profiler made this handle, and it is not used again.
            unsafe { destroy(self.0.0) };
        }
    }
}

impl std::fmt::Debug for Domain {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Domain").field(&self.0.0).finish()
    }
}
