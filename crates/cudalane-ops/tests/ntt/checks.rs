//! Runs a plan on known data, between guards.

use cudalane::{Result, Stream, View, ViewMut};
use cudalane_ops::ntt::{Batch, Element, Ntt};
use testkit::{Context, Outcome, bail};

use crate::reference::{ORDERS, lay_out, poison, reversals};

/// Poisoned elements on either side of a buffer. An odd count also breaks its alignment.
const GUARD: usize = 3;

pub fn same<E: Element>(actual: &[E], expected: &[E]) -> Outcome {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if let Some(i) = actual.iter().zip(expected).position(|(a, e)| a != e) {
        bail!("element {i} is {:?}, not {:?}", actual[i], expected[i]);
    }
    Ok(())
}

fn guarded<E: Element>(data: &[E]) -> Vec<E> {
    [&[poison(); GUARD], data, &[poison(); GUARD]].concat()
}

/// Checks that `run` turns `start` into `expected`, and writes nothing around it.
pub fn in_place<E: Element>(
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
pub fn out_of_place<E: Element>(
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

/// Checks every order, direction and placement of a plan on one batch.
pub fn every_way<E: Element>(
    stream: &Stream,
    plan: &Ntt<E>,
    batch: Batch,
    coefficients: &[Vec<E>],
    evaluations: &[Vec<E>],
) -> Outcome {
    for order in ORDERS {
        let plan = plan.with_batch(batch).with_order(order);
        let [x, inverted] = reversals(order).map(|reversed| lay_out(coefficients, batch, reversed));
        let [y, transformed] =
            reversals(order).map(|reversed| lay_out(evaluations, batch, reversed));
        let name = |way: &str| format!("{way}, {plan:?}");

        out_of_place(stream, &x, &transformed, |x, y| plan.forward(stream, x, y))
            .with_context(|| name("forward"))?;
        out_of_place(stream, &y, &inverted, |y, x| plan.inverse(stream, y, x))
            .with_context(|| name("inverse"))?;
        let reorders = reversals(order)[0] == reversals(order)[1];
        for plan in
            [Some(plan.clone()), reorders.then(|| plan.with_scratch_limit(0))].iter().flatten()
        {
            in_place(stream, &x, &transformed, |data| plan.forward_in_place(stream, data))
                .with_context(|| name("forward in place"))?;
            in_place(stream, &y, &inverted, |data| plan.inverse_in_place(stream, data))
                .with_context(|| name("inverse in place"))?;
        }
    }
    Ok(())
}
