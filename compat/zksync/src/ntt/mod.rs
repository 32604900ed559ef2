//! The NTT of BN254 with the generator 7, between any kinds of memory, whole or in parts.
//!
//! Let a transform of n values, with the shift s and the root ω, have k parts of m values. Seen as
//! the rows of a matrix, each part takes a transform of m, and each column one of k. The columns'
//! come on the side that is in natural order. With d′ the bit reversal of d:
//!
//! | The side in natural order has | Part d's shift | Column i's shift | Row d is |
//! |---|---|---|---|
//! | coefficients | s·ω^d′ | s^m | part d |
//! | evaluations | s^k | s·ω^i | part d′ |

mod across;
mod part;

use std::ffi::{c_int, c_uint, c_void};
use std::sync::LazyLock;

use compat_common::plans::Plans;
use compat_common::{address, invalid, overlap};
use cudalane::{Device, Result, Stream};
use cudalane_ops::ntt::columns::{self, Columns, MOST_ROWS};
use cudalane_ops::ntt::{Field, Ntt, Order};

use self::part::Part;
use crate::execution::{Notice, Queue};
use crate::{Status, device, finish, finish_aloud};

type Element = [u64; 4];

const ONE: Element = [1, 0, 0, 0];
const GENERATOR: Element = [7, 0, 0, 0];

static PLANS: Plans<usize, Ntt<Element>> = Plans::new();

#[repr(C)]
pub struct Configuration {
    queue: Queue,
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

fn field() -> Result<&'static Field<Element>> {
    static FIELD: LazyLock<Result<Field<Element>>> =
        LazyLock::new(|| Field::bn254().with_generator(GENERATOR));
    FIELD.as_ref().map_err(Clone::clone)
}

/// Its tables outlast the caller's pool, so they come from the GPU's default one.
fn plan(stream: &Stream, len: usize) -> Result<Ntt<Element>> {
    let device = stream.device();
    PLANS.get(device, len, || Ntt::new(&stream.with_pool(&device.pool()?)?, field()?, len))
}

impl Configuration {
    /// All that the parts of one transform have to agree on.
    fn transform(&self) -> impl PartialEq {
        let coset = (self.log_extension_degree, self.coset_index);
        (self.log_values_count, self.bit_reversed_inputs, self.inverse, coset)
    }

    fn shift(&self) -> Result<Element> {
        let (field, log_len, extension) =
            (field()?, self.log_values_count, self.log_extension_degree);
        if log_len.saturating_add(extension) > field.two_adicity() {
            return Err(invalid(format!(
                "2^{log_len} values extended by 2^{extension} are past the field's limit"
            )));
        }
        if extension == 0 {
            return Ok(ONE);
        }
        let root = field.root_of_unity(1 << (log_len + extension))?;
        Ok(field.mul(GENERATOR, field.pow(root, self.coset_index.into())))
    }
}

/// Checks that these make one transform, of parts with `len` values each.
fn check(configurations: &[Configuration], len: usize) -> Result<()> {
    if len == 0 {
        return Err(invalid("there are more parts than values"));
    }
    let span = |pointer| (address::<c_void>(pointer), len * size_of::<Element>());
    for (index, one) in configurations.iter().enumerate() {
        let (from, to) = (span(one.inputs), span(one.outputs));
        if from.0 == 0 || to.0 == 0 || (from != to && overlap(from, to)) {
            return Err(invalid("the inputs or the outputs are null, or they overlap in part"));
        }
        for (earlier, other) in configurations[..index].iter().enumerate() {
            if one.transform() != other.transform() {
                return Err(invalid(format!(
                    "parts {earlier} and {index} are of different transforms"
                )));
            }
            let (their_from, their_to) = (span(other.inputs), span(other.outputs));
            if overlap(to, their_to) || overlap(to, their_from) || overlap(from, their_to) {
                return Err(invalid(format!("parts {earlier} and {index} overlap")));
            }
        }
    }
    Ok(())
}

/// # Safety
/// The handles are live, and each part's pointers hold its values until the work has run.
unsafe fn execute(configurations: &[Configuration], streams: Vec<Stream>) -> Result<()> {
    let (field, whole, count) = (field()?, &configurations[0], configurations.len());
    let shift = whole.shift()?;
    let len = (1 << whole.log_values_count) / count;
    check(configurations, len)?;
    let (root, inverse) = (field.root_of_unity(len * count)?, whole.inverse);
    let reversed = |part: usize| part.reverse_bits().unbounded_shr(usize::BITS - count.ilog2());
    let natural_evaluations = whole.bit_reversed_inputs != inverse;

    // SAFETY: by the caller's promise.
    let open = |(configuration, stream)| unsafe { Part::open(configuration, stream, len) };
    let mut parts = configurations.iter().zip(streams).map(open).collect::<Result<Vec<_>>>()?;
    let across = |parts: &mut [Part]| {
        let (shift, ratio, rows): (_, _, Vec<_>) = match natural_evaluations {
            true => (shift, root, (0..count).map(reversed).collect()),
            false => (field.pow(shift, len as u64), ONE, (0..count).collect()),
        };
        across::run(parts, &rows, Columns { field: *field, shift, ratio, inverse })
    };

    if count > 1 && !whole.bit_reversed_inputs {
        across(&mut parts)?;
    }
    for (index, part) in parts.iter_mut().enumerate() {
        let shift = match natural_evaluations {
            true => field.pow(shift, count as u64),
            false => field.mul(shift, field.pow(root, reversed(index) as u64)),
        };
        let order = if whole.bit_reversed_inputs { Order::Rn } else { Order::Nr };
        let plan = plan(&part.stream, len)?.with_order(order);
        part.transform(&if shift == ONE { plan } else { plan.with_shift(shift)? })?;
    }
    if count > 1 && whole.bit_reversed_inputs {
        across(&mut parts)?;
    }
    // SAFETY: by the caller's promise.
    parts.into_iter().try_for_each(|part| unsafe { part.finish() })
}

#[unsafe(no_mangle)]
pub extern "C" fn ntt_set_up() -> Status {
    finish_aloud("ntt_set_up", || {
        let device = Device::current()?;
        plan(&device.default_stream()?, 1).and_then(|_| columns::preload(&device))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ntt_tear_down() -> Status {
    finish("ntt_tear_down", || Device::current().map(|device| PLANS.clear(&device)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ntt_execute_async(configuration: Configuration) -> Status {
    // SAFETY: the contract is the same.
    finish_aloud("ntt_execute_async", || unsafe {
        let stream = configuration.queue.open(None)?;
        execute(&[configuration], vec![stream])
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ntt_execute_async_multigpu(
    configurations: *const Configuration,
    ordinals: *const c_int,
    log_count: c_uint,
) -> Status {
    finish_aloud("ntt_execute_async_multigpu", || {
        if configurations.is_null() || ordinals.is_null() {
            return Err(invalid("the configurations or the devices are null"));
        }
        if log_count > MOST_ROWS.ilog2() {
            return Err(invalid(format!("2^{log_count} parts are past the limit of {MOST_ROWS}")));
        }
        // SAFETY: both arrays have an entry for each part, and the rest of the contract is the same.
        unsafe {
            let configurations = std::slice::from_raw_parts(configurations, 1 << log_count);
            let ordinals = std::slice::from_raw_parts(ordinals, 1 << log_count);
            let open =
                |(one, &ordinal): (&Configuration, _)| one.queue.open(Some(device(ordinal)?));
            execute(
                configurations,
                configurations.iter().zip(ordinals).map(open).collect::<Result<_>>()?,
            )
        }
    })
}
