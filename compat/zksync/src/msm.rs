//! The MSM on BN254's G1, between any kinds of memory.

use std::ffi::{c_uint, c_void};
use std::sync::LazyLock;

use bytemuck::Pod;
use compat_common::invalid;
use cudalane::{Buffer, Device, Result, Stream};
use cudalane_ops::field::{Field, Form, Vectors};
use cudalane_ops::msm::{Bn254G1, Msm, Scalar};

use crate::execution::{Notice, Queue, download, on_device, upload};
use crate::{Status, finish_aloud};

type Coordinate = [u64; 4];

/// The coordinates' modulus, and a generator of their field.
const MODULUS: Coordinate =
    [0x3c208c16d87cfd47, 0x97816a916871ca8d, 0xb85045b68181585d, 0x30644e72e131a029];
const GENERATOR: Coordinate = [3, 0, 0, 0];
/// The results are a Jacobian point for each bit of a scalar.
const RESULTS: usize = 3 * 254;

#[repr(C)]
pub struct Configuration {
    queue: Queue,
    bases: *mut c_void,
    scalars: *mut c_void,
    results: *mut c_void,
    log_scalars_count: c_uint,
    uploaded: Notice,
    downloaded: Notice,
}

/// Makes the first result the whole sum, and each other the identity.
fn multiply(
    stream: &Stream,
    bases: &Buffer<[Coordinate; 2]>,
    scalars: &Buffer<Scalar>,
    results: &mut Buffer<Coordinate>,
) -> Result<()> {
    static FIELD: LazyLock<Result<Field<Coordinate>>> =
        LazyLock::new(|| Field::new(MODULUS, GENERATOR));
    let vectors = Vectors::new(FIELD.as_ref().map_err(Clone::clone)?).with_form(Form::Montgomery);
    let msm =
        Msm::new(Bn254G1).with_point_form(Form::Montgomery).with_scalar_form(Form::Montgomery);

    let mut sum = stream.zeros::<Coordinate>(3)?;
    let (mut point, mut square) = sum.view_mut().split_at(2)?;
    msm.run(stream, bases, scalars, point.view_mut().cast()?)?;
    // (x, y) is (x·y², y⁴, y) in Jacobian coordinates. Only the identity has y = 0, so this gives it
    // z = 0 with no branch, and the host need not see the sum.
    let (x, y) = (point.slice(..1)?, point.slice(1..)?);
    stream.fill(results.view_mut().cast::<u32>()?, 0)?;
    vectors.mul(stream, y, y, square.view_mut())?;
    vectors.mul(stream, x, square.view(), results.slice_mut(..1)?)?;
    vectors.mul(stream, square.view(), square.view(), results.slice_mut(1..2)?)?;
    stream.copy(y, results.slice_mut(2..3)?)
}

/// The values at `pointer` on the device, and whether that took an upload.
///
/// # Safety
/// It holds `len` values until the stream's work has run.
unsafe fn input<T: Pod>(
    stream: &Stream,
    pointer: *const c_void,
    len: usize,
) -> Result<(Buffer<T>, bool)> {
    // SAFETY: by the caller's promise, and the upload writes all of the new buffer.
    unsafe {
        if let Some(buffer) = on_device(stream, pointer, len)? {
            return Ok((buffer, false));
        }
        let mut buffer = stream.uninit(len)?;
        upload(stream, pointer, &mut buffer).map(|()| (buffer, true))
    }
}

impl Configuration {
    /// # Safety
    /// The handles are live, and the pointers hold their values until the work has run.
    unsafe fn execute(&self) -> Result<()> {
        if [self.bases, self.scalars, self.results].iter().any(|pointer| pointer.is_null()) {
            return Err(invalid("the bases, the scalars or the results are null"));
        }
        let log_len = self.log_scalars_count;
        if log_len >= c_uint::BITS {
            return Err(invalid(format!("2^{log_len} scalars are past the limit of 2^31")));
        }
        // SAFETY: by the caller's promise, and `multiply` writes all of the results.
        unsafe {
            let stream = self.queue.open(None)?;
            let (scalars, sent_scalars) = input(&stream, self.scalars, 1 << log_len)?;
            let (bases, sent_bases) = input(&stream, self.bases, 1 << log_len)?;
            if sent_scalars || sent_bases {
                self.uploaded.give(&stream)?;
            }
            if let Some(mut results) = on_device(&stream, self.results, RESULTS)? {
                return multiply(&stream, &bases, &scalars, &mut results);
            }
            let mut results = stream.uninit(RESULTS)?;
            multiply(&stream, &bases, &scalars, &mut results)?;
            download(&stream, &results, self.results)?;
            self.downloaded.give(&stream)
        }
    }
}

/// A sum of one point loads the kernels that any other runs.
#[unsafe(no_mangle)]
pub extern "C" fn msm_set_up() -> Status {
    finish_aloud("msm_set_up", || {
        let stream = Device::current()?.stream()?;
        multiply(&stream, &stream.zeros(1)?, &stream.zeros(1)?, &mut stream.zeros(RESULTS)?)?;
        stream.synchronize()
    })
}

/// No memory is kept from one sum to the next.
#[unsafe(no_mangle)]
pub extern "C" fn msm_tear_down() -> Status {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn msm_execute_async(configuration: Configuration) -> Status {
    // SAFETY: the contract is the same.
    finish_aloud("msm_execute_async", || unsafe { configuration.execute() })
}
