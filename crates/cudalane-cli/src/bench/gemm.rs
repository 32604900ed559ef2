//! GEMM beside cuBLAS, with TF32 off.

mod data;
pub mod half;

use std::fmt;

use anyhow::Result;
use cudalane::blas::{Blas, Element, Product};
use cudalane::{Stream, ViewMut};
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{Activation, Epilogue, Float, Gemm, Kernels};
use fastrand::Rng;
use rayon::prelude::*;

use self::data::Data;
use super::samples::{Stretches, Values, log_uniform};
use super::{Bench, Measurement, timing};

/// Results are checked in this many stretches of C, each this long.
const STRETCHES: usize = 32;
const STRETCH: usize = 32;
/// The relative error that is always allowed in f32. Twice cuBLAS's is allowed too.
const ERROR_LIMIT: f64 = 1.5e-6;
/// A few sums can all happen to lie near zero, which makes any relative error large.
const ERROR_LIMIT_OF_FEW: f64 = 1e-3;
/// The turns that each side takes in 16 bits.
const ROUNDS: usize = 7;

#[derive(Clone, Copy)]
struct Case {
    sizes: [usize; 3],
    batches: usize,
    transposes: [bool; 2],
    kernels: Kernels,
    data: Data,
    /// Whether B is prepared beforehand.
    prepared: bool,
    /// Whether β is 1.
    adds: bool,
    /// With SiLU. cuBLAS computes only the product with all of B.
    gated: bool,
}

impl Case {
    fn new(sizes: [usize; 3]) -> Self {
        Self {
            sizes,
            batches: 1,
            transposes: [false; 2],
            kernels: Kernels::Auto,
            data: Data::Gaussian,
            prepared: false,
            adds: false,
            gated: false,
        }
    }

    /// The elements in A, B and C.
    fn lengths(&self) -> [usize; 3] {
        let [m, n, k] = self.sizes;
        [m * k, k * self.ungated().sizes[1], m * n].map(|length| length * self.batches)
    }

    fn ungated(&self) -> Self {
        let [m, n, k] = self.sizes;
        Self { sizes: [m, n << u8::from(self.gated), k], gated: false, ..*self }
    }

