//! The tables and launches of `kernels/rns.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Buffer, Grid, Kernel, Result, Stream, Value, View, ViewMut};

use super::schedule::{Route, Schedules};
use super::tile::Launch;
use super::variant;
use crate::field::{Constants, Pointwise};
use crate::jit::{self, Twin, twin};
use crate::ntt::ring::Word;
use crate::ntt::rns::Limb;
use crate::ntt::task::Task;
use crate::ntt::twiddles::with_room;

const VECTOR_BYTES: usize = 16;
const POINTWISE_THREADS: usize = 256;

/// One limb's constants for one direction. Its twin is in `rns.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RnsLimb {
    constants: Constants,
    /// As in `Shifts`.
    scale: u64,
    r_squared: u64,
    /// ψ, in Montgomery form.
    root: u64,
}

/// Its twin is in `rns.cu`. A limb's table has S and then its `Roots`, and these count elements.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RnsLayout {
    table_pitch: usize,
    roots_at: usize,
    batch: usize,
    log_len: u32,
    low_root_bits: u32,
}

pub(super) const TWINS: [Twin; 2] = [
    twin!(RnsLimb { constants, scale, r_squared, root }),
    twin!(RnsLayout { table_pitch, roots_at, batch, log_len, low_root_bits }),
];

/// The kernels and tables of one ring on one device. Arrays of two go forward, then inverse.
pub(in crate::ntt) struct RnsGpu<E: Word> {
    passes: [Kernel; 2],
    /// For each length of residue.
    pointwise: [Kernel; 4],
    limbs: [Buffer<RnsLimb>; 2],
    tables: [Buffer<E>; 2],
    layout: RnsLayout,
    schedules: Schedules,
}

impl<E: Word> RnsGpu<E> {
    /// There is at least one limb.
    pub(in crate::ntt) fn new(stream: &Stream, limbs: &[Limb<E>]) -> Result<Self> {
        let (variant, unit) = variant::for_rns(size_of::<E>());
        let load = |entry: &str| jit::load(stream.device(), &unit, entry);
        let pointwise = |len: u32| load(&format!("rns_pointwise_{len}"));

        // The kernels read roots as vectors.
        let padded = |len: usize| len.next_multiple_of(VECTOR_BYTES / size_of::<E>());
        let (roots, shifts) = (&limbs[0].roots[0], &limbs[0].shifts[0]);
        let roots_at = padded(shifts.stages.len());
        let table_pitch = roots_at + padded(roots.tables.len());
        let tables = |direction: usize| {
            let mut tables = with_room(limbs.len() * table_pitch)?;
            tables.resize(limbs.len() * table_pitch, E::zeroed());
            for (table, limb) in tables.chunks_mut(table_pitch).zip(limbs) {
                let (shifts, roots) =
                    (&limb.shifts[direction].stages, &limb.roots[direction].tables);
                table[..shifts.len()].copy_from_slice(shifts);
                table[roots_at..][..roots.len()].copy_from_slice(roots);
            }
            stream.upload(&tables)
        };
        let constants = |direction: usize| {
            let describe = |limb: &Limb<E>| RnsLimb {
                constants: Constants::new(&limb.modulus),
                scale: limb.shifts[direction].scale.limb(0),
                r_squared: limb.modulus.r_squared.limb(0),
                root: limb.root.limb(0),
            };
            stream.upload(&limbs.iter().map(describe).collect::<Vec<_>>())
        };
        Ok(Self {
            passes: [load("rns_forward")?, load("rns_inverse")?],
            pointwise: [pointwise(1)?, pointwise(2)?, pointwise(4)?, pointwise(8)?],
            limbs: [constants(0)?, constants(1)?],
            tables: [tables(0)?, tables(1)?],
            layout: RnsLayout {
                table_pitch,
                roots_at,
                low_root_bits: roots.low_bits,
                ..Zeroable::zeroed()
            },
            schedules: Schedules::new(stream.device(), variant)?,
        })
    }

    /// What every kernel needs to know of `task`, whose limbs start at `first`.
    fn arguments(
        &self,
        task: &Task,
        first: usize,
    ) -> Result<(View<'_, RnsLimb>, View<'_, E>, Value<RnsLayout>)> {
        let direction = usize::from(task.inverse);
        Ok((
            self.limbs[direction].slice(first..)?,
            self.tables[direction].slice(first * self.layout.table_pitch..)?,
            Value(RnsLayout { batch: task.batch, log_len: task.log_len, ..self.layout }),
        ))
    }

    /// Transforms `input` into `output`, or `output` in place. Their lengths suit `task`.
    pub(in crate::ntt) fn transform(
        &self,
        stream: &Stream,
        task: Task,
        first_limb: usize,
        mut input: Option<View<'_, E>>,
        mut output: ViewMut<'_, E>,
    ) -> Result<()> {
        let (limbs, tables, layout) = self.arguments(&task, first_limb)?;
        for launch @ &Launch { mut pass, .. } in self.schedules.get(task, Route::Direct).iter() {
            pass.low_root_bits = self.layout.low_root_bits;
            let arguments = (input.take(), output.view_mut(), limbs, tables, layout, Value(pass));
            let kernel = &self.passes[usize::from(task.inverse)];
            // SAFETY: the pass addresses only the task's elements, whose counts the buffers have,
            // and the tables of the task's limbs. It reads nothing that a kernel writes until it has
            // waited for the previous one.
            unsafe { stream.launch(kernel, launch.grid(&task), arguments)? };
        }
        Ok(())
    }

    /// `b` is as long as the others, or is one polynomial. No `a` means in place.
    pub(in crate::ntt) fn pointwise(
        &self,
        stream: &Stream,
        task: Task,
        first_limb: usize,
        operation: Pointwise,
        (a, b, output): (Option<View<'_, E>>, View<'_, E>, ViewMut<'_, E>),
    ) -> Result<()> {
        let log_residue = if operation == Pointwise::Mul { task.log_residue } else { 0 };
        let per_thread = (VECTOR_BYTES / size_of::<E>()).max(1 << log_residue);
        let threads = task.batch * (1usize << task.log_len).div_ceil(per_thread);
        let block = threads.min(POINTWISE_THREADS);
        let grid = Grid::new((threads.div_ceil(block), task.limbs), block).overlap_previous(true);
        let ((limbs, tables, layout), repeats_b) =
            (self.arguments(&task, first_limb)?, b.len() < output.len());
        let arguments = (a, b, output, limbs, tables, layout, operation as u32, repeats_b);
        // SAFETY: the kernel addresses only the task's elements, or the first polynomial's in a `b`
        // that repeats, and the tables of the task's limbs. It waits for the previous kernel.
        unsafe { stream.launch(&self.pointwise[log_residue as usize], grid, arguments) }
    }
}
