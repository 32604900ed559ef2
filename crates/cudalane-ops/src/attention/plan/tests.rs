use std::collections::{BTreeMap, BTreeSet};

use cudalane::{Buffer, View, ViewMut};
use testkit::{Context, Outcome, Rng, gaussian};

use super::super::kernels::arrays;
use super::*;
use crate::float::{ElementType, ViaF32};
use crate::jit::Family;
use crate::plan::check::{Expected, gpu};
use crate::{Attention, AttentionExtras, Float, bf16, f16};

fn problem([batch, heads, queries, keys, dimension]: [usize; 5]) -> Problem {
    let options = Attention::new(batch, heads, queries, keys, dimension);
    checked(&options).unwrap().unwrap()
}

fn checked(attention: &Attention) -> Result<Option<Problem>> {
    Problem::check(attention, ElementType::F32, [usize::MAX; 4], Default::default())
}

fn run_plan<'a, T: Float>(
    plan: Plan,
    (stream, target, problem): (&Stream, &Target, &Problem),
    inputs: [View<'a, T>; 3],
    extras: AttentionExtras<'a, T>,
    out: ViewMut<'a, T>,
) -> Result<()> {
    let (inputs, out) = arrays(inputs, extras, out)?;
    plan.run(Call::new(stream, target, problem, inputs, &out), out)
}

/// Of each allowed variant's splits, the one with the most. The 16-bit tensor-core kernels have
/// their own test.
fn variants(problem: &Problem, target: &Target) -> impl Iterator<Item = Plan> + use<> {
    let allowed = candidates(problem, target).filter(|one| target.allows(one.unit().family));
    let allowed = allowed.filter(|plan| !matches!(plan, Plan::Half(_)));
    allowed.map(|plan| (variant(plan), plan)).collect::<BTreeMap<_, _>>().into_values()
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

/// The variants of `scope` that `target` allows, other than those `reached`.
fn missed(
    scope: Scope,
    target: &Target,
    reached: &BTreeSet<(&str, bool)>,
) -> Vec<(&'static str, bool)> {
    let splitting = [SplitK::whole(2), SplitK::new(2, 2, 1)].into_iter().flat_map(|split| {
        let tiled = tiled::TILES.iter().filter(|tile| tile.scope == scope);
        let ampere = ampere::TILES.iter().filter(|tile| tile.scope == scope);
        let tiled = tiled.map(move |tile| Plan::Tiled(tile, split));
        tiled.chain(ampere.map(move |tile| Plan::Ampere(tile, split)))
    });
    let hopper = hopper::TILES.iter().filter(|tile| tile.scope == scope).map(Plan::Hopper);
    let all = splitting.chain(hopper).chain([Plan::Direct(scope)]);
    let allowed = all.filter(|plan| target.allows(plan.unit().family));
    allowed.map(variant).filter(|variant| !reached.contains(variant)).collect()
}

#[test]
fn the_conformance_shapes_reach_every_variant_on_an_h100() {
    let problems = include!("../../../tests/attention/shapes.rs").map(problem);
    let targets = [Kernels::Portable, Kernels::Ampere, Kernels::Hopper].map(Target::h100);
    let plans = targets.iter().flat_map(|on| problems.iter().map(|problem| choose(problem, on)));
    assert_eq!(
        missed(Scope::Plain, &Target::h100(Kernels::Auto), &plans.map(variant).collect()),
        []
    );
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
            let run = |out: ViewMut<f32>| {
                run_plan(plan, (&stream, &target, &problem), inputs, AttentionExtras::new(), out)
            };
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
        for plan in variants(&problem, &target) {
            let run = |out: ViewMut<f32>| {
                run_plan(plan, (&stream, &target, &problem), inputs, AttentionExtras::new(), out)
            };
            expected
                .check(&stream, run)
                .with_context(|| format!("{attention:?}, {}", plan.name()))?;
            reached.insert(variant(plan));
        }
    }
    assert_eq!(missed(Scope::Plain, &target, &reached), []);
    Ok(())
}

/// A call with every option, for three batch entries. One array holds Q and each page of K and V.
struct Serving<T: Float> {
    input: Buffer<T>,
    tables: [Buffer<u32>; 3],
    mask: Buffer<T>,
}

impl<T: Float> Serving<T> {
    const PAGES: usize = 20;
    const PAGE_SIZE: usize = 7;

