//! A problem with its data, and ways to run and check it.

use std::fmt;

use cudalane::{Buffer, View};
use cudalane_ops::{Attention, AttentionExtras};
use testkit::{Context, Outcome, Rng, anyhow, ensure, gaussian, relative_error};

use crate::common::Target;
use crate::number::Number;
use crate::placement::{Layout, Placement};
use crate::reference;

/// A NaN that no arithmetic produces. It fills the output, the gaps in every array, and the parts
/// of K and V that are past a length or on no one's page.
pub const POISON: f32 = f32::from_bits(0x7fde_adad);
/// The bound on the relative error in f32 where scores are of ordinary size.
pub const TOLERANCE: f64 = 1e-6;

/// A dense array, which broadcasts along each axis whose size is 1.
#[derive(Clone)]
pub struct Mask {
    pub is_additive: bool,
    pub sizes: [usize; 4],
    /// What it adds to the scores. A boolean mask has only zero and minus infinity.
    pub terms: Vec<f32>,
}

impl Mask {
    pub fn strides(&self) -> [usize; 4] {
        let stride = |axis: usize| self.sizes[axis + 1..].iter().product();
        std::array::from_fn(|axis| if self.sizes[axis] == 1 { 0 } else { stride(axis) })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub window: Option<usize>,
    pub softcap: Option<f32>,
    pub key_lengths: Option<Vec<usize>>,
    /// Packs so many of each entry's queries.
    pub query_counts: Option<Vec<usize>>,
    pub page_size: Option<usize>,
    pub log_sum_exp: bool,
}

/// The arrays are dense, with room for `queries` and `keys` in each batch entry.
#[derive(Clone)]
pub struct Case {
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub dimension: usize,
    pub value_dimension: usize,
    pub causal: bool,
    pub scale: f32,
    pub options: Options,
    pub mask: Option<Mask>,
    pub q: Vec<f32>,
    pub k: Vec<f32>,
    pub v: Vec<f32>,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key_heads, keys, value_dimension, causal, scale, options, .. } = self;
        let q = [self.batch, self.heads, self.queries, self.dimension];
        write!(
            f,
            "{q:?} on {keys} keys in {key_heads} heads, with {value_dimension} channels of V"
        )?;
        let mask = self.mask.as_ref().map(|mask| (mask.is_additive, mask.sizes));
        write!(f, ", causal {causal}, scale {scale:e}, mask {mask:?}, {options:?}")
    }
}

/// Dense arrays, with zeros for the queries that an entry does not have.
pub struct Results<T> {
    pub out: Vec<T>,
    pub log_sum_exp: Vec<T>,
}

impl Case {
    /// Gaussian data, with `group` query heads for each of `key_heads`.
    pub fn new(shape: [usize; 5], group: usize, causal: bool, rng: &mut Rng) -> Self {
        let [batch, key_heads, queries, keys, dimension] = shape;
        let heads = key_heads * group;
        let q = gaussian(rng, batch * heads * queries * dimension);
        let [k, v] = [(); 2].map(|()| gaussian(rng, batch * key_heads * keys * dimension));
        let scale = (dimension.max(1) as f32).sqrt().recip();
        let (value_dimension, options, mask) = (dimension, Options::default(), None);
        Self {
            batch,
            heads,
            key_heads,
            queries,
            keys,
            dimension,
            value_dimension,
            causal,
            scale,
            options,
            mask,
            q,
            k,
            v,
        }
    }

    /// How many queries and keys a batch entry has.
    pub fn sizes_of(&self, entry: usize) -> [usize; 2] {
        let size = |sizes: &Option<Vec<usize>>, most| sizes.as_ref().map_or(most, |all| all[entry]);
        [size(&self.options.query_counts, self.queries), size(&self.options.key_lengths, self.keys)]
    }

    /// The operation, for dense arrays.
    pub fn attention(&self, target: &Target) -> Attention {
        let attention =
            Attention::new(self.batch, self.heads, self.queries, self.keys, self.dimension)
                .key_heads(self.key_heads)
                .value_dimension(self.value_dimension)
                .causal(self.causal)
                .scale(self.scale)
                .kernels(target.kernels);
        let attention = self.options.window.into_iter().fold(attention, Attention::window);
        let attention = self.options.softcap.into_iter().fold(attention, Attention::softcap);
        self.mask.iter().map(Mask::strides).fold(attention, Attention::mask_strides)
    }

