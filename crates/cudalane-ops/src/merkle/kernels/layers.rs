//! Launches `merkle_layers`.

use cudalane::{Attribute, Result, Stream, Value, View, ViewMut};

use super::hash_unit;
use crate::jit;
use crate::merkle::problem::Joins;
use crate::poseidon2::Poseidon2;
use crate::poseidon2::kernels::{THREADS, grid};

/// A block can halve its nodes until one is left.
const MOST_LAYERS: u32 = THREADS.ilog2() + 1;

/// Writes every layer above the leaves, and its padding.
///
/// A layer that fills the GPU has a launch to itself. From one that gives each multiprocessor at
/// most a block, threads would idle anyway, so each block goes on up its own subtree.
pub(in crate::merkle) fn hash_layers(
    stream: &Stream,
    hash: &Poseidon2,
    joins: Joins,
    joining: View<'_, u32>,
    mut tree: ViewMut<'_, u32>,
) -> Result<()> {
    let (device, shape) = (stream.device(), joins.shape);
    let multiprocessors = device.attribute(Attribute::MULTIPROCESSOR_COUNT)? as usize;
    let mut done = 0;
    while done < shape.top {
        let kernel = jit::load(device, &hash_unit(hash.instance()), "merkle_layers")?;
        let nodes = shape.nodes(done + 1);
        let most = if nodes > multiprocessors * THREADS { 1 } else { MOST_LAYERS };
        let count = most.min(shape.top - done);
        let arguments = (
            tree.slice_mut(shape.words(done).start..)?,
            shape.nodes(done),
            count,
            (joins.layers >> (done + 1)) as u32,
            joining.slice(joins.words(done + 1).start..)?,
            Value(*hash.schedule),
        );
        // SAFETY: the kernel lays out the layers and the joining digests as `Shape` and `Joins` do,
        // and both buffers start their allocations, so digests are aligned. It waits for the
        // previous kernel.
        unsafe { stream.launch(&kernel, grid(nodes), arguments) }?;
        done += count;
    }
    Ok(())
}
