//! `cudalane_ops::msm`, and this crate's functions over it.

use ark_ec::short_weierstrass::{Affine, Projective, SWCurveConfig};
use ark_ec::{AffineRepr, CurveGroup, VariableBaseMSM};
use ark_ff::{AdditiveGroup, BigInt, Field, PrimeField, UniformRand};
use ark_std::test_rng;
use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use cudalane::{Device, DeviceKind, ErrorKind::InvalidInput, PoolOptions, Profile};
use cudalane_arkworks::{Bases, Check};
use cudalane_ops::field::Form;
use cudalane_ops::msm::{Bls12_381G1, Bls12_381G2, Bn254G1, Bn254G2, Curve, Msm};
use testkit::{Context, Outcome, Suite, assert_error, ensure, sim};

use crate::raw;

type Bn254 = ark_bn254::g1::Config;

pub fn add(suite: &mut Suite) {
    macro_rules! on_curves {
        ($($name:literal: $config:ty, $curve:expr, $log_large:expr;)*) => {$(
            suite.on_devices(concat!("msm::", $name, "::sums_match"), |device| sums::<$config>(device, &[0, 1, 2, 3, 33, 130]));
            suite.on_gpu(concat!("msm::", $name, "::large_sums_match"), &[], |device| sums::<$config>(device, &[5000, (1 << $log_large) + 77]));
            suite.on_devices(concat!("msm::", $name, "::plain_points_match"), |device| plain::<$config, _>(device, $curve));
            suite.on_devices(concat!("msm::", $name, "::bad_points_are_named"), bad_points::<$config>);
        )*};
    }
    on_curves! {
        "bn254_g1": Bn254, Bn254G1, 20;
        "bn254_g2": ark_bn254::g2::Config, Bn254G2, 18;
        "bls12_381_g1": ark_bls12_381::g1::Config, Bls12_381G1, 19;
        "bls12_381_g2": ark_bls12_381::g2::Config, Bls12_381G2, 17;
    }
    suite.on_devices("msm::vectors_and_pieces_match", pieces);
    suite.on_devices("msm::a_capture_replays_with_new_scalars", capture);
    suite.on_gpu("msm::a_full_pool_gives_smaller_pieces", &[], full_pool);
    suite.on_devices("msm::misuse_is_named", misuse);
    suite.on_sim("msm::a_call_never_waits", &[], &[], never_waits);
    suite.test("msm::a_dry_run_keeps_to_its_limits", &[], dry_run);
}

/// Distinct points.
fn points<P: SWCurveConfig>(len: usize) -> Vec<Affine<P>> {
    let step = (P::GENERATOR * P::ScalarField::rand(&mut test_rng())).into_affine();
    let points =
        std::iter::successors(Some(P::GENERATOR.into_group()), |point| Some(*point + step));
    Projective::normalize_batch(&Vec::from_iter(points.take(len)))
}

fn uniform<F: Field>(len: usize) -> Vec<F> {
    let rng = &mut test_rng();
    (0..len).map(|_| F::rand(rng)).collect()
}

fn reference<P: SWCurveConfig>(bases: &[Affine<P>], scalars: &[P::ScalarField]) -> Projective<P> {
    Projective::msm_unchecked(bases, scalars)
}

