//! Particular fields and configurations, bad input, graphs and the dry run.

use cudalane::{Device, ErrorKind, Profile};
use cudalane_ops::ntt::{Basis, Batch, Field, Lde, Ntt, Order};
use num_bigint::BigUint;
use testkit::{Context, Outcome, Rng, Suite, assert_error};

use crate::exact::{big, draw, element, in_place, out_of_place, same};
use crate::reference::{Reference, place};

pub fn add(suite: &mut Suite) {
    suite.test("the_reference_is_the_definition", &[], reference_is_the_definition);
    suite.test("field_arithmetic", &[], field_arithmetic);
    suite.test("bad_fields_are_refused", &[], bad_fields);
    suite.test("a_dry_run_counts_tables_and_scratch", &[], dry_run);
    suite.on_devices("bad_calls_are_refused", bad_calls);
    suite.on_devices("zksync_matches_bellman_cuda", zksync);
    suite.on_devices("goldilocks_inputs_may_pass_p", unreduced_goldilocks);
    suite.on_devices("limbs_need_only_their_own_alignment", limb_alignment);
    suite.on_devices("graphs_replay_and_outlive_the_plan", graphs);
}

fn reference_is_the_definition() -> Outcome {
    let (reference, rng) = (Reference::new(Field::bn254()), &mut Rng::with_seed(4));
    let (x, shift) = (reference.draws(rng, 64), reference.draw_shift(rng));
    let terms: Vec<_> = x.iter().copied().map(big).collect();
    let sum = |k| element(&reference.evaluate(&terms, &reference.point(shift, 256, k)));
    same(&reference.transform(&x, shift, 256), &(0..256).map(sum).collect::<Vec<_>>())
}

fn field_arithmetic() -> Outcome {
    let (reference, rng) = (Reference::new(Field::bls12_381()), &mut Rng::with_seed(5));
    let (field, p) = (&reference.field, &reference.p);
    for _ in 0..100 {
        let (a, b, exponent) = (draw(rng, &reference.p), [u64::MAX - rng.u64(..2); 4], rng.u64(..));
        assert_eq!(big(field.add(a, b)), (big(a) + big(b)) % p);
        assert_eq!(big(field.mul(b, a)), big(a) * big(b) % p);
        assert_eq!(big(field.pow(a, exponent)), big(a).modpow(&exponent.into(), p));
        assert!(field.contains(a) && !field.contains(b) && !field.contains(field.modulus()));
    }
    assert_eq!(big(field.root_of_unity(1 << 32)?), reference.root(1 << 32));
    assert_eq!([field.two_adicity(), Field::bn254().two_adicity()], [32, 28]);
    assert_eq!([Field::baby_bear().two_adicity(), Field::koala_bear().two_adicity()], [27, 24]);
    Ok(())
}

fn bad_fields() -> Outcome {
    let invalid = ErrorKind::InvalidInput;
    // The last passes the strong test to every prime base up to 23.
    for composite in [0, 1, 2, 9, 561, 1 << 40, 3825123056546413051u64] {
        assert_error(
            Field::new(composite, 3),
            invalid,
            &[&composite.to_string(), "not an odd prime"],
        );
    }
    assert_error(Field::new([1, 0, 1, 0], [3, 0, 0, 0]), invalid, &["0x1000", "not an odd prime"]);
    assert_error(Field::new(0xc000_0001u32, 5), invalid, &["3221225473", "31 bits"]);
    assert_error(Field::new(17u32, 2), invalid, &["generator 2", "wrong order"]);
    assert_error(Field::goldilocks().with_generator(49), invalid, &["49", "wrong order"]);
    assert_error(Field::goldilocks().with_generator(0), invalid, &["generator is zero"]);
    assert_error(Field::baby_bear().with_generator(u32::MAX), invalid, &["not below the modulus"]);
    assert_error(Field::baby_bear().root_of_unity(1 << 28), invalid, &["2^28", "two-adicity"]);
    assert_eq!(Field::new(0x7800_0001, 31)?, Field::baby_bear());
    Ok(())
}

