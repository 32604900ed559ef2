//! `ntt_execute_async`: BN254 with the generator 7, between any kinds of memory.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::{c_uint, c_void};
use std::sync::{LazyLock, Mutex, PoisonError};

use compat_common::{
    Memory, address, call_later, classify, copy, device_of, driver, invalid, overlap,
};
use cudalane::sys::driver::{CUevent, CUhostFn, CUmemoryPool, CUstream};
use cudalane::{Buffer, Device, Result, Stream, ViewMut};
use cudalane_ops::ntt::{Field, Ntt, Order};

use crate::{Status, finish, pools};

type Element = [u64; 4];

const GENERATOR: Element = [7, 0, 0, 0];

#[repr(C)]
pub struct Configuration {
    pool: CUmemoryPool,
    stream: CUstream,
    inputs: *mut c_void,
    outputs: *mut c_void,
    log_values_count: c_uint,
    bit_reversed_inputs: bool,
    inverse: bool,
    can_overwrite_inputs: bool,
    log_extension_degree: c_uint,
    coset_index: c_uint,
    uploaded: Notice,
    downloaded: Notice,
}

/// What follows a copy, if it is set.
#[repr(C)]
struct Notice {
    event: CUevent,
    callback: CUhostFn,
    data: *mut c_void,
}

impl Notice {
    /// # Safety
    /// The event is null or live, and the callback accepts its data.
    unsafe fn give(&self, stream: &Stream) -> Result<()> {
        // SAFETY: by the caller's promise, and the stream is live.
        unsafe {
            if !self.event.is_null() {
                driver!(stream.device(), cuEventRecord(self.event, stream.as_raw()))?;
            }
            self.callback.map_or(Ok(()), |_| {
                call_later(stream.device(), stream.as_raw(), self.callback, self.data)
            })
        }
    }
}

impl Configuration {
    /// Twiddles are made once for each GPU and size, in the GPU's default pool.
    fn plan(&self, stream: &Stream) -> Result<Ntt<Element>> {
        type Plans = HashMap<(Device, c_uint), Ntt<Element>>;
        static PLANS: LazyLock<Mutex<Plans>> = LazyLock::new(Mutex::default);
        static FIELD: LazyLock<Result<Field<Element>>> =
            LazyLock::new(|| Field::bn254().with_generator(GENERATOR));

        let field = FIELD.as_ref().map_err(Clone::clone)?;
        let (log_len, extension) = (self.log_values_count, self.log_extension_degree);
        if log_len.saturating_add(extension) > field.two_adicity() {
            return Err(invalid(format!(
                "2^{log_len} values extended by 2^{extension} are past the field's limit"
            )));
        }
        let mut plans = PLANS.lock().unwrap_or_else(PoisonError::into_inner);
        let plan = match plans.entry((stream.device().clone(), log_len)) {
            Entry::Occupied(found) => found.into_mut(),
            Entry::Vacant(room) => room.insert(Ntt::new(stream, field, 1 << log_len)?),
        };
        let plan = plan.with_order(if self.bit_reversed_inputs { Order::Rn } else { Order::Nr });
        drop(plans);
        if extension == 0 {
            return Ok(plan);
        }
        let root = field.root_of_unity(1 << (log_len + extension))?;
        plan.with_shift(field.mul(GENERATOR, field.pow(root, self.coset_index.into())))
    }

    /// # Safety
    /// The handles are live, and both pointers hold the values until the work has run.
    unsafe fn execute(&self) -> Result<()> {
        // SAFETY: the stream is live.
        let stream = unsafe { Stream::from_raw(&device_of(self.stream)?, self.stream) }?;
        let plan = self.plan(&stream)?;
        let stream = if self.pool.is_null() {
            stream
        } else {
            stream.with_pool(&pools::find(self.pool)?)?
        };
        let (device, len) = (stream.device(), 1usize << self.log_values_count);
        let (from, to, bytes) =
            (address(self.inputs), address(self.outputs), len * size_of::<Element>());
        if from == 0 || to == 0 || (from != to && overlap((from, bytes), (to, bytes))) {
            return Err(invalid("the inputs or the outputs are null, or they overlap in part"));
        }
        let adopt = |at| match classify(device, at)? {
            // SAFETY: it holds `len` values, which the caller orders on this stream.
            Memory::Device => unsafe { Buffer::<Element>::from_raw(&stream, at, len) }.map(Some),
            _ => Ok(None),
        };
        let (input, output) = (adopt(from)?, adopt(to)?);
        let (on_device, to_host) = (input.is_some(), output.is_none());
        let in_place = !on_device || from == to || (to_host && self.can_overwrite_inputs);
        let (source, target) = if in_place { (None, output.or(input)) } else { (input, output) };
        // SAFETY: the upload or the transform writes all of it.
        let mut target = target.map_or_else(|| unsafe { stream.uninit(len) }, Ok)?;

        if !on_device {
            // SAFETY: both hold `bytes`, and the notice is the caller's own.
            stream.enqueue("upload", &mut target, |raw, to| unsafe {
                copy(device, to.cast(), self.inputs, bytes, raw)
            })?;
            // SAFETY: as above.
            unsafe { self.uploaded.give(&stream) }?;
        }
        let data = ViewMut::from(&mut target);
        match (&source, self.inverse) {
            (Some(source), false) => plan.forward(&stream, source, data),
            (Some(source), true) => plan.inverse(&stream, source, data),
            (None, false) => plan.forward_in_place(&stream, data),
            (None, true) => plan.inverse_in_place(&stream, data),
        }?;
        if to_host {
            // SAFETY: both hold `bytes`, and the notice is the caller's own.
            stream.enqueue("download", &target, |raw, from| unsafe {
                copy(device, self.outputs, from.cast(), bytes, raw)
            })?;
            // SAFETY: as above.
            unsafe { self.downloaded.give(&stream) }?;
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ntt_execute_async(configuration: Configuration) -> Status {
    // SAFETY: the contract is the same.
    finish("ntt_execute_async", || unsafe { configuration.execute() })
}
