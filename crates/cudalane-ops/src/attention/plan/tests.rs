use std::collections::{BTreeMap, BTreeSet};

use cudalane::{View, ViewMut};
use testkit::{Context, Outcome, Rng, gaussian};

use super::super::kernels::arrays;
use super::*;
use crate::jit::Family;
use crate::plan::check::{Expected, gpu};
use crate::{Attention, AttentionExtras};

fn problem([batch, heads, queries, keys, dimension]: [usize; 5]) -> Problem {
    let options = Attention::new(batch, heads, queries, keys, dimension);
    checked(&options).unwrap().unwrap()
}

fn checked(attention: &Attention) -> Result<Option<Problem>> {
    Problem::check(attention, ElementType::F32, [usize::MAX; 4], Default::default())
}

fn run_plan<'a>(
    plan: Plan,
    on: (&Stream, &Target, &Problem),
    inputs: [View<'a, f32>; 3],
    out: ViewMut<'a, f32>,
) -> Result<()> {
    let (inputs, out) = arrays(inputs, AttentionExtras::new(), out)?;
    plan.run(Call::new(on.0, on.1, on.2, inputs, &out), out)
}

fn splits(plan: Plan) -> usize {
    match plan {
        Plan::Direct(_) | Plan::Hopper(_) | Plan::Half(_) => 1,
        Plan::Tiled(_, split) | Plan::Ampere(_, split) => split.splits,
    }
}

/// A plan's unit, and whether it splits the keys.
fn variant(plan: Plan) -> (&'static str, bool) {
    (&plan.unit().id, splits(plan) > 1)
}

/// The variants that `target` allows, other than those `reached`.
fn missed(target: &Target, reached: &BTreeSet<(&str, bool)>) -> Vec<(&'static str, bool)> {
    let splitting = [SplitK::whole(2), SplitK::new(2, 2, 1)].into_iter().flat_map(|split| {
        let tiled = tiled::TILES.iter().filter(|tile| tile.element == target.element);
        let tiled = tiled.map(move |tile| Plan::Tiled(tile, split));
        tiled.chain(ampere::TILES.iter().map(move |tile| Plan::Ampere(tile, split)))
    });
    let all = splitting
        .chain(hopper::TILES.iter().map(Plan::Hopper))
        .chain([Plan::Direct(target.element)]);
    let allowed = all.filter(|plan| target.allows(plan.unit().family));
    allowed.map(variant).filter(|variant| !reached.contains(variant)).collect()
}

#[test]
fn the_conformance_shapes_reach_every_variant_on_an_h100() {
    let problems = include!("../../../tests/attention/shapes.rs").map(problem);
    let targets = [Kernels::Portable, Kernels::Ampere, Kernels::Hopper].map(Target::h100);
    let plans = targets.iter().flat_map(|on| problems.iter().map(|problem| choose(problem, on)));
    assert_eq!(missed(&Target::h100(Kernels::Auto), &plans.map(variant).collect()), []);
}

#[test]
fn one_query_spreads_a_long_kv_cache_over_the_device() {
    let target = Target::h100(Kernels::Auto);
    let plan = choose(&problem([1, 1, 1, 1 << 18, 128]), &target);
    assert!(splits(plan) >= target.multiprocessors, "{}", plan.name());
}

#[test]
fn every_family_fits_the_shared_memory_of_its_smallest_gpu() {
    assert!(tiled::TILES.iter().all(|tile| tile.shared_bytes <= 64 << 10));
    assert!(hopper::TILES.iter().all(|tile| tile.shared_bytes <= 227 << 10));
    let target =
        Target { capability: (8, 6), shared_bytes: 99 << 10, ..Target::h100(Kernels::Ampere) };
    for dimension in 1..=256 {
        let plan = choose(&problem([4, 16, 4096, 4096, dimension]), &target);
        assert_eq!(plan.unit().family, Family::Ampere, "{dimension}");
    }
}

