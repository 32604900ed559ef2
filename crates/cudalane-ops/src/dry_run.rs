//! Plans that no GPU could run.

use cudalane::{DeviceKind, Stream};

/// Up to this size of output, every grid is within its limits and a call plans quickly.
const PLANNED_BYTES: usize = 1 << 40;

/// Whether this is a dry run of a call whose `outputs` alone are far too many to fit.
///
/// Its launches could pass a grid's limits, or be too many to plan, where the user wants to hear
/// only that it does not fit. So such a call takes the CPU's branch, whose body a dry run skips.
pub(crate) fn is_hopeless<T>(stream: &Stream, outputs: usize) -> bool {
    let device = stream.device();
    device.kind() == DeviceKind::DryRun
        && outputs * size_of::<T>() > PLANNED_BYTES.max(device.total_memory())
}
