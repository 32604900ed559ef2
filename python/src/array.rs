//! An array, as a DLPack capsule describes it.

use std::ffi::c_void;
use std::{fmt, slice};

use cudalane::{Buffer, Pod, Result, Stream};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::require;

/// `DLDataType`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Dtype {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl Dtype {
    const KINDS: [&str; 7] = ["int", "uint", "float", "opaque", "bfloat", "complex", "bool"];
    pub const F32: Self = Self { code: 2, bits: 32, lanes: 1 };
    pub const F16: Self = Self { code: 2, bits: 16, lanes: 1 };
    pub const BF16: Self = Self { code: 4, bits: 16, lanes: 1 };
    pub const BOOL: Self = Self { code: 6, bits: 8, lanes: 1 };

    /// Signed or not, since not every library has wide unsigned types.
    pub fn is_integer(self, bits: u8) -> bool {
        self.code <= 1 && self.bits == bits && self.lanes == 1
    }

    fn bytes(self) -> usize {
        usize::from(self.bits).div_ceil(8) * usize::from(self.lanes)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match Self::KINDS.get(usize::from(self.code)) {
            _ if *self == Self::BOOL => write!(f, "bool"),
            Some(kind) => write!(f, "{kind}{}", self.bits),
            None => write!(f, "DLPack's type {} of {} bits", self.code, self.bits),
        }
    }
}

/// Evaluates `$body` with `$T` as the type of an [`Array`] that has passed `require_float`.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype == $crate::array::Dtype::F16 {
            type $T = cudalane::f16;
            $body
        } else if $dtype == $crate::array::Dtype::BF16 {
            type $T = cudalane::bf16;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}
pub(crate) use with_float;

/// `DLTensor`, which is also the start of a `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    dtype: Dtype,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The `DLDeviceType`s of a GPU's own memory and of managed memory, and those of the host's.
const ON_GPU: [i32; 2] = [2, 13];
const ON_HOST: [i32; 2] = [1, 3];

pub struct Array {
    /// Never marked as used, so that its destructor is what frees the tensor.
    capsule: Py<PyCapsule>,
    address: u64,
    /// What errors call it.
    pub name: &'static str,
    /// The ordinal, unless it is on the host.
    pub gpu: Option<usize>,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// In elements, and zero on an axis of one. `None` if one is negative, or the address is unaligned.
    strides: Option<Vec<usize>>,
}

impl Array {
    pub fn new(capsule: Bound<PyCapsule>, name: &'static str) -> PyResult<Self> {
        let tensor = if capsule.is_valid_checked(Some(c"dltensor")) {
            // SAFETY: DLPack gives this name to a capsule of a live `DLManagedTensor`.
            unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }
        } else {
            let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
            // SAFETY: every version of the struct starts with its major number.
            let major = unsafe { pointer.cast::<u32>().read() };
            require!(major == 1, PyTypeError, "{name} is of DLPack {major}, and only 1 is known");
            // SAFETY: the name and the version say that it is this struct.
            unsafe { &pointer.cast::<Versioned>().as_ref().tensor }
        };
        let (kind, dtype) = (tensor.device_type, tensor.dtype);
        require!(
            ON_GPU.contains(&kind) || ON_HOST.contains(&kind),
            PyValueError,
            "{name} is on a device of DLPack's type {kind}, which is neither the CPU nor a CUDA GPU"
        );
        let axes = |numbers: *const i64| {
            // SAFETY: DLPack's shape and strides are null, or have a number for each axis.
            (!numbers.is_null())
                .then(|| unsafe { slice::from_raw_parts(numbers, tensor.ndim as _) })
        };
        let shape = Vec::from_iter(axes(tensor.shape).into_iter().flatten().map(|&n| n as usize));
        let address = tensor.data as u64 + tensor.byte_offset;
        let strides = match axes(tensor.strides).filter(|_| !shape.contains(&0)) {
            None => Some(dense_strides(&shape, 0..shape.len())),
            Some(strides) => (shape.iter().zip(strides))
                .map(|(&size, &stride)| if size == 1 { Some(0) } else { stride.try_into().ok() })
                .collect(),
        };
        let is_aligned = shape.contains(&0) || address.is_multiple_of(dtype.bytes() as u64);
        let strides = strides.filter(|_| is_aligned);
        let gpu = ON_GPU.contains(&kind).then_some(tensor.device_id as usize);
        Ok(Self { capsule: capsule.unbind(), address, name, gpu, dtype, shape, strides })
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether it has no gaps, and its axes nest in this `order`, slowest first.
    pub fn is_dense(&self, order: impl DoubleEndedIterator<Item = usize>) -> bool {
        self.is_empty() || self.strides.as_ref() == Some(&dense_strides(&self.shape, order))
    }

