//! `Attention::backward`.

use cudalane::{Buffer, Device, ErrorKind, Profile, Result, Stream};
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{Attention, AttentionExtras, AttentionGradients, Float, Kernels, bf16};
use testkit::{Outcome, Rng, assert_error, ensure};

use crate::case::{self, Arrays, Buffers, Case};
use crate::common::{Target, workspace};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Mask {
    #[default]
    None,
    Boolean,
    Additive,
}

#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// Batch, heads, key heads, queries and keys.
    sizes: [usize; 5],
    /// Of Q and K, and of V.
    dimensions: [usize; 2],
    causal: bool,
    window: Option<usize>,
    softcap: Option<f32>,
    mask: Mask,
    key_lengths: Option<Vec<u32>>,
    /// The offsets of packed queries.
    offsets: Option<Vec<u32>>,
    /// If there is one, arrays are `[batch, sequence, heads, dimension]` with this gap after each row.
    gap: Option<usize>,
}

impl Shape {
    fn new(sizes: [usize; 5], dimension: usize) -> Self {
        Self { sizes, dimensions: [dimension; 2], ..Self::default() }
    }

    /// It keeps the scores near the size of one, for which the tolerance holds.
    fn scale(&self) -> f32 {
        1.1 / (self.dimensions[0].max(1) as f32).sqrt()
    }

    /// The strides and the length of Q, K, V or the output.
    fn layout(&self, array: usize) -> ([usize; 3], usize) {
        let [batch, heads, key_heads, queries, keys] = self.sizes;
        let channels = self.dimensions[usize::from(array >= 2)];
        let [entries, heads, positions] = match (array, &self.offsets) {
            (1 | 2, _) => [batch, key_heads, keys],
            (_, None) => [batch, heads, queries],
            (_, Some(offsets)) => [1, heads, offsets[batch] as usize],
        };
        let row = channels + self.gap.unwrap_or(0);
        let [head, position] =
            if self.gap.is_some() { [row, heads * row] } else { [positions * row, row] };
        ([heads * positions * row, head, position], entries * heads * positions * row)
    }

    fn offset(&self, array: usize, [entry, head, position]: [usize; 3]) -> usize {
        let ([of_entry, of_head, of_position], _) = self.layout(array);
        let packed = self.offsets.as_ref().filter(|_| array.is_multiple_of(3));
        let first = packed.map_or(entry * of_entry, |all| all[entry] as usize * of_position);
        first + head * of_head + position * of_position
    }

    /// The mask is `[batch, 1, queries, keys]`. It hides key 3 from all, and all from query 2.
    fn term(&self, [entry, query, key]: [usize; 3]) -> f32 {
        let mixed = (entry * 7 + query * 13 + key * key) % 11;
        match self.mask {
            Mask::None => 0.0,
            _ if key == 3 || query == 2 || mixed < 2 => f32::NEG_INFINITY,
            Mask::Boolean => 0.0,
            Mask::Additive => mixed as f32 / 4.0 - 1.5,
        }
    }

    fn attention(&self, kernels: Kernels) -> Attention {
        let [batch, heads, key_heads, queries, keys] = self.sizes;
        let attention = Attention::new(batch, heads, queries, keys, self.dimensions[0])
            .key_heads(key_heads)
            .value_dimension(self.dimensions[1])
            .scale(self.scale())
            .causal(self.causal)
            .q_strides(self.layout(0).0)
            .k_strides(self.layout(1).0)
            .v_strides(self.layout(2).0)
            .out_strides(self.layout(3).0)
            .mask_strides([queries * keys, 0, keys, 1])
            .kernels(kernels);
        let total = self.offsets.iter().map(|offsets| offsets[batch] as usize);
        let attention = self.window.into_iter().fold(attention, Attention::window);
        let attention = self.softcap.into_iter().fold(attention, Attention::softcap);
        total.fold(attention, Attention::packed_queries)
    }

    /// The keys that a query sees, among the entry's `queries`.
    fn seen(&self, [entry, query]: [usize; 2], queries: usize) -> impl Iterator<Item = usize> {
        let keys = self.key_lengths.as_ref().map_or(self.sizes[4], |all| all[entry] as usize);
        (0..keys).filter(move |&key| {
            let behind = (query + keys).checked_sub(key + queries);
            let is_in_range = match self.window {
                Some(window) => behind.is_some_and(|behind| behind < window),
                None => behind.is_some() || !self.causal,
            };
            is_in_range && self.term([entry, query, key]) > f32::NEG_INFINITY
        })
    }
}

