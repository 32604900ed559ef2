//! What [`Ntt`](super::Ntt) and [`Lde`](super::Lde) share: tables, options, and checked calls.

use std::fmt;
use std::sync::{Arc, OnceLock};

use cudalane::{Device, DeviceKind, Error, ErrorKind, Result, Stream, View, ViewMut};

use super::cpu::Transform;
use super::cuda::Gpu;
use super::invalid;
use super::layout::{Batch, Order};
use super::task::{MAX_BATCH, MAX_LOG_LEN, Task};
use super::twiddles::{Roots, Shifts};
use crate::dry_run;
use crate::field::{Element, Field};

/// Enough for 2^26 elements of any field.
const DEFAULT_SCRATCH_LIMIT: usize = 2 << 30;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Forward,
    Inverse,
}

/// The roots of unity for both directions, where the device can use them.
enum Tables<E: Element> {
    Cpu([Arc<Roots<E>>; 2]),
    Gpu(Box<Gpu<E>>),
}

/// A coset shift, with its powers for each direction that has run.
struct Coset<E: Element> {
    shift: E,
    powers: [OnceLock<Arc<Shifts<E>>>; 2],
}

#[derive(Clone)]
pub(super) struct Plan<E: Element> {
    pub(super) field: Field<E>,
    pub(super) order: Order,
    pub(super) batch: Batch,
    pub(super) scratch_limit: usize,
    log_len: u32,
    coset: Arc<Coset<E>>,
    device: Device,
    tables: Arc<Tables<E>>,
}

impl<E: Element> Plan<E> {
    /// One transform of 2^`log_len` evaluations, in natural order, with no shift.
    pub(super) fn new(stream: &Stream, field: &Field<E>, log_len: u32) -> Result<Self> {
        field.check_two_adicity(log_len).map_err(invalid)?;
        if log_len > MAX_LOG_LEN {
            return Err(invalid(format!(
                "a size of 2^{log_len} is past the limit of 2^{MAX_LOG_LEN}"
            )));
        }
        let (modulus, root) = (&field.modulus, field.root(log_len));
        let roots = |root| Roots::new(modulus, root, log_len);
        let roots = [roots(root)?, roots(modulus.inverse(root))?];
        let tables = match stream.device().kind() {
            DeviceKind::Cpu => Tables::Cpu(roots.map(Arc::new)),
            _ => Tables::Gpu(Box::new(Gpu::new(stream, modulus, &roots)?)),
        };
        Ok(Self {
            field: *field,
            order: Order::Nn,
            batch: Batch::Contiguous(1),
            scratch_limit: DEFAULT_SCRATCH_LIMIT,
            log_len,
            coset: Arc::new(Coset { shift: E::small(1), powers: Default::default() }),
            device: stream.device().clone(),
            tables: Arc::new(tables),
        })
    }

    pub(super) fn log_len(&self) -> u32 {
        self.log_len
    }

    pub(super) fn shift(&self) -> E {
        self.coset.shift
    }

    /// A copy that `change` has seen.
    pub(super) fn changed(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut plan = self.clone();
        change(&mut plan);
        plan
    }

    /// The same plan on another coset. Its tables also serve any shorter `log_len`.
    pub(super) fn on_coset(&self, shift: E, log_len: u32) -> Result<Self> {
        self.field.check_unit("shift", shift).map_err(invalid)?;
        let coset = Arc::new(Coset { shift, powers: Default::default() });
        Ok(Self { coset, log_len, ..self.clone() })
    }

    /// Checks that a buffer holds the batch, with 2^`log_len` elements for each member.
    pub(super) fn check_len(&self, name: &str, actual: usize, log_len: u32) -> Result<()> {
        check_batch(name, actual, self.batch.count(), 1 << log_len)
    }

    /// Transforms `input` into `output`, or `output` in place. It writes all of `output`.
    ///
    /// A forward transform's input may be shorter by `log_factor` bits.
    pub(super) fn run(
        &self,
        stream: &Stream,
        direction: Direction,
        log_factor: u32,
        input: Option<View<'_, E>>,
        output: ViewMut<'_, E>,
    ) -> Result<()> {
        check_device(&self.device, stream)?;
        self.check_len(
            "input",
            input.map_or(output.len(), |input| input.len()),
            self.log_len - log_factor,
        )?;
        self.check_len("output", output.len(), self.log_len)?;
        if output.is_empty() {
            return Ok(());
        }

        let inverse = direction == Direction::Inverse;
        let task = Task {
            log_len: self.log_len,
            log_factor,
            batch: self.batch.count(),
            interleaved: matches!(self.batch, Batch::Interleaved(2..)),
            inverse,
            input_mirrored: self.order.input_reversed() != inverse,
            output_mirrored: self.order.output_reversed() == inverse,
            ..Task::ONE
        };
        let modulus = self.field.modulus;
        let shifts = self.coset.powers[usize::from(inverse)].get_or_init(|| {
            let powers = if inverse { Shifts::inverse } else { Shifts::forward };
            Arc::new(powers(&modulus, modulus.encode(self.shift()), self.log_len))
        });
        match &*self.tables {
            Tables::Gpu(_) if dry_run::is_hopeless::<E>(stream, output.len()) => {
                stream.compute("ntt", (input, output), |_| Ok(()))
            }
            Tables::Gpu(gpu) => gpu.run(stream, task, shifts, self.scratch_limit, input, output),
            Tables::Cpu(roots) => {
                let (roots, shifts) = (roots[usize::from(inverse)].clone(), shifts.clone());
                stream.compute("ntt", (input, output), move |(input, output)| {
                    Transform { task, modulus: &modulus, roots: &roots, shifts: &shifts }
                        .run(input, output);
                    Ok(())
                })
            }
        }
    }
}

/// Checks that a buffer of `actual` elements holds `count` members of `len`.
pub(super) fn check_batch(name: &str, actual: usize, count: usize, len: usize) -> Result<()> {
    let Some(needed) = count.checked_mul(len) else {
        let message = format!("the size of a batch of {count} × {len} overflows");
        return Err(Error::new(ErrorKind::Overflow, "ntt", message));
    };
    if count > MAX_BATCH {
        return Err(invalid(format!("a batch of {count} is past the limit of {MAX_BATCH}")));
    }
    if actual != needed {
        return Err(invalid(format!(
            "the {name} has {actual} elements, but a batch of {count} × {len} needs {needed}"
        )));
    }
    Ok(())
}

pub(super) fn check_device(ours: &Device, stream: &Stream) -> Result<()> {
    match stream.device() {
        theirs if theirs == ours => Ok(()),
        theirs => Err(invalid(format!("the plan is for {ours}, but the stream is on {theirs}"))),
    }
}

impl<E: Element> fmt::Debug for Plan<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("modulus", &self.field.modulus())
            .field("log_len", &self.log_len)
            .field("shift", &self.shift())
            .field("order", &self.order)
            .field("batch", &self.batch)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
