//! Runs a plan on known data, in every way.

use cudalane::Stream;
use cudalane_ops::ntt::{Batch, Element, Ntt};
use testkit::{Context, Outcome};

use crate::exact::{in_place, out_of_place};
use crate::reference::{ORDERS, lay_out, reversals};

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
