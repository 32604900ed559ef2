//! Devices: where memory lives and work runs.

mod attribute;
mod context;
mod dry_run;
mod peer;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use attribute::Attribute;
pub(crate) use context::Context;
use dry_run::Planner;
pub use dry_run::{Profile, Usage};

use crate::backend::{driver, host};
use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result, order, scope};

/// Which backend a [`Device`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVIDIA GPU.
    Cuda,
    /// The host, which runs the built-in operations but not CUDA kernels.
    Cpu,
    /// A plan for a GPU, which counts memory and runs nothing.
    DryRun,
}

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

/// A GPU, the CPU, or a dry run. Clones are cheap, and equal.
///
/// A GPU is used through its primary context, which the CUDA runtime and other libraries share.
#[derive(Clone)]
pub struct Device(pub(crate) Backend);

impl Device {
    /// The number of GPUs, which is 0 where there is no driver. A broken driver is an error.
    pub fn count() -> Result<usize> {
        match driver::get("count devices") {
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(0),
            driver => Ok(driver?.count),
        }
    }

    /// GPU 0, or the CPU where there is no driver or no GPU.
    ///
    /// [`fallback_reason`](Self::fallback_reason) says why it chose the CPU. A GPU that is present
    /// but cannot be opened is an error.
    pub fn auto() -> Result<Self> {
        if Self::count()? == 0 { Ok(Self(Backend::Cpu { fallback: true })) } else { Self::cuda(0) }
    }

    /// The GPU with this number.
    ///
    /// If other code has called `cudaDeviceReset`, this opens the GPU afresh. From then on the
    /// older handles give errors, as after [`reset`](Self::reset).
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Context::get(ordinal).map(Context::device)
    }

    /// The host. Each operation on it has finished when its call returns.
    pub fn cpu() -> Self {
        Self(Backend::Cpu { fallback: false })
    }

    /// A new device that plans for `profile`. It allocates nothing and runs nothing.
    ///
    /// Reading data back is an error. [`usage`](Self::usage) has the result.
    pub fn dry_run(profile: Profile) -> Self {
        Self(Backend::DryRun(Arc::new(Planner::new(profile))))
    }

    /// The backend.
    pub fn kind(&self) -> DeviceKind {
        match self.0 {
            Backend::Cuda(_) => DeviceKind::Cuda,
            Backend::Cpu { .. } => DeviceKind::Cpu,
            Backend::DryRun(_) => DeviceKind::DryRun,
        }
    }

    /// Why [`auto`](Self::auto) chose the CPU, if it did.
    pub fn fallback_reason(&self) -> Option<&Error> {
        matches!(self.0, Backend::Cpu { fallback: true })
            .then(|| driver::started().as_ref().err())?
    }

    /// A GPU's number.
    pub fn ordinal(&self) -> Option<usize> {
        self.context().map(|context| context.ordinal)
    }

    /// The GPU's model, or `CPU`.
    pub fn name(&self) -> &str {
        match &self.0 {
            Backend::Cuda(context) => &context.name,
            Backend::Cpu { .. } => "CPU",
            Backend::DryRun(planner) => &planner.profile.name,
        }
    }

    /// The major and minor compute capability. The CPU has none.
    pub fn capability(&self) -> Option<(u32, u32)> {
        match &self.0 {
            Backend::Cuda(context) => Some(context.capability),
            Backend::Cpu { .. } => None,
            Backend::DryRun(planner) => Some(planner.profile.capability),
        }
    }

    /// A numeric property. The driver is asked once for each.
    pub fn attribute(&self, attribute: Attribute) -> Result<u32> {
        let value = match &self.0 {
            Backend::Cuda(context) => context.attribute(attribute.0)?.try_into().ok(),
            Backend::Cpu { .. } => {
                (attribute == Attribute::MULTIPROCESSOR_COUNT).then(|| host::threads() as u32)
            }
            Backend::DryRun(planner) => planner.profile.attributes.get(&attribute).copied(),
        };
        let number = attribute.0.0;
        value.ok_or_else(|| error!(Unsupported, "attribute", "{self} has no attribute {number}"))
    }

    /// Bytes of memory in all.
    pub fn total_memory(&self) -> usize {
        match &self.0 {
            Backend::Cuda(context) => context.total_memory,
            Backend::Cpu { .. } => host::total_memory(),
            Backend::DryRun(planner) => planner.profile.memory,
        }
    }

    /// Bytes that nothing holds. What a [`Pool`](crate::Pool) keeps for reuse is not free.
    pub fn free_memory(&self) -> Result<usize> {
        match &self.0 {
            Backend::Cuda(context) => context.free_memory(),
            Backend::Cpu { .. } => Ok(host::free_memory()),
            Backend::DryRun(planner) => {
                Ok(planner.profile.memory.saturating_sub(planner.meter.used()))
            }
        }
    }

    /// What a dry run has counted. Other devices give `None`.
    pub fn usage(&self) -> Option<Usage> {
        match &self.0 {
            Backend::DryRun(planner) => Some(planner.usage()),
            _ => None,
        }
    }

    /// Waits for all the work queued on the device.
    pub fn synchronize(&self) -> Result<()> {
        self.usable("synchronize")?;
        self.context().map_or(Ok(()), Context::settle)?;
        order::failures::take(self, None)
    }

    /// Waits for the device, then gives back all that is cached for reuse: the default pool's idle
    /// memory, recycled pinned memory and staging chunks.
    ///
    /// Freeing pinned memory would break a capture, so during one that is left for the next wait.
    pub fn trim(&self) -> Result<()> {
        self.synchronize()?;
        self.context().map_or(Ok(()), Context::release_caches)
    }

    #[inline]
    pub(crate) fn context(&self) -> Option<&'static Context> {
        match self.0 {
            Backend::Cuda(context) => Some(context),
            _ => None,
        }
    }

    /// The context, for an `operation` that only a real GPU can do.
    pub(crate) fn require_cuda(&self, operation: &'static str) -> Result<&'static Context> {
        self.usable(operation)?;
        self.context().ok_or_else(|| error!(Unsupported, operation, "needs a GPU, not {self}"))
    }

    #[inline]
    pub(crate) fn usable(&self, operation: &'static str) -> Result<()> {
        match self.context() {
            Some(context) => context.usable(operation),
            None => scope::refuse_callback(operation),
        }
    }

    /// Fails unless this thread may start an operation now.
    pub(crate) fn ready(&self, operation: &'static str) -> Result<()> {
        self.usable(operation)?;
        let is_nested = scope::current() == scope::Scope::Operation;
        ensure!(!is_nested, Misuse, operation, "not allowed inside another operation's closure");
        Ok(())
    }

    #[inline]
    fn identity(&self) -> usize {
        match &self.0 {
            Backend::Cuda(context) => std::ptr::from_ref(*context).addr(),
            Backend::Cpu { .. } => 0,
            Backend::DryRun(planner) => Arc::as_ptr(planner).addr(),
        }
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state)
    }
}

/// `cuda:0`, `cpu` or `dry-run`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Backend::Cuda(context) => write!(f, "cuda:{}", context.ordinal),
            Backend::Cpu { .. } => f.write_str("cpu"),
            Backend::DryRun(_) => f.write_str("dry-run"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Device({self}, {})", self.name())
    }
}
