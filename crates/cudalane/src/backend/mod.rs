//! The three backends under the safe layer.

pub(crate) mod context;
pub(crate) mod driver;
pub(crate) mod host;

use std::sync::Arc;

pub(crate) use context::{Context, call};

use crate::device::Planner;

/// Cloning the first two costs nothing, because their state lasts as long as the process.
#[derive(Clone)]
pub(crate) enum Backend {
    Cuda(&'static Context),
    /// Runs each operation before the call returns, so borrows alone order its work.
    Cpu {
        /// Whether `Device::auto` chose it for want of a GPU.
        fallback: bool,
    },
    DryRun(Arc<Planner>),
}
