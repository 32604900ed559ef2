//! The time that one small call adds to a graph, in which each call waits for the one before.
//!
//! Each result is checked against the CPU's, and its error is the distance from that.

use anyhow::{Result, ensure};
use cudalane::{Buffer, Device, Stream};
use cudalane_ops::{Argmax, Binary, Function, Gather, Norm, Pooling, Rotary, Sample, bf16};

use crate::bench::{Bench, gaussian};

/// The calls in a graph on a GPU.
const CALLS: usize = 50;
const MOST_ROWS: usize = 512;
const LEN: usize = 32 * 128256;

struct Arrays {
    wide: Buffer<f32>,
    x: Buffer<bf16>,
    out: Buffer<bf16>,
    caches: [Buffer<bf16>; 2],
    indices: Buffer<u32>,
    seeds: Buffer<u64>,
    tokens: Buffer<u32>,
}

impl Arrays {
    fn new(stream: &Stream) -> Result<Self> {
        let wide: Vec<_> = gaussian(3, LEN).into_iter().map(|x| 3.0 * x).collect();
        Ok(Self {
            x: stream.upload(&wide.iter().copied().map(bf16::from_f32).collect::<Vec<_>>())?,
            wide: stream.upload(&wide)?,
            out: stream.zeros(LEN)?,
            caches: [stream.zeros(LEN)?, stream.zeros(LEN)?],
            indices: stream.upload(&(0..MOST_ROWS as u32).rev().collect::<Vec<_>>())?,
            seeds: stream.zeros(MOST_ROWS)?,
            tokens: stream.zeros(MOST_ROWS)?,
        })
    }

    /// `out` and the tokens after one call.
    fn result(&mut self, stream: &Stream, call: &Call) -> Result<(Vec<bf16>, Vec<u32>)> {
        stream.copy(&self.x, &mut self.out)?;
        call(stream, self)?;
        Ok((stream.download(&self.out)?, stream.download(&self.tokens)?))
    }
}

type Call = Box<dyn Fn(&Stream, &mut Arrays) -> cudalane::Result<()>>;

fn cases() -> Vec<(String, Call)> {
    let mut cases = Vec::new();
    let mut add = |name: String, call: Call| cases.push((name, call));
    for rows in [1, 32, MOST_ROWS] {
        for (heads, key_heads) in [(9, 3), (32, 8)] {
            let columns = 64 * heads;
            let rotary = Rotary::new(rows, heads, 64).key_heads(key_heads).pages(32, 16);
            add(
                format!("rotary and append, {rows} × {heads} heads"),
                Box::new(move |stream, Arrays { wide, out, caches: [k, v], indices, .. }| {
                    rotary.run_and_append(stream, &*wide, &*indices, &*indices, out, (k, v))
                }),
            );
            add(
                format!("gather {rows} × {columns}"),
                Box::new(move |stream, it| {
                    Gather::new(rows, columns).run(stream, &it.x, &it.indices, &mut it.out)
                }),
            );
            add(
                format!("RMSNorm {rows} × {columns}"),
                Box::new(move |stream, it| {
                    Norm::rms(rows, columns).run(stream, &it.x, it.x.slice(..columns)?, &mut it.out)
                }),
            );
            let gated = Binary::mul(rows, columns).function(Function::Silu);
            add(
                format!("SwiGLU {rows} × {columns}"),
                Box::new(move |stream, it| gated.run(stream, &it.x, it.x.slice(8..)?, &mut it.out)),
            );
        }
    }
    for (rows, columns) in [(1, 49152), (32, 49152), (1, 128256), (32, 128256)] {
        add(
            format!("argmax {rows} × {columns} f32"),
            Box::new(move |stream, it| {
                Argmax::new(rows, columns).run(stream, &it.wide, &mut it.tokens)
            }),
        );
        for (name, k, p) in
            [("plain", 0, 1.0), ("top-k", 50, 1.0), ("top-p", 0, 0.9), ("both", 50, 0.9)]
        {
            let sample = Sample::new(rows, columns).top_k(k).top_p(p);
            add(
                format!("sample {rows} × {columns} f32, {name}"),
                Box::new(move |stream, it| {
                    sample.run(stream, &it.wide, &it.seeds, &it.indices, &mut it.tokens)
                }),
            );
        }
    }
    let stem = Pooling::max([3, 3]).stride([2, 2]).padding([1, 1]);
    for (name, pooling, shape) in
        [("max", stem, [4, 64, 112, 112]), ("global", Pooling::global_average(), [32, 2048, 7, 7])]
    {
        for (layout, channels_last) in [("NCHW", false), ("NHWC", true)] {
            let pooling = pooling.channels_last(channels_last);
            add(
                format!("{name} pooling {shape:?} {layout}"),
                Box::new(move |stream, it| pooling.run(stream, shape, &it.x, &mut it.out)),
            );
        }
    }
    cases
}

/// The relative L2 distance of two results, over the elements that either changed from `before`.
/// It is `None` if they are the same.
fn distance(ours: &[bf16], expected: &[bf16], before: &[bf16]) -> Option<f64> {
    let (mut error, mut norm) = (0.0, 0.0);
    for ((ours, expected), before) in ours.iter().zip(expected).zip(before) {
        if ours != before || expected != before {
            error += (ours.to_f64() - expected.to_f64()).powi(2);
            norm += expected.to_f64().powi(2);
        }
    }
    (error != 0.0).then(|| (error / norm).sqrt())
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let cases: Vec<_> = cases().into_iter().filter(|(case, _)| bench.begin(case)).collect();
    if cases.is_empty() {
        return Ok(());
    }
    let (stream, cpu) = (bench.stream.clone(), Device::cpu().stream()?);
    let (mut arrays, mut on_cpu) = (Arrays::new(&stream)?, Arrays::new(&cpu)?);
    let before = cpu.download(&on_cpu.x)?;
    let calls = if bench.is_gpu() { CALLS } else { 1 };
    for (case, call) in cases {
        bench.begin(&case);
        let (ours, expected) = (arrays.result(&stream, &call)?, on_cpu.result(&cpu, &call)?);
        ensure!(ours.1 == expected.1, "{case}: the tokens are not the CPU's");
        let error = distance(&ours.0, &expected.0, &before);
        bench.check(&case, error.unwrap_or(0.0), 1e-3)?;
        let record = |stream: &Stream| (0..calls).try_for_each(|_| call(stream, &mut arrays));
        let graph = stream.device().capture(record)?;
        let ms = bench.time(|stream| stream.replay(&graph))?;
        bench.record(&case, ms / calls as f64, error, &[])?;
    }
    Ok(())
}