impl Case for Shape {
    const TOLERANCE: f64 = 1.2e-6;
    /// The key lengths, the query offsets, and the bytes of the mask.
    type Tables = ([Option<Buffer<u32>>; 2], Buffer<u8>);

    fn lengths(&self) -> Vec<usize> {
        (0..4).map(|array| self.layout(array).1).collect()
    }

    fn reference(&self, arrays: &Arrays) -> Vec<Vec<f64>> {
        let ([batch, heads, key_heads, queries, keys], dimensions) = (self.sizes, self.dimensions);
        let span = |array: usize, at| {
            let start = self.offset(array, at);
            start..start + dimensions[usize::from(array >= 2)]
        };
        let row = |array: usize, at| arrays[array][span(array, at)].iter().map(|&x| f64::from(x));
        let dot =
            |(a, of_a), (b, of_b)| row(a, of_a).zip(row(b, of_b)).map(|(a, b)| a * b).sum::<f64>();
        let mut sums = Vec::from_iter(arrays[..3].iter().map(|array| vec![f64::NAN; array.len()]));
        for entry in 0..batch {
            for (head, key) in (0..key_heads).flat_map(|head| (0..keys).map(move |key| (head, key)))
            {
                (1..3).for_each(|array| sums[array][span(array, [entry, head, key])].fill(0.0));
            }
            let queries =
                self.offsets.as_ref().map_or(queries, |it| (it[entry + 1] - it[entry]) as usize);
            for (head, query) in
                (0..heads).flat_map(|head| (0..queries).map(move |query| (head, query)))
            {
                let (own, at) =
                    ([entry, head, query], |key| [entry, head / (heads / key_heads), key]);
                // Each key's weight, the slope of its weight, and that of its soft cap.
                let terms = Vec::from_iter(self.seen([entry, query], queries).map(|key| {
                    let score = dot((0, own), (1, at(key))) * f64::from(self.scale());
                    let (score, gain) = self.softcap.map(f64::from).map_or((score, 1.0), |cap| {
                        (cap * (score / cap).tanh(), (score / cap).cosh().powi(-2))
                    });
                    let weight = (score + f64::from(self.term([entry, query, key]))).exp();
                    (key, weight, dot((3, own), (2, at(key))), gain)
                }));
                let total: f64 = terms.iter().map(|term| term.1).sum();
                let mean: f64 = terms.iter().map(|term| term.1 / total * term.2).sum();
                sums[0][span(0, own)].fill(0.0);
                for (key, weight, slope, gain) in terms {
                    let of_score = weight / total * (slope - mean) * gain * f64::from(self.scale());
                    for (array, place, factor, by) in [
                        (0, own, of_score, row(1, at(key))),
                        (1, at(key), of_score, row(0, own)),
                        (2, at(key), weight / total, row(3, own)),
                    ] {
                        sums[array][span(array, place)]
                            .iter_mut()
                            .zip(by)
                            .for_each(|(sum, x)| *sum += factor * x);
                    }
                }
            }
        }
        sums
    }

    fn tables<T: Float>(&self, stream: &Stream) -> Result<Self::Tables> {
        let [batch, .., queries, keys] = self.sizes;
        let places = (0..batch * queries * keys)
            .map(|at| [at / keys / queries, at / keys % queries, at % keys]);
        let mask: Vec<u8> = match self.mask {
            Mask::None => Vec::new(),
            Mask::Boolean => places.map(|at| u8::from(self.term(at) == 0.0)).collect(),
            Mask::Additive => {
                bytemuck::cast_slice(&Vec::from_iter(places.map(|at| T::narrow(self.term(at)))))
                    .into()
            }
        };
        let [lengths, offsets] =
            [&self.key_lengths, &self.offsets].map(|it| it.as_ref().map(|it| stream.upload(it)));
        Ok(([lengths.transpose()?, offsets.transpose()?], stream.upload(&mask)?))
    }

