use std::collections::BTreeSet;

use cudalane::{Device, Profile, Stream, View, ViewMut};
use testkit::{Context, Outcome, Rng, gaussian};

use super::*;
use crate::float::ViaF32;
use crate::plan::check::{Expected, gpu};
use crate::{Activation, Epilogue, Float, Gemm, Kernels, bf16, f16};

include!("../../../tests/gemm/shapes.rs");

/// Tells apart the plans that run different code.
fn variant(plan: Plan) -> String {
    let id = &plan.unit().id;
    match plan {
        Plan::Half(half::Schedule { cluster: half::Cluster::SplitK(_), .. }) => {
            format!("{id} clustered")
        }
        Plan::Half(one) => format!("{id} {:?} {}", one.cluster, one.split.splits > 1),
        Plan::F16x3 { .. } => id.to_string(),
        Plan::Outer { swaps } => format!("{id} {swaps}"),
        Plan::Tf32x3 { swaps, split, .. } => format!("{id} {swaps} {}", split.splits > 1),
        Plan::Tiled(_, split) => format!("{id} {}", split.splits > 1),
        Plan::Direct(spread, split) => format!("{} {}", spread.entry(), split.splits > 1),
    }
}

fn call<'a, T: Float>(
    stream: &'a Stream,
    problem: Problem,
    [a, b]: [View<'a, T>; 2],
    addends: [Option<View<'a, T>>; 2],
    c: ViewMut<'a, T>,
) -> Result<Call<'a>> {
    let [bias, residual] = addends.map(|view| view.map(View::cast).transpose());
    Ok(Call {
        stream,
        problem,
        element: T::ELEMENT_TYPE,
        a: a.cast()?,
        b: b.cast()?,
        packed_b: None,
        b_is_constant: true,
        norm: None,
        bias: bias?,
        residual: residual?,
        c: c.cast()?,
    })
}

/// The GPU with each family that it can run forced, even where that is not the faster.
fn forced(target: Target) -> Vec<Target> {
    let targets = [Kernels::Hopper, Kernels::Ampere, Kernels::Portable]
        .map(|kernels| Target { kernels, ..target });
    let runs = |target: &Target| target.forced().is_some_and(|one| one.runs_on(target.capability));
    targets.into_iter().filter(runs).collect()
}

/// The portable tiles and the three direct kernels, each with and without split-K, and `outer.cu`
/// both ways.
fn portable_variants() -> usize {
    2 * (tiled::tiles(ElementType::F32).count() + 3) + 2
}

/// The suite also runs each tensor-core kernel that could have been chosen.
#[test]
fn the_conformance_shapes_reach_every_portable_variant_on_an_h100() {
    let mut reached = BTreeSet::new();
    for &[m, n, k, batches] in SHAPES {
        let problem = Gemm::new(m, n, k).batches(batches).problem([usize::MAX; 3], None).unwrap();
        let resources = Resources::new(&problem, Target::h100(Kernels::Portable));
        let all = (k > 0).then(|| in_f32(&problem, true, resources)).into_iter().flatten();
        reached.insert(plan::choose(&problem, &resources.target, all).map(variant));
    }
    assert_eq!(reached.len(), portable_variants() + 1, "{reached:#?}");
}

