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

impl Method {
    fn run(self, call: Call, resources: Resources) -> Result<()> {
        match self {
            Self::Tensor(tile) => tile.run(call, resources),
            Self::Tiled(tile, cut) => cut.run(call, resources, |call| tile.run(call, cut)),
            Self::Direct(spread, cut) => cut.run(call, resources, |call| spread.run(call, cut)),
            Self::Scale => slices::reduce(call, resources, None, 0),
        }
    }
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
            method => return method.run(call, resources),
        }
    }
    let (first, second, [in_a, in_b, in_c]) = problem.halves();
    run_in_parts(Call { problem: first, c: call.c.view_mut(), ..call }, kernels, resources)?;
    let (a, b, c) = (call.a.slice(in_a..)?, call.b.slice(in_b..)?, call.c.into_slice(in_c..)?);
    run_in_parts(Call { stream: call.stream, problem: second, a, b, c }, kernels, resources)
}

fn choose(problem: &Problem, kernels: Kernels, resources: Resources) -> Method {
    let mut best = (f64::INFINITY, Method::Scale);
    propose(problem, kernels, resources, |estimate, method| {
        if estimate < best.0 {
            best = (estimate, method);
        }
    });
    best.1
}

fn propose(
    problem: &Problem,
    kernels: Kernels,
    resources: Resources,
    mut consider: impl FnMut(f64, Method),
) {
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
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use testkit::{Context, Outcome, Rng, gaussian};

    use super::*;
    use crate::Gemm;
    use crate::plan_check::{Expected, gpu};

    include!("../../tests/gemm/shapes.rs");

    fn variant(method: Method) -> String {
        match method {
            Method::Tensor(tile) => format!("tensor {tile:p}"),
            Method::Tiled(tile, cut) => format!("tiled {tile:p}, sliced: {}", cut.count > 1),
            Method::Direct(spread, cut) => format!("{}, sliced: {}", spread.entry(), cut.count > 1),
            Method::Scale => "scale".into(),
        }
    }

    /// The portable tiles and the three direct kernels, each whole and sliced.
    fn portable_variants() -> usize {
        2 * (tiled::TILES.len() + 3)
    }

    #[test]
    fn the_conformance_shapes_reach_every_variant_on_an_h100() {
        let mut reached = BTreeSet::new();
        for &[m, n, k, batches] in SHAPES {
            for kernels in [Kernels::Portable, Kernels::Hopper] {
                let problem = Gemm::new(m, n, k).batches(batches).problem([usize::MAX; 3]).unwrap();
                reached.insert(variant(choose(&problem, kernels, Resources::new(&problem, 132))));
            }
        }
        assert_eq!(reached.len(), tensor::TILES.len() + portable_variants() + 1, "{reached:#?}");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn every_plan() -> Outcome {
        let ((stream, hopper), rng) = (gpu()?, &mut Rng::with_seed(1));
        let kernels = if hopper { Kernels::Auto } else { Kernels::Portable };
        let mut reached = BTreeSet::new();
        // The long ones are split by clusters, and the last in several pieces.
        for ([m, n, k], flip) in [
            ([130, 140, 300], false),
            ([68, 36, 132], true),
            ([5, 9, 600], false),
            ([2, 20, 1300], true),
            ([1, 40, 4500], false),
        ] {
            let (mut a, mut b) = (gaussian(rng, m * k), gaussian(rng, k * n));
            if flip {
                // An outlier that only meets zeros, for which the tensor cores hand tiles on.
                a[0] = 1e12;
                b.iter_mut().step_by(k).for_each(|value| *value = 0.0);
            }
            let gemm = Gemm::new(m, n, k).transpose_a(flip).transpose_b(flip);
            let expected = Expected::new(m * n, |cpu, c| {
                gemm.run(cpu, &cpu.upload(&a)?, &cpu.upload(&b)?, c)
            })?;
            let (a, b) = (stream.upload(&a)?, stream.upload(&b)?);
            let problem = gemm.problem([usize::MAX; 3])?;
            let (resources, mut methods) = (Resources::new(&problem, 2), Vec::new());
            propose(&problem, kernels, resources, |_, method| methods.push(method));
            for method in methods {
                let (stream, a, b) = (&stream, a.view(), b.view());
                expected
                    .check(stream, |c| method.run(Call { stream, problem, a, b, c }, resources))
                    .with_context(|| format!("{m} × {n} × {k}, {}", variant(method)))?;
                reached.insert(variant(method));
            }
        }
        let tensors = usize::from(hopper) * tensor::TILES.len();
        assert_eq!(reached.len(), tensors + portable_variants(), "{reached:#?}");
        Ok(())
    }
}
