//! Gets the built-in kernels onto a device: from source where NVRTC or a cached cubin allows, and
//! otherwise from the PTX that ships in this crate.

mod catalogue;
mod unit;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

pub use catalogue::{portable_sources, precompile, sources};
use cudalane::{Device, DeviceKind, Error, ErrorKind, Kernel, Module, Result};
pub(crate) use unit::{Unit, files};

const HOPPER: (u32, u32) = (9, 0);

/// Which family of GPU kernels an operation uses. The CPU ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kernels {
    /// The fastest that the GPU, the shape and the installed libraries allow.
    #[default]
    Auto,
    /// The kernels for sm_75 and later, which need only the driver.
    Portable,
    /// The tensor-core kernels for sm_90. It is an error on another GPU.
    Hopper,
}

impl Kernels {
    /// Whether `operation` may run the Hopper `units` on `device`.
    ///
    /// `Auto` says no on a host that has neither NVRTC nor their cubins.
    pub(crate) fn allows_hopper<'a>(
        self,
        operation: &'static str,
        device: &Device,
        units: impl IntoIterator<Item = &'a Unit>,
    ) -> Result<bool> {
        match (self, device.capability() == Some(HOPPER)) {
            (Self::Portable, _) | (Self::Auto, false) => Ok(false),
            (Self::Hopper, true) => Ok(true),
            (Self::Hopper, false) => {
                let message =
                    format!("the Hopper kernels need sm_90, which {} is not", device.name());
                Err(Error::new(ErrorKind::Unsupported, operation, message))
            }
            (Self::Auto, true) => is_available(device, units),
        }
    }
}

/// Whether `units` load here, or only lack NVRTC. Any other failure is an error.
pub(crate) fn is_available<'a>(
    device: &Device,
    units: impl IntoIterator<Item = &'a Unit>,
) -> Result<bool> {
    match units.into_iter().try_for_each(|unit| with_module(device, unit, |_| Ok(()))) {
        Err(error) if error.kind() == ErrorKind::Unavailable => Ok(false),
        result => result.map(|()| true),
    }
}

/// The kernel named `entry` in `unit`. After the first call for a device, this is a look-up.
pub(crate) fn load(device: &Device, unit: &Unit, entry: &str) -> Result<Kernel> {
    with_module(device, unit, |loaded| {
        if let Some(kernel) = loaded.kernels.iter().find(|kernel| kernel.name() == entry) {
            return Ok(kernel.clone());
        }
        let kernel = loaded.module.kernel(entry)?;
        loaded.kernels.push(kernel.clone());
        Ok(kernel)
    })
}

struct Loaded {
    module: Module,
    kernels: Vec<Kernel>,
}

/// Empty until a load succeeds, or fails for want of NVRTC, which no later attempt would change.
type Slot = Mutex<Option<Result<Loaded>>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_module<R>(
    device: &Device,
    unit: &Unit,
    then: impl FnOnce(&mut Loaded) -> Result<R>,
) -> Result<R> {
    type Slots = HashMap<Device, HashMap<Unit, Arc<Slot>>>;
    static SLOTS: LazyLock<Mutex<Slots>> = LazyLock::new(Mutex::default);

    if device.kind() == DeviceKind::DryRun {
        return then(&mut Loaded { module: device.compile("")?, kernels: Vec::new() });
    }
    let slot = {
        let mut slots = lock(&SLOTS);
        let units = slots.entry(device.clone()).or_default();
        units.get(unit).cloned().unwrap_or_else(|| units.entry(unit.clone()).or_default().clone())
    };
    // Each unit has its own lock, so that compiling one holds up only the threads that need it.
    let mut slot = lock(&slot);
    let loaded = match &mut *slot {
        Some(loaded) => loaded,
        empty => match build(device, unit) {
            Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error),
            built => empty.insert(built.map(|module| Loaded { module, kernels: Vec::new() })),
        },
    };
    then(loaded.as_mut().map_err(|error| error.clone())?)
}

fn build(device: &Device, unit: &Unit) -> Result<Module> {
    match device.compile(unit.source()) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            device.load_ptx(catalogue::shipped_ptx(unit).ok_or(error)?)
        }
        result => result,
    }
}