    /// Its strides once broadcast to so many `axes`, unless no kernel could take them.
    pub fn strides(&self, axes: usize) -> Option<Vec<usize>> {
        let strides = self.strides.as_ref()?;
        Some([&vec![0; axes - strides.len()], &strides[..]].concat())
    }

    pub fn require_float(&self) -> PyResult<()> {
        let Self { name, dtype, .. } = self;
        let is_float = [Dtype::F32, Dtype::F16, Dtype::BF16].contains(dtype);
        require!(is_float, PyTypeError, "{name} is {dtype}, and not float32, float16 or bfloat16");
        Ok(())
    }

    pub fn require_device_of(&self, first: &Self) -> PyResult<()> {
        let device = |array: &Self| array.gpu.map_or("the CPU".into(), |n| format!("GPU {n}"));
        let (name, other) = (self.name, first.name);
        require!(
            self.gpu == first.gpu,
            PyValueError,
            "{name} is on {}, but {other} is on {}",
            device(self),
            device(first)
        );
        Ok(())
    }

    /// Requires the device and the type of `first`.
    pub fn require_like(&self, first: &Self) -> PyResult<()> {
        let (Self { name, dtype, .. }, other) = (self, first.name);
        require!(
            *dtype == first.dtype,
            PyTypeError,
            "{name} is {dtype}, but {other} is {}",
            first.dtype
        );
        self.require_device_of(first)
    }

    /// All the memory from its first element to its last. A `T` may be several elements.
    ///
    /// # Panics
    /// If [`strides`](Self::strides) gives `None`.
    pub fn buffer<T: Pod>(self, stream: &Stream) -> Result<Buffer<T>> {
        assert_eq!(stream.device().ordinal(), self.gpu);
        let strides = self.strides.as_ref().expect("the array has been arranged");
        let steps = self.shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride);
        let elements = if self.is_empty() { 0 } else { steps.sum::<usize>() + 1 };
        let len = elements * self.dtype.bytes() / size_of::<T>();
        // SAFETY: the capsule keeps this memory alive on the stream's device. `Library.export` has
        // made it ready in the stream's order, and Python's caller orders any other use.
        Ok(unsafe { Buffer::from_owner(stream, self.address, len, self.capsule) }?)
    }
}

/// Its name and its shape, as Python writes one.
impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sizes: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        let comma = if sizes.len() == 1 { "," } else { "" };
        write!(f, "{} of shape ({}{comma})", self.name, sizes.join(", "))
    }
}

fn dense_strides(shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Vec<usize> {
    let (mut strides, mut stride) = (vec![0; shape.len()], 1usize);
    for axis in order.rev().filter(|&axis| shape[axis] != 1) {
        strides[axis] = stride;
        stride = stride.saturating_mul(shape[axis]);
    }
    strides
}

/// The shape that both broadcast to, by NumPy's rule.
pub fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let size = |shape: &[usize], back| shape.iter().rev().nth(back).copied().unwrap_or(1);
    let common = |back| match (size(a, back), size(b, back)) {
        (1, size) | (size, 1) => Some(size),
        (a, b) => (a == b).then_some(a),
    };
    (0..a.len().max(b.len())).rev().map(common).collect()
}
