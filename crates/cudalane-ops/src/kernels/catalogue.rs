//! The list of every built-in unit, for building them ahead of time.

use std::path::Path;
use std::sync::Mutex;

use cudalane::{Result, Source};
use rayon::prelude::*;

use super::{Unit, lock};

/// Each portable unit's id and PTX, from `cargo xtask ptx`.
const SHIPPED: &[(&str, &str)] = include!("../../ptx/index.rs");

fn units() -> Vec<Unit> {
    let mut units = Vec::new();
    // One line for each operation.
    units.extend(crate::attention::units());
    units.extend(crate::gemm::units().cloned());
    units.extend(crate::ntt::units());
    units.extend(crate::conv::units().cloned());
    units
}

pub(super) fn shipped_ptx(unit: &Unit) -> Option<&'static str> {
    SHIPPED.iter().find(|(id, _)| *id == unit.id).map(|(_, ptx)| *ptx)
}

fn listed(wanted: impl Fn(&Unit) -> bool) -> Vec<(String, Source)> {
    let units = units().into_iter().filter(wanted);
    units.map(|unit| (unit.id.to_string(), unit.source())).collect()
}

/// For this workspace's own tools, and not stable: the units that `architecture` can run.
pub fn sources(architecture: &str) -> Vec<(String, Source)> {
    listed(|unit| architecture == "sm_90a" || !unit.hopper)
}

/// For this workspace's own tools, and not stable: the units that ship as PTX.
pub fn portable_sources() -> Vec<(String, Source)> {
    listed(|unit| unit.shipped)
}

/// Compiles every built-in kernel for `architecture`, such as `sm_90a`, into `folder`.
///
/// It needs NVRTC but no GPU. A host where `CUDALANE_KERNELS` names that folder then runs at full
/// speed without NVRTC. The architecture's suffix makes no difference: `sm_90` gets the Hopper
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
    sources.par_iter().try_for_each(|(_, source)| {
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
