//! Fused scaled dot-product attention.

mod backward;
mod cpu;
mod extras;
mod kernels;
mod layout;
mod plan;
mod problem;

use cudalane::{DeviceKind, Result, Stream, View, ViewMut};

use crate::{Float, Kernels};
pub use backward::AttentionGradients;
pub use extras::AttentionExtras;
pub(crate) use kernels::units;
use problem::{Pages, Problem};

/// `out = softmax(scale · Q·Kᵀ) · V`, for arrays of `[batch, heads, sequence, dimension]`.
///
/// The score matrix is never stored, so memory is linear in the sequence. The arrays are of `f32`,
/// `bf16` or `f16`, and the sums are in f32. Results repeat bit for bit on the same device. What is
/// masked out cannot reach them, even if it is NaN.
///
/// [`run_with`](Self::run_with) adds what serving a model needs: key lengths on the device, packed
/// queries, a paged KV cache and masks.
///
/// ```
/// use cudalane::Device;
/// use cudalane_ops::Attention;
///
/// let stream = Device::cpu().stream()?;
/// // Two queries and two keys, of one channel each.
/// let q = stream.upload(&[0.0f32, 0.0])?;
/// let k = stream.upload(&[1.0f32, 2.0])?;
/// let v = stream.upload(&[10.0f32, 20.0])?;
/// let mut out = stream.zeros::<f32>(2)?;
/// Attention::new(1, 1, 2, 2, 1).causal(true).run(&stream, &q, &k, &v, &mut out)?;
/// assert_eq!(stream.download(&out)?, [10.0, 15.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[doc(alias = "SDPA", alias = "scaled_dot_product_attention", alias = "FlashAttention")]
#[doc(alias = "online softmax", alias = "KV cache", alias = "MHA")]
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "nothing happens until `run` is called"]
pub struct Attention {
    batch: usize,
    heads: usize,
    key_heads: usize,
    queries: usize,
    keys: usize,
    dimension: usize,
    value_dimension: usize,
    scale: Option<f32>,
    softcap: Option<f32>,
    causal: bool,
    window: Option<usize>,
    packed_queries: Option<usize>,
    pages: Option<Pages>,
    q_strides: Option<[usize; 3]>,
    k_strides: Option<[usize; 3]>,
    v_strides: Option<[usize; 3]>,
    out_strides: Option<[usize; 3]>,
    mask_strides: Option<[usize; 4]>,
    kernels: Kernels,
}

impl Attention {
    /// Attention from Q, `[batch, heads, queries, dimension]`, to K and V, which are
    /// `[batch, heads, keys, dimension]`. The output has Q's shape. `dimension` is at most 256.
    pub fn new(batch: usize, heads: usize, queries: usize, keys: usize, dimension: usize) -> Self {
        Self {
            batch,
            heads,
            key_heads: heads,
            queries,
            keys,
            dimension,
            value_dimension: dimension,
            scale: None,
            softcap: None,
            causal: false,
            window: None,
            packed_queries: None,
            pages: None,
            q_strides: None,
            k_strides: None,
            v_strides: None,
            out_strides: None,
            mask_strides: None,
            kernels: Kernels::Auto,
        }
    }

    /// Gives K and V only `key_heads` heads, which must divide Q's. Each serves a run of adjacent
    /// query heads.
    #[doc(alias = "GQA", alias = "MQA", alias = "num_kv_heads")]
    pub fn key_heads(self, key_heads: usize) -> Self {
        Self { key_heads, ..self }
    }

    /// Gives V and the output `value_dimension` channels, at most 256, instead of Q's and K's
    /// number.
    #[doc(alias = "head_dim_v", alias = "v_head_dim", alias = "MLA")]
    pub fn value_dimension(self, value_dimension: usize) -> Self {
        Self { value_dimension, ..self }
    }

    /// Multiplies the scores by `scale`, any finite number, instead of by `1 / √dimension`.
    #[doc(alias = "softmax_scale")]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Replaces each scaled score by `cap · tanh(score / cap)`, before any mask. `cap` is finite
    /// and above zero.
    #[doc(alias = "attn_logit_softcapping", alias = "logits_soft_cap")]
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// Lets query `i` see only the keys up to `i + keys - queries`, so that the last query sees
    /// them all. A query that sees no key gives zeros.
    #[doc(alias = "is_causal")]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Lets a query see only the key at its own position and the `keys - 1` before it. Positions
    /// are those of the [`causal`](Self::causal) mask, which this implies. `keys` is at least 1.
    #[doc(alias = "sliding_window", alias = "window_size", alias = "local attention")]
    pub fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    /// Makes Q and the output `[total, heads, dimension]`, with the batch entries' queries one
    /// after another. [`query_offsets`](AttentionExtras::query_offsets) says where each entry's
    /// lie, and `queries` is the most that one has. The batch strides of both arrays are not used.
    #[doc(alias = "varlen", alias = "total_q", alias = "THD")]
    pub fn packed_queries(self, total: usize) -> Self {
        Self { packed_queries: Some(total), ..self }
    }