    fn run<T: Float>(
        &self,
        (stream, kernels): (&Stream, Kernels),
        ([lengths, offsets], mask): &Self::Tables,
        Buffers { arrays, out, gradients }: &mut Buffers<T>,
    ) -> Result<()> {
        let extras = || -> Result<_> {
            let extras = lengths.iter().fold(AttentionExtras::new(), AttentionExtras::key_lengths);
            let extras = offsets.iter().fold(extras, AttentionExtras::query_offsets);
            Ok(match self.mask {
                Mask::None => extras,
                Mask::Boolean => extras.boolean_mask(mask),
                Mask::Additive => extras.additive_mask(mask.view().cast()?),
            })
        };
        let ([q, k, v, d_out], [d_q, d_k, d_v]) = (&arrays[..], &mut gradients[..]) else {
            unreachable!()
        };
        let [batch, heads, _, queries, _] = self.sizes;
        let (attention, mut logs) =
            (self.attention(kernels), stream.zeros(batch * heads * queries)?);
        attention.run_with(stream, q, k, v, extras()?.log_sum_exp(&mut logs), &mut *out)?;
        let saved = || AttentionGradients::new(&*out, &logs, d_out);
        // Some cases ask for one gradient at a time.
        if self.gap == Some(1) {
            let each = [saved().q(d_q), saved().k(d_k), saved().v(d_v)];
            return each
                .into_iter()
                .try_for_each(|one| attention.backward(stream, q, k, v, extras()?, one));
        }
        attention.backward(stream, q, k, v, extras()?, saved().q(d_q).k(d_k).v(d_v))
    }
}

fn seeded(rng: &mut Rng) -> Shape {
    let (batch, key_heads, queries, keys) =
        (rng.usize(1..3), rng.usize(1..3), rng.usize(9..150), rng.usize(9..270));
    let mut dimension = || [rng.usize(2..20), 32, 64, 72, 128, rng.usize(60..=256)][rng.usize(..6)];
    let dimensions = [dimension(), dimension()];
    let ends = (1..=batch).map(|entry| (entry * queries - entry * entry) as u32);
    Shape {
        sizes: [batch, key_heads * rng.usize(1..4), key_heads, queries, keys],
        dimensions: if rng.bool() { dimensions } else { [dimensions[0]; 2] },
        causal: rng.bool(),
        window: (rng.u8(..4) == 0).then(|| rng.usize(4..100)),
        softcap: (rng.u8(..4) == 0).then_some(2.5),
        mask: [Mask::None, Mask::None, Mask::Boolean, Mask::Additive][rng.usize(..4)],
        key_lengths: rng
            .bool()
            .then(|| vec![rng.u32(8..=keys as u32), rng.u32(..2) * 9][..batch].into()),
        offsets: (rng.u8(..4) == 0).then(|| [0].into_iter().chain(ends).collect()),
        gap: [None, Some(0), Some(1), Some(8)][rng.usize(..4)],
    }
}

pub fn seeded_options(target: &Target) -> Outcome {
    let (mut rng, is_gpu) = (Rng::with_seed(1), target.stream.device().capability().is_some());
    (0..if is_gpu { 80 } else { 16 }).try_for_each(|_| case::check(&seeded(&mut rng), target))
}

/// They reach each kernel, and go round its ring.
pub fn plans() -> impl Iterator<Item = Shape> {
    let shapes = [(64, 330, false), (40, 140, true), (128, 200, true), (130, 70, false)];
    shapes.into_iter().map(|(dimension, length, causal)| Shape {
        causal,
        ..Shape::new([1, 1, 1, length, length], dimension)
    })
}

pub fn every_plan(target: &Target) -> Outcome {
    // The portable kernel has no ring, and racecheck takes long over its many accesses.
    let is_needed = |shape: &Shape| target.kernels != Kernels::Portable || shape.sizes[3] < 200;
    plans().filter(is_needed).try_for_each(|shape| case::check(&shape, target))
}

pub fn long_sequences(target: &Target) -> Outcome {
    let shapes = [Shape::new([1, 1, 1, 30, 20_000], 64), Shape::new([1, 8, 1, 2500, 30], 128)];
    let causal = Shape { causal: true, ..Shape::new([1, 1, 1, 1100, 1100], 32) };
    shapes
        .into_iter()
        .chain([causal])
        .try_for_each(|shape| case::check_f32(&shape, target, &shape.arrays()))
}

