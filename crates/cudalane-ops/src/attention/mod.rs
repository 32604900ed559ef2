//! Fused scaled dot-product attention.

mod cpu;
mod kernels;
mod plan;
mod problem;

use cudalane::{DeviceKind, Result, Stream, View, ViewMut};

use crate::float::ElementType;
use crate::{Float, Kernels};
pub(crate) use kernels::units;
use problem::Problem;

/// `out = softmax(scale · Q·Kᵀ) · V`, for arrays of `[batch, heads, sequence, dimension]`.
///
/// The score matrix is never stored, so memory is linear in the sequence. Results have f32
/// accuracy on every device, and repeat bit for bit on the same one.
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
    scale: Option<f32>,
    causal: bool,
    q_strides: Option<[usize; 3]>,
    k_strides: Option<[usize; 3]>,
    v_strides: Option<[usize; 3]>,
    out_strides: Option<[usize; 3]>,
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
            scale: None,
            causal: false,
            q_strides: None,
            k_strides: None,
            v_strides: None,
            out_strides: None,
            kernels: Kernels::Auto,
        }
    }

    /// Gives K and V only `key_heads` heads, which must divide Q's. Each serves a run of adjacent
    /// query heads.
    #[doc(alias = "GQA", alias = "MQA", alias = "num_kv_heads")]
    pub fn key_heads(self, key_heads: usize) -> Self {
        Self { key_heads, ..self }
    }

    /// Multiplies the scores by `scale`, any finite number, instead of by `1 / √dimension`.
    #[doc(alias = "softmax_scale")]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Lets query `i` see only the keys up to `i + keys - queries`, so that the last query sees
    /// them all. A query that sees no key gives zeros.
    #[doc(alias = "is_causal")]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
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

    /// Forces a family of GPU kernels.
    pub fn kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// Queues the operation on `stream`, without waiting for it.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if an array is too short for its shape
    /// and strides, the heads do not group, the scale is not finite, or the output's rows overlap;
    /// or if `dimension` is above 256, or `keys` or `queries * heads / key_heads` is above 2³⁰.
    /// [`Overflow`](cudalane::ErrorKind::Overflow) if an array does not fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'a, T>>,
        k: impl Into<View<'a, T>>,
        v: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (q, k, v, out) = (q.into(), k.into(), v.into(), out.into());
        let Some(problem) = Problem::check(self, [q.len(), k.len(), v.len(), out.len()])? else {
            return Ok(());
        };
        match T::ELEMENT_TYPE {
            ElementType::Bf16 | ElementType::F16 => {
                let kind = cudalane::ErrorKind::Unsupported;
                return Err(cudalane::Error::new(kind, "run", "there are no 16-bit kernels"));
            }
            ElementType::F32 => {
                self.run_f32(stream, problem, [q.cast()?, k.cast()?, v.cast()?], out.cast()?)
            }
        }
    }

    fn run_f32(
        &self,
        stream: &Stream,
        problem: Problem,
        [q, k, v]: [View<'_, f32>; 3],
        out: ViewMut<'_, f32>,
    ) -> Result<()> {
        if stream.device().kind() == DeviceKind::Cpu {
            return stream.compute(problem::OPERATION, (q, k, v, out), move |(q, k, v, out)| {
                cpu::run(&problem, q, k, v, out);
                Ok(())
            });
        }
        plan::run(stream, &problem, self.kernels, [q, k, v], out)
    }
}
