//! What NCCL can send, and how it can combine it.

use bytemuck::Pod;
use cudalane_sys::nccl::*;

/// `pub` only because [`Element`] names it. The module is private.
pub trait Sealed {
    const DATA: ncclDataType_t;
}

/// A type that NCCL can reduce. To move any other, [`cast`](crate::View::cast) it to bytes.
pub trait Element: Pod + Sealed {}

macro_rules! elements {
    ($($type:ty: $data:ident),*) => {$(
        impl Element for $type {}

        impl Sealed for $type {
            const DATA: ncclDataType_t = $data;
        }
    )*};
}

elements!(
    i8: ncclInt8, u8: ncclUint8, i32: ncclInt32, u32: ncclUint32, i64: ncclInt64, u64: ncclUint64,
    half::f16: ncclFloat16, half::bf16: ncclBfloat16, f32: ncclFloat32, f64: ncclFloat64
);

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// Their sum, divided by the number of ranks.
    Mean,
}

impl Reduction {
    pub(super) fn native(self) -> ncclRedOp_t {
        match self {
            Self::Sum => ncclSum,
            Self::Product => ncclProd,
            Self::Min => ncclMin,
            Self::Max => ncclMax,
            Self::Mean => ncclAvg,
        }
    }
}