    /// The query offsets, which leave out one packed query at each end, and their total.
    fn packing(&self) -> Option<(Vec<usize>, usize)> {
        let mut offsets = vec![1];
        for (entry, count) in self.options.query_counts.as_ref()?.iter().enumerate() {
            offsets.push(offsets[entry] + count);
        }
        let total = offsets[self.batch] + 1;
        Some((offsets, total))
    }

    /// A shuffled block table, with nonsense past each length, and the pages' number and size.
    fn paging(&self) -> Option<(Vec<usize>, [usize; 2])> {
        let size = self.options.page_size?;
        let width = self.keys.div_ceil(size);
        let mut table: Vec<_> = (0..self.batch * width + 1).collect();
        Rng::with_seed(0).shuffle(&mut table);
        table.pop();
        let unused = |&(at, _): &(usize, _)| at % width * size >= self.sizes_of(at / width)[1];
        table.iter_mut().enumerate().filter(unused).for_each(|(at, page)| *page = 0xffff_ffff - at);
        Some((table, [self.batch * width + 1, size]))
    }

    /// Runs with Q, K, V and the output in `layouts`. Fails if a gap in an output is written.
    pub fn run_as<T: Number>(
        &self,
        target: &Target,
        layouts: [Layout; 4],
    ) -> anyhow::Result<Results<f32>> {
        let (packing, paging) = (self.packing(), self.paging());
        let like_q = |dimension, layout| {
            let stored =
                packing.as_ref().map_or([self.batch, self.queries], |packing| [1, packing.1]);
            let find = |entry: usize, query| match &packing {
                Some((offsets, _)) => {
                    (query < self.sizes_of(entry)[0]).then_some([0, offsets[entry] + query])
                }
                None => Some([entry, query]),
            };
            Placement::new([self.batch, self.heads, self.queries, dimension], stored, layout, find)
        };
        let like_k = |dimension, layout| {
            let stored = paging.as_ref().map_or([self.batch, self.keys], |paging| paging.1);
            let find = |entry: usize, key: usize| {
                (key < self.sizes_of(entry)[1]).then(|| match &paging {
                    Some((table, [_, size])) => {
                        [table[entry * self.keys.div_ceil(*size) + key / size], key % size]
                    }
                    None => [entry, key],
                })
            };
            Placement::new([self.batch, self.key_heads, self.keys, dimension], stored, layout, find)
        };
        let (q, k) = (like_q(self.dimension, layouts[0]), like_k(self.dimension, layouts[1]));
        let (v, out) =
            (like_k(self.value_dimension, layouts[2]), like_q(self.value_dimension, layouts[3]));
        let totals = like_q(1, Layout::Dense);

        let stream = &target.stream;
        let upload = |values: &[f32]| stream.upload(&T::convert(values));
        let upload_words = |words: Option<&Vec<usize>>| {
            words
                .map(|all| stream.upload(&all.iter().map(|&word| word as u32).collect::<Vec<_>>()))
                .transpose()
        };
        let lengths = upload_words(self.options.key_lengths.as_ref())?;
        let offsets = upload_words(packing.as_ref().map(|packing| &packing.0))?;
        let table = upload_words(paging.as_ref().map(|paging| &paging.0))?;
        let mask = |additive| self.mask.as_ref().filter(|mask| mask.is_additive == additive);
        let additive = mask(true).map(|mask| upload(&mask.terms)).transpose()?;
        let seen = |(at, term): (usize, &f32)| if *term == 0.0 { 1 << (at % 8) } else { 0u8 };
        let boolean =
            mask(false).map(|mask| mask.terms.iter().enumerate().map(seen).collect::<Vec<_>>());
        let boolean = boolean.map(|bytes| stream.upload(&bytes)).transpose()?;
        let (mut result, mut log_sum_exp) =
            (upload(&out.scatter(&[]))?, stream.upload(&totals.scatter(&[]))?);

        let mut extras = AttentionExtras::new();
        extras = viewed(&lengths).fold(extras, AttentionExtras::key_lengths);
        extras = viewed(&offsets).fold(extras, AttentionExtras::query_offsets);
        extras = viewed(&table).fold(extras, AttentionExtras::block_table);
        extras = viewed(&boolean).fold(extras, AttentionExtras::boolean_mask);
        extras = viewed(&additive).fold(extras, AttentionExtras::additive_mask);
        if self.options.log_sum_exp {
            extras = extras.log_sum_exp(&mut log_sum_exp);
        }
        let mut attention = self.attention(target);
        attention = packing.iter().fold(attention, |one, packing| one.packed_queries(packing.1));
        attention =
            paging.iter().fold(attention, |one, (_, [pages, size])| one.pages(*pages, *size));
        attention
            .q_strides(q.strides)
            .k_strides(k.strides)
            .v_strides(v.strides)
            .out_strides(out.strides)
            .run_with(
                stream,
                upload(&q.scatter(&self.q))?.slice(q.start..)?,
                upload(&k.scatter(&self.k))?.slice(k.start..)?,
                upload(&v.scatter(&self.v))?.slice(v.start..)?,
                extras,
                result.slice_mut(out.start..)?,
            )?;
        let result = stream.download(&result)?.into_iter().map(T::into).collect();
        let (out, log_sum_exp) = (out.gather(result, T::round(POISON)))
            .zip(totals.gather(stream.download(&log_sum_exp)?, POISON))
            .with_context(|| format!("{self} in {layouts:?} wrote between the rows"))?;
        Ok(Results { out, log_sum_exp })
    }