fn bad_calls(device: &Device) -> Outcome {
    let (stream, field, invalid) = (device.stream()?, Field::koala_bear(), ErrorKind::InvalidInput);
    for len in [0, 3, usize::MAX] {
        assert_error(
            Ntt::new(&stream, &field, len),
            invalid,
            &[&format!("length {len}"), "power of two"],
        );
        assert_error(
            Lde::new(&stream, &field, 4, len),
            invalid,
            &[&format!("factor {len}"), "power of two"],
        );
    }
    assert_error(Ntt::new(&stream, &field, 1 << 25), invalid, &["2^25", "two-adicity", "2^24"]);
    assert_error(Lde::new(&stream, &field, 1 << 23, 4), invalid, &["2^25", "two-adicity"]);
    assert_error(Lde::new(&stream, &field, 1 << 63, 1 << 63), invalid, &["2^126", "two-adicity"]);
    let deep = crate::prime_62_bits()?;
    assert_error(Ntt::new(&stream, &deep, 1 << 37), invalid, &["2^37", "limit of 2^36"]);
    assert_error(Lde::new(&stream, &deep, 1, 1 << 33), invalid, &["2^33", "limit of 2^32"]);

    let (ntt, lde) = (Ntt::new(&stream, &field, 8)?, Lde::new(&stream, &field, 8, 2)?);
    assert_error(ntt.with_shift(0), invalid, &["shift is zero"]);
    assert_error(lde.with_shift(field.modulus()), invalid, &["shift", "not below the modulus"]);
    let (x, mut y) = (stream.upload(&[1; 8])?, stream.upload(&[2; 9])?);
    assert_error(ntt.forward(&stream, &x, &mut y), invalid, &["output has 9", "needs 8"]);
    assert_error(ntt.inverse_in_place(&stream, &mut y), invalid, &["has 9", "needs 8"]);
    for lde in [lde.clone(), lde.with_input(Basis::Evaluations)] {
        assert_error(lde.extend(&stream, &x, &mut y), invalid, &["output has 9", "needs 16"]);
        assert_error(lde.extend(&stream, x.slice(1..)?, &mut y), invalid, &["input has 7"]);
        assert_error(lde.extend_coset(&stream, 2, &x, &mut y), invalid, &["no coset 2"]);
    }
    let mut batch = |count| ntt.with_batch(Batch::Interleaved(count)).forward(&stream, &x, &mut y);
    assert_error(batch(2), invalid, &["input has 8", "2 × 8 needs 16"]);
    assert_error(batch(1 << 40), invalid, &["batch", "limit"]);
    assert_error(batch(usize::MAX), ErrorKind::Overflow, &["overflows"]);
    let elsewhere = Device::dry_run(Profile::h100()).stream()?;
    assert_error(
        ntt.forward_in_place(&elsewhere, y.slice_mut(..8)?),
        invalid,
        &["the plan is for"],
    );

    ntt.with_batch(Batch::Interleaved(0)).forward_in_place(&stream, y.slice_mut(..0)?)?;
    same(&stream.download(&y)?, &[2; 9])
}

fn zksync(device: &Device) -> Outcome {
    let (stream, seven) = (device.stream()?, [7, 0, 0, 0]);
    let field = Field::bn254().with_generator(seven)?;
    let plan = Ntt::new(&stream, &field, 8)?;
    let input: Vec<_> = (1..=8).map(|x| [x, 0, 0, 0]).collect();
    let cases: Vec<_> = include_str!("bellman_cuda.txt").split("\n\n").skip(1).collect();
    assert_eq!(cases.len(), 13);
    for case in cases {
        let words: Vec<_> = case.split_whitespace().collect();
        let (degree, coset): (u32, u64) = (words[2].parse()?, words[3].parse()?);
        let value = |hex: &&str| element(&BigUint::parse_bytes(hex.as_bytes(), 16).unwrap());
        let expected: Vec<[u64; 4]> = words[4..].iter().map(value).collect();

        let mut plan = plan.with_order(if words[0] == "1" { Order::Rn } else { Order::Nr });
        if degree > 0 {
            plan = plan.with_shift(
                field.mul(seven, field.pow(field.root_of_unity(8 << degree)?, coset)),
            )?;
        }
        out_of_place(&stream, &input, &expected, |x, y| match words[1] {
            "1" => plan.inverse(&stream, x, y),
            _ => plan.forward(&stream, x, y),
        })
        .with_context(|| format!("case {:?}", &words[..4]))?;
    }
    Ok(())
}