    /// A length and some pages are out of range. The mask hides a value that is NaN.
    fn new(stream: &Stream, [queries, keys, channels]: [usize; 3]) -> Result<Self> {
        let rng = &mut Rng::with_seed(3);
        let mut values = gaussian(rng, 2 * Self::PAGES * Self::PAGE_SIZE * channels);
        values[(2 * Self::PAGES - 1) * Self::PAGE_SIZE * channels] = f32::NAN;
        let mut terms = gaussian(rng, keys);
        terms.iter_mut().step_by(Self::PAGE_SIZE).for_each(|term| *term = f32::NEG_INFINITY);
        let upload =
            |all: Vec<f32>| stream.upload(&all.into_iter().map(T::narrow).collect::<Vec<_>>());
        let width = keys.div_ceil(Self::PAGE_SIZE);
        let page = |at| rng.u32(..if at < width { Self::PAGES as u32 + 2 } else { 9 });
        let table: Vec<_> = (0..3 * width).map(page).collect();
        let (lengths, offsets) =
            ([u32::MAX, 9, keys as u32 / 2], [0, queries, queries, queries + 2]);
        let offsets = offsets.map(|offset| offset as u32);
        let tables = [stream.upload(&lengths)?, stream.upload(&offsets)?, stream.upload(&table)?];
        Ok(Self { input: upload(values)?, tables, mask: upload(terms)? })
    }

    fn attention([queries, keys, channels]: [usize; 3]) -> Attention {
        let strides = [2 * Self::PAGE_SIZE * channels, 0, channels];
        let attention = Attention::new(3, 2, queries, keys, channels).key_heads(1).scale(0.02);
        let attention = attention.value_dimension(channels - 8).window(keys - 11).softcap(1.5);
        let attention = attention.packed_queries(queries + 2).mask_strides([0, 0, 0, 1]);
        attention.pages(Self::PAGES, Self::PAGE_SIZE).k_strides(strides).v_strides(strides)
    }

    fn inputs(&self, channels: usize) -> Result<[View<'_, T>; 3]> {
        let values = self.input.slice(Self::PAGE_SIZE * channels..)?;
        Ok([self.input.view(), self.input.view(), values])
    }

    fn extras(&self) -> AttentionExtras<'_, T> {
        let [lengths, offsets, table] = &self.tables;
        let extras = AttentionExtras::new().key_lengths(lengths).query_offsets(offsets);
        extras.block_table(table).additive_mask(&self.mask)
    }
}

fn every_plan_with_options_in<T: Float>(widths: &[usize]) -> Outcome {
    let ((stream, target), mut reached) = (gpu(8)?, BTreeSet::new());
    let target = Target { element: T::ELEMENT_TYPE, ..target };
    let shapes = widths.iter().map(|&channels| [9, 150, channels]);
    for shape @ [queries, _, channels] in shapes.chain([[3, 30, 21]]) {
        let (attention, data) =
            (Serving::<T>::attention(shape), Serving::<T>::new(&stream, shape)?);
        let expected = Expected::new(2 * (queries + 2) * (channels - 8), |cpu, out| {
            let data = Serving::new(cpu, shape)?;
            let [q, k, v] = data.inputs(channels)?;
            attention.run_with(cpu, q, k, v, data.extras(), out)
        })?;
        let mut totals = stream.zeros(2 * (queries + 2))?;
        let lengths = data.extras().log_sum_exp(&mut totals).lengths();
        let problem = Problem::check(&attention, target.element, [usize::MAX; 4], lengths)?;
        let problem = problem.context("it is empty")?;
        for plan in variants(&problem, &target) {
            let run = |out: ViewMut<T>| {
                let (on, extras) =
                    ((&stream, &target, &problem), data.extras().log_sum_exp(&mut totals));
                run_plan(plan, on, data.inputs(channels)?, extras, out)
            };
            expected.check(&stream, run).with_context(|| format!("{shape:?}, {}", plan.name()))?;
            reached.insert(variant(plan));
        }
    }
    assert_eq!(missed(Scope::Full(target.element), &target, &reached), []);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan_with_options() -> Outcome {
    every_plan_with_options_in::<f32>(&[64, 128, 200])?;
    every_plan_with_options_in::<bf16>(&[80])?;
    every_plan_with_options_in::<f16>(&[80])
}
