//! Tables on the device: bad ones, and ones that change under a captured graph.

use cudalane::{Buffer, Stream};
use cudalane_ops::{Attention, AttentionExtras};
use testkit::{Outcome, Rng, anyhow, ensure, gaussian, relative_error};

use crate::common::Target;
use crate::number::Number;

const BATCH: usize = 4;
const HEADS: usize = 2;
const DIMENSION: usize = 64;
const PAGES: usize = 9;
const PAGE_SIZE: usize = 16;
/// Elements on each side of every array, which are NaN and must stay so.
const GUARD: usize = 1 << 12;

/// Key lengths, query offsets and a block table.
type Tables = [Vec<u32>; 3];

/// A paged, packed and ragged call with its arrays. Q is its own K and V.
struct Server<'a, T: Number> {
    stream: &'a Stream,
    attention: Attention,
    input: Buffer<T>,
    tables: [Buffer<u32>; 3],
    out: Buffer<T>,
}

impl<'a, T: Number> Server<'a, T> {
    fn new(target: &'a Target, queries: usize, width: usize) -> anyhow::Result<Self> {
        let (stream, total) = (&target.stream, PAGES * PAGE_SIZE / HEADS);
        let attention = Attention::new(BATCH, HEADS, queries, width * PAGE_SIZE, DIMENSION);
        let attention = attention.key_heads(1).causal(true).kernels(target.kernels);
        let attention = attention.packed_queries(total).pages(PAGES, PAGE_SIZE).scale(0.01);
        let values = gaussian(&mut Rng::with_seed(30), total * HEADS * DIMENSION);
        let guarded = T::convert(&[&[f32::NAN; GUARD][..], &values, &[f32::NAN; GUARD]].concat());
        let tables = [stream.zeros(BATCH)?, stream.zeros(BATCH + 1)?, stream.zeros(BATCH * width)?];
        let (input, out) = (stream.upload(&guarded)?, stream.upload(&guarded)?);
        Ok(Self { stream, attention, input, tables, out })
    }

    fn queue(&mut self, stream: &Stream) -> cudalane::Result<()> {
        let (inside, [lengths, offsets, table]) = (GUARD..self.out.len() - GUARD, &self.tables);
        let (input, out) = (self.input.slice(inside.clone())?, self.out.slice_mut(inside)?);
        let extras = AttentionExtras::new().key_lengths(lengths).query_offsets(offsets);
        self.attention.run_with(stream, input, input, input, extras.block_table(table), out)
    }

    /// The output of `work` with these tables. What it leaves alone is 7.
    fn result(
        &mut self,
        tables: &Tables,
        work: impl FnOnce(&mut Self) -> cudalane::Result<()>,
    ) -> anyhow::Result<Vec<f32>> {
        for (words, buffer) in tables.iter().zip(&mut self.tables) {
            self.stream.upload_into(words, buffer)?;
        }
        let inside = GUARD..self.out.len() - GUARD;
        self.stream.fill(self.out.slice_mut(inside.clone())?, T::nearest(7.0))?;
        work(self)?;
        let mut all: Vec<f32> = self.stream.download(&self.out)?.into_iter().map(T::into).collect();
        let result: Vec<f32> = all.drain(inside).collect();
        ensure!(all.iter().all(|x| x.is_nan()), "{tables:?} wrote outside the output");
        ensure!(result.iter().all(|x| x.is_finite()), "{tables:?} read outside the inputs");
        Ok(result)
    }

    fn run(&mut self, tables: &Tables) -> anyhow::Result<Vec<f32>> {
        self.result(tables, |server| server.queue(server.stream))
    }
}

/// The most queries in an entry, and the pages in a row of the table.
const SIZES: [(usize, usize); 3] = [(2, 3), (2, 90), (40, 20)];

fn valid(queries: usize, width: usize, rng: &mut Rng) -> Tables {
    let lengths = (0..BATCH).map(|_| rng.u32(..=(width * PAGE_SIZE) as u32)).collect();
    let mut offsets = vec![0];
    (0..BATCH).for_each(|entry| offsets.push(offsets[entry] + rng.u32(..=queries.min(18) as u32)));
    [lengths, offsets, (0..BATCH * width).map(|_| rng.u32(..PAGES as u32)).collect()]
}

/// Each bad table gives the bits of the valid one that the documentation names.
pub fn bad_ones_are_clamped<T: Number>(target: &Target) -> Outcome {
    const MOST: u32 = u32::MAX;
    let rng = &mut Rng::with_seed(31);
    for (queries, width) in SIZES {
        let (mut server, capacity) =
            (Server::<T>::new(target, queries, width)?, (width * PAGE_SIZE) as u32);
        let base = valid(queries, width, rng);
        let pages = |all: [u32; 4]| all.repeat(width);
        for (which, bad, clamped) in [
            (0, vec![capacity + 1, MOST, 1 << 31, 5], vec![capacity, capacity, capacity, 5]),
            (1, vec![0, 50, 20, 60, 70], vec![0, 20, 20, 60, 70]),
            (1, vec![9, 3, 30, MOST, 1 << 31], vec![9, 9, 30, 72, 72]),
            (1, vec![60, 50, 40, 30, 20], vec![60; 5]),
            (1, vec![MOST; 5], vec![72; 5]),
            (2, pages([9, 3, MOST, 1 << 31]), pages([8, 3, 8, 8])),
        ] {
            let [mut with_bad, mut with_clamped] = [base.clone(), base.clone()];
            (with_bad[which], with_clamped[which]) = (bad, clamped);
            ensure!(server.run(&with_bad)? == server.run(&with_clamped)?, "{with_bad:?}");
        }
    }
    Ok(())
}

/// Every device makes the same of tables that are nonsense.
pub fn any_words_give_what_the_cpu_does<T: Number>(target: &Target) -> Outcome {
    let (cpu, rng) =
        (Target::new(&cudalane::Device::cpu(), target.kernels)?, &mut Rng::with_seed(32));
    for (queries, width) in SIZES {
        let mut servers =
            [Server::<T>::new(target, queries, width)?, Server::new(&cpu, queries, width)?];
        for _ in 0..10 {
            let tables = [BATCH, BATCH + 1, BATCH * width].map(|len| {
                (0..len).map(|_| rng.u32(..) >> [0, 22, 26, 26, 29][rng.usize(..5)]).collect()
            });
            let expected: Vec<f64> = servers[1].run(&tables)?.into_iter().map(f64::from).collect();
            let error = relative_error(&servers[0].run(&tables)?, &expected);
            ensure!(error <= T::ROUNDING.max(1e-6), "{tables:?}: the error is {error:e}");
        }
    }
    Ok(())
}

pub fn one_graph_serves_every_step<T: Number>(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(33);
    for (queries, width) in SIZES {
        let mut server = Server::<T>::new(target, queries, width)?;
        let graph = target.stream.device().capture(|stream| server.queue(stream))?;
        for _ in 0..4 {
            let tables = valid(queries, width, rng);
            let replayed = server.result(&tables, |server| server.stream.replay(&graph))?;
            ensure!(replayed == server.run(&tables)?, "{tables:?}");
        }
    }
    Ok(())
}
