use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use cudalane::{Device, Grid, Result, Stream, Value};
use num_bigint::BigUint;
use testkit::{Outcome, Rng};

use super::*;
use crate::jit::{Family, Unit, files};
use crate::ntt::{Negacyclic, Ring, Word};

/// Runs a function with a constant parameter for counts that take each shape of carry chain.
macro_rules! for_limb_counts {
    ($check:ident($($argument:expr),*)) => {
        $check::<1>($($argument),*)?;
        $check::<2>($($argument),*)?;
        $check::<3>($($argument),*)?;
        $check::<4>($($argument),*)?;
        $check::<6>($($argument),*)?;
        $check::<7>($($argument),*)?;
        $check::<12>($($argument),*)?;
    };
}

fn big(x: impl Pod) -> BigUint {
    BigUint::from_bytes_le(bytes_of(&x))
}

fn limbs<const N: usize>(x: BigUint) -> [u64; N] {
    let digits = x.to_u64_digits();
    std::array::from_fn(|i| digits.get(i).copied().unwrap_or(0))
}

/// Odd moduli from tiny to full, each with pairs of residues that are rich in carries.
fn cases<const N: usize>() -> impl Iterator<Item = (Modulus<[u64; N]>, Vec<[[u64; N]; 2]>)> {
    let mut rng = Rng::with_seed(N as u64);
    let mut draw = move || {
        let word = |_| [0, u32::MAX, rng.u32(..), rng.u32(..)][rng.usize(..4)];
        BigUint::new((0..2 * N).map(word).collect())
    };
    let (full, odd) = (big([u64::MAX; N]), |x: BigUint| x | BigUint::from(3u32));
    let moduli = [
        odd(0u32.into()),
        odd(draw()),
        odd(draw() >> 3),
        odd(draw() | &full >> 1u32 ^ &full),
        full,
    ];
    moduli.into_iter().map(move |p| {
        let mut pairs: Vec<_> = (0..255).map(|_| [draw(), draw()].map(|x| limbs(x % &p))).collect();
        pairs.push([limbs(&p - 1u32); 2]);
        (Modulus::new(limbs(p)), pairs)
    })
}

/// The sum, the difference, the Montgomery product and each plain value, on big integers.
fn expected<const N: usize>(p: [u64; N], pair: [[u64; N]; 2]) -> [[u64; N]; 5] {
    let (p, [a, b]) = (big(p), pair.map(big));
    let unshift = (BigUint::from(1u32) << (64 * N)).modinv(&p).unwrap();
    [&a + &b, &a + &p - &b, &a * &b * &unshift, a * &unshift, b * unshift].map(|x| limbs(x % &p))
}

#[test]
fn the_host_serves_any_number_of_limbs() -> Outcome {
    fn check<const N: usize>() -> Outcome {
        for (m, pairs) in cases::<N>() {
            for &[a, b] in &pairs[200..] {
                let found = [a.add(b, &m), a.sub(b, &m), m.product(a, b), m.decode(a), m.decode(b)];
                assert_eq!(found, expected(m.p, [a, b]));
            }
            let [a, b] = pairs[0];
            assert_eq!(big(m.decode(m.power(m.encode(a), b))), big(a).modpow(&big(b), &big(m.p)));
        }
        Ok(())
    }
    for_limb_counts!(check());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan_of_limbs() -> Outcome {
    fn check<const N: usize>(stream: &Stream) -> Outcome {
        let files = files!["kernels/montgomery_test.cu", "kernels/montgomery.cuh"];
        let source =
            Unit::new(Family::Portable, "field-test", files).define("TESTED_LIMBS", N).source();
        let kernel = stream.device().compile(source)?.kernel("combine")?;
        for (m, pairs) in cases::<N>() {
            let (inputs, mut results) = (stream.upload(&pairs)?, stream.zeros(pairs.len())?);
            let arguments = (&inputs, &mut results, Value(m.p), m.negated_inverse[0] as u32);
            // SAFETY: each thread reads one pair, and writes its five results.
            unsafe { stream.launch(&kernel, Grid::new(1u32, pairs.len()), arguments)? };
            let results: Vec<[[u64; N]; 5]> = stream.download(&results)?;
            for (pair, found) in pairs.into_iter().zip(results) {
                assert_eq!(found, expected(m.p, pair), "{pair:x?} modulo {:x?}", m.p);
            }
        }
        Ok(())
    }
    let stream = Device::cuda(0)?.stream()?;
    for_limb_counts!(check(&stream));
    Ok(())
}

fn matches_the_cpu<T: Eq>(run: impl Fn(&Stream) -> Result<Vec<T>>) -> Outcome {
    assert!(run(&Device::cuda(0)?.stream()?)? == run(&Device::cpu().stream()?)?);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan_of_vectors() -> Outcome {
    fn check<F: FiniteField>(field: F, len: usize) -> Outcome {
        let ratio = pod_read_unaligned(&vec![3; size_of::<F::Element>()]);
        matches_the_cpu(|stream| {
            let (ops, mut x, mut y) =
                (Vectors::new(&field), stream.zeros(len)?, stream.zeros(len)?);
            ops.powers(stream, ratio, ratio, &mut x)?;
            ops.prefix_product(stream, &x, &mut y)?;
            ops.add_in_place(stream, &mut y, &x)?;
            ops.invert_in_place(stream, &mut y)?;
            ops.mul_in_place(stream, &mut y, &x)?;
            ops.sub_in_place(stream, &mut y, &x)?;
            ops.scale(stream, &y, ratio, &mut x)?;
            ops.evaluate(stream, &x, x.slice(..2)?, y.slice_mut(..2)?)?;
            stream.download(&y)
        })
    }
    check(Field::baby_bear(), 2051)?;
    check(Quartic::baby_bear(), 1027)?;
    check(Quartic::koala_bear(), 1027)?;
    // These are long enough to invert in two levels.
    check(Field::goldilocks(), 135_001)?;
    check(Field::new(0x3fff_c000_0000_0001u64, 7)?, 135_001)?;
    check(Field::bn254(), 67_001)
}

#[test]
#[ignore = "needs a GPU"]
fn every_plan_of_rings() -> Outcome {
    fn check<E: Word>(log_len: u32, residue_len: usize) -> Outcome {
        let ring = Ring::new(1 << log_len, &[65_537, 786_433].map(E::small));
        matches_the_cpu(|stream| {
            let plan = Negacyclic::new(stream, &ring.with_residue_len(residue_len))?.with_batch(3);
            let values: Vec<_> = (0..6 << log_len).map(|i| E::small(i * i % 65_537)).collect();
            let (mut x, y) = (stream.upload(&values)?, stream.upload(&values)?);
            plan.forward_in_place(stream, &mut x)?;
            plan.mul_in_place(stream, &mut x, &y)?;
            plan.inverse_in_place(stream, &mut x)?;
            stream.download(&x)
        })
    }
    for (log_len, residue_len) in [(14, 1), (8, 2), (11, 4), (3, 8)] {
        check::<u32>(log_len, residue_len)?;
        check::<u64>(log_len, residue_len)?;
    }
    Ok(())
}
