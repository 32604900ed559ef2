//! NumPy's .npy files.

mod element;
mod input;
mod output;

pub use element::Element;
pub use input::Input;
pub use output::Output;

/// The number of elements in an array, unless that overflows.
pub fn element_count(shape: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}
