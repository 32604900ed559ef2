//! Negacyclic transforms with a prime for each RNS limb, beside the same batch with one prime.

use anyhow::{Context, Result, ensure};
use cudalane::{Buffer, Stream};
use cudalane_ops::ntt::{Batch, Field, Negacyclic, Ntt, Order, Ring, Word};
use fastrand::Rng;

use super::{Bench, Measurement, timing};

const LIMBS: usize = 32;
/// The results that are checked in each case.
const SAMPLES: usize = 4;
/// A call takes a few microseconds, so each sample times this many in one graph.
const CALLS: usize = 20;
const ROUNDS: usize = 3;

pub fn run(bench: &mut Bench) -> Result<()> {
    let batches: &[usize] = if bench.is_gpu() { &[1, 8] } else { &[1] };
    for log_len in if bench.is_gpu() { [13, 16] } else { [10, 13] } {
        for &batch in batches {
            measure::<u32>(bench, 30, log_len, batch)?;
            measure::<u64>(bench, 60, log_len, batch)?;
        }
    }
    Ok(())
}

fn word<E: Word>(x: u64) -> E {
    bytemuck::pod_read_unaligned(&x.to_le_bytes()[..size_of::<E>()])
}

/// The fields of the largest primes of so many `bits` that are 1 modulo `order`.
fn fields<E: Word>(bits: u32, order: u64) -> Vec<Field<E>> {
    let field = |q| (2..40).find_map(|g| Field::new(word(q), word(g)).ok());
    (1..(1 << bits) / order).rev().filter_map(|k| field(k * order + 1)).take(LIMBS).collect()
}

fn measure<E: Word>(bench: &mut Bench, bits: u32, log_len: u32, batch: usize) -> Result<()> {
    let (stream, len, mut rng) = (bench.stream.clone(), 1usize << log_len, Rng::with_seed(1));
    let labels = ["forward", "inverse"]
        .map(|way| format!("{LIMBS} × {bits} bits 2^{log_len} batch {batch} {way}"));
    if !labels.iter().any(|label| bench.begin(label)) {
        return Ok(());
    }
    let fields = fields::<E>(bits, 2 * len as u64);
    let moduli: Vec<_> = fields.iter().map(Field::modulus).collect();
    let plan = Negacyclic::new(&stream, &Ring::new(len, &moduli))?.with_batch(batch);
    let one_prime = Ntt::new(&stream, &fields[0], len)?
        .with_shift(fields[0].root_of_unity(2 * len)?)?
        .with_batch(Batch::Contiguous(batch * LIMBS));
    let (forward, inverse) = (one_prime.with_order(Order::Nr), one_prime.with_order(Order::Rn));

    let input: Vec<E> =
        (0..batch * LIMBS * len).map(|_| word(rng.u64(..1 << (bits - 1)))).collect();
    let mut data = stream.upload(&input)?;
    plan.forward_in_place(&stream, &mut data)?;
    for _ in 0..SAMPLES {
        let at = rng.usize(..input.len());
        let (row, k) = (at / len, at.reverse_bits() >> (usize::BITS - log_len));
        let field = &fields[row % LIMBS];
        let z = field.pow(plan.roots()[row % LIMBS], 2 * k as u64 + 1);
        let value = input[row * len..][..len]
            .iter()
            .rev()
            .fold(word(0), |sum, &x| field.add(field.mul(sum, z), x));
        ensure!(
            stream.download(data.slice(at..=at)?)? == [value],
            "{}: element {at} is wrong",
            labels[0]
        );
    }
    plan.inverse_in_place(&stream, &mut data)?;
    ensure!(stream.download(&data)? == input, "{}: the result is wrong", labels[1]);

    type Call<'a, E> = &'a dyn Fn(&Stream, &mut Buffer<E>) -> cudalane::Result<()>;
    let ways: [[Call<E>; 2]; 2] = [
        [&|s, x| plan.forward_in_place(s, x), &|s, x| forward.forward_in_place(s, x)],
        [&|s, x| plan.inverse_in_place(s, x), &|s, x| inverse.inverse_in_place(s, x)],
    ];
    for (label, calls) in labels.iter().zip(ways) {
        if !bench.begin(label) {
            continue;
        }
        let [ms, peer_ms] = timing::race(ROUNDS, |contender| {
            stream.upload_into(&input, &mut data)?;
            let repeat =
                |stream: &Stream| (0..CALLS).try_for_each(|_| calls[contender](stream, &mut data));
            let graph = stream.device().capture(repeat).with_context(|| label.clone())?;
            Ok(bench.time(|stream| stream.replay(&graph))? / CALLS as f64)
        })?;
        bench.record(label, ms, None, &[Measurement::new("one prime", peer_ms, None)])?;
    }
    Ok(())
}