    pub fn run(&self, target: &Target) -> anyhow::Result<Vec<f32>> {
        Ok(self.run_as::<f32>(target, [Layout::Dense; 4])?.out)
    }

    /// The same problem, with data that `T` holds exactly.
    fn rounded<T: Number>(&self) -> Self {
        let mut case = self.clone();
        let terms = case.mask.iter_mut().map(|mask| &mut mask.terms);
        let arrays = [&mut case.q, &mut case.k, &mut case.v].into_iter().chain(terms);
        arrays.flatten().for_each(|value| *value = T::round(*value));
        case
    }

    /// Runs in each of `layouts`, and compares with f64. Just what is not finite there must not be.
    pub fn check_as<T: Number>(&self, target: &Target, layouts: &[[Layout; 4]]) -> Outcome {
        let case = self.rounded::<T>();
        let exact = reference::results(&case);
        let (bound, bound_on_logs) = if size_of::<T>() == 4 {
            (TOLERANCE, 2.0 * TOLERANCE)
        } else {
            // The errors of a few elements are far from their average.
            let (peer, exact) = finite(&reference::tensor_cores::<T>(&case), &exact.out)?;
            let luck = 4.0 * T::ROUNDING / (exact.len() as f64).sqrt();
            (1.5 * relative_error(&peer, &exact) + luck, 2e-3)
        };
        for &layouts in layouts {
            let (results, what) =
                (case.run_as::<T>(target, layouts)?, || format!("{self} in {layouts:?}"));
            let (out, expected) = finite(&results.out, &exact.out).with_context(what)?;
            within(&out, &expected, bound, what())?;
            if self.options.log_sum_exp {
                let (logs, expected) =
                    finite(&results.log_sum_exp, &exact.log_sum_exp).with_context(what)?;
                for (log, expected) in logs.into_iter().zip(expected) {
                    let error = (f64::from(log) - expected).abs() / (1.0 + expected.abs());
                    ensure!(
                        error <= bound_on_logs,
                        "{}: a log-sum-exp is {log}, not {expected}",
                        what()
                    );
                }
            }
        }
        Ok(())
    }

    pub fn check_in(&self, target: &Target, layouts: &[[Layout; 4]]) -> Outcome {
        self.check_as::<f32>(target, layouts)
    }

    pub fn check(&self, target: &Target) -> Outcome {
        self.check_in(target, &[[Layout::Dense; 4]])
    }
}

fn viewed<T: bytemuck::Pod>(buffer: &Option<Buffer<T>>) -> impl Iterator<Item = View<'_, T>> {
    buffer.iter().map(Buffer::view)
}

/// The elements that are finite in `exact`. Each other one must be the same in `result`, or NaN for
/// plus infinity.
fn finite(result: &[f32], exact: &[f64]) -> anyhow::Result<(Vec<f32>, Vec<f64>)> {
    let pairs = result.iter().copied().zip(exact.iter().copied());
    for (at, (result, exact)) in pairs.clone().enumerate().filter(|(_, pair)| !pair.1.is_finite()) {
        let matches = f64::from(result) == exact || result.is_nan() && exact != f64::NEG_INFINITY;
        ensure!(matches, "element {at} is {result}, not {exact}");
    }
    Ok(pairs.filter(|pair| pair.1.is_finite()).unzip())
}

pub fn within(result: &[f32], exact: &[f64], bound: f64, what: impl fmt::Display) -> Outcome {
    let error = relative_error(result, exact);
    ensure!(error <= bound, "{what}: the error is {error:.2e}, over {bound:.2e}");
    Ok(())
}
