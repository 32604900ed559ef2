//! The GPU that a call is planned for, and the families of kernels that it may use.

use cudalane::{Attribute, Device, Error, ErrorKind, Result};

use crate::float::ElementType;
use crate::jit::Family;

/// Which family of GPU kernels an operation uses. The CPU ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kernels {
    /// The fastest for the GPU and the shape.
    #[default]
    Auto,
    /// The kernels for sm_75 and later, which use no tensor cores.
    #[doc(alias = "SIMT")]
    Portable,
    /// The `wgmma` tensor-core kernels for sm_90. It is an error on another GPU.
    #[doc(alias = "wgmma", alias = "TMA")]
    Hopper,
    /// The `mma.sync` tensor-core kernels for sm_80 and later. It is an error on an older GPU.
    #[doc(alias = "mma.sync", alias = "mma")]
    Ampere,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub capability: (u32, u32),
    pub element: ElementType,
    pub multiprocessors: usize,
    /// The most shared memory in a block.
    pub shared_bytes: usize,
    pub kernels: Kernels,
}

impl Target {
    /// Fails if `device` cannot run the family that `kernels` forces.
    pub fn new(
        operation: &'static str,
        device: &Device,
        element: ElementType,
        kernels: Kernels,
    ) -> Result<Self> {
        let target = Self {
            capability: device.capability().unwrap_or_default(),
            element,
            multiprocessors: device.attribute(Attribute::MULTIPROCESSOR_COUNT)?.max(1) as usize,
            shared_bytes: device.attribute(Attribute::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            kernels,
        };
        let needed = match target.forced().filter(|family| !family.runs_on(target.capability)) {
            Some(Family::Hopper) => "the Hopper kernels need sm_90",
            Some(Family::Ampere) => "the Ampere kernels need sm_80 or later",
            Some(Family::Portable) | None => return Ok(target),
        };
        let message = format!("{needed}, which {} is not", device.name());
        Err(Error::new(ErrorKind::Unsupported, operation, message))
    }

    pub fn forced(&self) -> Option<Family> {
        match self.kernels {
            Kernels::Auto => None,
            Kernels::Portable => Some(Family::Portable),
            Kernels::Ampere => Some(Family::Ampere),
            Kernels::Hopper => Some(Family::Hopper),
        }
    }

    pub fn allows(&self, family: Family) -> bool {
        match (family, self.forced()) {
            (Family::Portable, _) => true,
            (_, Some(forced)) => family == forced,
            (Family::Hopper, None) => family.runs_on(self.capability),
            (Family::Ampere, None) => self.mma_sync_wins(),
        }
    }

    /// A 16-bit product always wins, but an f32 product costs three on the tensor cores.
    /// By NVIDIA's published dense rates, TF32 is
    /// over 7 times as fast as f32 on the A100, H100, B200 and B300. On GeForce cards it is at most
    /// twice as fast, and they share their compute capabilities with the workstation cards.
    fn mma_sync_wins(&self) -> bool {
        match self.element {
            ElementType::F32 => matches!(self.capability, (8, 0) | (9, 0) | (10, 0 | 3)),
            ElementType::Bf16 | ElementType::F16 => Family::Ampere.runs_on(self.capability),
        }
    }

    /// One multiprocessor's share of `count`.
    pub fn share(&self, count: usize) -> f64 {
        count as f64 / self.multiprocessors as f64
    }

    #[cfg(test)]
    pub fn h100(kernels: Kernels) -> Self {
        let device = Device::dry_run(cudalane::Profile::h100());
        Self::new("test", &device, ElementType::F32, kernels).expect("an H100 runs every family")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mma_sync_is_chosen_only_where_three_products_win() {
        let allows = |kernels, capability| {
            let target = Target { capability, ..Target::h100(kernels) };
            [Family::Portable, Family::Ampere, Family::Hopper].map(|family| target.allows(family))
        };
        for capability in [(7, 5), (8, 6), (8, 9), (12, 0)] {
            assert_eq!(allows(Kernels::Auto, capability), [true, false, false]);
        }
        for capability in [(8, 0), (10, 0)] {
            assert_eq!(allows(Kernels::Auto, capability), [true, true, false]);
        }
        assert_eq!(allows(Kernels::Ampere, (8, 9)), [true, true, false]);
        assert_eq!(allows(Kernels::Auto, (9, 0)), [true; 3]);
        assert_eq!(allows(Kernels::Portable, (9, 0)), [true, false, false]);
    }
}
