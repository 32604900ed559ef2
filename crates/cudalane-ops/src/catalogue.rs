//! Every built-in unit, for building or loading them ahead of time.

use std::path::Path;
use std::sync::Mutex;

use cudalane::{Device, DeviceKind, Result, Source};
use rayon::prelude::*;

use crate::jit::{self, Unit, lock};

/// A built-in operation, for [`preload`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// [`Gemm`](crate::Gemm).
    #[cfg(feature = "float")]
    Gemm,
    /// [`Attention`](crate::Attention).
    #[cfg(feature = "float")]
    Attention,
    /// [`Conv`](crate::Conv).
    #[cfg(feature = "float")]
    Conv,
    /// The transforms of [`ntt`](crate::ntt), in every field.
    #[cfg(feature = "field")]
    Ntt,
    /// [`Convert`](crate::Convert).
    #[cfg(feature = "float")]
    Convert,
    /// [`Unary`](crate::Unary) and [`Binary`](crate::Binary).
    #[cfg(feature = "float")]
    Elementwise,
    /// [`Norm`](crate::Norm).
    #[cfg(feature = "float")]
    Norm,
    /// [`Softmax`](crate::Softmax).
    #[cfg(feature = "float")]
    Softmax,
    /// [`Reduce`](crate::Reduce) and [`Argmax`](crate::Argmax).
    #[cfg(feature = "float")]
    Reduce,
    /// [`Rotary`](crate::Rotary).
    #[cfg(feature = "float")]
    Rotary,
    /// [`Gather`](crate::Gather).
    #[cfg(feature = "float")]
    Gather,
    /// [`Sample`](crate::Sample).
    #[cfg(feature = "float")]
    Sample,
    /// [`Pooling`](crate::Pooling).
    #[cfg(feature = "float")]
    Pooling,
    /// The permutations of [`poseidon2`](crate::poseidon2), in both fields and widths.
    #[cfg(feature = "field")]
    Poseidon2,
    /// The trees of [`merkle`](crate::merkle), in both fields and widths.
    #[cfg(feature = "field")]
    Merkle,
    /// What the prover of `cudalane-plonky3` runs, besides transforms and hashes.
    #[cfg(feature = "field")]
    Stark,
    /// [`Negacyclic`](crate::ntt::Negacyclic), for both sizes of word.
    #[cfg(feature = "field")]
    Negacyclic,
    /// [`Vectors`](crate::field::Vectors), in every field.
    #[cfg(feature = "field")]
    Vectors,
    /// [`Msm`](crate::msm::Msm), on every curve.
    #[cfg(feature = "field")]
    Msm,
}

impl Operation {
    /// Every operation of the enabled features.
    pub const ALL: &[Self] = &[
        #[cfg(feature = "float")]
        Self::Gemm,
        #[cfg(feature = "float")]
        Self::Attention,
        #[cfg(feature = "float")]
        Self::Conv,
        #[cfg(feature = "field")]
        Self::Ntt,
        #[cfg(feature = "float")]
        Self::Convert,
        #[cfg(feature = "float")]
        Self::Elementwise,
        #[cfg(feature = "float")]
        Self::Norm,
        #[cfg(feature = "float")]
        Self::Softmax,
        #[cfg(feature = "float")]
        Self::Reduce,
        #[cfg(feature = "float")]
        Self::Rotary,
        #[cfg(feature = "float")]
        Self::Gather,
        #[cfg(feature = "float")]
        Self::Sample,
        #[cfg(feature = "float")]
        Self::Pooling,
        #[cfg(feature = "field")]
        Self::Poseidon2,
        #[cfg(feature = "field")]
        Self::Merkle,
        #[cfg(feature = "field")]
        Self::Stark,
        #[cfg(feature = "field")]
        Self::Negacyclic,
        #[cfg(feature = "field")]
        Self::Vectors,
        #[cfg(feature = "field")]
        Self::Msm,
    ];

