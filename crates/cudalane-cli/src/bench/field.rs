//! Vector operations, beside a device copy that moves as many bytes.

use anyhow::{Result, ensure};
use cudalane::{Buffer, Stream};
use cudalane_ops::field::{Element, Field, Form, Vectors};
use fastrand::Rng;

use super::{Bench, Measurement};

/// The results that are checked in each case, besides the last.
const SAMPLES: usize = 16;

pub fn run(bench: &mut Bench) -> Result<()> {
    measure(bench, "babybear", Field::baby_bear())?;
    measure(bench, "koalabear", Field::koala_bear())?;
    measure(bench, "goldilocks", Field::goldilocks())?;
    measure(bench, "bn254", Field::bn254())?;
    measure(bench, "bls12-381", Field::bls12_381())
}

/// The inputs are a\[i\] = g^(i + 1) and b\[i\] = g^(3i), so every result has a closed form.
fn measure<E: Element>(bench: &mut Bench, name: &str, field: Field<E>) -> Result<()> {
    let (bytes, size) = if bench.is_gpu() { (1 << 30, "1 GiB") } else { (4 << 20, "4 MiB") };
    let (stream, len) = (bench.stream.clone(), bytes / size_of::<E>());
    let g = |exponent: u64| field.pow(field.generator(), exponent);
    let ops = Vectors::new(&field);
    let [mut a, mut b, mut c] = [stream.zeros(len)?, stream.zeros(len)?, stream.zeros(len)?];
    ops.powers(&stream, g(1), g(1), &mut a)?;
    ops.powers(&stream, g(0), g(3), &mut b)?;
    let copy_ms = bench.time(|stream| stream.copy(&a, &mut c))?;

    type Work<'a, E> = &'a dyn Fn(&Stream, &mut Buffer<E>) -> cudalane::Result<()>;
    // An operation reads and writes this many `vectors` in all, and has this many `results`.
    let mut case =
        |operation: &str, vectors: f64, results, work: Work<E>, expected: &dyn Fn(u64) -> E| {
            let (label, mut rng) = (format!("{name} {operation} {size}"), Rng::with_seed(1));
            if !bench.begin(&label) {
                return Ok(());
            }
            let ms = bench.time(|stream| work(stream, &mut c))?;
            for i in (0..SAMPLES).map(|_| rng.usize(..results)).chain([results - 1]) {
                let is_right = stream.download(c.slice(i..=i)?)? == [expected(i as u64)];
                ensure!(is_right, "{label}: the result is wrong at element {i}");
            }
            let copy = Measurement::new("a copy of as many bytes", copy_ms * vectors / 2.0, None);
            bench.record(&label, ms, None, &[copy])
        };
    let (montgomery, factor) = (ops.with_form(Form::Montgomery), g(77));
    let unshift = field.inverse(field.pow(field.add(g(0), g(0)), 8 * size_of::<E>() as u64));
    // Σ g^(j + 1)·g^j, which is a geometric series.
    let series =
        field.mul(field.sub(g(2 * len as u64 + 1), g(1)), field.inverse(field.sub(g(2), g(0))));

    case("add", 3.0, len, &|s, c| ops.add(s, &a, &b, c), &|i| field.add(g(i + 1), g(3 * i)))?;
    case("mul", 3.0, len, &|s, c| ops.mul(s, &a, &b, c), &|i| g(4 * i + 1))?;
    case("mul montgomery", 3.0, len, &|s, c| montgomery.mul(s, &a, &b, c), &|i| {
        field.mul(g(4 * i + 1), unshift)
    })?;
    case("scale", 2.0, len, &|s, c| ops.scale(s, &a, factor, c), &|i| g(i + 78))?;
    case("powers", 1.0, len, &|s, c| ops.powers(s, factor, factor, c), &|i| g(77 * (i + 1)))?;
    case("invert", 2.0, len, &|s, c| ops.invert(s, &a, c), &|i| field.inverse(g(i + 1)))?;
    case("prefix-product", 2.0, len, &|s, c| ops.prefix_product(s, &a, c), &|i| {
        g((i + 1) * (i + 2) / 2)
    })?;
    case("evaluate", 1.0, 1, &|s, c| ops.evaluate(s, &a, a.slice(..1)?, c.slice_mut(..1)?), &|_| {
        series
    })
}
