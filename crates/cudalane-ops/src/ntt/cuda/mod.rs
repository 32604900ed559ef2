//! Runs a task on a GPU, or plans it in a dry run.
//!
//! `schedule` cuts the stages into passes. `tile` and `shared` lay each pass out as a `pass::Pass`,
//! which drives the one kernel that each `variant` has for each direction. A few `short`
//! transforms take a kernel of their own. `rns` runs the same passes with a modulus for each limb.

mod pass;
mod rns;
mod schedule;
mod shared;
mod short;
mod tile;
mod variant;

use cudalane::{Buffer, ErrorKind, Grid, Kernel, Result, Stream, Value, View, ViewMut};
pub(super) use rns::RnsGpu;
pub(crate) use variant::{rns_units, units};

use self::pass::{PREFIX, ROW};
use self::schedule::{Route, Schedules};
use self::short::Short;
use self::tile::Launch;
use self::variant::Variant;
use super::task::{MAX_LOG_LEN, Task};
use super::twiddles::{MAX_STAGES, Roots, Shifts};
use crate::field::{Constants, Element, Modulus};
use crate::jit;

/// The grid of the bit-reversal kernel covers at most this many elements at a time.
const REVERSAL_THREADS: usize = 1 << 24;

// Each stage adds at most one product to a value.
const _: () = assert!(MAX_LOG_LEN <= Constants::MOST_TERMS);

/// The kernels and tables of one field on one device. Arrays of two go forward, then inverse.
pub(super) struct Gpu<E: Element> {
    variant: &'static Variant,
    constants: Constants,
    kernels: [Kernel; 2],
    short: Kernel,
    reversal: Kernel,
    roots: [Buffer<E::Twiddle>; 2],
    low_root_bits: u32,
    schedules: Schedules,
}

impl<E: Element> Gpu<E> {
    pub(super) fn new(
        stream: &Stream,
        modulus: &Modulus<E>,
        roots: &[Roots<E>; 2],
    ) -> Result<Self> {
        let (device, constants) = (stream.device(), Constants::new(modulus));
        let (variant, unit) = variant::choose(size_of::<E>(), &constants);
        let load = |entry| jit::load(device, &unit, entry);
        let [forward, inverse] = roots;
        Ok(Self {
            variant,
            constants,
            kernels: [load("ntt_forward")?, load("ntt_inverse")?],
            short: load("ntt_short")?,
            reversal: load("ntt_reverse")?,
            roots: [stream.upload(&forward.tables)?, stream.upload(&inverse.tables)?],
            low_root_bits: forward.low_bits,
            schedules: Schedules::new(device, variant)?,
        })
    }

    /// Transforms `input` into `output`, or `output` in place. Their lengths suit `task`.
    pub(super) fn run(
        &self,
        stream: &Stream,
        task: Task,
        shifts: &Shifts<E>,
        scratch_limit: usize,
        input: Option<View<'_, E>>,
        mut output: ViewMut<'_, E>,
    ) -> Result<()> {
        let reorders_in_place = input.is_none() && task.input_mirrored != task.output_mirrored;
        if let Some((first, second)) = short::lay_out(&task, self.variant, self.low_root_bits) {
            let launch = |short, source: Option<View<'_, E>>, destination: ViewMut<'_, E>| {
                self.launch_short(stream, &task, shifts, short, source, destination)
            };
            let Some(second) = second else { return launch(first, input, output) };
            if !reorders_in_place {
                launch(first, input, output.view_mut())?;
                return launch(second, None, output);
            }
            if let Some(mut scratch) = try_scratch::<E>(stream, output.len(), scratch_limit)? {
                launch(first, Some(output.view()), scratch.view_mut())?;
                return launch(second, Some(scratch.view()), output);
            }
        }
        let launch = |pass: &Launch, source: Option<View<'_, E>>, destination: ViewMut<'_, E>| {
            self.launch(stream, &task, shifts, pass, source, destination)
        };
        let direct = |task: Task, mut output: ViewMut<'_, E>| {
            let mut source = input;
            let passes = self.schedules.get(task, Route::Direct);
            passes.iter().try_for_each(|pass| launch(pass, source.take(), output.view_mut()))
        };
        if !reorders_in_place {
            return direct(task, output);
        }