    /// Makes K and V a paged cache of `[pages, key_heads, page_size, dimension]`, whose strides are
    /// between pages, heads and positions. [`block_table`](AttentionExtras::block_table) says which
    /// pages each batch entry has.
    #[doc(alias = "PagedAttention", alias = "page_size", alias = "block_size")]
    pub fn pages(self, pages: usize, page_size: usize) -> Self {
        Self { pages: Some(Pages { count: pages, size: page_size }), ..self }
    }

    /// Sets the distances, in elements, between Q's batch entries, heads and queries. Channels are
    /// always adjacent, and the default is a dense array.
    ///
    /// For an array of `[batch, queries, heads, dimension]` they are
    /// `[queries * heads * dimension, dimension, heads * dimension]`. A stride of zero broadcasts.
    pub fn q_strides(self, strides: [usize; 3]) -> Self {
        Self { q_strides: Some(strides), ..self }
    }

    /// As [`q_strides`](Self::q_strides), for K.
    pub fn k_strides(self, strides: [usize; 3]) -> Self {
        Self { k_strides: Some(strides), ..self }
    }

    /// As [`q_strides`](Self::q_strides), for V.
    pub fn v_strides(self, strides: [usize; 3]) -> Self {
        Self { v_strides: Some(strides), ..self }
    }

    /// As [`q_strides`](Self::q_strides), for the output. Its axes must nest in some order, so that
    /// rows cannot overlap. Elements between rows are left as they are.
    pub fn out_strides(self, strides: [usize; 3]) -> Self {
        Self { out_strides: Some(strides), ..self }
    }

    /// Sets the distances, in elements, between the batch entries, heads, queries and keys of a
    /// [boolean](AttentionExtras::boolean_mask) or [additive](AttentionExtras::additive_mask) mask.
    /// The default is a dense array, and a stride of zero broadcasts: `[keys, 0, 0, 1]` is a
    /// padding mask of `[batch, keys]`. Packed queries count from the first of their entry.
    pub fn mask_strides(self, strides: [usize; 4]) -> Self {
        Self { mask_strides: Some(strides), ..self }
    }

    /// Forces a family of GPU kernels.
    pub fn kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// Queues the operation on `stream`, without waiting for it.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if an array is too short for its shape
    /// and strides, the heads do not group, the scale, the soft cap or the window is out of range,
    /// or the output's rows overlap; or if a dimension is above 256, or `keys` or
    /// `queries * heads / key_heads` is above 2³⁰.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if an array does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'a, T>>,
        k: impl Into<View<'a, T>>,
        v: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run_with(stream, q, k, v, AttentionExtras::new(), out)
    }

    /// As [`run`](Self::run), with further arrays.
    ///
    /// ```
    /// use cudalane_ops::{Attention, AttentionExtras};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// // Two sequences of 3 keys and 1, in a cache of three pages of 2. A key has one channel.
    /// let (lengths, table) = (stream.upload(&[3, 1])?, stream.upload(&[2, 0, 1, 0])?);
    /// let (q, k) = (stream.zeros::<f32>(2)?, stream.zeros(6)?);
    /// let v = stream.upload(&[6.0, f32::NAN, 7.0, f32::NAN, 1.0, 2.0])?;
    /// let mut out = stream.zeros(2)?;
    /// let extras = AttentionExtras::new().key_lengths(&lengths).block_table(&table);
    /// Attention::new(2, 1, 1, 4, 1).pages(3, 2).run_with(&stream, &q, &k, &v, extras, &mut out)?;
    /// assert_eq!(stream.download(&out)?, [3.0, 7.0]);
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `run`, and [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if one of the
    /// `extras` has the wrong length, there are two masks, or the call has only one of
    /// `packed_queries` and `query_offsets`, or of `pages` and `block_table`.
    pub fn run_with<'a, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'a, T>>,
        k: impl Into<View<'a, T>>,
        v: impl Into<View<'a, T>>,
        extras: AttentionExtras<'a, T>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let ([q, k, v], out) = ([q.into(), k.into(), v.into()], out.into());
        let lengths = [q.len(), k.len(), v.len(), out.len()];
        let Some(problem) = Problem::check(self, T::ELEMENT_TYPE, lengths, extras.lengths())?
        else {
            return Ok(());
        };
        if stream.device().kind() == DeviceKind::Cpu {
            return cpu::queue(stream, problem, [q, k, v], extras, out);
        }
        let (inputs, out) = kernels::arrays([q, k, v], extras, out)?;
        plan::run(stream, &problem, self.kernels, inputs, out)
    }
}
