//! Holds a transform to a peer's result. The provers' crates include this file.

use cudalane::Stream;
use cudalane_ops::ntt::{Element, Ntt, Order};
use testkit::{Outcome, ensure};

/// Checks every order in both directions. The inverse starts from the peer's result, not ours.
pub fn check<E: Element>(
    stream: &Stream,
    plan: &Ntt<E>,
    coefficients: &[E],
    evaluations: &[E],
) -> Outcome {
    let both_orders = |natural: &[E]| {
        let unused = usize::BITS - natural.len().ilog2();
        let reversed = (0..natural.len()).map(|i| natural[i.reverse_bits().unbounded_shr(unused)]);
        [natural.to_vec(), reversed.collect()]
    };
    let (x, y) = (both_orders(coefficients), both_orders(evaluations));
    let (mut data, mut result) = (stream.zeros(coefficients.len())?, coefficients.to_vec());
    for (order, from, to) in
        [(Order::Nn, 0, 0), (Order::Nr, 0, 1), (Order::Rn, 1, 0), (Order::Rr, 1, 1)]
    {
        let plan = plan.with_order(order);
        stream.upload_into(&x[from], &mut data)?;
        plan.forward_in_place(stream, &mut data)?;
        stream.download_into(&data, &mut result)?;
        ensure!(result == y[to], "forward, {plan:?}");
        stream.upload_into(&y[from], &mut data)?;
        plan.inverse_in_place(stream, &mut data)?;
        stream.download_into(&data, &mut result)?;
        ensure!(result == x[to], "inverse, {plan:?}");
    }
    Ok(())
}