pub fn finite_differences(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(2);
    (0..5).try_for_each(|_| case::finite_differences(&seeded(&mut rng), target))
}

/// Powers of two move the gradients and change no score, so each case is as accurate as the first.
pub fn scaled_inputs(target: &Target) -> Outcome {
    const DIMENSION: usize = 64;
    type Exponent = fn(usize, usize, usize) -> i32;
    let shape = Shape::new([1, 2, 2, 100, 90], DIMENSION);
    // Of an array's row and channel. The second head keeps its channels as they are.
    let exponents: [Exponent; 3] = [
        |array, _, _| [40, -40, 30, -70][array],
        |array, row, _| if array == 3 { -(row as i32 % 50) } else { 0 },
        |array, row, channel| {
            let is_first = row < [100, 90, 90, 100][array];
            (channel as i32 - 32) * [1, -1, 1, -1][array] * i32::from(is_first)
        },
    ];
    for exponent in exponents {
        let scaled = |array: usize, sign: i32, values: &[f32]| -> Vec<f32> {
            let factor =
                |at: usize| 2f32.powi(sign * exponent(array, at / DIMENSION, at % DIMENSION));
            values.iter().enumerate().map(|(at, x)| x * factor(at)).collect()
        };
        let arrays =
            Vec::from_iter(shape.arrays().iter().enumerate().map(|(array, x)| scaled(array, 1, x)));
        let (mut found, mut expected) =
            (case::results::<f32>(&shape, target, &arrays)?, shape.reference(&arrays));
        // Each channel, and each row of dQ, counts alike.
        for array in 0..3 {
            for (at, (found, expected)) in
                found[array].iter_mut().zip(&mut expected[array]).enumerate()
            {
                let (row, channel) = (at / DIMENSION, at % DIMENSION);
                let of_slope = if array == 0 { exponent(3, row, 32) } else { 0 };
                let factor =
                    2f32.powi(exponent(array, row, channel) - exponent(array, row, 32) - of_slope);
                (*found, *expected) = (*found * factor, *expected * f64::from(factor));
            }
        }
        case::compare(&found, expected, Shape::TOLERANCE)?;
    }
    Ok(())
}

pub fn what_is_not_finite(target: &Target) -> Outcome {
    for dimension in [64, 128] {
        let plain = Shape::new([1, 1, 1, 80, 100], dimension);
        let shape = Shape { mask: Mask::Boolean, key_lengths: Some(vec![90]), ..plain.clone() };
        let mut arrays = shape.arrays();
        let hidden = [(0, 2), (3, 2), (1, 3), (2, 3), (1, 95), (2, 99)];
        for ((array, row), poison) in hidden.into_iter().zip([f32::NAN, f32::INFINITY].repeat(3)) {
            arrays[array][row * dimension + 5] = poison;
        }
        case::check_f32(&shape, target, &arrays)?;

        // A loss scaler has to see its overflow.
        let mut arrays = plain.arrays();
        arrays[3][7 * dimension] = f32::INFINITY;
        let found = case::results::<f32>(&plain, target, &arrays)?;
        ensure!([found[0][7 * dimension], found[1][0], found[2][0]].iter().all(|x| !x.is_finite()));
        ensure!(found[0][8 * dimension..].iter().all(|x| x.is_finite()));
    }
    Ok(())
}

pub fn zero_sizes(target: &Target) -> Outcome {
    let sizes =
        [[0, 2, 1, 5, 5], [2, 0, 2, 5, 5], [2, 0, 0, 5, 5], [2, 2, 1, 0, 5], [2, 2, 1, 5, 0]];
    let narrow = [[0, 8], [8, 0], [0, 0]]
        .map(|dimensions| Shape { dimensions, ..Shape::new([1, 2, 1, 5, 7], 0) });
    sizes
        .map(|sizes| Shape::new(sizes, 8))
        .into_iter()
        .chain(narrow)
        .try_for_each(|shape| case::check(&shape, target))
}

/// One array of `len` zeros serves as every input, and the gradients have their own.
fn queue_zeros<T: Float>(
    stream: &Stream,
    attention: Attention,
    [len, rows]: [usize; 2],
) -> Result<()> {
    let (x, logs) = (stream.zeros::<T>(len)?, stream.zeros(rows)?);
    let (mut d_q, mut d_k, mut d_v) = (stream.zeros(len)?, stream.zeros(len)?, stream.zeros(len)?);
    let gradients = AttentionGradients::new(&x, &logs, &x).q(&mut d_q).k(&mut d_k).v(&mut d_v);
    attention.backward(stream, &x, &x, &x, AttentionExtras::new(), gradients)
}