fn sums<P: SWCurveConfig>(device: &Device, lengths: &[usize]) -> Outcome
where
    Affine<P>: cudalane_arkworks::Curve<ScalarField = P::ScalarField, Group = Projective<P>>,
    P::ScalarField: PrimeField<BigInt = BigInt<4>>,
{
    let (stream, zero, one) = (device.stream()?, P::ScalarField::ZERO, P::ScalarField::ONE);
    for &len in lengths {
        let (distinct, random) = (points::<P>(len), uniform::<P::ScalarField>(len));
        let awkward =
            |i: usize| [distinct[0], -distinct[0], Affine::zero(), distinct[0], distinct[i]][i % 5];
        let witness = |i: usize| [zero, one, one, -one, (i as u64).into(), one, random[i]][i % 7];
        let awkward = Vec::from_iter((0..len).map(awkward));
        let equal = Vec::from_iter((0..len).map(|_| random[0]));
        let opposite = Vec::from_iter(
            (0..len).map(|i| if i % 2 == 0 { distinct[i] } else { -distinct[i - 1] }),
        );
        for (name, bases, scalars) in [
            ("uniform", &distinct, &random),
            ("a witness", &awkward, &Vec::from_iter((0..len).map(witness))),
            ("equal scalars", &awkward, &equal),
            ("opposite points", &opposite, &equal),
            ("zeros", &distinct, &vec![zero; len]),
        ] {
            let (expected, case) = (reference(bases, scalars), format!("{len}, {name}"));
            ensure!(cudalane_arkworks::msm(&stream, bases, scalars)? == expected, "{case}");
            // The CPU keeps no multiples.
            let budgets = [usize::MAX, 2 * size_of_val(&bases[..]), 0];
            for budget in
                budgets.into_iter().take(if device.kind() == DeviceKind::Cpu { 1 } else { 3 })
            {
                ensure!(
                    Bases::with_budget(&stream, bases, budget)?.msm(scalars)? == expected,
                    "{case}, {budget}"
                );
            }
        }
        // Integers count modulo r.
        let mut integers = Vec::from_iter(random.iter().map(|x| x.into_bigint()));
        let mut scalars = random;
        if let Some(last) = len.checked_sub(1) {
            (integers[last], scalars[last]) = (P::ScalarField::MODULUS, zero);
            (integers[0], scalars[0]) = (BigInt([u64::MAX; 4]), (one + one).pow([256]) - one);
        }
        ensure!(
            cudalane_arkworks::msm_bigint(&stream, &distinct, &integers)?
                == reference(&distinct, &scalars)
        );
    }
    Ok(())
}

fn to_plain<P: SWCurveConfig, C: Curve>(points: &[Affine<P>]) -> Vec<C::Point> {
    let coordinates = points.iter().flat_map(|point| [&point.x, &point.y]);
    let integers =
        coordinates.flat_map(Field::to_base_prime_field_elements).map(PrimeField::into_bigint);
    cast_slice(&Vec::from_iter(integers.flat_map(|x| x.as_ref().to_vec()))).to_vec()
}

fn plain<P: SWCurveConfig, C: Curve>(device: &Device, curve: C) -> Outcome {
    let (stream, msm) = (device.stream()?, Msm::new(curve).with_scalar_form(Form::Montgomery));
    let mut scalars = uniform::<P::ScalarField>(9);
    scalars[..3].copy_from_slice(&[0i64, 1, -1].map(Into::into));
    let expected =
        Vec::from_iter(scalars.iter().map(|scalar| (P::GENERATOR * scalar).into_affine()));
    let (factors, mut bases) = (stream.upload(raw(&scalars))?, stream.zeros(9)?);
    msm.multiples(&stream, C::GENERATOR, &factors, &mut bases)?;
    ensure!(stream.download(&bases)? == to_plain::<P, C>(&expected));
    msm.check(&stream, &bases, Check::InSubgroup)?;

    let mut sums = stream.zeros(2)?;
    msm.run(&stream, &bases, &factors, sums.slice_mut(..1)?)?;
    msm.run_prepared(
        &stream,
        &msm.prepare(&stream, &bases, usize::MAX)?,
        factors.slice(..7)?,
        sums.slice_mut(1..)?,
    )?;
    let expected = [9, 7].map(|len| reference(&expected[..len], &scalars[..len]).into_affine());
    ensure!(stream.download(&sums)? == to_plain::<P, C>(&expected));
    Ok(())
}

