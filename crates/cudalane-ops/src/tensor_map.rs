//! Tensor maps, which describe a strided array to Hopper's TMA. See `tensor_map.cuh`.

use std::ptr::without_provenance_mut;

use bytemuck::{Pod, Zeroable};
use cudalane::sys::driver::*;
use cudalane::{DeviceKind, Result, View};

/// Addresses and strides are multiples of this many bytes.
const ALIGNMENT: usize = 16;
const STRIDE_LIMIT: usize = 1 << 40;
/// Coordinates are signed 32-bit integers, and a tile may overhang the array.
const SIZE_LIMIT: usize = (1 << 31) - (1 << 16);

/// How a tile's 16-byte chunks are permuted in shared memory. A row of the tile has at most as many
/// bytes as the name says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code)]
pub(crate) enum Swizzle {
    None,
    Bytes32,
    Bytes64,
    Bytes128,
}

/// A launch passes it as a `Value`, and declares the array as `Implicit`. A kernel that does not
/// use its map can be given a zeroed one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TensorMap([u64; 16]);

impl TensorMap {
    /// Whether [`tiled`](Self::tiled) can describe such an array of `T` at `address`.
    pub fn suits<T, const N: usize>(address: u64, sizes: [usize; N], strides: [usize; N]) -> bool {
        let is_aligned = |(&size, &stride): (&usize, &usize)| {
            let bytes = stride.saturating_mul(size_of::<T>());
            size == 1 || (bytes.is_multiple_of(ALIGNMENT) && bytes < STRIDE_LIMIT)
        };
        address.is_multiple_of(ALIGNMENT as u64)
            && strides[0] == 1
            && sizes.iter().all(|size| (1..SIZE_LIMIT).contains(size))
            && sizes.iter().zip(&strides).skip(1).all(is_aligned)
    }

    /// Describes the array that starts `memory`, for copies of a `tile` with at most 256 on each
    /// axis. The innermost axis comes first, and `strides` are in elements.
    pub fn tiled<T: Pod, const N: usize>(
        memory: View<T>,
        sizes: [usize; N],
        strides: [usize; N],
        tile: [usize; N],
        swizzle: Swizzle,
    ) -> Result<Self> {
        debug_assert!(Self::suits::<T, N>(memory.address(), sizes, strides));
        let element = match size_of::<T>() {
            1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
            _ => CU_TENSOR_MAP_DATA_TYPE_UINT64,
        };
        let swizzle = match swizzle {
            Swizzle::None => CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes32 => CU_TENSOR_MAP_SWIZZLE_32B,
            Swizzle::Bytes64 => CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let bytes = |axis: usize| if sizes[axis] == 1 { 0 } else { strides[axis] * size_of::<T>() };
        let strides: [u64; N] = std::array::from_fn(|axis| bytes(axis) as u64);
        let (sizes, tile) = (sizes.map(|size| size as u64), tile.map(|size| size as u32));
        let mut map = CUtensorMap::default();
        if memory.device().kind() == DeviceKind::Cuda {
            memory.device().call_driver("cuTensorMapEncodeTiled", |api| {
                // SAFETY: `map` is writable, and each array has an entry for each axis that the
                // driver reads. It only records the address.
                #[rustfmt::skip]
                let status = unsafe {
                    api.cuTensorMapEncodeTiled()?(
                        &mut map, element, N as u32,
                        without_provenance_mut(memory.address() as usize),
                        sizes.as_ptr(), strides[1..].as_ptr(), tile.as_ptr(), [1; N].as_ptr(),
                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                    )
                };
                Ok(status)
            })?;
        }
        Ok(Self(map.opaque))
    }
}
