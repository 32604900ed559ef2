//! How many elements a thread moves in one access.

use crate::float::ElementType;

/// The elements in 16 bytes.
pub(super) fn vector(element: ElementType) -> usize {
    16 / element.bytes()
}

/// `width`, if all of `sizes` and all of `addresses` of `T` are multiples of it. Otherwise 1.
pub(super) fn or_one<T>(width: usize, sizes: &[usize], addresses: &[u64]) -> usize {
    let bytes = (width * size_of::<T>()) as u64;
    let divides = sizes.iter().all(|size| size.is_multiple_of(width))
        && addresses.iter().all(|address| address.is_multiple_of(bytes));
    if divides { width } else { 1 }
}

/// Each element type with its `widest` access, and with single elements.
pub(super) fn variants(
    widest: impl Fn(ElementType) -> usize,
) -> impl Iterator<Item = (ElementType, usize)> {
    ElementType::ALL.into_iter().flat_map(move |element| [(element, widest(element)), (element, 1)])
}