fn bad_points<P: SWCurveConfig>(device: &Device) -> Outcome
where
    Affine<P>: cudalane_arkworks::Curve<ScalarField = P::ScalarField, Group = Projective<P>>,
    P::ScalarField: PrimeField<BigInt = BigInt<4>>,
{
    let (stream, mut bases) = (device.stream()?, points::<P>(8));
    let check = |bases: &[_], check| cudalane_arkworks::check(&stream, bases, check);
    bases[1] = Affine::zero();
    check(&bases, Check::InSubgroup)?;
    let anywhere = (1..99u64).find_map(|x| Affine::get_point_from_x_unchecked(x.into(), true));
    bases[5] = anywhere.context("no point")?;
    check(&bases, Check::OnCurve)?;
    if P::cofactor_is_one() {
        check(&bases, Check::InSubgroup)?;
    } else {
        assert_error(
            check(&bases, Check::InSubgroup),
            InvalidInput,
            &["index 5", "not in the subgroup"],
        );
    }
    // The sum is exact all over the curve.
    let scalars = uniform::<P::ScalarField>(8);
    let expected: Projective<P> = bases
        .iter()
        .zip(&scalars)
        .map(|(base, x)| ark_ec::scalar_mul::double_and_add_affine(base, x.into_bigint()))
        .sum();
    ensure!(Bases::new(&stream, &bases)?.msm(&scalars)? == expected);
    ensure!(Bases::with_budget(&stream, &bases, usize::MAX)?.msm(&scalars)? == expected);

    (bases[3].y, bases[7].y) = (P::BaseField::ZERO, P::BaseField::ONE);
    assert_error(check(&bases, Check::OnCurve), InvalidInput, &["index 3", "not on the curve"]);
    Bases::with_budget(&stream, &bases, usize::MAX)?.msm(&scalars).map(drop)?;
    Ok(())
}

fn in_montgomery_form() -> Msm<Bn254G1> {
    Msm::new(Bn254G1).with_point_form(Form::Montgomery).with_scalar_form(Form::Montgomery)
}

type Point = <Bn254G1 as Curve>::Point;

/// Bases, vectors of scalars, and their sums.
fn batch(len: usize, vectors: usize) -> (Vec<Point>, Vec<[u64; 4]>, Vec<Point>) {
    let (bases, scalars) = (points::<Bn254>(len), uniform(len * vectors));
    let sums = Vec::from_iter(scalars.chunks(len).map(|vector| reference(&bases, vector)));
    (
        raw(&bases).to_vec(),
        raw(&scalars).to_vec(),
        raw(&Projective::normalize_batch(&sums)).to_vec(),
    )
}

fn pieces(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let shapes: &[_] = match device.kind() {
        DeviceKind::Cpu => &[(2051, 2, 0), (3, 5, 0)],
        _ => &[(2051, 2, 0), (3, 1500, usize::MAX), (4099, 7, 20 << 20), (70_001, 3, 16 << 20)],
    };
    for &(len, vectors, limit) in shapes {
        let (msm, (bases, scalars, expected)) =
            (in_montgomery_form().with_scratch_limit(limit), batch(len, vectors));
        // These bases are aligned only as their limbs are.
        let shifted = stream.upload(&[&[0u64], cast_slice(&bases)].concat())?;
        let (on_device, factors) = (shifted.slice(1..)?.cast()?, stream.upload(&scalars)?);
        let prepared = msm.prepare(&stream, on_device, 3 * size_of_val(&bases[..]))?;
        for way in 0..3 {
            let mut sums = stream.upload(&vec![bases[0]; vectors])?;
            match way {
                0 => msm.run(&stream, on_device, &factors, &mut sums)?,
                1 => msm.run_prepared(&stream, &prepared, &factors, &mut sums)?,
                _ => msm.run_from_host(&stream, &bases, &scalars, &mut sums)?,
            }
            ensure!(stream.download(&sums)? == expected, "{vectors} vectors of {len}, way {way}");
        }
    }
    Ok(())
}

fn capture(device: &Device) -> Outcome {
    let (stream, (bases, scalars, expected)) = (device.stream()?, batch(200, 2));
    let (bases, mut factors, mut sum) =
        (stream.upload(&bases)?, stream.zeros(200)?, stream.zeros(1)?);
    let graph =
        device.capture(|stream| in_montgomery_form().run(stream, &bases, &factors, &mut sum))?;
    for (vector, expected) in scalars.chunks(200).zip(expected) {
        stream.upload_into(vector, &mut factors)?;
        stream.replay(&graph)?;
        ensure!(stream.download(&sum)? == [expected]);
    }
    Ok(())
}

fn full_pool(device: &Device) -> Outcome {
    let (bases, scalars, expected) = batch(1 << 17, 1);
    // The input alone is larger.
    let stream =
        device.stream()?.with_pool(&device.create_pool(PoolOptions::new().limit(10 << 20))?)?;
    let mut sum = stream.zeros(1)?;
    in_montgomery_form().run_from_host(&stream, &bases, &scalars, &mut sum)?;
    ensure!(stream.download(&sum)? == expected);
    Ok(())
}

