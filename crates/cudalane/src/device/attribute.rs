//! Names for the driver's device attributes.

use cudalane_sys::driver::*;

/// A numeric property of a device, for [`Device::attribute`](crate::Device::attribute).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attribute(pub(super) CUdevice_attribute);

macro_rules! attributes {
    ($($doc:literal $name:ident = $driver:ident, $h100:expr;)*) => {
        impl Attribute {
            $(#[doc = $doc] pub const $name: Self = Self($driver);)*

            /// The named attributes, each with its value on an H100 SXM.
            pub(super) const NAMED: &[(Self, u32)] = &[$((Self::$name, $h100)),*];
        }
    };
}

attributes! {
    "Streaming multiprocessors; on the CPU device, threads."
    MULTIPROCESSOR_COUNT = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132;
    "Threads in a warp."
    WARP_SIZE = CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32;
    "The most threads in a block."
    MAX_THREADS_PER_BLOCK = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024;
    "The most threads resident on a multiprocessor."
    MAX_THREADS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048;
    "The most blocks resident on a multiprocessor."
    MAX_BLOCKS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32;
    "32-bit registers in a multiprocessor."
    MAX_REGISTERS_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536;
    "Bytes of shared memory that a block gets without opting in."
    MAX_SHARED_MEMORY_PER_BLOCK = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152;
    "The most bytes of shared memory in a block. A launch opts in by itself."
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448;
    "Bytes of shared memory in a multiprocessor."
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472;
    "Bytes of constant memory."
    TOTAL_CONSTANT_MEMORY = CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 65536;
    "Bytes of L2 cache."
    L2_CACHE_SIZE = CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20;
    "The peak clock, in kHz."
    CLOCK_RATE = CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1_980_000;
    "The peak memory clock, in kHz."
    MEMORY_CLOCK_RATE = CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2_619_000;
    "The width of the memory bus, in bits."
    GLOBAL_MEMORY_BUS_WIDTH = CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120;
    "1 if cooperative launches work."
    COOPERATIVE_LAUNCH = CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1;
    "1 if cluster launches work."
    CLUSTER_LAUNCH = CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 1;
    "1 if the driver has stream-ordered pools for this device."
    MEMORY_POOLS_SUPPORTED = CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1;
}

impl Attribute {
    /// Any other attribute, by its number in the driver's `CUdevice_attribute`.
    pub const fn from_raw(number: u32) -> Self {
        Self(CUdevice_attribute_enum(number))
    }
}
