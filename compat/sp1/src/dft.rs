//! Transforms of KoalaBear polynomials that lie one after another.

use std::ops::Range;

use compat_common::plans::Plans;
use compat_common::{Memory, address, classify, device_of, invalid, memory, overlap};
use cudalane::sys::driver::CUstream;
use cudalane::{Buffer, Result, Stream};
use cudalane_ops::ntt::{Basis, Batch, Field, Lde, Ntt, Order};

use crate::status::{Status, finish};

/// Work in place needs scratch, so it takes the polynomials in groups of about this many elements.
const GROUP: usize = 1 << 26;

/// The polynomials of one call, and its stream.
struct Call {
    /// Plans' tables come from its pool, which is cudalane's, because they outlast the call.
    planning: Stream,
    /// The same queue, with its scratch from CUDA's pool.
    stream: Stream,
    count: usize,
    len: usize,
    factor: usize,
}

impl Call {
    /// # Safety
    /// The stream is live.
    unsafe fn new(stream: CUstream, log_len: u32, log_factor: u32, count: u32) -> Result<Self> {
        let most = Field::koala_bear().two_adicity();
        if log_len.saturating_add(log_factor) > most {
            return Err(invalid(format!(
                "2^{log_len} values blown up by 2^{log_factor} are past KoalaBear's limit of 2^{most}"
            )));
        }
        // SAFETY: by the caller's promise.
        let planning = unsafe { Stream::from_raw(&device_of(stream)?, stream) }?;
        let stream = planning.with_pool(&memory::cudas_pool(planning.device())?)?;
        // SP1 leaves polynomials of one value alone, and does not write their extensions.
        let count = if log_len == 0 { 0 } else { count as usize };
        Ok(Self { planning, stream, count, len: 1 << log_len, factor: 1 << log_factor })
    }

    /// # Safety
    /// `pointer` holds `each` values for each polynomial, which the caller orders on the stream.
    unsafe fn adopt(&self, name: &str, pointer: *mut u32, each: usize) -> Result<Buffer<u32>> {
        let (address, len) = (address(pointer), self.count * each);
        if len > 0 && classify(self.stream.device(), address)? == Memory::Pageable {
            return Err(invalid(format!(
                "{name} ({pointer:p}) is not memory that the GPU can use"
            )));
        }
        // SAFETY: by the caller's promise.
        unsafe { Buffer::from_raw(&self.stream, address, len) }
    }

    /// Each group's polynomials.
    fn groups(&self) -> impl Iterator<Item = Range<usize>> {
        let (count, each) = (self.count, GROUP / self.len);
        (0..count).step_by(each).map(move |first| first..count.min(first + each))
    }

    fn ntt(&self) -> Result<Ntt<u32>> {
        static PLANS: Plans<usize, Ntt<u32>> = Plans::new();
        let make = || Ntt::new(&self.planning, &Field::koala_bear(), self.len);
        PLANS.get(self.stream.device(), self.len, make)
    }

    /// `shift` is in Montgomery form, and the coset is that of the generator times it.
    fn lde(&self, shift: u32, bit_reversed: bool) -> Result<Lde<u32>> {
        static PLANS: Plans<[usize; 2], Lde<u32>> = Plans::new();
        let field = Field::koala_bear();
        if shift == 0 || !field.contains(shift) {
            return Err(invalid(format!("the shift, {shift}, is zero or not below the modulus")));
        }
        let plain = field.mul(shift, field.inverse(field.pow(2, u32::BITS.into())));
        let make = || Lde::new(&self.planning, &field, self.len, self.factor);
        let plan = PLANS.get(self.stream.device(), [self.len, self.factor], make)?;
        let order = if bit_reversed { Order::Nr } else { Order::Nn };
        plan.with_order(order).with_shift(field.mul(field.generator(), plain))
    }

