use bytemuck::{Zeroable, cast_slice_mut};
use cudalane::{Device, Profile};
use testkit::{Outcome, Rng, ensure};

use super::*;
use crate::msm::windows::{MOST_COPIES, Windows};
use crate::msm::{Bls12_381G1, Bls12_381G2, Bn254G1, Bn254G2, Check, Curve, Msm};

#[test]
fn windows_cover_every_bit_once() {
    for (bits, copies) in
        [255, 256].into_iter().flat_map(|b| (1..=MOST_COPIES).map(move |c| (b, c)))
    {
        for windows in Windows::all(bits, copies, 22) {
            let end = (0..windows.sets).fold(0, |end, set| {
                let (start, width) = windows.window(set);
                assert!(start == end && (2..=windows.bucket_bits + 1).contains(&width));
                start + width
            });
            // The kernel keeps 320 bits of each scalar.
            assert!(end == windows.span && (bits..288).contains(&(end * windows.copies)));
        }
    }
}

#[test]
fn no_piece_outgrows_its_indices() -> Outcome {
    let stream = Device::dry_run(Profile::h100()).stream()?;
    let (nothing, problem) = (stream.zeros(0)?, Msm::new(Bn254G1).with_scratch_limit(usize::MAX).0);
    for (len, vectors, copies) in
        [(1 << 34, 1, 1), (1 << 30, 3, 16), (1, 1 << 30, 1), (2047, 1 << 20, 12)]
    {
        let bases = Bases { points: nothing.view(), len, copies, form: Form::Montgomery };
        let plan = Plan::largest(&problem, &stream, bases, vectors, false)?;
        ensure!(plan.entries().max(plan.buckets()) <= 1 << 30 && plan.rows() < 1 << 16, "{plan:?}");
    }
    Ok(())
}

/// Runs each kernel beside the CPU, with windows and grids that the planner gives only to long sums.
fn matches_the_cpu<C: Curve>(curve: C) -> Outcome {
    const LEN: usize = 300;
    let (gpu, cpu) = (Device::cuda(0)?.stream()?, Device::cpu().stream()?);
    let (msm, mut rng) = (Msm::new(curve), Rng::with_seed(1));
    // Few bases are distinct, and half of the scalars are equal, so buckets double and cancel.
    let logs = Vec::from_iter((0..LEN).map(|_| [rng.u64(..9), 0, 0, 0]));
    let mut draw = |i| if i % 2 == 0 { [!0 << 7; 4] } else { [(); 4].map(|()| rng.u64(..)) };
    let scalars = Vec::from_iter((0..2 * LEN).map(&mut draw));
    let inputs = |stream: &Stream| -> Result<_> {
        let mut bases = stream.zeros(LEN)?;
        msm.multiples(stream, C::GENERATOR, &stream.upload(&logs)?, &mut bases)?;
        Ok((bases, stream.upload(&scalars)?, stream.zeros::<C::Point>(2)?))
    };
    let (bases, scalars, mut sums) = inputs(&cpu)?;
    msm.run(&cpu, &bases, &scalars, &mut sums)?;
    let expected = cpu.download(&sums)?;

    let (bases, scalars, mut sums) = inputs(&gpu)?;
    msm.check(&gpu, bases.slice(..3)?, Check::InSubgroup)?;
    // The last two sort in two passes, and the last has more bins in a tile than a block counts.
    for (copies, widest, resident) in [(1, 8, 1 << 16), (16, 4, 128), (5, 11, 1024), (16, 16, 128)]
    {
        let (problem, given) = (msm.0, msm.0.bases(bases.view().cast()?));
        let mut table = gpu.zeros(given.points.len() * copies)?;
        prepare(&problem, &gpu, given, copies, table.view_mut())?;
        let windows = Windows::all(problem.bits(), copies, widest).last().unwrap();
        let plan = Plan { problem, windows, len: 170, vectors: 2, converts: false, resident };
        let prepared = Bases { points: table.view(), copies, form: Form::Montgomery, ..given };
        let output = sums.view_mut().cast()?;
        Scratch::new(&gpu, plan)?.sum(&gpu, prepared, scalars.view(), output, false)?;
        ensure!(gpu.download(&sums)? == expected, "{curve:?}, {windows:?}");
        gpu.fill(&mut sums, C::GENERATOR)?;
    }

    // Any bits may be given as points.
    let mut noise = vec![C::Point::zeroed(); LEN];
    rng.fill(cast_slice_mut(&mut noise));
    let noise = gpu.upload(&noise)?;
    msm.with_point_form(Form::Montgomery).run(&gpu, &noise, &scalars, &mut sums)?;
    ensure!(msm.check(&gpu, &noise, Check::OnCurve).is_err_and(|error| !error.is_fatal()));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan_on_bn254() -> Outcome {
    matches_the_cpu(Bn254G1).and_then(|()| matches_the_cpu(Bn254G2))
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan_on_bls12_381() -> Outcome {
    matches_the_cpu(Bls12_381G1).and_then(|()| matches_the_cpu(Bls12_381G2))
}
