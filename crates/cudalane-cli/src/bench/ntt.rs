//! Number-theoretic transforms in place, beside sppark.

use std::fmt;

use anyhow::{Result, ensure};
use cudalane::{Buffer, Stream};
use cudalane_ops::ntt::{Batch, Element, Field, Ntt, Order};
use fastrand::Rng;

use super::Bench;
use super::data::repeat;

/// The input repeats with this period, which is prime so that the output is dense.
const PERIOD: usize = 4099;
/// The results that are checked in each case.
const SAMPLES: usize = 3;

/// The input is always in natural order.
#[derive(Clone, Copy)]
struct Case {
    log_len: u32,
    output_reversed: bool,
    batch: usize,
    interleaved: bool,
    coset: bool,
    inverse: bool,
}

impl Case {
    fn new(log_len: u32, output_reversed: bool) -> Self {
        Self {
            log_len,
            output_reversed,
            batch: 1,
            interleaved: false,
            coset: false,
            inverse: false,
        }
    }

    fn order(&self) -> &'static str {
        if self.output_reversed { "nr" } else { "nn" }
    }

    /// Where element `index` of a member lies.
    fn place(&self, member: usize, index: usize) -> usize {
        if self.interleaved {
            index * self.batch + member
        } else {
            (member << self.log_len) + index
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "2^{} {}", self.log_len, self.order())?;
        if self.batch > 1 {
            write!(f, " {} {}", if self.interleaved { "columns" } else { "batch" }, self.batch)?;
        }
        let options = [(self.coset, " coset"), (self.inverse, " inverse")];
        options.iter().filter(|(on, _)| *on).try_for_each(|(_, name)| f.write_str(name))
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let (sizes, batched): (&[u32], _) =
        if bench.is_gpu() { (&[20, 22, 24, 26], 18) } else { (&[17], 14) };
    let plain = sizes
        .iter()
        .flat_map(|&log_len| [true, false].map(|reversed| Case::new(log_len, reversed)));
    let kinds = |case: Case| [case, Case { coset: true, ..case }, Case { inverse: true, ..case }];
    let cases: Vec<_> = plain.flat_map(kinds).collect();
    let batch = Case { batch: 128, ..Case::new(batched, true) };
    in_each_field(bench, |field, _| match field {
        "babybear" => [&cases[..], &[batch, Case { interleaved: true, ..batch }]].concat(),
        _ => cases.clone(),
    })
}

/// Seeded odd batches, a lone transform of each short length, and a batch with ten times `run`'s
/// most elements.
pub fn run_shapes(bench: &mut Bench) -> Result<()> {
    let (count, most_bits, largest) = if bench.is_gpu() { (30, 23, 26) } else { (6, 16, 17) };
    let mut rng = Rng::with_seed(1);
    in_each_field(bench, |_, two_adicity| {
        let draw = |_| {
            let case = Case::new(rng.u32(1..=most_bits), rng.bool());
            // The peer makes a call for each member, so more of them would only flatter us.
            let most = 1 << rng.u32(..=(most_bits - case.log_len).min(8));
            let batch = rng.usize(1..=most);
            Case { batch, interleaved: batch > 1 && rng.bool(), ..case }
        };
        let lone = (1..=count.min(16)).map(|log_len| Case::new(log_len, true));
        let log_len = two_adicity.min(largest);
        let large = Case { batch: 10 << (largest - log_len), ..Case::new(log_len, true) };
        (0..count).map(draw).chain(lone).chain([large]).collect()
    })
}

/// `cases` is given a field's name and two-adicity.
fn in_each_field(bench: &mut Bench, mut cases: impl FnMut(&str, u32) -> Vec<Case>) -> Result<()> {
    compare(bench, "bn254", Field::bn254(), &mut cases)?;
    compare(bench, "bls12-381", Field::bls12_381(), &mut cases)?;
    compare(bench, "goldilocks", Field::goldilocks(), &mut cases)?;
    compare(bench, "babybear", Field::baby_bear(), &mut cases)?;
    compare(bench, "koalabear", Field::koala_bear(), &mut cases)
}

