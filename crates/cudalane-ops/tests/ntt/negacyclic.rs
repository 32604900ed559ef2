//! Negacyclic transforms against their formula, and products against the schoolbook's.

use std::iter::successors;

use cudalane::{Device, ErrorKind, Profile, Stream};
use cudalane_ops::ntt::{Negacyclic, Ring, Word};
use testkit::{Context, Outcome, Rng, Suite, assert_error};

use crate::exact::{draw, element, in_place, out_of_place, same};
use crate::reference::place;

/// Each is 1 modulo 2^18. The widest use every bit that their word allows.
const NARROW: [u32; 4] = [0x7ff8_0001, 786_433, 0x7f00_0001, 998_244_353];
const WIDE: [u64; 4] =
    [0xffff_fffd_fc80_0001, 786_433, 0xffff_ffff_0000_0001, 0x3fff_c000_0000_0001];

pub fn add(suite: &mut Suite) {
    in_words(suite, "32", NARROW);
    in_words(suite, "64", WIDE);
    suite.on_devices("negacyclic::errors", errors);
    suite.on_devices("negacyclic::graphs", graphs);
    suite.test("negacyclic::dry_run", &[], || {
        for batch in [3, 1 << 32] {
            let stream = &Device::dry_run(Profile::h100()).stream()?;
            let plan = Negacyclic::new(stream, &Ring::new(1 << 16, &WIDE))?.with_batch(batch);
            let (mut a, b) = (stream.zeros(batch << 18)?, stream.zeros(1 << 18)?);
            let peak = || stream.device().usage().unwrap().peak_bytes;
            let before = peak();
            plan.forward_in_place(stream, &mut a)?;
            plan.mul_in_place(stream, &mut a, &b)?;
            assert_eq!(peak(), before);
        }
        Ok(())
    });
}

fn in_words<E: Word + Into<u64>>(suite: &mut Suite, bits: &str, moduli: [E; 4]) {
    suite.on_devices(&format!("negacyclic::words_of_{bits}::short"), move |device| {
        let stream = device.stream()?;
        for log_len in 0..=8 {
            for log_residue in 0..=log_len.min(3) {
                let (count, batch) = (1 + (log_len + log_residue) % 4, [1, 3, 2][log_len % 3]);
                Case::new(&stream, &moduli[..count], 1 << log_len, 1 << log_residue, batch)?
                    .check(|case| case.dense())?;
            }
        }
        Case::new(&stream, &moduli[..3], 16, 2, 300)?.check(|case| case.dense())
    });
    suite.on_devices(&format!("negacyclic::words_of_{bits}::long"), move |device| {
        let stream = device.stream()?;
        for log_len in 9..=17 {
            for (residue, batch) in
                [(1, 1 + log_len % 2 * 2), (2 << (log_len % 3), 2 - log_len % 2)]
            {
                Case::new(
                    &stream,
                    &moduli[..if log_len < 15 { 4 } else { 2 }],
                    1 << log_len,
                    residue,
                    batch,
                )?
                .check(|case| case.sparse())?;
            }
        }
        Ok(())
    });
    suite.on_devices(&format!("negacyclic::words_of_{bits}::some_limbs"), move |device| {
        let stream = device.stream()?;
        let mut case = Case::new(&stream, &moduli, 64, 2, 3)?;
        case.plan = case.plan.with_limbs(1..)?.with_limbs(1..=2)?;
        case.moduli.drain(..2);
        case.check(|case| case.dense())
    });
}

fn product(a: u64, b: u64, q: u64) -> u64 {
    (u128::from(a) * u128::from(b) % u128::from(q)) as u64
}

fn sum(a: u64, b: u64, q: u64) -> u64 {
    ((u128::from(a) + u128::from(b)) % u128::from(q)) as u64
}

/// The product modulo Xⁿ + 1. Its time grows with the terms of `b` that are not zero.
pub fn schoolbook(a: &[u64], b: &[u64], q: u64) -> Vec<u64> {
    let mut c = vec![0; a.len()];
    for (j, &b) in b.iter().enumerate().filter(|(_, b)| **b != 0) {
        for (i, &a) in a.iter().enumerate() {
            let (term, k) = (product(a, b, q), (i + j) % c.len());
            c[k] = sum(c[k], if i + j < c.len() { term } else { q - term }, q);
        }
    }
    c
}

