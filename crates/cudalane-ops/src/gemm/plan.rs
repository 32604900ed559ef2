//! Chooses the kernel for a product.
//!
//! Each kernel proposes a few ways to run it, each with an estimate in nanoseconds, and the lowest
//! wins. The estimates' constants are a least-squares fit to timings of a thousand shapes on an
//! H100. Only their ratios matter, so they serve other GPUs too. Nothing is measured at run time,
//! so the same call always takes the same kernel.

use cudalane::{Attribute, Result, Stream, View, ViewMut};

use super::problem::Problem;
use super::slices::{self, Slicing};
use super::{OPERATION, direct, tensor, tiled};
use crate::Kernels;

/// The kernels count tiles and items in 32 bits, so a larger C is computed in parts.
const MOST_OUTPUTS: usize = 1 << 30;
/// How many bytes larger than A and B the workspace may be.
const SPARE_WORKSPACE: usize = 1 << 20;
/// The time for a multiprocessor to move its share of one element to or from memory.
const NS_PER_ELEMENT: f64 = 0.185;

/// What a call has to work with.
#[derive(Clone, Copy)]
pub(super) struct Resources {
    pub multiprocessors: usize,
    pub workspace_bytes: usize,
}

impl Resources {
    fn new(problem: &Problem, multiprocessors: usize) -> Self {
        let inputs = problem.inputs().saturating_mul(size_of::<f32>());
        Self { multiprocessors, workspace_bytes: inputs.saturating_add(SPARE_WORKSPACE) }
    }

    /// One multiprocessor's share of `count`.
    pub fn share(&self, count: usize) -> f64 {
        count as f64 / self.multiprocessors as f64
    }

    /// The time of a kernel that needs `busy` to issue its instructions and `waiting` for its chain
    /// of loads. They overlap with each other and with the memory traffic, but not perfectly.
    pub fn overlapped(&self, problem: &Problem, busy: f64, waiting: f64) -> f64 {
        let elements = problem.inputs().saturating_add(problem.outputs());
        let moving = self.share(elements) * NS_PER_ELEMENT;
        (busy * busy + waiting * waiting + moving * moving).sqrt()
    }
}

/// A problem with its memory.
pub(super) struct Call<'a> {
    pub stream: &'a Stream,
    pub problem: Problem,
    pub a: View<'a, f32>,
    pub b: View<'a, f32>,
    pub c: ViewMut<'a, f32>,
}

#[derive(Clone, Copy)]
enum Method {
    Tensor(&'static tensor::Tile),
    Tiled(&'static tiled::Tile, Slicing),
    Direct(direct::Spread, Slicing),
    /// There is no depth, so C is only scaled.
    Scale,
}

pub(super) fn run(call: Call, kernels: Kernels) -> Result<()> {
    let device = call.stream.device();
    // Whether the Hopper kernels would load is left until a product wants them.
    let hopper = kernels.allows_hopper(OPERATION, device, [])?;
    let kernels = if hopper { kernels } else { Kernels::Portable };
    let multiprocessors = device.attribute(Attribute::MULTIPROCESSOR_COUNT)? as usize;
    let resources = Resources::new(&call.problem, multiprocessors);
    run_in_parts(call, kernels, resources)
}

fn run_in_parts(mut call: Call, kernels: Kernels, resources: Resources) -> Result<()> {
    let problem = call.problem;
    if problem.outputs() <= MOST_OUTPUTS {
        match choose(&problem, kernels, resources) {
            Method::Tensor(tile)
                if !kernels.allows_hopper(OPERATION, call.stream.device(), tile.units())? =>
            {
                return run_in_parts(call, Kernels::Portable, resources);
            }
            Method::Tensor(tile) if !tile.fits(&problem, resources) => {}
            Method::Tensor(tile) => return tile.run(call, resources),
            Method::Tiled(tile, cut) => {
                return cut.run(call, resources, |call| tile.run(call, cut));
            }
            Method::Direct(spread, cut) => {
                return cut.run(call, resources, |call| spread.run(call, cut));
            }
            Method::Scale => return slices::reduce(call, resources, None, 0),
        }
    }
    let (first, second, [in_a, in_b, in_c]) = problem.halves();
    run_in_parts(Call { problem: first, c: call.c.view_mut(), ..call }, kernels, resources)?;
    let (a, b, c) = (call.a.slice(in_a..)?, call.b.slice(in_b..)?, call.c.into_slice(in_c..)?);
    run_in_parts(Call { stream: call.stream, problem: second, a, b, c }, kernels, resources)
}

fn choose(problem: &Problem, kernels: Kernels, resources: Resources) -> Method {
    let mut best = (f64::INFINITY, Method::Scale);
    let mut consider = |estimate: f64, method| {
        if estimate < best.0 {
            best = (estimate, method);
        }
    };
    let tensor_serves = kernels != Kernels::Portable && tensor::DEPTHS.contains(&problem.depth);
    if tensor_serves {
        for tile in tensor::TILES.iter() {
            consider(tile.estimate(problem, resources), Method::Tensor(tile));
        }
    }
    if problem.depth > 0 && !(tensor_serves && kernels == Kernels::Hopper) {
        for tile in tiled::TILES.iter() {
            for cut in tile.slicings(problem, resources) {
                consider(tile.estimate(problem, cut, resources), Method::Tiled(tile, cut));
            }
        }
        for spread in direct::spreads(problem) {
            for cut in spread.slicings(problem, resources) {
                consider(spread.estimate(problem, cut, resources), Method::Direct(spread, cut));
            }
        }
    }
    best.1
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::Gemm;

    include!("../../tests/gemm/shapes.rs");

    fn variant(gemm: Gemm, kernels: Kernels) -> String {
        let problem = gemm.problem([usize::MAX; 3]).unwrap();
        match choose(&problem, kernels, Resources::new(&problem, 132)) {
            Method::Tensor(tile) => format!("tensor {tile:p}"),
            Method::Tiled(tile, cut) => format!("tiled {tile:p}, sliced: {}", cut.count > 1),
            Method::Direct(spread, cut) => format!("{}, sliced: {}", spread.entry(), cut.count > 1),
            Method::Scale => "scale".into(),
        }
    }

    #[test]
    fn the_conformance_shapes_reach_every_variant_on_an_h100() {
        let mut reached = BTreeSet::new();
        for &[m, n, k, batches] in SHAPES {
            for kernels in [Kernels::Portable, Kernels::Hopper] {
                reached.insert(variant(Gemm::new(m, n, k).batches(batches), kernels));
            }
        }
        let sliceable = tiled::TILES.len() + 3;
        assert_eq!(reached.len(), tensor::TILES.len() + 2 * sliceable + 1, "{reached:#?}");
    }
}