    /// What C holds before a run that is checked.
    fn old(&self) -> f32 {
        if self.adds { 1.0 } else { f32::NAN }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [m, n, k] = self.sizes;
        write!(f, "{m}x{n}x{k}")?;
        if self.transposes != [false; 2] {
            let [a, b] = self.transposes.map(|transposed| if transposed { 'T' } else { 'N' });
            write!(f, " {a}{b}")?;
        }
        if self.batches > 1 {
            write!(f, " batch {}", self.batches)?;
        }
        if self.data != Data::Gaussian {
            write!(f, " {}", self.data)?;
        }
        for (word, applies) in
            [("gated", self.gated), ("beta", self.adds), ("prepared", self.prepared)]
        {
            if applies {
                write!(f, " {word}")?;
            }
        }
        if self.kernels != Kernels::Auto {
            write!(f, " {}", format!("{:?}", self.kernels).to_lowercase())?;
        }
        Ok(())
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    if !bench.is_gpu() {
        return compare::<f32, f32>(
            bench,
            [[1024; 3], [513, 515, 517], [16, 2048, 2048]].map(Case::new),
        );
    }
    let sizes = [[1024; 3], [4096; 3], [8192; 3], [4097, 4099, 4101], [16, 4096, 4096]];
    let mut cases = sizes.map(Case::new).to_vec();
    let large = Case::new([4096; 3]);
    cases.push(Case { kernels: Kernels::Portable, ..large });

    let middling =
        [[128, 14336, 4096], [256, 256, 65536], [65536, 512, 64], [100_000, 128, 128], [512; 3]];
    let middling = middling.map(|sizes| Case { transposes: [false, true], ..Case::new(sizes) });
    cases.extend(middling);
    cases.push(Case { prepared: true, ..middling[0] });
    cases.extend(Data::WIDE.map(|data| Case { data, ..large }));
    if bench.device().capability() >= Some((8, 0)) {
        let ampere = Case { kernels: Kernels::Ampere, ..large };
        cases.extend(
            [Data::Gaussian].into_iter().chain(Data::WIDE).map(|data| Case { data, ..ampere }),
        );
    }
    compare::<f32, f32>(bench, cases)
}

/// Seeded tall, thin, tiny and batched shapes, and one with ten times the work of `run`'s largest.
pub fn run_shapes(bench: &mut Bench) -> Result<()> {
    compare::<f32, f32>(bench, shapes(bench))
}

fn shapes(bench: &Bench) -> Vec<Case> {
    const RANGES: [(f64, f64); 6] =
        [(1.0, 2.0), (2.0, 64.0), (16.0, 512.0), (64.0, 4096.0), (256.0, 8192.0), (4096.0, 1e6)];
    let (count, most_elements, most_products, largest) = match bench.is_gpu() {
        true => (200, 40_000_000, 10_000_000_000, 17_650),
        false => (30, 4_000_000, 200_000_000, 2206),
    };
    let mut rng = Rng::with_seed(1);
    let draw = || Case {
        sizes: [(); 3].map(|()| {
            let range = RANGES[rng.usize(..RANGES.len())];
            log_uniform(&mut rng, range)
        }),
        batches: if rng.u8(..4) == 0 { log_uniform(&mut rng, (2.0, 20_000.0)) } else { 1 },
        transposes: [rng.bool(), rng.bool()],
        ..Case::new([0; 3])
    };
    let drawn = std::iter::repeat_with(draw).filter(|case| {
        case.lengths().iter().all(|&length| length <= most_elements)
            && case.lengths()[2] * case.sizes[2] <= most_products
    });
    drawn.take(count).chain([Case::new([largest; 3])]).collect()
}

/// `C` is `T` or f32.
fn compare<T: Float + Element<Scalar = f32>, C: Float>(
    bench: &mut Bench,
    cases: impl IntoIterator<Item = Case>,
) -> Result<()> {
    let stream = bench.stream.clone();
    let blas = bench.is_gpu().then(|| Blas::new(stream.device())).transpose();
    let blas =
        blas.inspect_err(|error| bench.note(format_args!("no peer: {error}"))).ok().flatten();
    let values = [Values::<T>::new(&stream, 1)?, Values::new(&stream, 2)?];
    let (is_half, widens) = (size_of::<T>() == 2, size_of::<C>() > size_of::<T>());

    for case in cases {
        let mut name = case.to_string();
        if is_half {
            name += &format!(" {}{}", T::ELEMENT_TYPE.name(), if widens { " to f32" } else { "" });
        }
        if !bench.begin(&name) {
            continue;
        }
        let Case { sizes: [m, n, k], batches, transposes: [flip_a, flip_b], kernels, .. } = case;
        let ([in_a, in_b, in_c], beta) = (case.lengths(), f32::from(case.adds));
        let special = case.data.matrices(k, &values);
        let (a, b) = match &special {
            None => (values[0].repeated(&stream, in_a)?, values[1].repeated(&stream, in_b)?),
            Some([a, b]) => (stream.upload(a)?, stream.upload(b)?),
        };
        let value = |which: usize, index| match &special {
            None => values[which].at(index),
            Some(both) => both[which][index].widen().into(),
        };
        let mut c = stream.zeros(case.ungated().lengths()[2])?;
        let error = |case: Case, run: &Run<C>| -> Result<_> {
            let mut c = stream.zeros(case.lengths()[2])?;
            stream.fill(&mut c, C::narrow(case.old()))?;
            run(&stream, c.view_mut())?;
            reference(&case, value).error(&stream, &c)
        };

        let product = Product::new(m, case.ungated().sizes[1], k).batches(batches);
        let product = product.transpose_a(flip_a).transpose_b(flip_b);
        let (a, b) = (&a, &b);
        let peer = blas.as_ref().map(|blas| {
            move |stream: &Stream, c: ViewMut<C>| match widens {
                true => blas.gemm_to_f32(stream, product, 1.0, a, b, beta, c.cast()?),
                false => blas.gemm(stream, product, 1.0, a, b, beta, c.cast()?),
            }
        });

        let gemm = Gemm::new(m, n, k).transpose_a(flip_a).transpose_b(flip_b).beta(beta);
        let gemm = gemm.batches(batches).gated(case.gated).kernels(kernels);
        let epilogue =
            if case.gated { Epilogue::new().activation(Activation::Silu) } else { Epilogue::new() };
        let layer = case.prepared.then(|| gemm.prepare(&stream, b)).transpose()?;
        let own = |stream: &Stream, c: ViewMut<C>| match (&layer, widens) {
            (Some(layer), true) => layer.run_to_f32_with(stream, m, a, epilogue, c.cast()?),
            (Some(layer), false) => layer.run_with(stream, m, a, epilogue, c.cast()?),
            (None, true) => gemm.run_to_f32_with(stream, a, b, epilogue, c.cast()?),
            (None, false) => gemm.run_with(stream, a, b, epilogue, c.cast()?),
        };

        let mut time = |run: &Run<C>| bench.time_cold(|stream| run(stream, c.view_mut()));
        let [ms, peer_ms] = match &peer {
            // 16-bit products reach the card's power limit, and then whoever goes second is slower.
            Some(peer) if is_half => {
                timing::race(ROUNDS, |who| time([&own as &Run<C>, peer][who]))?
            }
            Some(peer) => time(peer).and_then(|theirs| Ok([time(&own)?, theirs]))?,
            None => [time(&own)?, f64::NAN],
        };
        let ours = Measurement::new("cudalane", ms, Some(error(case, &own)?));
        let peer_name = if case.gated { "cuBLAS, with no gate" } else { "cuBLAS" };
        let peer_error = peer.map(|peer| error(case.ungated(), &peer)).transpose()?;
        let peers =
            Vec::from_iter(peer_error.map(|it| Measurement::new(peer_name, peer_ms, Some(it))));
        // A gated product has no peer with the same result.
        let theirs = peers.first().filter(|_| !case.gated).and_then(|peer| peer.error);
        let limit = match is_half {
            true => half::error_limit::<C>(in_c, theirs),
            false if in_c < STRETCH => ERROR_LIMIT_OF_FEW.max(2.0 * theirs.unwrap_or(0.0)),
            false => ERROR_LIMIT.max(2.0 * theirs.unwrap_or(0.0)),
        };
        bench.check(&name, ours.error.unwrap_or(f64::NAN), limit)?;
        bench.record(&name, ours.ms, ours.error, &peers)?;
    }
    Ok(())
}

/// Queues a product into the given C.
type Run<'a, C> = dyn Fn(&Stream, ViewMut<C>) -> cudalane::Result<()> + 'a;

/// Stretches of C, which include the first and the last element. `value` reads A for 0 and B for 1.
fn reference(case: &Case, value: impl Fn(usize, usize) -> f64 + Sync) -> Stretches {
    let Case { sizes: [m, n, k], transposes: [flip_a, flip_b], .. } = *case;
    let columns = case.ungated().sizes[1];
    let sum = |batch: usize, row: usize, column: usize| -> f64 {
        let product = |at: usize| {
            let in_a = batch * m * k + if flip_a { at * m + row } else { row * k + at };
            let in_b =
                batch * k * columns + if flip_b { column * k + at } else { at * columns + column };
            value(0, in_a) * value(1, in_b)
        };
        (0..k).map(product).sum()
    };
    let element = |index: usize| {
        let (batch, row, column) = (index / (m * n), index / n % m, index % n);
        let x = sum(batch, row, column);
        let product =
            if case.gated { x / (1.0 + (-x).exp()) * sum(batch, row, n + column) } else { x };
        product + if case.adds { case.old().into() } else { 0.0 }
    };
    let [.., outputs] = case.lengths();
    let (count, length) = (STRETCHES.min(outputs.div_ceil(STRETCH)), STRETCH.min(outputs));
    let stretch = |which: usize| {
        let start = (outputs - length) * which / (count - 1).max(1);
        (start, (start..start + length).into_par_iter().map(element).collect())
    };
    Stretches((0..count).into_par_iter().map(stretch).collect())
}
