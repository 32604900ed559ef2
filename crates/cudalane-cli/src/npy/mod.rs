//! NumPy's .npy files.

mod element;
mod input;
mod mask;
mod output;
mod partial;

pub use element::{Dtype, Element};
pub use input::Input;
pub use mask::{Seen, Term};
pub use output::Output;

/// The number of elements in an array, unless that overflows.
pub fn element_count(shape: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}

/// The index that NumPy gives to the element at this row-major `place`.
pub fn show_index(shape: &[usize], mut place: usize) -> String {
    let mut index = vec![0; shape.len()];
    for (position, size) in index.iter_mut().zip(shape).rev() {
        (*position, place) = (place % size, place / size);
    }
    if let [only] = index[..] { only.to_string() } else { format!("{index:?}") }
}