/// The remainders by each X^`residue` − ψ^(2·rev(i) + 1). Its time grows as `schoolbook`'s does.
fn remainders(x: &[u64], residue: usize, root: u64, q: u64) -> Vec<u64> {
    let count = x.len() / residue;
    let powers: Vec<_> =
        successors(Some(1), |&x| Some(product(x, root, q))).take(2 * count).collect();
    let mut values = vec![0; x.len()];
    for (j, &x) in x.iter().enumerate().filter(|(_, x)| **x != 0) {
        for (i, value) in values.iter_mut().skip(j % residue).step_by(residue).enumerate() {
            let power = powers[(2 * place(i, count, true) + 1) * (j / residue) % powers.len()];
            *value = sum(*value, product(x, power, q), q);
        }
    }
    values
}

struct Case<'a, E: Word> {
    stream: &'a Stream,
    plan: Negacyclic<E>,
    moduli: Vec<u64>,
    len: usize,
    residue: usize,
    batch: usize,
    rng: Rng,
}

impl<'a, E: Word + Into<u64>> Case<'a, E> {
    /// The roots are the cubes of the default ones.
    fn new(
        stream: &'a Stream,
        moduli: &[E],
        len: usize,
        residue: usize,
        batch: usize,
    ) -> cudalane::Result<Self> {
        let ring = Ring::new(len, moduli).with_residue_len(residue);
        let moduli: Vec<u64> = moduli.iter().map(|&q| q.into()).collect();
        let cube = |(&x, &q): (&E, _)| {
            element(&product(product(x.into(), x.into(), q), x.into(), q).into())
        };
        let roots: Vec<E> =
            Negacyclic::new(stream, &ring)?.roots().iter().zip(&moduli).map(cube).collect();
        let plan = Negacyclic::new(stream, &ring.with_roots(&roots))?.with_batch(batch);
        assert_eq!(plan.roots(), roots);
        Ok(Self { stream, plan, moduli, len, residue, batch, rng: Rng::with_seed(len as u64) })
    }

    /// A buffer, from a function of each limb's place among all, its modulus and its root.
    fn rows(&self, mut row: impl FnMut(std::ops::Range<usize>, u64, u64) -> Vec<u64>) -> Vec<u64> {
        let limbs =
            self.moduli.iter().zip(self.plan.roots()).cycle().take(self.batch * self.moduli.len());
        limbs
            .enumerate()
            .flat_map(|(i, (&q, &root))| row(i * self.len..(i + 1) * self.len, q, root.into()))
            .collect()
    }

    fn dense(&mut self) -> Vec<u64> {
        let rng = &mut self.rng.fork();
        self.rows(|at, q, _| {
            let edges: Vec<u64> = (0..16).map(|_| draw(rng, &q.into())).collect();
            at.map(|_| if rng.bool() { rng.u64(..q) } else { edges[rng.usize(..16)] }).collect()
        })
    }

    fn sparse(&mut self) -> Vec<u64> {
        let rng = &mut self.rng.fork();
        self.rows(|at, q, _| {
            let mut row = vec![0; at.len()];
            (0..4).for_each(|_| row[rng.usize(..at.len())] = rng.u64(..q));
            row
        })
    }

    /// Checks the transform of what `factor` draws, and its product with a dense polynomial.
    fn check(mut self, factor: impl Fn(&mut Self) -> Vec<u64>) -> Outcome {
        let (a, b) = (self.dense(), factor(&mut self));
        self.compare(&a, &b).with_context(|| format!("{:?}", self.plan))
    }

    fn compare(&self, a: &[u64], b: &[u64]) -> Outcome {
        let Self { stream, ref plan, .. } = *self;
        let words = |x: &[u64]| -> Vec<E> {
            x.iter()
                .map(|x| bytemuck::pod_read_unaligned(&x.to_le_bytes()[..size_of::<E>()]))
                .collect()
        };
        let (x, y) = (
            &words(b),
            &words(&self.rows(|at, q, root| remainders(&b[at], self.residue, root, q))),
        );
        out_of_place(stream, x, y, |x, y| plan.forward(stream, x, y)).context("forward")?;
        out_of_place(stream, y, x, |y, x| plan.inverse(stream, y, x)).context("inverse")?;

        let (start, on_b, transformed) = (&words(a), stream.upload(x)?, stream.upload(y)?);
        // The second operand is the whole batch, and then its first polynomial.
        for period in [b.len(), b.len() / self.batch] {
            let b = |at: std::ops::Range<usize>| &b[at.start % period..][..at.len()];
            let (on_b, transformed) = (on_b.slice(..period)?, transformed.slice(..period)?);
            let products = words(&self.rows(|at, q, _| schoolbook(&a[at.clone()], b(at), q)));
            in_place(stream, start, &products, |mut a| {
                plan.forward_in_place(stream, a.view_mut())?;
                plan.mul_in_place(stream, a.view_mut(), transformed)?;
                plan.inverse_in_place(stream, a)
            })
            .context("product")?;
            let sums = self.rows(|at, q, _| {
                a[at.clone()].iter().zip(b(at)).map(|(&a, &b)| sum(a, b, q)).collect()
            });
            let sums = &words(&sums);
            out_of_place(stream, start, sums, |a, c| plan.add(stream, a, on_b, c))
                .context("sum")?;
            in_place(stream, sums, start, |c| plan.sub_in_place(stream, c, on_b))
                .context("difference")?;
        }
        Ok(())
    }
}