fn unreduced_goldilocks(device: &Device) -> Outcome {
    let (stream, field, rng) = (device.stream()?, Field::goldilocks(), &mut Rng::with_seed(6));
    let (reference, p) = (Reference::new(field), field.modulus());
    for len in [1, 2, 64, 1 << 13] {
        let x: Vec<u64> = (0..len).map(|_| [p, u64::MAX, rng.u64(p..)][rng.usize(..3)]).collect();
        let (plan, y) = (Ntt::new(&stream, &field, len)?, reference.transform(&x, 1, len));
        in_place(&stream, &x, &y, |data| plan.forward_in_place(&stream, data))?;
        // The inverse is the forward transform, read backwards and divided by n.
        let scale = field.pow(len as u64, p - 2);
        let inverse: Vec<_> = (0..len).map(|j| field.mul(y[(len - j) % len], scale)).collect();
        out_of_place(&stream, &x, &inverse, |x, y| plan.inverse(&stream, x, y))?;
    }
    Ok(())
}

fn limb_alignment(device: &Device) -> Outcome {
    let (stream, reference, len) = (device.stream()?, Reference::new(Field::bn254()), 1 << 11);
    let x = reference.draws(&mut Rng::with_seed(7), len);
    let y = reference.transform(&x, [1, 0, 0, 0], len);
    let plan = Ntt::new(&stream, &reference.field, len)?;
    for plan in [plan.with_scratch_limit(0), plan] {
        in_place(&stream, x.as_flattened(), y.as_flattened(), |limbs| {
            assert_eq!(limbs.address() % 16, 8);
            plan.forward_in_place(&stream, limbs.cast()?)
        })?;
    }
    Ok(())
}

fn graphs(device: &Device) -> Outcome {
    let (stream, reference, len) = (device.stream()?, Reference::new(Field::baby_bear()), 1 << 15);
    let (mut x, mut y) = (stream.zeros(len)?, stream.zeros(2 * len)?);
    let ntt = Ntt::new(&stream, &reference.field, len)?;
    let lde = Lde::new(&stream, &reference.field, len, 2)?
        .with_input(Basis::Evaluations)
        .with_order(Order::Nr);
    let graph = device.capture(|stream| {
        ntt.forward_in_place(stream, &mut x)?;
        lde.extend(stream, &x, &mut y)
    })?;
    drop((ntt, lde));
    for seed in 0..2 {
        let coefficients = reference.draws(&mut Rng::with_seed(seed), len);
        stream.upload_into(&coefficients, &mut x)?;
        stream.replay(&graph)?;
        let values = reference.transform(&coefficients, 31, 2 * len);
        let expected: Vec<_> = (0..2 * len).map(|k| values[place(k, 2 * len, true)]).collect();
        same(&stream.download(&y)?, &expected)?;
    }
    Ok(())
}

fn dry_run() -> Outcome {
    const LEN: usize = 1 << 24;
    const BYTES: usize = 32 * LEN;
    let peak = |change: fn(Ntt<[u64; 4]>) -> Ntt<[u64; 4]>| -> cudalane::Result<usize> {
        let stream = Device::dry_run(Profile::h100()).stream()?;
        let plan = change(Ntt::new(&stream, &Field::bn254(), LEN)?);
        plan.forward_in_place(&stream, &mut stream.zeros(LEN)?)?;
        Ok(stream.device().usage().unwrap().peak_bytes)
    };
    let tables = peak(|plan| plan.with_order(Order::Nr))? - BYTES;
    assert!((1..BYTES / 256).contains(&tables), "the tables take {tables} bytes");
    assert_eq!(peak(|plan| plan)?, 2 * BYTES + tables);
    assert_eq!(peak(|plan| plan.with_scratch_limit(BYTES - 1))?, BYTES + tables);
    Ok(())
}
