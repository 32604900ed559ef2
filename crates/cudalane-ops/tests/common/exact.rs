//! What the suites of exact arithmetic share: big integers, draws, and runs between guards.

use std::fmt::Debug;

use bytemuck::Pod;
use cudalane::{Result, Stream, View, ViewMut};
use num_bigint::BigUint;
use testkit::{Context, Outcome, Rng, bail};

pub fn big<E: Pod>(x: E) -> BigUint {
    BigUint::from_bytes_le(bytemuck::bytes_of(&x))
}

pub fn element<E: Pod>(x: &BigUint) -> E {
    let mut bytes = x.to_bytes_le();
    bytes.resize(size_of::<E>(), 0);
    bytemuck::pod_read_unaligned(&bytes)
}

/// An element that no result can be.
pub fn poison<E: Pod>() -> E {
    bytemuck::pod_read_unaligned(&vec![0xff; size_of::<E>()])
}

/// A value below `p`. Half of the draws are those at which carries and corrections happen.
pub fn draw<E: Pod>(rng: &mut Rng, p: &BigUint) -> E {
    let word = |_| [0, u32::MAX, rng.u32(..)][rng.usize(..3)];
    let patterned = BigUint::new((0..size_of::<E>() / 4).map(word).collect());
    let x = match rng.u32(..6) {
        0 => rng.u32(..2).into(),
        1 => p - rng.u32(1..3),
        2 => patterned,
        _ => BigUint::new((0..9).map(|_| rng.u32(..)).collect()),
    };
    element(&(x % p))
}

/// Poisoned elements on either side of a buffer. An odd count also breaks its alignment.
const GUARD: usize = 3;

pub fn same<E: Pod + Debug + Eq>(actual: &[E], expected: &[E]) -> Outcome {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if let Some(i) = actual.iter().zip(expected).position(|(a, e)| a != e) {
        bail!("element {i} is {:?}, not {:?}", actual[i], expected[i]);
    }
    Ok(())
}

fn guarded<E: Pod>(data: &[E]) -> Vec<E> {
    [&[poison(); GUARD], data, &[poison(); GUARD]].concat()
}

/// Checks that `run` turns `start` into `expected`, and writes nothing around it.
pub fn in_place<E: Pod + Debug + Eq>(
    stream: &Stream,
    start: &[E],
    expected: &[E],
    run: impl FnOnce(ViewMut<'_, E>) -> Result<()>,
) -> Outcome {
    let mut data = stream.upload(&guarded(start))?;
    run(data.slice_mut(GUARD..GUARD + start.len())?)?;
    same(&stream.download(&data)?, &guarded(expected))
}

/// Checks that `run` writes `expected` over poison, and leaves `input` alone.
pub fn out_of_place<E: Pod + Debug + Eq>(
    stream: &Stream,
    input: &[E],
    expected: &[E],
    run: impl FnOnce(View<'_, E>, ViewMut<'_, E>) -> Result<()>,
) -> Outcome {
    let source = stream.upload(input)?;
    in_place(stream, &vec![poison(); expected.len()], expected, |output| {
        run(source.view(), output)
    })?;
    same(&stream.download(&source)?, input).context("the input changed")
}
