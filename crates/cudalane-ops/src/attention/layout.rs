//! Checks that strided arrays lie within their buffers.

use cudalane::{Error, ErrorKind, Result};

use super::problem::OPERATION;

/// Distances in elements between batch entries or pages, heads and positions.
pub(super) type Strides = [usize; 3];

/// The strides of a dense array of `sizes`.
pub(super) fn dense([_, heads, positions, channels]: [usize; 4]) -> Strides {
    let head = positions.saturating_mul(channels);
    [head.saturating_mul(heads), head, channels]
}

/// Checks that an array fits in `length` elements. Its last axis is dense unless it has a stride.
/// Returns the strides, with zero for each axis that is never stepped along.
pub(super) fn check_array<const N: usize>(
    name: &str,
    sizes: [usize; 4],
    strides: [usize; N],
    length: usize,
) -> Result<[usize; N]> {
    if sizes.contains(&0) {
        return Ok([0; N]);
    }
    let needed = (0..4).try_fold(1usize, |end, axis| {
        end.checked_add((sizes[axis] - 1).checked_mul(strides.get(axis).copied().unwrap_or(1))?)
    });
    let (kind, needs) = match needed {
        Some(needed) if needed <= length => {
            return Ok(std::array::from_fn(|axis| if sizes[axis] > 1 { strides[axis] } else { 0 }));
        }
        Some(needed) => (ErrorKind::InvalidInput, needed.to_string()),
        None => (ErrorKind::Overflow, "more than can be addressed".into()),
    };
    let message = format!(
        "{name} has {length} elements, but the shape {sizes:?} with strides {strides:?} needs \
         {needs}"
    );
    Err(Error::new(kind, OPERATION, message))
}

/// Whether each axis, taken by rising stride, steps over all of the ones before it.
pub(super) fn axes_nest(sizes: [usize; 4], strides: Strides) -> bool {
    let mut axes = [0, 1, 2].map(|axis| (strides[axis], sizes[axis]));
    axes.sort_unstable();
    let step_over =
        |extent, (stride, size)| (stride >= extent).then(|| extent + stride * (size - 1));
    axes.into_iter().filter(|&(_, size)| size > 1).try_fold(sizes[3], step_over).is_some()
}