/// Only a grid that fills the GPU is not split, which is too much for the conformance tests.
#[test]
#[ignore = "needs a GPU"]
fn mma_sync_sums_a_long_sequence_accurately() -> Outcome {
    const KEYS: usize = 1 << 20;
    let ((stream, target), rng) = (gpu(1)?, &mut Rng::with_seed(2));
    let (q, k) = (gaussian(rng, 3 * 256), gaussian(rng, 4 * KEYS + 256));
    let v: Vec<_> = k.iter().rev().map(|value| 1.0 + value.abs()).collect();
    let upload = |on: &Stream| Ok([on.upload(&q)?, on.upload(&k)?, on.upload(&v)?]);
    let inputs = upload(&stream)?;
    let inputs = inputs.each_ref().map(|input| input.view());
    for dimension in [8, 35, 68, 132, 196] {
        // The rows of K and V overlap, to save memory.
        let attention = Attention::new(1, 1, 3, KEYS, dimension).causal(true);
        let attention = attention.k_strides([0, 0, 4]).v_strides([0, 0, 4]);
        let expected = Expected::new(3 * dimension, |cpu, out| {
            upload(cpu).and_then(|[q, k, v]| attention.run(cpu, &q, &k, &v, out))
        })?;
        let problem = checked(&attention)?.context("it is empty")?;
        let plans = candidates(&problem, &target).filter(|plan| {
            matches!(plan, Plan::Ampere(..)) && Family::Ampere.runs_on(target.capability)
        });
        for plan in plans {
            let run = |out: ViewMut<f32>| run_plan(plan, (&stream, &target, &problem), inputs, out);
            expected.check(&stream, run).with_context(|| plan.name())?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan() -> Outcome {
    let ((stream, target), rng) = (gpu(2)?, &mut Rng::with_seed(1));
    let mut reached = BTreeSet::new();
    // The rows that meet a last key of 1e9 are left to f32 arithmetic.
    for (queries, keys, dimension, causal, last_key) in [
        (100, 330, 40, false, 1.0),
        (100, 330, 64, true, 1.0),
        (100, 200, 101, true, 1.0),
        (40, 140, 80, false, 1.0),
        (50, 140, 160, true, 1.0),
        (50, 100, 256, true, 1.0),
        (40, 50, 24, true, 1.0),
        (40, 130, 32, false, 1.0),
        (4, 4200, 196, true, 1.0),
        (70, 90, 64, false, 1e9),
        (70, 200, 20, true, 1e9),
        (40, 130, 72, false, 1e9),
        (20, 70, 136, false, 1e9),
    ] {
        let attention = Attention::new(1, 2, queries, keys, dimension);
        let attention = attention.key_heads(1).causal(causal);
        let [q, mut k, v] = [2 * queries, keys, keys].map(|n| gaussian(rng, n * dimension));
        k[(keys - 1) * dimension..].iter_mut().for_each(|channel| *channel *= last_key);
        let upload = |on: &Stream| Ok([on.upload(&q)?, on.upload(&k)?, on.upload(&v)?]);
        let expected = Expected::new(q.len(), |cpu, out| {
            upload(cpu).and_then(|[q, k, v]| attention.run(cpu, &q, &k, &v, out))
        })?;

        let problem = checked(&attention)?.context("it is empty")?;
        let inputs = upload(&stream)?;
        let inputs = inputs.each_ref().map(|input| input.view());
        // Of each unit's splits, the one with the most.
        let allowed = candidates(&problem, &target).filter(|one| target.allows(one.unit().family));
        for plan in
            allowed.map(|plan| (variant(plan), plan)).collect::<BTreeMap<_, _>>().into_values()
        {
            let run = |out: ViewMut<f32>| run_plan(plan, (&stream, &target, &problem), inputs, out);
            expected
                .check(&stream, run)
                .with_context(|| format!("{attention:?}, {}", plan.name()))?;
            reached.insert(variant(plan));
        }
    }
    assert_eq!(missed(&target, &reached), []);
    Ok(())
}