        // A pass that reorders writes other tiles than it reads, unless it is the only pass.
        let passes = self.schedules.get(task, Route::ThroughScratch);
        let [first, middle @ .., last] = &*passes else { return direct(task, output) };
        let Some(mut scratch) = try_scratch::<E>(stream, output.len(), scratch_limit)? else {
            let straight = Task { input_mirrored: false, output_mirrored: false, ..task };
            if task.input_mirrored {
                self.reverse(stream, &task, output.view_mut())?;
                return direct(straight, output);
            }
            direct(straight, output.view_mut())?;
            return self.reverse(stream, &task, output);
        };
        launch(first, Some(output.view()), scratch.view_mut())?;
        middle.iter().try_for_each(|pass| launch(pass, None, scratch.view_mut()))?;
        launch(last, Some(scratch.view()), output)
    }

    fn launch(
        &self,
        stream: &Stream,
        task: &Task,
        shifts: &Shifts<E>,
        launch: &Launch,
        source: Option<View<'_, E>>,
        destination: ViewMut<'_, E>,
    ) -> Result<()> {
        let mut pass = launch.pass;
        pass.low_root_bits = self.low_root_bits;
        let (first_stage, stages) = (pass.bits[PREFIX] as usize, pass.bits[ROW] as usize);
        let powers = powers(&shifts.stages[first_stage..][..stages]);

        let direction = usize::from(task.inverse);
        let (roots, constants) = (&self.roots[direction], Value(self.constants));
        let arguments =
            (source, destination, roots, Value(pass), constants, powers, Value(shifts.scale));
        // SAFETY: the pass addresses only the task's elements, whose counts the buffers have, and
        // roots for a length no greater than the tables'. The kernel waits for the previous one.
        unsafe { stream.launch(&self.kernels[direction], launch.grid(task), arguments) }
    }

    fn launch_short(
        &self,
        stream: &Stream,
        task: &Task,
        shifts: &Shifts<E>,
        short: Short,
        source: Option<View<'_, E>>,
        destination: ViewMut<'_, E>,
    ) -> Result<()> {
        let (roots, constants) = (&self.roots[usize::from(task.inverse)], Value(self.constants));
        let powers = powers(&shifts.stages[short.first_stage as usize..][..short.stages as usize]);
        let arguments =
            (source, destination, roots, Value(short), constants, powers, Value(shifts.scale));
        // SAFETY: as in `launch`.
        unsafe { stream.launch(&self.short, short.grid(task, self.variant), arguments) }
    }

    fn reverse(&self, stream: &Stream, task: &Task, data: ViewMut<'_, E>) -> Result<()> {
        let (grid, len) = (Grid::cover(data.len().min(REVERSAL_THREADS)), data.len());
        // SAFETY: the kernel stays within `len` elements, which are whole matrices of this shape.
        unsafe { stream.launch(&self.reversal, grid, (data, len, task.width(), task.log_len)) }
    }
}

/// `Shifts` in `butterfly.cuh`, for a kernel that runs these `stages`.
fn powers<E: Element>(stages: &[E]) -> Value<[E; MAX_STAGES as usize]> {
    let mut powers = [E::zeroed(); MAX_STAGES as usize];
    powers[..stages.len()].copy_from_slice(stages);
    Value(powers)
}

/// Uninitialised memory, unless it is over `limit` bytes or does not fit.
fn try_scratch<E: Element>(stream: &Stream, len: usize, limit: usize) -> Result<Option<Buffer<E>>> {
    if len > limit / size_of::<E>() {
        return Ok(None);
    }
    // SAFETY: the first pass writes every element before any is read.
    match unsafe { stream.uninit(len) } {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        result => result.map(Some),
    }
}
