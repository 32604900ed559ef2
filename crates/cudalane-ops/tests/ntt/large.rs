//! Sizes too large for a whole reference, checked on samples of a sparse polynomial's values.

use cudalane::Device;
use cudalane_ops::ntt::{Batch, Element, Field, Ntt, Order};
use num_bigint::BigUint;
use testkit::{Context, Outcome, Rng, Suite};

use crate::exact::{big, element, same};
use crate::reference::{ORDERS, Reference, place, reversals};

const TERMS: usize = 8;
const SAMPLES: usize = 8;

pub fn add(suite: &mut Suite) {
    suite.on_gpu("large::every_size_to_2_26", &[], |gpu| {
        for bits in 15..=26 {
            check(gpu, Field::baby_bear(), bits, Batch::Contiguous(1), &ORDERS)?;
            check(gpu, Field::goldilocks(), bits, Batch::Contiguous(1), &ORDERS)?;
            check(
                gpu,
                Field::bn254(),
                bits,
                Batch::Contiguous(1),
                &ORDERS[bits as usize % 4..][..1],
            )?;
        }
        Ok(())
    });
    // The most that each takes is 32 GiB, so a smaller card stops at a smaller size.
    suite.on_gpu("large::past_2_31_elements", &[], |gpu| {
        let less = ((40 << 30) / gpu.total_memory() * 2).max(1).ilog2();
        check(gpu, Field::goldilocks(), 32 - less, Batch::Contiguous(1), &[Order::Nn, Order::Rn])?;
        check(gpu, Field::baby_bear(), 27 - less, Batch::Interleaved(33), &[Order::Nr, Order::Rr])?;
        check(
            gpu,
            Field::koala_bear(),
            10,
            Batch::Contiguous((1 << (22 - less)) + 1),
            &[Order::Nn],
        )?;
        check(gpu, Field::bn254(), 28 - less, Batch::Contiguous(1), &[Order::Nr])?;
        Ok(gpu.trim()?)
    });
    suite.on_devices("large::wide_batches", |device| {
        check(device, Field::baby_bear(), 15, Batch::Interleaved(100), &ORDERS)?;
        check(device, Field::goldilocks(), 16, Batch::Contiguous(9), &ORDERS)
    });
}

/// Transforms the batch's last member there and back, in place, with the others zero.
fn check<E: Element>(
    device: &Device,
    field: Field<E>,
    bits: u32,
    batch: Batch,
    orders: &[Order],
) -> Outcome {
    let (stream, reference) = (device.stream()?, Reference::new(field));
    let (rng, len) = (&mut Rng::with_seed(bits.into()), 1usize << bits);
    let (first, stride, count) = match batch {
        Batch::Interleaved(count) => (count - 1, count, count),
        Batch::Contiguous(count) => ((count - 1) * len, 1, count),
        _ => unreachable!(),
    };
    let at = |index: usize, reversed: bool| {
        let start = first + place(index, len, reversed) * stride;
        start..start + 1
    };
    let shift = reference.draw_shift(rng);
    let plan = Ntt::new(&stream, &field, len)?.with_batch(batch).with_shift(shift)?;
    let mut data = stream.zeros::<E>(count * len)?;

    for &order in orders {
        let [input_reversed, output_reversed] = reversals(order);
        let back = ORDERS[2 * usize::from(output_reversed) + usize::from(input_reversed)];
        let term = |part: usize| {
            (part * len / TERMS + rng.usize(..len / TERMS), reference.draw_shift(rng))
        };
        let terms: Vec<(usize, E)> = (0..TERMS).map(term).collect();
        stream.fill(&mut data, E::zeroed())?;
        for &(j, x) in &terms {
            stream.upload_into(&[x], data.slice_mut(at(j, input_reversed))?)?;
        }

        plan.with_order(order).forward_in_place(&stream, &mut data)?;
        for k in (0..SAMPLES).map(|_| rng.usize(..len)).chain([len - 1]) {
            let (z, p) = (reference.point(shift, len, k), &reference.p);
            let sum: BigUint = terms.iter().map(|&(j, x)| big(x) * z.modpow(&j.into(), p)).sum();
            same(&stream.download(data.slice(at(k, output_reversed))?)?, &[element(&(sum % p))])
                .with_context(|| format!("value {k}, {order:?}, {plan:?}"))?;
        }
        // Each coefficient depends on every value, so this covers those that were not sampled.
        plan.with_order(back).inverse_in_place(&stream, &mut data)?;
        for &(j, x) in &terms {
            same(&stream.download(data.slice(at(j, input_reversed))?)?, &[x])
                .with_context(|| format!("coefficient {j}, {back:?}, {plan:?}"))?;
        }
    }
    Ok(())
}
