//! The backward pass: its arrays and their checks.

use cudalane::{DeviceKind, Error, ErrorKind, Result, Stream, View, ViewMut};

use super::layout::{Strides, axes_nest, check_array};
use super::problem::{ExtraLengths, OPERATION, Problem, invalid};
use super::{Attention, AttentionExtras, cpu, kernels};
use crate::Float;

/// The results of a forward pass with their gradient, and the gradients that
/// [`Attention::backward`] is to write.
#[derive(Debug)]
#[must_use]
pub struct AttentionGradients<'a, T: Float> {
    pub(super) out: View<'a, T>,
    pub(super) log_sum_exp: View<'a, f32>,
    pub(super) d_out: View<'a, T>,
    /// Of Q, K and V.
    pub(super) wanted: [Option<ViewMut<'a, T>>; 3],
    strides: Option<[Strides; 4]>,
}

impl<'a, T: Float> AttentionGradients<'a, T> {
    /// `out` and [`log_sum_exp`](AttentionExtras::log_sum_exp) are what the forward pass wrote, and
    /// `d_out` is the gradient of `out`. No gradient is wanted yet.
    pub fn new(
        out: impl Into<View<'a, T>>,
        log_sum_exp: impl Into<View<'a, f32>>,
        d_out: impl Into<View<'a, T>>,
    ) -> Self {
        let (out, log_sum_exp, d_out) = (out.into(), log_sum_exp.into(), d_out.into());
        Self { out, log_sum_exp, d_out, wanted: [None, None, None], strides: None }
    }

    /// Writes the gradient of Q. That of a packed query in no entry is left as it is.
    #[doc(alias = "dQ")]
    pub fn q(mut self, d_q: impl Into<ViewMut<'a, T>>) -> Self {
        self.wanted[0] = Some(d_q.into());
        self
    }

    /// Writes the gradient of K, summed over the query heads that share it.
    #[doc(alias = "dK")]
    pub fn k(mut self, d_k: impl Into<ViewMut<'a, T>>) -> Self {
        self.wanted[1] = Some(d_k.into());
        self
    }

    /// Writes the gradient of V, summed over the query heads that share it.
    #[doc(alias = "dV")]
    pub fn v(mut self, d_v: impl Into<ViewMut<'a, T>>) -> Self {
        self.wanted[2] = Some(d_v.into());
        self
    }

    /// Sets the [strides](Attention::q_strides) of the gradients of Q, K, V and the output. By
    /// default each is laid out as its array is.
    pub fn strides(self, q: [usize; 3], k: [usize; 3], v: [usize; 3], out: [usize; 3]) -> Self {
        Self { strides: Some([q, k, v, out]), ..self }
    }

    /// Gives the strides of the four gradients, unless there is nothing to write.
    fn check(&self, options: &Attention, problem: &Problem) -> Result<Option<[Strides; 4]>> {
        let mut strides = self.strides.unwrap_or([problem.q, problem.k, problem.v, problem.out]);
        let [entries, positions] =
            options.packed_queries.map_or([options.batch, options.queries], |all| [1, all]);
        let like_q = |channels| [entries, options.heads, positions, channels];
        let like_k = |channels| [options.batch, options.key_heads, options.keys, channels];
        let (of_keys, of_values) = (options.dimension, options.value_dimension);
        let arrays = [
            ("the gradient of Q", like_q(of_keys)),
            ("the gradient of K", like_k(of_keys)),
            ("the gradient of V", like_k(of_values)),
        ];
        let name = "the gradient of the output";
        strides[3] = check_array(name, like_q(of_values), strides[3], self.d_out.len())?;

        let mut writes = false;
        for (((name, sizes), strides), wanted) in arrays.iter().zip(&mut strides).zip(&self.wanted)
        {
            let Some(wanted) = wanted.as_ref().filter(|_| !sizes.contains(&0)) else { continue };
            *strides = check_array(name, *sizes, *strides, wanted.len())?;
            if !axes_nest(*sizes, *strides) {
                return invalid(format!(
                    "{name} has the strides {strides:?}, which overlap or interleave for the shape \
                     {sizes:?}"
                ));
            }
            writes = true;
        }
        Ok(writes.then_some(strides))
    }
}

impl Attention {
    /// Queues the gradients of Q, K and V. The options and the `extras` are the forward pass's,
    /// without its log-sum-exp, which is among the `gradients`.
    ///
    /// Memory is linear in the sequence, and results repeat bit for bit. A key that no query sees has
    /// a gradient of zero, and what is masked out cannot reach any. A value that is seen and is not
    /// finite can make NaN of the gradients of its queries, and of their keys.
    ///
    /// ```
    /// use cudalane_ops::{Attention, AttentionExtras, AttentionGradients};
    ///
    /// let stream = cudalane::Device::auto()?.stream()?;
    /// // One query, and two keys that it weighs alike.
    /// let (q, kv) = (stream.zeros::<f32>(1)?, stream.upload(&[1.0, 3.0])?);
    /// let (mut out, mut logs) = (stream.zeros(1)?, stream.zeros(1)?);
    /// let attention = Attention::new(1, 1, 1, 2, 1);
    /// let extras = AttentionExtras::new().log_sum_exp(&mut logs);
    /// attention.run_with(&stream, &q, &kv, &kv, extras, &mut out)?;
    ///
    /// let (d_out, mut d_v) = (stream.upload(&[10.0])?, stream.zeros(2)?);
    /// let gradients = AttentionGradients::new(&out, &logs, &d_out).v(&mut d_v);
    /// attention.backward(&stream, &q, &kv, &kv, AttentionExtras::new(), gradients)?;
    /// assert!(stream.download(&d_v)?.iter().all(|d| (d - 5.0).abs() < 1e-5));
    /// # Ok::<(), cudalane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`run_with`](Self::run_with), where each gradient is held to the output's rules.
    /// [`Unsupported`](cudalane::ErrorKind::Unsupported) for a [paged](Self::pages) cache.
    #[doc(alias = "gradient", alias = "vjp", alias = "flash_attn_bwd")]
    pub fn backward<'a, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'a, T>>,
        k: impl Into<View<'a, T>>,
        v: impl Into<View<'a, T>>,
        extras: AttentionExtras<'a, T>,
        gradients: AttentionGradients<'a, T>,
    ) -> Result<()> {
        if self.pages.is_some() {
            let message = "a paged cache has no backward pass, because entries may share a page";
            return Err(Error::new(ErrorKind::Unsupported, OPERATION, message));
        }
        if extras.log_sum_exp.is_some() {
            let message = "a backward pass reads the log-sum-exp of its `AttentionGradients`, so \
                           the extras may not have one";
            return invalid(message.into());
        }
        let qkv = [q.into(), k.into(), v.into()];
        let lengths = [qkv[0].len(), qkv[1].len(), qkv[2].len(), gradients.out.len()];
        let log_sum_exp = Some(gradients.log_sum_exp.len());
        let of_extras = ExtraLengths { log_sum_exp, ..extras.lengths() };
        let problem = Problem::check_any(self, T::ELEMENT_TYPE, lengths, of_extras)?;
        let Some(strides) = gradients.check(self, &problem)? else {
            return Ok(());
        };
        if stream.device().kind() == DeviceKind::Cpu {
            return cpu::backward::queue(stream, (problem, strides), qkv, extras, gradients);
        }
        kernels::backward::run(stream, (&problem, strides), self.kernels, qkv, extras, gradients)
    }
}
