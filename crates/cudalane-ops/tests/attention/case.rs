//! A problem with its data, and ways to run and check it.

use std::fmt;

use cudalane_ops::Attention;
use testkit::{Outcome, Rng, anyhow, ensure, gaussian, relative_error};

use crate::common::Target;
use crate::reference;

/// A NaN that no arithmetic produces. It fills the output, and the gaps in every array.
pub const POISON: f32 = f32::from_bits(0x7fc0_dead);
/// The bound on the relative error where scores are of ordinary size.
pub const TOLERANCE: f64 = 1e-6;

/// How an array lies in its buffer.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Dense,
    /// `[batch, sequence, heads, dimension]`.
    SequenceFirst,
    /// Starts at `buffer[gap..]`, and leaves `gap` elements after each row, head and batch entry.
    Gaps(usize),
}

impl Layout {
    pub fn draw(rng: &mut Rng) -> Self {
        [Self::Dense, Self::SequenceFirst, Self::Gaps(1), Self::Gaps(4)][rng.usize(..4)]
    }
}

/// Where an array of `[batch, heads, positions, dimension]` lies.
struct Placement {
    sizes: [usize; 4],
    start: usize,
    strides: [usize; 3],
}

impl Placement {
    fn new(sizes: [usize; 4], layout: Layout) -> Self {
        let [_, heads, positions, dimension] = sizes;
        let spaced = |gap| {
            let head = positions * (dimension + gap) + gap;
            (gap, [heads * head + gap, head, dimension + gap])
        };
        let (start, strides) = match layout {
            Layout::Dense => spaced(0),
            Layout::Gaps(gap) => spaced(gap),
            Layout::SequenceFirst => {
                (0, [positions * heads * dimension, dimension, heads * dimension])
            }
        };
        Self { sizes, start, strides }
    }

    /// Each element's place in the buffer, in dense order.
    fn places(&self) -> impl Iterator<Item = usize> {
        let [batch, heads, positions, dimension] = self.sizes;
        (0..batch * heads * positions).flat_map(move |row| {
            let index = [row / positions / heads, row / positions % heads, row % positions];
            let first = self.start + (0..3).map(|i| index[i] * self.strides[i]).sum::<usize>();
            first..first + dimension
        })
    }

    /// A buffer that ends with the last element, and holds poison except for `values`.
    fn scatter(&self, values: &[f32]) -> Vec<f32> {
        let mut buffer = vec![POISON; self.places().max().map_or(self.start, |last| last + 1)];
        self.places().zip(values).for_each(|(place, &value)| buffer[place] = value);
        buffer
    }
}

/// The arrays are dense.
#[derive(Clone)]
pub struct Case {
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub dimension: usize,
    pub causal: bool,
    pub scale: f32,
    pub q: Vec<f32>,
    pub k: Vec<f32>,
    pub v: Vec<f32>,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key_heads, keys, causal, scale, .. } = self;
        let q = self.like_q();
        write!(f, "{q:?} on {keys} keys in {key_heads} heads, causal {causal}, scale {scale:e}")
    }
}

impl Case {
    /// Gaussian data, with `group` query heads for each of `key_heads`.
    pub fn new(shape: [usize; 5], group: usize, causal: bool, rng: &mut Rng) -> Self {
        let [batch, key_heads, queries, keys, dimension] = shape;
        let heads = key_heads * group;
        let q = gaussian(rng, batch * heads * queries * dimension);
        let [k, v] = [(); 2].map(|()| gaussian(rng, batch * key_heads * keys * dimension));
        let scale = (dimension.max(1) as f32).sqrt().recip();
        Self { batch, heads, key_heads, queries, keys, dimension, causal, scale, q, k, v }
    }

    fn like_q(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.dimension]
    }

    /// The operation, for dense arrays.
    pub fn attention(&self, target: &Target) -> Attention {
        Attention::new(self.batch, self.heads, self.queries, self.keys, self.dimension)
            .key_heads(self.key_heads)
            .causal(self.causal)
            .scale(self.scale)
            .kernels(target.kernels)
    }

    /// Runs with Q, K, V and the output in `layouts`. Fails if a gap in the output is written.
    pub fn run_in(&self, target: &Target, layouts: [Layout; 4]) -> anyhow::Result<Vec<f32>> {
        let like_k = [self.batch, self.key_heads, self.keys, self.dimension];
        let sizes = [self.like_q(), like_k, like_k, self.like_q()];
        let [q, k, v, out] = [0, 1, 2, 3].map(|i| Placement::new(sizes[i], layouts[i]));
        let stream = &target.stream;
        let mut result = stream.upload(&out.scatter(&[]))?;
        self.attention(target)
            .q_strides(q.strides)
            .k_strides(k.strides)
            .v_strides(v.strides)
            .out_strides(out.strides)
            .run(
                stream,
                stream.upload(&q.scatter(&self.q))?.slice(q.start..)?,
                stream.upload(&k.scatter(&self.k))?.slice(k.start..)?,
                stream.upload(&v.scatter(&self.v))?.slice(v.start..)?,
                result.slice_mut(out.start..)?,
            )?;
        let mut result = stream.download(&result)?;
        let dense = out.places().map(|at| std::mem::replace(&mut result[at], POISON)).collect();
        let untouched = result.iter().all(|value| value.to_bits() == POISON.to_bits());
        ensure!(untouched, "{self} in {layouts:?} wrote between the rows");
        Ok(dense)
    }

    pub fn run(&self, target: &Target) -> anyhow::Result<Vec<f32>> {
        self.run_in(target, [Layout::Dense; 4])
    }

    /// Runs in each of `layouts`, and compares with f64.
    pub fn check_in(&self, target: &Target, layouts: &[[Layout; 4]]) -> Outcome {
        let exact = reference::exact(self);
        layouts.iter().try_for_each(|&layouts| {
            let result = self.run_in(target, layouts)?;
            within(&result, &exact, TOLERANCE, format_args!("{self} in {layouts:?}"))
        })
    }

    pub fn check(&self, target: &Target) -> Outcome {
        self.check_in(target, &[[Layout::Dense; 4]])
    }
}

pub fn within(result: &[f32], exact: &[f64], bound: f64, what: impl fmt::Display) -> Outcome {
    let error = relative_error(result, exact);
    ensure!(error <= bound, "{what}: the error is {error:.2e}, over {bound:.2e}");
    Ok(())
}