#[test]
fn every_ampere_kernel_fits_a_card_with_99_kib() {
    let problem = Gemm::new(4096, 4096, 4096).problem([usize::MAX; 3], None).unwrap();
    let stream = Device::dry_run(Profile::h100()).stream().unwrap();
    let (a, mut c) = (stream.zeros::<f32>(1).unwrap(), stream.zeros::<f32>(1).unwrap());
    let mut call = call(&stream, problem, [a.view(), a.view()], [None; 2], c.view_mut()).unwrap();
    let mut units = |shared_bytes| {
        let mut ids = BTreeSet::new();
        for element in ElementType::ALL {
            call.element = element;
            let target = Target { shared_bytes, element, ..Target::h100(Kernels::Ampere) };
            let all = candidates(&call, Resources::new(&problem, target));
            ids.extend(all.map(|plan| &plan.unit().id).filter(|id| id.contains("ampere")));
        }
        ids
    };
    let all = crate::gemm::units().filter(|unit| unit.id.contains("ampere"));
    assert_eq!(units(99 << 10), all.map(|unit| &unit.id).collect());
    assert!(units(64 << 10).len() < units(99 << 10).len());
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan() -> Outcome {
    let ((stream, target), rng) = (gpu(2)?, &mut Rng::with_seed(1));
    let targets = forced(target);
    let mut reached = BTreeSet::new();
    // The long ones are packed by clusters, and the last in several pieces. With `outliers`, so
    // many rows of A have a value that meets only zeros, and the 3xF16 kernels leave one patch, or
    // all.
    for ([m, n, k], flip, outliers) in [
        ([130, 140, 300], false, 0),
        ([260, 36, 132], true, 1),
        ([20, 36, 160], true, 20),
        ([5, 9, 600], false, 0),
        ([37, 21, 3], true, 0),
        ([2, 20, 1300], true, 0),
        ([1, 40, 4500], false, 0),
    ] {
        let (mut a, mut b) = (gaussian(rng, m * k), gaussian(rng, k * n));
        if outliers > 0 {
            // It is large enough to overflow in the 3xTF32 kernels, too.
            a[0] = 1e30;
            a[1..outliers].fill(1e12);
            b.iter_mut().step_by(k).for_each(|value| *value = 0.0);
        }
        let added = gaussian(rng, m * n);
        let gemm = Gemm::new(m, n, k).transpose_a(flip).transpose_b(flip);
        let activation = Activation::Gelu;
        let expected = Expected::new(m * n, |cpu, c| {
            let added = cpu.upload(&added)?;
            let epilogue = Epilogue::new().bias(added.slice(..n)?).residual(&added);
            let (a, b) = (cpu.upload(&a)?, cpu.upload(&b)?);
            gemm.run_with(cpu, &a, &b, epilogue.activation(activation), c)
        })?;
        let (a, b, added) = (stream.upload(&a)?, stream.upload(&b)?, stream.upload(&added)?);
        let (stream, a, b) = (&stream, a.view(), b.view());
        let (bias, residual) = (Some(added.slice(..n)?), Some(added.view()));
        let problem = gemm.problem([usize::MAX; 3], Some(activation))?;
        for &target in &targets {
            let resources = Resources::new(&problem, target);
            let is_forced = |plan: &Plan| target.forced() == Some(plan.unit().family);
            // Of the plans that differ only in how many splits they have, one is enough.
            let mut kinds = BTreeSet::new();
            let is_new = |plan: &Plan| {
                let name = plan.name();
                kinds.insert((variant(*plan), name.split("split-K").next().map(String::from)))
            };
            for plan in in_f32(&problem, true, resources).filter(is_forced).filter(is_new) {
                expected
                    .check(stream, |c| {
                        plan.run(call(stream, problem, [a, b], [bias, residual], c)?, resources)
                    })
                    .with_context(|| format!("{m} × {n} × {k}, {}", plan.name()))?;
                reached.insert(variant(plan));
            }
        }
    }
    // Hopper has two 3xF16 tiles and three 3xTF32 ones, which swap. Ampere has one and two.
    let variants = [2 + 3 * 4, 1 + 2 * 2, portable_variants()];
    let expected: usize = variants[variants.len() - targets.len()..].iter().sum();
    assert_eq!(reached.len(), expected, "{reached:#?}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_half_plan() -> Outcome {
    let mut reached = BTreeSet::new();
    // The last number is 0 for no epilogue, 1 for all of it, and 2 for that with a gate.
    for (sizes, flips, fusion) in [
        ([136, 264, 392], [false, true], 0),
        ([264, 136, 136], [true, false], 2),
        ([40, 72, 648], [false, false], 1),
        ([37, 21, 83], [true, true], 1),
        ([3, 9, 2100], [false, true], 1),
    ] {
        run_every_half_plan::<bf16>(sizes, flips, fusion, &mut reached)?;
    }
    run_every_half_plan::<f16>([40, 72, 72], [false, true], 1, &mut BTreeSet::new())?;
    let capability = Device::cuda(0)?.capability().unwrap_or_default();
    let tiles =
        half::units().filter(|unit| unit.id.contains("bf16") && unit.family.runs_on(capability));
    // Each has split-K through the workspace, and Hopper's have both kinds of cluster.
    for unit in tiles {
        let kinds =
            reached.iter().filter(|name| name.starts_with(&format!("{} ", unit.id))).count();
        assert_eq!(kinds, if unit.id.contains("hopper") { 4 } else { 2 }, "{reached:#?}");
    }
    Ok(())
}

fn run_every_half_plan<T: Float>(
    [m, n, k]: [usize; 3],
    [flip_a, flip_b]: [bool; 2],
    fusion: usize,
    reached: &mut BTreeSet<String>,
) -> Outcome {
    let ((stream, target), rng) = (gpu(4)?, &mut Rng::with_seed(2));
    let (stream, columns) = (&stream, n << (fusion / 2));
    let [a, b, added] = [m * k, k * columns, m * n]
        .map(|len| -> Vec<T> { gaussian(rng, len).into_iter().map(T::narrow).collect() });
    let gemm =
        Gemm::new(m, n, k).transpose_a(flip_a).transpose_b(flip_b).alpha(0.125).gated(fusion == 2);
    let activation = [None, Some(Activation::Gelu), Some(Activation::Silu)][fusion];
    let expected = Expected::<T>::new(m * n, |cpu, c| {
        let added = cpu.upload(&added)?;
        let all = Epilogue::new().bias(added.slice(..columns)?).residual(&added);
        let epilogue = activation.map_or(Epilogue::new(), |activation| all.activation(activation));
        gemm.run_with(cpu, &cpu.upload(&a)?, &cpu.upload(&b)?, epilogue, c)
    })?;
    let (a, b, added) = (stream.upload(&a)?, stream.upload(&b)?, stream.upload(&added)?);
    let addends = [added.slice(..columns)?, added.view()].map(|view| activation.and(Some(view)));
    let (problem, operands) = (gemm.problem([usize::MAX; 3], activation)?, [a.view(), b.view()]);
    for target in forced(Target { element: T::ELEMENT_TYPE, ..target }) {
        let (resources, mut c) = (Resources::new(&problem, target), stream.zeros(m * n)?);
        let (listed, mut kinds) =
            (call(stream, problem, operands, addends, c.view_mut())?, BTreeSet::new());
        let is_new = |plan: &Plan| {
            target.forced() == Some(plan.unit().family) && kinds.insert(variant(*plan))
        };
        for plan in candidates(&listed, resources).filter(is_new) {
            expected
                .check(stream, |c| {
                    plan.run(call(stream, problem, operands, addends, c)?, resources)
                })
                .with_context(|| format!("{m} × {n} × {k}, {}", plan.name()))?;
            reached.insert(variant(plan));
        }
        // With no kernel that fuses the gate, this takes two passes.
        if problem.is_gated() {
            expected
                .check(stream, |c| run(call(stream, problem, operands, addends, c)?, target))?;
        }
    }
    Ok(())
}