pub fn memory_is_linear(target: &Target) -> Outcome {
    const TOKENS: usize = 1 << 14;
    let attention = Attention::new(1, 1, TOKENS, TOKENS, 64).kernels(target.kernels);
    let bytes = workspace(&target.stream, |stream| {
        queue_zeros::<f32>(stream, attention, [TOKENS * 64, TOKENS])
    })?;
    ensure!(bytes < 9 * TOKENS * 64 * size_of::<f32>(), "it took {bytes} bytes");
    Ok(())
}

/// Every grid is within its limits, whether or not the arrays would fit.
pub fn dry_run() -> Outcome {
    let (stream, mut rng) = (Device::dry_run(Profile::h100()).stream()?, Rng::with_seed(3));
    for _ in 0..1000 {
        let [heads, tokens, dimension] =
            [24.0, 22.0, 8.0].map(|bits| (rng.f64() * bits).exp2() as usize);
        let attention = Attention::new(1, heads, tokens, tokens, dimension);
        queue_zeros::<bf16>(&stream, attention, [heads * tokens * dimension, heads * tokens])?;
    }
    Ok(())
}

/// With scores of zero, each key's dV is the mean of dO. Only the last query has a dO.
pub fn past_32_bits(gpu: &Device) -> Outcome {
    const HEADS: usize = (1 << 19) + 1;
    const LEN: usize = HEADS * 64 * 128;
    let stream = gpu.stream()?;
    let (zeros, mut d_out, mut d_v) =
        (stream.zeros::<bf16>(LEN)?, stream.zeros(LEN)?, stream.zeros(LEN)?);
    let mut logs = stream.zeros(HEADS * 64)?;
    stream.fill(&mut logs, 64f32.ln())?;
    for (kernels, mean) in [(Kernels::Auto, 2.0), (Kernels::Portable, 3.0)] {
        stream.fill(d_out.slice_mut(LEN - 128..)?, bf16::from_f32(64.0 * mean))?;
        let gradients = AttentionGradients::new(&zeros, &logs, &d_out).v(&mut d_v);
        let attention = Attention::new(1, HEADS, 64, 64, 128).kernels(kernels);
        attention.backward(&stream, &zeros, &zeros, &zeros, AttentionExtras::new(), gradients)?;
        let ends = stream.download(d_v.slice(LEN - 64 * 128 - 1..)?)?;
        ensure!(ends[0] == bf16::ZERO && ends[1..].iter().all(|x| x.to_f32() == mean));
    }
    drop((zeros, d_out, d_v));
    Ok(gpu.trim()?)
}

pub fn refusals(Target { stream, .. }: &Target) -> Outcome {
    let (x, mut spare) = (stream.zeros::<f32>(48)?, stream.zeros::<f32>(48)?);
    let (attention, none) = (Attention::new(1, 2, 6, 6, 4), AttentionExtras::new);
    let run = |attention: Attention, extras, gradients| {
        attention.backward(stream, &x, &x, &x, extras, gradients)
    };
    let (saved, short) = (|| AttentionGradients::new(&x, &x, &x), x.slice(..11)?);
    let (mut few, mut logs) = (stream.zeros(47)?, stream.zeros(12)?);
    let dense = [48, 24, 4];
    for (extras, gradients, words) in [
        (none(), saved().k(&mut few), "the gradient of K has 47"),
        (
            none(),
            saved().v(&mut spare).strides(dense, dense, [0, 0, 4], dense),
            "of V has the strides",
        ),
        (none(), AttentionGradients::new(&x, &x, short), "the gradient of the output has 11"),
        (none(), AttentionGradients::new(&x, short, &x), "the log-sum-exp has 11"),
        (none().log_sum_exp(&mut logs), saved(), "the extras may not have one"),
    ] {
        assert_error(run(attention, extras, gradients), ErrorKind::InvalidInput, &[words]);
    }
    assert_error(run(attention.pages(1, 6), none(), saved()), ErrorKind::Unsupported, &["paged"]);
    Ok(())
}
