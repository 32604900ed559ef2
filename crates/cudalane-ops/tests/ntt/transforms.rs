//! What every field must get right, on every device.

use cudalane::Device;
use cudalane_ops::ntt::{Basis, Batch, Element, Field, Lde, Ntt};
use testkit::{Context, Outcome, Rng, Suite};

use crate::checks::every_way;
use crate::exact::{element, out_of_place};
use crate::reference::{ORDERS, Reference, lay_out, reversals};

/// Adds the tests of one field, with lengths up to 2^`most_bits` or its own limit.
pub fn add<E: Element>(suite: &mut Suite, name: &str, field: Field<E>, most_bits: u32) {
    let bits = most_bits.min(field.two_adicity());
    let mut add = |test: &str, body: fn(&Device, &Reference<E>, u32) -> Outcome| {
        let run = move |device: &Device| body(device, &Reference::new(field), bits);
        suite.on_devices(&format!("{name}::{test}"), run);
    };
    add("every_size_order_coset_and_direction", sizes);
    add("batches", batches);
    add("extensions", extensions);
}

fn sizes<E: Element>(device: &Device, reference: &Reference<E>, most_bits: u32) -> Outcome {
    let (stream, rng) = (device.stream()?, &mut Rng::with_seed(1));
    for len in (0..=most_bits).map(|bits| 1 << bits) {
        let plain = Ntt::new(&stream, &reference.field, len)?;
        let shift = reference.draw_shift(rng);
        for (plan, shift) in [(&plain, element(&1u32.into())), (&plain.with_shift(shift)?, shift)] {
            let x = reference.draws(rng, len);
            let y = reference.transform(&x, shift, len);
            every_way(&stream, plan, Batch::Contiguous(1), &[x], &[y])?;
        }
    }
    Ok(())
}

/// `count` polynomials and their values. Only a few differ, in an order with no period.
fn members<E: Element>(
    rng: &mut Rng,
    count: usize,
    mut make: impl FnMut(&mut Rng) -> [Vec<E>; 3],
) -> [Vec<Vec<E>>; 3] {
    let distinct: Vec<_> = (0..count.min(5)).map(|_| make(rng)).collect();
    let picks: Vec<_> =
        (0..count).map(|i| distinct.get(i).unwrap_or_else(|| &distinct[rng.usize(..5)])).collect();
    [0, 1, 2].map(|part| picks.iter().map(|member| member[part].clone()).collect())
}

fn batches<E: Element>(device: &Device, reference: &Reference<E>, most_bits: u32) -> Outcome {
    let (stream, rng) = (device.stream()?, &mut Rng::with_seed(2));
    // On a GPU, up to 32 short transforms take another kernel than more of them do.
    let many = [(1, 1500), (2, 33), (3, 260), (4, 33), (5, 35), (6, 37), (7, 64), (8, 33), (9, 33)];
    for (bits, count) in many.into_iter().chain([(0, 7), (4, 32), (8, 5), (11, 3), (13, 2)]) {
        let (len, shift) = (1 << most_bits.min(bits), reference.draw_shift(rng));
        let plan = Ntt::new(&stream, &reference.field, len)?.with_shift(shift)?;
        let [x, y, _] = members(rng, count, |rng| {
            let x = reference.draws(rng, len);
            [x.clone(), reference.transform(&x, shift, len), Vec::new()]
        });
        every_way(&stream, &plan, Batch::Contiguous(count), &x, &y)?;
        every_way(&stream, &plan, Batch::Interleaved(count), &x, &y)?;
    }
    Ok(())
}

fn extensions<E: Element>(device: &Device, reference: &Reference<E>, most_bits: u32) -> Outcome {
    let (stream, rng) = (device.stream()?, &mut Rng::with_seed(3));
    let shapes =
        [(0, 0, 1), (0, 3, 2), (1, 9, 1), (4, 0, 3), (3, 2, 40), (7, 3, 5), (11, 1, 2), (13, 1, 1)];
    for (case, (bits, factor_bits, count)) in shapes.into_iter().enumerate() {
        let factor_bits = most_bits.min(factor_bits);
        let (len, factor) = (1 << (most_bits - factor_bits).min(bits), 1 << factor_bits);
        let (mut plan, mut shift) =
            (Lde::new(&stream, &reference.field, len, factor)?, reference.field.generator());
        if case % 2 == 1 {
            shift = reference.draw_shift(rng);
            plan = plan.with_shift(shift)?;
        }
        let [coefficients, evaluations, whole] = members(rng, count, |rng| {
            let x = reference.draws(rng, len);
            let on_subgroup = reference.transform(&x, element(&1u32.into()), len);
            [x.clone(), on_subgroup, reference.transform(&x, shift, len * factor)]
        });

        let batches = [Batch::Contiguous(count), Batch::Interleaved(count)];
        for (batch, order) in
            batches.into_iter().flat_map(|batch| ORDERS.map(|order| (batch, order)))
        {
            let [input_reversed, output_reversed] = reversals(order);
            for (basis, input) in
                [(Basis::Coefficients, &coefficients), (Basis::Evaluations, &evaluations)]
            {
                let plan = plan.with_batch(batch).with_order(order).with_input(basis);
                let input = lay_out(input, batch, input_reversed);
                let expected = lay_out(&whole, batch, output_reversed);
                out_of_place(&stream, &input, &expected, |x, y| plan.extend(&stream, x, y))
                    .with_context(|| format!("{plan:?}"))?;

                let coset = rng.usize(..factor);
                let part = |all: &Vec<E>| all.iter().copied().skip(coset).step_by(factor).collect();
                let expected =
                    lay_out(&whole.iter().map(part).collect::<Vec<_>>(), batch, output_reversed);
                out_of_place(&stream, &input, &expected, |x, y| {
                    plan.extend_coset(&stream, coset, x, y)
                })
                .with_context(|| format!("coset {coset} of {plan:?}"))?;
            }
        }
    }
    Ok(())
}
