//! Graphs, ordering, the dry run, and sizes past 32 bits.

use cudalane::{Buffer, Device, Profile, Result, Stream};
use cudalane_ops::{
    Argmax, Binary, Convert, Function, Gather, Norm, NormTerms, Pooling, Reduce, Rotary, Sample,
    Softmax, Unary, bf16,
};
use testkit::{Outcome, Rng, ensure, gaussian};

/// A chain of every operation, in which each reads what the one before wrote.
struct Chain {
    rows: usize,
    columns: usize,
    table: Buffer<f32>,
    x: Buffer<f32>,
    a: Buffer<bf16>,
    b: Buffer<bf16>,
    seeds: Buffer<u64>,
    tokens: Buffer<u32>,
    counters: Buffer<u32>,
}

impl Chain {
    fn new(stream: &Stream, rows: usize, columns: usize) -> Result<Self> {
        Ok(Self {
            rows,
            columns,
            table: stream.zeros(rows * columns)?,
            x: stream.zeros(rows * columns)?,
            a: stream.zeros(rows * columns)?,
            b: stream.zeros(rows * columns)?,
            seeds: stream.zeros(rows)?,
            tokens: stream.zeros(rows)?,
            counters: stream.zeros(rows)?,
        })
    }

    /// Calls `between` after each operation.
    fn run(&mut self, stream: &Stream, between: impl Fn() -> Result<()>) -> Result<()> {
        let Self { rows, columns, ref table, ref seeds, ref counters, .. } = *self;
        let Self { x, a, b, tokens, .. } = self;
        let then = |result: Result<()>| result.and_then(|()| between());
        then(
            Gather::new(rows, columns)
                .row_strides(1, columns)
                .run(stream, table, &*tokens, &mut *x),
        )?;
        let rotary = Rotary::new(rows, columns / 2, 2).key_heads(0).row_stride(columns);
        then(rotary.run(stream, table, &*tokens, &mut *x))?;
        then(Convert::new(rows, columns).run(stream, &*x, &mut *a))?;
        then(Norm::layer(rows, columns).run_with(stream, &*a, NormTerms::new(), &mut *b))?;
        then(
            Binary::mul(rows, columns).function(Function::Silu).run_in_place(stream, &mut *b, &*a),
        )?;
        then(Pooling::average([1, 1]).run(stream, [rows, columns, 1, 1], &*b, &mut *a))?;
        let blur = Pooling::max([1, 3]).stride([1, 1]).padding([0, 1]);
        then(blur.run(stream, [rows, 1, 1, columns.min(1 << 29)], &*a, &mut *b))?;
        then(Softmax::new(rows, columns).log(true).run(stream, &*b, &mut *a))?;
        then(Argmax::new(rows, columns).run(stream, &*a, &mut *tokens))?;
        let sample = Sample::new(rows, columns).top_k(1000).top_p(0.99);
        then(sample.run(stream, &*a, seeds, counters, &mut *tokens))
    }
}

/// Launches overlap, so a missing wait shows as a difference from the run that waits after each.
pub fn replays_in_a_graph(device: &Device) -> Outcome {
    let (stream, mut rng) = (device.stream()?, Rng::with_seed(12));
    for (rows, columns) in [(32, 576), (3, 50_000)] {
        let (mut direct, mut replayed) =
            (Chain::new(&stream, rows, columns)?, Chain::new(&stream, rows, columns)?);
        let table = gaussian(&mut rng, rows * columns);
        stream.upload_into(&table, &mut direct.table)?;
        stream.upload_into(&table, &mut replayed.table)?;
        let graph =
            device.capture(|stream| (0..2).try_for_each(|_| replayed.run(stream, || Ok(()))))?;
        let mut before = Vec::new();
        for step in 0..3 {
            stream.fill(&mut direct.counters, step)?;
            stream.fill(&mut replayed.counters, step)?;
            (0..2).try_for_each(|_| direct.run(&stream, || stream.synchronize()))?;
            stream.replay(&graph)?;
            let tokens = stream.download(&replayed.tokens)?;
            ensure!(tokens == stream.download(&direct.tokens)? && tokens != before);
            ensure!(stream.download(&replayed.a)? == stream.download(&direct.a)?);
            before = tokens;
        }
    }
    Ok(())
}

/// Every grid is within its limits, whether or not the arrays would fit.
pub fn dry_run() -> Outcome {
    let (stream, mut rng) = (Device::dry_run(Profile::h100()).stream()?, Rng::with_seed(13));
    for _ in 0..2000 {
        let [rows, columns] = [27.0, 30.0].map(|bits| (rng.f64() * bits).exp2() as usize);
        Chain::new(&stream, rows, columns)?.run(&stream, || Ok(()))?;
    }
    Ok(())
}

/// The arrays are ones, but for a last element of 1024. Only the ends of the results are checked.
pub fn past_32_bits(gpu: &Device) -> Outcome {
    const LEN: usize = (1 << 32) + (1 << 12);
    let stream = gpu.stream()?;
    let (mut x, mut out) = (stream.zeros::<bf16>(LEN)?, stream.zeros::<bf16>(LEN)?);
    stream.fill(&mut x, bf16::ONE)?;
    stream.fill(x.slice_mut(LEN - 1..)?, bf16::from_f32(1024.0))?;
    let ends_with = |out: &Buffer<bf16>, len: usize, expected: f32| -> Outcome {
        let last = stream.download(out.slice(len - 1..len)?)?[0];
        ensure!(last == bf16::from_f32(expected), "{last} is not {expected}");
        Ok(())
    };
    for (rows, columns) in [(LEN / 64, 64), (1, LEN)] {
        let root_mean_square = (1.0 + (1024.0 * 1024.0 - 1.0) / columns as f32).sqrt();
        Norm::rms(rows, columns).run_with(&stream, &x, NormTerms::new(), &mut out)?;
        ends_with(&out, LEN, 1024.0 / root_mean_square)?;
        Softmax::new(rows, columns).run(&stream, &x, &mut out)?;
        ends_with(&out, LEN, 1.0)?;
        Unary::new(rows, columns - 1).scale(2.0).row_strides(columns, columns).run(
            &stream,
            x.slice(1..)?,
            out.slice_mut(1..)?,
        )?;
        ends_with(&out, LEN, 2048.0)?;
        Reduce::max(rows, columns).run(&stream, &x, &mut out)?;
        ends_with(&out, rows, 1024.0)?;
    }
    let last_row = stream.upload(&[(LEN / 64 - 1) as u32])?;
    Gather::new(1, 64).run(&stream, &x, &last_row, &mut out)?;
    ends_with(&out, 64, 1024.0)?;
    Pooling::average([1, 2]).run(&stream, [LEN / 64, 4, 4, 4], &x, &mut out)?;
    ends_with(&out, LEN / 2, 512.5)?;

    let tokens = LEN / 4096;
    let (positions, mut indices) = (stream.zeros(tokens)?, stream.zeros(tokens)?);
    Sample::new(tokens, 4096).run(&stream, &x, &stream.zeros(tokens)?, &positions, &mut indices)?;
    ensure!(stream.download(indices.slice(tokens - 1..)?)? == [4095]);
    let half_turn = stream.upload(&[[-1.0; 32], [0.0; 32]].concat())?;
    Rotary::new(tokens, 64, 64).key_heads(0).run(&stream, &half_turn, &positions, &mut x)?;
    ends_with(&x, LEN, -1024.0)?;
    drop((x, out));
    Ok(gpu.trim()?)
}
