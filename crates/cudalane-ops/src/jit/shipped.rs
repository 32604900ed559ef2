//! The PTX that ships in this crate, from which the driver alone can build every unit.

use std::io;

use cudalane::{Error, ErrorKind, Result};
use lzma_rust2::XzReader;

use super::{Family, Unit};

/// Each unit's id and compressed PTX, from `cargo xtask ptx`.
const SHIPPED: &[(&str, &[u8])] = include!("../../ptx/index.rs");
/// How `base.cuh` marks the instructions of programmatic dependent launch in older PTX.
const FROM_SM90: &str = "//sm_90 ";

/// The unit's PTX for a GPU of this compute `capability`.
pub(super) fn ptx(unit: &Unit, capability: (u32, u32)) -> Result<String> {
    let found = SHIPPED.iter().find(|(id, _)| *id == unit.id).ok_or(io::ErrorKind::NotFound.into());
    let ptx = found.and_then(|&(_, bytes)| io::read_to_string(XzReader::new(bytes, false)));
    let ptx = ptx.map_err(|cause| {
        Error::new(ErrorKind::Compile, "load", format!("the shipped PTX of {}: {cause}", unit.id))
    })?;
    if capability < (9, 0) || unit.family == Family::Hopper {
        return Ok(ptx);
    }
    let target = unit.family.ptx_architecture().replace("compute", ".target sm");
    Ok(ptx.replacen(&target, ".target sm_90", 1).replace(FROM_SM90, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_ships_and_overlaps_only_from_sm_90() {
        for unit in crate::catalogue::units() {
            let [old, new] = [(8, 0), (9, 0)].map(|capability| ptx(&unit, capability).unwrap());
            let waits = |ptx: &str| ptx.lines().any(|line| line == "griddepcontrol.wait;");
            assert!(new.contains(".target sm_90"), "{}", unit.id);
            assert_eq!(waits(&new), old.contains("griddepcontrol.wait"), "{}", unit.id);
            assert!(unit.family == Family::Hopper || !waits(&old), "{}", unit.id);
        }
    }
}