    /// Each polynomial's input is at the end of the room for its output.
    fn extend_in_place(&self, lde: &Lde<u32>, mut data: Buffer<u32>) -> Result<()> {
        let (stream, len, stride) = (&self.stream, self.len, self.len * self.factor);
        self.groups().try_for_each(|group| {
            let (count, output) =
                (group.len(), data.slice_mut(group.start * stride..group.end * stride)?);
            // SAFETY: the copy writes all of it.
            let mut input = unsafe { stream.uninit(count * len) }?;
            stream.copy_2d(output.slice(stride - len..)?, stride, &mut input, len, [count, len])?;
            lde.with_batch(Batch::Contiguous(count)).extend(stream, &input, output)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sppark_init(stream: CUstream) -> Status {
    // SAFETY: the stream is live.
    finish("sppark_init", || unsafe { Call::new(stream, 1, 0, 0) }?.ntt().map(drop))
}

/// Every size has the same kernels, and tables that take too little time to be worth making early.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dft_init_twiddles(_most_log_len: u32, stream: CUstream) -> Status {
    // SAFETY: the contract is the same.
    unsafe { sppark_init(stream) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn batch_coset_dft(
    output: *mut u32,
    input: *mut u32,
    log_len: u32,
    log_factor: u32,
    shift: u32,
    count: u32,
    bit_reversed: bool,
    stream: CUstream,
) -> Status {
    finish("batch_coset_dft", || {
        // SAFETY: the stream is live, and the pointers hold the polynomials and their extensions.
        let (call, mut input, mut output) = unsafe {
            let call = Call::new(stream, log_len, log_factor, count)?;
            let input = call.adopt("d_in", input, call.len)?;
            let output = call.adopt("d_out", output, call.len * call.factor)?;
            (call, input, output)
        };
        let lde = call.lde(shift, bit_reversed)?.with_batch(Batch::Contiguous(call.count));
        let span = |buffer: &Buffer<u32>| (buffer.address(), size_of::<u32>() * buffer.len());
        if overlap(span(&input), span(&output)) {
            // SAFETY: the copy writes all of it.
            let mut apart = unsafe { call.stream.uninit(input.len()) }?;
            call.stream.copy(&input, &mut apart)?;
            input = apart;
        }
        lde.extend(&call.stream, &input, &mut output)
    })
}

macro_rules! extensions_in_place {
    ($($name:ident: $basis:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            data: *mut u32,
            log_len: u32,
            log_factor: u32,
            shift: u32,
            count: u32,
            bit_reversed: bool,
            stream: CUstream,
        ) -> Status {
            // SAFETY: the stream is live, and `data` holds the extensions.
            finish(stringify!($name), || unsafe {
                let call = Call::new(stream, log_len, log_factor, count)?;
                let data = call.adopt("d_inout", data, call.len * call.factor)?;
                call.extend_in_place(&call.lde(shift, bit_reversed)?.with_input($basis), data)
            })
        }
    )*};
}

extensions_in_place! {
    batch_coset_dft_in_place: Basis::Coefficients;
    batch_lde_shift_in_place: Basis::Evaluations;
}

macro_rules! transforms {
    ($($name:ident: $method:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(data: *mut u32, log_len: u32, count: u32, stream: CUstream) -> Status {
            finish(stringify!($name), || {
                // SAFETY: the stream is live.
                let call = unsafe { Call::new(stream, log_len, 0, count) }?;
                // SAFETY: `data` holds the polynomials.
                let (mut data, ntt) = (unsafe { call.adopt("d_inout", data, call.len) }?, call.ntt()?);
                call.groups().try_for_each(|group| {
                    let data = data.slice_mut(group.start * call.len..group.end * call.len)?;
                    ntt.with_batch(Batch::Contiguous(group.len())).$method(&call.stream, data)
                })
            })
        }
    )*};
}

transforms! {
    batch_NTT: forward_in_place;
    batch_iNTT: inverse_in_place;
}
