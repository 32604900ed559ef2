//! The list of every built-in unit, for building them ahead of time.

use std::path::Path;

use cudalane::{Result, Source};
use rayon::prelude::*;

use super::Unit;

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
/// speed without NVRTC. `progress` is called after each file with the number of files in all.
pub fn precompile(
    architecture: &str,
    folder: impl AsRef<Path>,
    progress: impl Fn(usize) + Sync,
) -> Result<()> {
    let (sources, folder) = (sources(architecture), folder.as_ref());
    sources.par_iter().try_for_each(|(_, source)| {
        source.precompile(architecture, folder).map(|()| progress(sources.len()))
    })
}