fn compare<E: Element>(
    bench: &mut Bench,
    name: &str,
    field: Field<E>,
    cases: &mut impl FnMut(&str, u32) -> Vec<Case>,
) -> Result<()> {
    let workload = Workload::new(field);
    let (mut timings, mut requests) = (Vec::new(), Vec::new());
    for case in cases(name, field.two_adicity()) {
        let label = format!("{name} {case}");
        if case.log_len > field.two_adicity() || !bench.begin(&label) {
            continue;
        }
        // sppark has no KoalaBear. Its batches are contiguous, and its coset is fixed.
        if name != "koalabear" && !case.coset && !case.inverse {
            let Case { log_len, batch, .. } = case;
            let witness = workload.witness(log_len, case.output_reversed)?;
            requests.push(format!("{log_len}:{}:{batch}:{witness}:{label}", case.order()));
        }
        timings.push((workload.measure(bench, &case, &label)?, label));
    }
    bench.record_beside(&format!("sppark/bin/{name}"), requests, timings)
}

/// The input that both we and the peer transform, and what must come of it.
struct Workload<E: Element> {
    field: Field<E>,
    pattern: Vec<E>,
}

impl<E: Element> Workload<E> {
    /// SplitMix64 words, with the top three bits of each element cleared.
    fn new(field: Field<E>) -> Self {
        let words = size_of::<E>() / size_of::<u32>();
        let word = |i: usize| {
            let mut z = (i as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            (z ^ (z >> 31)) as u32 >> if i % words == words - 1 { 3 } else { 0 }
        };
        let words: Vec<u32> = (0..PERIOD * words).map(word).collect();
        Self { field, pattern: bytemuck::pod_collect_to_vec(&words) }
    }

    /// Σ x\[j\]·z^j over one member, by Horner's rule within a period and then across periods.
    fn evaluate(&self, case: &Case, member: usize, z: E) -> E {
        let (field, len) = (&self.field, 1usize << case.log_len);
        let start_of_period = |terms: usize| {
            let x = (0..terms).rev().map(|j| self.pattern[case.place(member, j) % PERIOD]);
            x.fold(E::zeroed(), |sum, x| field.add(field.mul(sum, z), x))
        };
        let (period, stride) = (start_of_period(len.min(PERIOD)), field.pow(z, PERIOD as u64));
        (0..len / PERIOD)
            .fold(start_of_period(len % PERIOD), |sum, _| field.add(field.mul(sum, stride), period))
    }

    /// The low 32 bits of the second element of a single plain forward transform.
    fn witness(&self, log_len: u32, reversed: bool) -> Result<u32> {
        let z = self.field.root_of_unity(if reversed { 2 } else { 1 << log_len })?;
        let value = self.evaluate(&Case::new(log_len, reversed), 0, z);
        Ok(bytemuck::cast_slice(&[value])[0])
    }

    /// Checks a case on samples, and returns its time in milliseconds.
    fn measure(&self, bench: &mut Bench, case: &Case, label: &str) -> Result<f64> {
        let (stream, field, len) = (bench.stream.clone(), &self.field, 1usize << case.log_len);
        let shift = field.pow(field.generator(), case.coset.into());
        let plan = Ntt::new(&stream, field, len)?
            .with_order(if case.output_reversed { Order::Nr } else { Order::Nn })
            .with_batch(if case.interleaved {
                Batch::Interleaved(case.batch)
            } else {
                Batch::Contiguous(case.batch)
            })
            .with_shift(shift)?;
        let run = |stream: &Stream, data: &mut Buffer<E>| match case.inverse {
            true => plan.inverse_in_place(stream, data),
            false => plan.forward_in_place(stream, data),
        };
        let mut data = repeat(&stream, &self.pattern, case.batch * len)?;
        run(&stream, &mut data)?;

        let (root, mut rng) = (field.root_of_unity(len)?, Rng::with_seed(2));
        for _ in 0..SAMPLES {
            let (member, k) = (rng.usize(..case.batch), rng.usize(..len));
            let at = case.place(
                member,
                if case.output_reversed {
                    k.reverse_bits() >> (usize::BITS - case.log_len)
                } else {
                    k
                },
            );
            let actual = stream.download(data.slice(at..=at)?)?[0];
            let right = if case.inverse {
                // n·s^k·x[k] = Σ X[j]·ω^(−jk)
                let times_len = (0..case.log_len).fold(actual, |x, _| field.add(x, x));
                field.mul(times_len, field.pow(shift, k as u64))
                    == self.evaluate(case, member, field.pow(root, (len - k) as u64))
            } else {
                actual == self.evaluate(case, member, field.mul(shift, field.pow(root, k as u64)))
            };
            ensure!(
                right && field.contains(actual),
                "{label}: the result is wrong at element {at}"
            );
        }
        bench.time(|stream| run(stream, &mut data))
    }
}
