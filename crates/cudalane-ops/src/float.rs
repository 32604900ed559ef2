//! The element types of the floating-point operations.

use bytemuck::Pod;

mod sealed {
    pub trait Sealed {}
}

/// A floating-point type that the operations accept. It is sealed, and today only `f32` has it.
pub trait Float: Pod + sealed::Sealed {}

impl sealed::Sealed for f32 {}
impl Float for f32 {}
