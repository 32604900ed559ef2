//! Launches `poseidon2.cu`, and builds the units that include the permutation.

mod schedule;

use cudalane::{Attribute, Grid, Result, Stream, Value, View, ViewMut};
pub(crate) use schedule::Schedule;

use super::Poseidon2;
use super::parameters::{INSTANCES, Instance};
use crate::jit::{self, Family, Twin, Unit, files};

/// In a block of any kernel that permutes.
pub(crate) const THREADS: usize = 128;
/// This many blocks keep a multiprocessor busy. More only lengthen a search's last step.
const GRINDING_BLOCKS: usize = 4;

impl Instance {
    /// The variant of a unit that includes `permutation.cuh`.
    pub fn specialise(&self, unit: Unit) -> Unit {
        unit.expects("THREADS", THREADS)
            .define("FIELD", self.field_name)
            .define("WIDTH", self.width)
    }
}

fn unit(instance: &Instance) -> Unit {
    const TWINS: &[Twin] = &[Schedule::TWIN];
    let files =
        files!["poseidon2.cu", "permutation.cuh", "words.cuh", "../../field/kernels/monty31.cuh"];
    instance.specialise(Unit::new(Family::Portable, "poseidon2", files).twins(TWINS))
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    INSTANCES.iter().map(unit)
}

/// A thread for each of `states`, in a kernel that waits for the previous one.
pub(crate) fn grid(states: usize) -> Grid {
    Grid::new(states.div_ceil(THREADS), THREADS).overlap_previous(true)
}

/// `states` holds whole states.
pub(super) fn permute(stream: &Stream, hash: &Poseidon2, states: ViewMut<'_, u32>) -> Result<()> {
    let kernel = jit::load(stream.device(), &unit(hash.instance()), "poseidon2_permute")?;
    let count = states.len() / hash.width();
    // SAFETY: the kernel touches `count` states, after it has waited for the previous one.
    unsafe { stream.launch(&kernel, grid(count), (states, count, Value(*hash.schedule))) }
}

/// `state` is one state, and `witness` one word.
pub(super) fn grind(
    stream: &Stream,
    hash: &Poseidon2,
    state: View<'_, u32>,
    [input, output]: [usize; 2],
    mask: u32,
    mut witness: ViewMut<'_, u32>,
) -> Result<()> {
    let device = stream.device();
    let kernel = jit::load(device, &unit(hash.instance()), "poseidon2_grind")?;
    let multiprocessors = device.attribute(Attribute::MULTIPROCESSOR_COUNT)? as usize;
    // Four times the expected number of tries nearly always ends the search in one step.
    let blocks = (4 * (mask as usize + 1)).div_ceil(THREADS).min(GRINDING_BLOCKS * multiprocessors);
    stream.fill(&mut witness, u32::MAX)?;
    let arguments = (state, input as u32, output as u32, mask, witness, Value(*hash.schedule));
    // SAFETY: the kernel reads one state, and writes one word.
    unsafe { stream.launch(&kernel, Grid::new(blocks, THREADS), arguments) }
}