fn misuse(device: &Device) -> Outcome {
    let (stream, msm, g) = (device.stream()?, Msm::new(Bn254G1), Bn254G1::GENERATOR);
    let (bases, scalars, mut sums) =
        (stream.upload(&[g; 3])?, stream.zeros(8)?, stream.upload(&[g; 2])?);
    let words = ["8 scalars", "3 bases", "2 outputs"];
    assert_error(msm.run(&stream, &bases, &scalars, &mut sums), InvalidInput, &words);
    assert_error(
        msm.run_from_host(&stream, &[g; 3], &[[0; 4]; 8], &mut sums),
        InvalidInput,
        &words,
    );
    let prepared = msm.prepare(&stream, &bases, usize::MAX)?;
    assert_error(msm.run_prepared(&stream, &prepared, &scalars, &mut sums), InvalidInput, &words);
    assert_error(
        msm.multiples(&stream, g, &scalars, &mut sums),
        InvalidInput,
        &["8 scalars for 2"],
    );
    let off_curve = msm.multiples(&stream, [g[1], g[0]], scalars.slice(..2)?, &mut sums);
    assert_error(off_curve, InvalidInput, &["not on the curve"]);
    ensure!(stream.download(&sums)? == [g; 2]);
    msm.run(&stream, bases.slice(..0)?, scalars.slice(..0)?, &mut sums)?;
    ensure!(stream.download(&sums)? == [Point::zeroed(); 2]);
    msm.run(&stream, &bases, scalars.slice(..0)?, sums.slice_mut(..0)?)?;

    // x + p is x, but is not reduced. It lies in the third piece.
    let mut many = vec![g; 3000];
    many[2500][0] = ark_bn254::Fq::MODULUS.0;
    cast_slice_mut::<_, u64>(&mut many[2500])[0] += 1;
    let result = msm.with_scratch_limit(0).check_from_host(&stream, &many, Check::OnCurve);
    assert_error(result, InvalidInput, &["index 2500", "not below the prime"]);
    Ok(())
}

/// The simulated driver also finds any race between the two streams.
fn never_waits() -> Outcome {
    let (device, msm) = (Device::cuda(0)?, Msm::new(Bn254G1));
    let (first, second) = (device.stream()?, device.stream()?);
    let (mut bases, scalars, mut sums) =
        (first.zeros(1 << 15)?, first.zeros(2 << 15)?, first.zeros(2)?);
    let waits =
        || ["cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize"].map(sim::calls);
    let before = waits();
    msm.multiples(&second, Bn254G1::GENERATOR, scalars.slice(..1 << 15)?, &mut bases)?;
    msm.run(&first, &bases, &scalars, &mut sums)?;
    let prepared = msm.prepare(&first, &bases, usize::MAX)?;
    msm.with_scratch_limit(4 << 20).run_prepared(&second, &prepared, &scalars, &mut sums)?;
    ensure!(waits() == before);
    // The built-in kernels stay loaded.
    sim::expect_leaks();
    Ok(device.synchronize()?)
}

fn dry_run() -> Outcome {
    const LEN: usize = 1 << 24;
    let device = Device::dry_run(Profile::h100());
    let (stream, msm) = (device.stream()?, Msm::new(Bn254G1));
    let (bases, scalars, mut sum) = (stream.zeros(LEN)?, stream.zeros(LEN)?, stream.zeros(1)?);
    let scratch = || device.usage().map_or(0, |usage| usage.peak_bytes - 96 * LEN - 64);
    msm.with_scratch_limit(1 << 30).run(&stream, &bases, &scalars, &mut sum)?;
    ensure!((1 << 28..=1 << 30).contains(&scratch()), "{}", scratch());
    msm.run(&stream, &bases, &scalars, &mut sum)?;
    ensure!(scratch() > 3 << 30, "{}", scratch());
    for (budget, most) in [(0, 1), (64 * LEN - 1, 1), (3 * 64 * LEN, 4), (usize::MAX, 16)] {
        let bytes = msm.prepare(&stream, &bases, budget)?.bytes();
        ensure!((most / 2 + 1..=most).contains(&(bytes / (64 * LEN))), "{bytes} for {budget}");
    }
    msm.check(&stream, &bases, Check::InSubgroup)?;
    Ok(msm.run(&stream, &stream.zeros(1 << 50)?, &stream.zeros(1 << 50)?, &mut sum)?)
}
