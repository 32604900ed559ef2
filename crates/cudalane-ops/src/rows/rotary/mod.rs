//! Rotary position embedding, and the append to a KV cache.

mod cpu;
mod plan;
mod problem;

use cudalane::{Result, Stream, View, ViewMut};

pub(crate) use self::plan::units;
use self::problem::{CHECKS, Problem};
use super::host;
use crate::Float;

/// Rotates Q and K in place, in an array of `[tokens, heads + 2 · key_heads, dimension]` that holds
/// each token's heads of Q, then of K, then of V. It can also append K and V to their caches.
///
/// Each pair of channels (x, y) becomes (x·cos − y·sin, y·cos + x·sin). The cosines and sines come
/// from a table that the caller fills, so any scaling of the frequencies works. Its row for a
/// position has the cosine of each pair, then the sine of each. A position past the table's last
/// whole row makes the rotated channels NaN.
///
/// ```
/// use cudalane_ops::Rotary;
///
/// let stream = cudalane::Device::auto()?.stream()?;
/// // Position 1 is a quarter turn.
/// let table = stream.upload(&[1.0, 0.0, 0.0, 1.0])?;
/// let (positions, slots) = (stream.upload(&[1])?, stream.upload(&[1])?);
/// let mut qkv = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// let (mut k, mut v) = (stream.zeros(4)?, stream.zeros(4)?);
/// let rotary = Rotary::new(1, 1, 2).pages(1, 2);
/// rotary.run_and_append(&stream, &table, &positions, &slots, &mut qkv, (&mut k, &mut v))?;
/// assert_eq!(stream.download(&qkv)?, [-2.0, 1.0, -4.0, 3.0, 5.0, 6.0]);
/// assert_eq!(stream.download(&k)?, [0.0, 0.0, -4.0, 3.0]);
/// assert_eq!(stream.download(&v)?, [0.0, 0.0, 5.0, 6.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until `run` is called"]
#[doc(alias = "RoPE", alias = "rotary_embedding", alias = "reshape_and_cache", alias = "KV cache")]
pub struct Rotary {
    tokens: usize,
    heads: usize,
    key_heads: usize,
    dimension: usize,
    rotary_dimension: usize,
    is_interleaved: bool,
    stride: Option<usize>,
    cache: Option<[usize; 2]>,
    cache_strides: [Option<[usize; 3]>; 2],
}

/// The table, the positions, the packed array, and perhaps the slots with the caches of K and V.
type Operands<'a, T> = (
    View<'a, f32>,
    View<'a, u32>,
    ViewMut<'a, T>,
    Option<(View<'a, u32>, ViewMut<'a, T>, ViewMut<'a, T>)>,
);

impl Rotary {
    /// For `tokens` that have `heads` of Q, of `dimension` channels each, and as many of K and of V.
    pub fn new(tokens: usize, heads: usize, dimension: usize) -> Self {
        Self {
            tokens,
            heads,
            key_heads: heads,
            dimension,
            rotary_dimension: dimension,
            is_interleaved: false,
            stride: None,
            cache: None,
            cache_strides: [None; 2],
        }
    }

    /// Gives K and V `key_heads` heads each. With none, the array holds only what is rotated.
    #[doc(alias = "GQA", alias = "num_kv_heads")]
    pub fn key_heads(self, key_heads: usize) -> Self {
        Self { key_heads, ..self }
    }

    /// Rotates only the first so many channels of each head, which is an even number. It is also
    /// the length of the table's rows.
    #[doc(alias = "partial_rotary_factor", alias = "rotary_dim")]
    pub fn rotary_dimension(self, rotary_dimension: usize) -> Self {
        Self { rotary_dimension, ..self }
    }

    /// Whether pair i is channels 2i and 2i + 1, as in GPT-J. By default it is channels i and
    /// i + half the rotary dimension, as in transformers' Llama.
    #[doc(alias = "is_neox", alias = "rotate_half")]
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { is_interleaved: interleaved, ..self }
    }

    /// Sets the distance, in elements, from one token to the next. By default they are adjacent.
    pub fn row_stride(self, stride: usize) -> Self {
        Self { stride: Some(stride), ..self }
    }

    /// Gives each cache the shape `[pages, key_heads, page_size, dimension]`. A cache that is not
    /// paged has one page for each batch entry.
    #[doc(alias = "block_size")]
    pub fn pages(self, pages: usize, page_size: usize) -> Self {
        Self { cache: Some([pages, page_size]), ..self }
    }

    /// Sets the distances, in elements, between the pages, heads and positions of K's cache, as
    /// [`Attention::k_strides`](crate::Attention::k_strides) does. The axes must nest in some order.
    pub fn k_strides(self, strides: [usize; 3]) -> Self {
        Self { cache_strides: [Some(strides), self.cache_strides[1]], ..self }
    }

    /// As [`k_strides`](Self::k_strides), for V.
    pub fn v_strides(self, strides: [usize; 3]) -> Self {
        Self { cache_strides: [self.cache_strides[0], Some(strides)], ..self }
    }

    /// Queues the rotation of Q and K, at one of `positions` for each token. V is not touched, so a
    /// row stride may leave no room for it.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if `positions` or `qkv` is too short,
    /// tokens overlap or have more than 2³¹ elements, or the rotary dimension is odd or above the
    /// dimension.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if an array does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        table: impl Into<View<'a, f32>>,
        positions: impl Into<View<'a, u32>>,
        qkv: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.queue(stream, (table.into(), positions.into(), qkv.into(), None))
    }

    /// Like [`run`](Self::run), and copies each token's rotated K and its V to its slot in the
    /// caches. A slot is page · page_size + the position in that page.
    ///
    /// A token whose slot is past the last, such as `u32::MAX` for padding, is only rotated. Where
    /// tokens share a slot, each element of it comes from any one of them.
    ///
    /// # Errors
    /// Those of `run`, and [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if
    /// [`pages`](Self::pages) was not called, `slots` or a cache is too short, a cache's rows
    /// overlap, or a page has 2³² positions or more.
    pub fn run_and_append<'a, T: Float>(
        &self,
        stream: &Stream,
        table: impl Into<View<'a, f32>>,
        positions: impl Into<View<'a, u32>>,
        slots: impl Into<View<'a, u32>>,
        qkv: impl Into<ViewMut<'a, T>>,
        (k_cache, v_cache): (impl Into<ViewMut<'a, T>>, impl Into<ViewMut<'a, T>>),
    ) -> Result<()> {
        let caches = Some((slots.into(), k_cache.into(), v_cache.into()));
        self.queue(stream, (table.into(), positions.into(), qkv.into(), caches))
    }

    fn queue<T: Float>(&self, stream: &Stream, operands: Operands<T>) -> Result<()> {
        let problem = Problem::check(self, &operands)?;
        if problem.shape.is_empty() {
            return Ok(());
        }
        if host::takes::<T>(stream, operands.2.len()) {
            return stream.compute(CHECKS.0, operands, move |(table, positions, qkv, caches)| {
                cpu::rotate(&problem, table, positions, qkv);
                if let Some((slots, k, v)) = caches {
                    cpu::append(&problem, slots, qkv, [k, v]);
                }
                Ok(())
            });
        }
        plan::run(stream, &problem, operands)
    }
}
