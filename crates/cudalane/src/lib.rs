//! A safe, fast CUDA layer that builds without a toolkit and runs without a GPU.
//!
//! A [`Device`] is a GPU, the CPU or a dry run. A [`Stream`] queues work on it, and a [`Buffer`] is
//! its memory. Work is ordered across streams automatically, and anything can be dropped at any
//! time. Only foreign code, raw handles, uninitialised memory and a device reset are `unsafe`.
//!
//! ```no_run
//! use cudalane::{Device, Grid};
//!
//! const SOURCE: &str = r#"
//! extern "C" __global__ void axpy(float a, const float *x, float *y, size_t n) {
//!   size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
//!   if (i < n) y[i] += a * x[i];
//! }"#;
//!
//! let device = Device::cuda(0)?;
//! let stream = device.stream()?;
//! let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
//! let mut y = stream.zeros::<f32>(x.len())?;
//! let axpy = device.compile(SOURCE)?.kernel("axpy")?;
//! // SAFETY: the kernel reads `x` and writes `y`, each of the length passed.
//! unsafe { stream.launch(&axpy, Grid::cover(x.len()), (2.0f32, &x, &mut y, x.len()))? };
//! assert_eq!(stream.download(&y)?, [2.0, 4.0, 6.0]);
//! # Ok::<(), cudalane::Error>(())
//! ```
//!
//! The `cudalane-ops` crate adds kernels for neural networks, provers and FHE, which run on all three.

#![warn(missing_debug_implementations)]

mod backend;
pub mod blas;
pub mod collective;
mod device;
mod error;
mod foreign;
mod graph;
mod kernel;
mod memory;
mod operand;
mod order;
mod scope;
mod stream;
mod sync;
pub mod trace;

pub use bytemuck::{Pod, Zeroable};
/// The driver's declarations, for foreign code.
pub use cudalane_sys as sys;
pub use device::{Attribute, Device, DeviceKind, Profile, Usage};
pub use error::{Error, ErrorKind, Rejected, Result};
pub use graph::{Arena, Graph};
pub use half::{bf16, f16};
pub use kernel::{Argument, Arguments, Extent, Grid, Implicit, Kernel, Module, Source, Value};
pub use memory::{
    Buffer, Pinned, PinnedOptions, PinnedRead, PinnedWrite, Pool, PoolOptions, PoolStatistics,
    View, ViewMut,
};
pub use operand::{Operands, Slices};
pub use stream::{Completion, Download, Event, EventOptions, Stream, StreamOptions};