    fn units(self) -> Vec<Unit> {
        match self {
            #[cfg(feature = "float")]
            Self::Gemm => crate::gemm::units().cloned().collect(),
            #[cfg(feature = "float")]
            Self::Attention => crate::attention::units().collect(),
            #[cfg(feature = "float")]
            Self::Conv => crate::conv::units().cloned().collect(),
            #[cfg(feature = "field")]
            Self::Ntt => crate::ntt::units().chain([crate::ntt::columns::unit()]).collect(),
            #[cfg(feature = "float")]
            Self::Convert => crate::rows::elementwise::conversion_units().collect(),
            #[cfg(feature = "float")]
            Self::Elementwise => crate::rows::elementwise::units().collect(),
            #[cfg(feature = "float")]
            Self::Norm => crate::rows::norm::units().collect(),
            #[cfg(feature = "float")]
            Self::Softmax => crate::rows::softmax::units().collect(),
            #[cfg(feature = "float")]
            Self::Reduce => crate::rows::reduce::units().collect(),
            #[cfg(feature = "float")]
            Self::Rotary => crate::rows::rotary::units().collect(),
            #[cfg(feature = "float")]
            Self::Gather => crate::rows::gather::units().collect(),
            #[cfg(feature = "float")]
            Self::Sample => crate::rows::sample::units().collect(),
            #[cfg(feature = "float")]
            Self::Pooling => crate::rows::pooling::units().collect(),
            #[cfg(feature = "field")]
            Self::Poseidon2 => crate::poseidon2::units().collect(),
            #[cfg(feature = "field")]
            Self::Merkle => crate::merkle::units().collect(),
            #[cfg(feature = "field")]
            Self::Stark => crate::stark::units().collect(),
            #[cfg(feature = "field")]
            Self::Negacyclic => crate::ntt::rns_units().collect(),
            #[cfg(feature = "field")]
            Self::Vectors => crate::field::units().collect(),
            #[cfg(feature = "field")]
            Self::Msm => crate::msm::units().collect(),
        }
    }
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    Operation::ALL.iter().flat_map(|operation| operation.units())
}

/// Loads every kernel that `operations` could run on `device`, using all cores.
///
/// Otherwise each is loaded by the first call that needs it, which stalls for some seconds while
/// the kernel cache is cold. Off a GPU there is nothing to load.
///
/// ```
/// use cudalane_ops::{Operation, preload};
///
/// preload(&cudalane::Device::auto()?, Operation::ALL)?;
/// # Ok::<(), cudalane::Error>(())
/// ```
#[doc(alias = "warm up", alias = "warmup")]
pub fn preload(device: &Device, operations: &[Operation]) -> Result<()> {
    let (DeviceKind::Cuda, Some(capability)) = (device.kind(), device.capability()) else {
        return Ok(());
    };
    let units = operations.iter().flat_map(|operation| operation.units());
    let units: Vec<_> = units.filter(|unit| unit.family.runs_on(capability)).collect();
    units.par_iter().with_max_len(1).try_for_each(|unit| jit::preload(device, unit))
}

/// For this workspace's own tools, and not stable: the units that `architecture` can run.
pub fn sources(architecture: &str) -> Vec<(String, Source)> {
    let digits = architecture.trim_matches(|letter: char| !letter.is_ascii_digit());
    let capability = digits.parse().map_or((0, 0), |number: u32| (number / 10, number % 10));
    let units = units().filter(|unit| unit.family.runs_on(capability));
    units.map(|unit| (unit.id.to_string(), unit.source())).collect()
}

/// For this workspace's own tools, and not stable: the units that every GPU can run.
pub fn portable_sources() -> Vec<(String, Source)> {
    sources("sm_75")
}

/// For this workspace's own tools, and not stable: each unit, with the architecture of its PTX.
pub fn shipped_sources() -> Vec<(String, Source, &'static str)> {
    units()
        .map(|unit| (unit.id.to_string(), unit.source(), unit.family.ptx_architecture()))
        .collect()
}

/// Compiles every built-in kernel for `architecture`, such as `sm_90a`, into `folder`.
///
/// It needs NVRTC but no GPU. A host where `CUDALANE_KERNELS` names that folder then compiles
/// nothing. The architecture's suffix makes no difference: `sm_90` gets the Hopper
/// kernels too. After each file, `progress` is called with the number done and the number in all.
///
/// # Errors
/// [`Unavailable`](cudalane::ErrorKind::Unavailable) without NVRTC,
/// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) or [`Compile`](cudalane::ErrorKind::Compile)
/// for an architecture that it does not know, and [`Io`](cudalane::ErrorKind::Io) if the folder
/// cannot be written.
pub fn precompile(
    architecture: &str,
    folder: impl AsRef<Path>,
    mut progress: impl FnMut(usize, usize) + Send,
) -> Result<()> {
    let architecture = as_loaded(architecture);
    let (sources, folder, mut done) = (sources(architecture), folder.as_ref(), 0);
    let count_one = Mutex::new(|| {
        done += 1;
        progress(done, sources.len());
    });
    sources.par_iter().with_max_len(1).try_for_each(|(_, source)| {
        source.precompile(architecture, folder).map(|()| lock(&count_one)())
    })
}

/// The name under which a GPU of this architecture looks for its kernels.
fn as_loaded(architecture: &str) -> &str {
    match architecture.strip_suffix(['a', 'f']).unwrap_or(architecture) {
        "sm_90" => "sm_90a",
        plain if plain.starts_with("sm_") => plain,
        _ => architecture,
    }
}

#[cfg(test)]
mod tests {
    use super::as_loaded;

    #[test]
    fn only_hopper_has_a_suffix() {
        let given = ["sm_80", "sm_90", "sm_90a", "sm_100f", "sm_120a", "ada"];
        assert_eq!(given.map(as_loaded), ["sm_80", "sm_90a", "sm_90a", "sm_100", "sm_120", "ada"]);
    }
}