fn errors(device: &Device) -> Outcome {
    let (stream, invalid) = (&device.stream()?, ErrorKind::InvalidInput);
    let refuses = |ring: Ring<u32>, words: &[&str]| {
        assert_error(Negacyclic::new(stream, &ring), invalid, words)
    };
    refuses(Ring::new(0, &[17]), &["length 0 is not a power of two"]);
    refuses(Ring::new(1 << 25, &[17]), &["2^25", "limit of 2^24"]);
    refuses(Ring::new(4, &[]), &["moduli, not 0"]);
    refuses(Ring::new(4, &[17; 65_536]), &["65535 moduli, not 65536"]);
    // 3281 is 17·193, and has roots of the order 8 all the same.
    for composite in [0, 1, 2, 16, 3281] {
        refuses(Ring::new(4, &[17, composite]), &["limb 1", "not an odd prime"]);
    }
    refuses(Ring::new(4, &[0xfff0_0001]), &["over 31 bits"]);
    refuses(Ring::new(256, &[7681, 3329]), &["limb 1", "3329 is not 1 modulo 512", "is 256"]);
    let kyber = Ring::new(256, &[3329]).with_residue_len(2);
    refuses(kyber.with_roots(&[289]), &["limb 0", "289 has the order 128", "not 256"]);
    refuses(Ring::new(64, &[3329]).with_roots(&[17]), &["17 has the order 256", "not 128"]);
    refuses(kyber.with_roots(&[3]), &["3 does not have the order 256"]);
    refuses(kyber.with_roots(&[0]), &["0 does not have the order 256"]);
    refuses(kyber.with_roots(&[3329 + 17]), &["not below the modulus"]);
    refuses(kyber.with_roots(&[17, 17]), &["2 roots for 1 moduli"]);
    refuses(kyber.with_residue_len(3), &["residue length 3"]);
    refuses(kyber.with_residue_len(16), &["16 is past the limit of 8"]);
    refuses(Ring::new(2, &[17]).with_residue_len(4), &["4 is past the limit of 2"]);

    let plan = Negacyclic::new(stream, &Ring::new(4, &[17u32, 41]))?;
    for limbs in [1..1, 1..3, 2..2, usize::MAX..usize::MAX] {
        assert_error(plan.with_limbs(limbs), invalid, &["range", "2 limbs"]);
    }
    let (x, mut y) = (stream.zeros(8)?, stream.upload(&[2; 24])?);
    assert_error(plan.forward(stream, &x, &mut y), invalid, &["output has 24", "needs 8"]);
    let three = plan.with_batch(3);
    assert_error(three.mul(stream, &x, &x, &mut y), invalid, &["input has 8", "needs 24"]);
    assert_error(
        three.add_in_place(stream, &mut y, x.slice(..4)?),
        invalid,
        &["second operand has 4"],
    );
    assert_error(
        plan.with_batch(usize::MAX).inverse_in_place(stream, &mut y),
        ErrorKind::Overflow,
        &["overflows"],
    );
    let elsewhere = Device::dry_run(Profile::h100()).stream()?;
    assert_error(three.forward_in_place(&elsewhere, &mut y), invalid, &["the plan is for"]);
    plan.with_batch(0).mul_in_place(stream, y.slice_mut(..0)?, &x)?;
    same(&stream.download(&y)?, &[2; 24])
}

fn graphs(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let plan = Negacyclic::new(&stream, &Ring::new(4, &[17u64, 41]))?;
    let (mut x, mut square) = (stream.zeros(8)?, stream.zeros(8)?);
    let graph = device.capture(|stream| {
        plan.forward_in_place(stream, &mut x)?;
        plan.mul(stream, &x, &x, &mut square)?;
        plan.inverse_in_place(stream, &mut square)
    })?;
    drop(plan);
    for a in [[1, 0, 0, 1], [3, 16, 4, 9]] {
        stream.upload_into([a, a].as_flattened(), &mut x)?;
        stream.replay(&graph)?;
        same(&stream.download(&square)?, &[17, 41].map(|q| schoolbook(&a, &a, q)).concat())?;
    }
    Ok(())
}
