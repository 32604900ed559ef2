//! The planner's choices, and every plan that it weighs.

use std::collections::BTreeSet;

use cudalane::Stream;
use testkit::{Context, Outcome, Rng, gaussian};

use super::*;
use crate::conv::kernels::units;
use crate::float::ViaF32;
use crate::plan::check::{Expected, gpu};
use crate::{Conv, ConvWeights, Float, Kernels, bf16, f16};

/// Each kernel of this type that takes a plan, as against those that prepare and reduce.
fn planned_units(element: ElementType) -> impl Iterator<Item = &'static Unit> {
    let serves = move |unit: &Unit| {
        let is_named = |half: &ElementType| unit.id.rsplit('-').next() == Some(half.name());
        match unit.id.starts_with("conv-half") {
            true => element != ElementType::F32,
            false => {
                element
                    == ElementType::HALVES.into_iter().find(is_named).unwrap_or(ElementType::F32)
            }
        }
    };
    let is_planned = |unit: &Unit| !(unit.id.contains("prepare") || unit.id.contains("reduce"));
    units().filter(move |unit| is_planned(unit) && serves(unit))
}

#[test]
fn the_mma_sync_family_fits_a_card_with_99_kib() -> Outcome {
    for element in ElementType::ALL {
        let small = Target { shared_bytes: 99 << 10, element, ..Target::h100(Kernels::Ampere) };
        let mut reached = BTreeSet::new();
        for last in [false, true] {
            let problem = Conv::new([64, 64, 3, 3]).channels_last(last).problem([8, 64, 30, 30])?;
            let all = candidates(&problem, &small, true).map(|plan| plan.unit());
            reached.extend(all.filter(|unit| unit.family == Family::Ampere).map(|unit| &unit.id));
        }
        let family = planned_units(element).filter(|unit| unit.family == Family::Ampere);
        assert_eq!(reached, family.map(|unit| &unit.id).collect());
    }
    Ok(())
}

#[test]
fn a_kept_choice_serves_only_its_own_shape_and_gpu() -> Outcome {
    let (h100, kept) = (Target::h100(Kernels::Auto), Planner::default());
    let first = ([1, 64, 9, 9], h100);
    let others = [
        ([300, 64, 9, 9], h100),
        ([1, 64, 3000, 9], h100),
        ([1, 64, 9, 3000], h100),
        (first.0, Target { capability: (7, 5), ..h100 }),
        (first.0, Target { multiprocessors: 1, ..h100 }),
    ];
    let choice = |planner: &Planner, (images, target): ([usize; 4], Target)| -> Result<_> {
        let problem = Conv::new([64, 64, 3, 3]).problem(images)?;
        Ok(planner.choose(&problem, &target, true).map(|plan| plan.name()))
    };
    for other in others {
        assert_ne!(choice(&kept, first)?, choice(&Planner::default(), other)?);
        for call in [other, other, first] {
            assert_eq!(choice(&kept, call)?, choice(&Planner::default(), call)?);
        }
    }
    Ok(())
}

/// The images, the filters, the groups, and the step of both the stride and the dilation.
type Layer = ([usize; 4], [usize; 4], usize, usize);

/// Runs each candidate for the `layers`, which between them have to reach every kernel of `T`.
fn check_plans<T: Float>(layers: &[Layer]) -> Outcome {
    let ((stream, target), rng) = (gpu(2)?, &mut Rng::with_seed(1));
    let target = Target { element: T::ELEMENT_TYPE, ..target };
    let mut reached = BTreeSet::new();
    for (&(images, filters, groups, step), channels_last) in
        layers.iter().flat_map(|layer| [(layer, false), (layer, true)])
    {
        let [rows, columns] = [filters[2] > 1, filters[3] > 1].map(usize::from);
        let conv = Conv::new(filters).groups(groups).uneven_padding([rows, rows, 2 * columns, 0]);
        let conv = conv.stride([step, 1]).dilation([1, step]).relu(true);
        let conv = conv.channels_last(channels_last);
        let problem = conv.problem(images)?;
        let [x, w, added, bias] = [images, filters, problem.output(), [filters[0], 1, 1, 1]]
            .map(|sizes| gaussian(rng, sizes.iter().product()))
            .map(|values| values.into_iter().map(T::narrow).collect::<Vec<_>>());
        let prepare = |on: &Stream| -> Result<_> {
            let layer =
                conv.prepare(on, ConvWeights::new(&on.upload(&w)?).bias(&on.upload(&bias)?))?;
            Ok((layer, on.upload(&x)?, on.upload(&added)?))
        };
        let expected = Expected::new(added.len(), |cpu, y| {
            let (layer, x, added) = prepare(cpu)?;
            layer.run_with_residual(cpu, images, &x, &added, y)
        })?;

        let (layer, x, added) = prepare(&stream)?;
        for candidate in candidates(&problem, &target, layer.packed.is_some()) {
            let checked = expected.check(&stream, |y| {
                let call = layer.call(&stream, problem, x.view(), Some(added.view()), y)?;
                of_kernel!(candidate, plan => plan.run(call))
            });
            checked.with_context(|| format!("{conv:?}, {}", candidate.name()))?;
            reached.insert(&candidate.unit().id);
        }
    }
    let allowed = planned_units(target.element).filter(|unit| target.allows(unit.family));
    assert_eq!(reached, allowed.map(|unit| &unit.id).collect());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan() -> Outcome {
    // The second has more taps than the tensor-core kernels' tables, and the last is one row.
    let layers = [
        ([2, 32, 13, 12], [20, 32, 3, 3], 1, 1),
        ([1, 260, 3, 3], [3, 260, 3, 3], 1, 1),
        ([1, 10, 21, 9], [6, 5, 4, 3], 2, 2),
        ([1, 32, 1, 37], [32, 1, 1, 5], 32, 1),
    ];
    check_plans::<f32>(&layers)
}

#[test]
#[ignore = "needs a GPU"]
fn every_half_plan() -> Outcome {
    // A whole chunk and part of one, with several tiles for a block; quads; and less than a piece.
    let layers = [
        ([3, 72, 11, 12], [40, 72, 2, 2], 1, 1),
        ([1, 192, 6, 6], [32, 192, 1, 1], 1, 1),
        ([1, 10, 21, 9], [6, 5, 4, 3], 2, 2),
    ];
    check_plans::<bf16>(&layers)?;
    check_plans::<f16>(&layers[2..])
}
