//! The optional arrays of an attention.

use cudalane::{View, ViewMut};

use super::problem::ExtraLengths;
use crate::Float;

/// The key lengths, the query offsets, the block table, and the boolean and the additive mask.
pub(super) type Tables<Words, Bytes, Terms> =
    (Option<Words>, Option<Words>, Option<Words>, Option<Bytes>, Option<Terms>);

/// The arrays beside Q, K, V and the output, for
/// [`Attention::run_with`](crate::Attention::run_with).
///
/// Each is optional, and they combine. They are read on the device when the operation runs, so a
/// captured graph follows their contents. The host cannot check those: each method says what bad
/// ones give, and none touches memory outside the arrays.
#[derive(Debug)]
#[must_use]
pub struct AttentionExtras<'a, T: Float> {
    pub(super) key_lengths: Option<View<'a, u32>>,
    pub(super) query_offsets: Option<View<'a, u32>>,
    pub(super) block_table: Option<View<'a, u32>>,
    pub(super) boolean_mask: Option<View<'a, u8>>,
    pub(super) additive_mask: Option<View<'a, T>>,
    pub(super) log_sum_exp: Option<ViewMut<'a, f32>>,
}

impl<T: Float> Default for AttentionExtras<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T: Float> AttentionExtras<'a, T> {
    /// None of the arrays.
    pub fn new() -> Self {
        Self {
            key_lengths: None,
            query_offsets: None,
            block_table: None,
            boolean_mask: None,
            additive_mask: None,
            log_sum_exp: None,
        }
    }

    /// Gives batch entry `b` only its first `lengths[b]` keys, and makes `keys` the capacity. The
    /// causal mask and the window align to that length. There is exactly one for each entry.
    ///
    /// A length above the capacity counts as the capacity.
    #[doc(alias = "cache_seqlens", alias = "seqused_k", alias = "seq_lens", alias = "ragged")]
    pub fn key_lengths(mut self, lengths: impl Into<View<'a, u32>>) -> Self {
        self.key_lengths = Some(lengths.into());
        self
    }

    /// Gives batch entry `b` the [packed queries](crate::Attention::packed_queries) from
    /// `offsets[b]` up to `offsets[b + 1]`. There are exactly `batch + 1`.
    ///
    /// Offsets past the packed queries, or out of order, are clamped until they are neither, so no
    /// two entries share a query. An entry keeps at most its first `queries`. The results of a
    /// query that is in no entry are left as they are.
    #[doc(alias = "cu_seqlens_q", alias = "query_start_loc", alias = "qo_indptr")]
    pub fn query_offsets(mut self, offsets: impl Into<View<'a, u32>>) -> Self {
        self.query_offsets = Some(offsets.into());
        self
    }

    /// Puts key `j` of batch entry `b` at position `j % page_size` of the
    /// [page](crate::Attention::pages) that `table[b][j / page_size]` names. The table is exactly
    /// `[batch, keys.div_ceil(page_size)]`.
    ///
    /// A page past the last counts as the last. Words for keys that no query sees may hold
    /// anything.
    #[doc(alias = "page_table", alias = "PagedAttention")]
    pub fn block_table(mut self, table: impl Into<View<'a, u32>>) -> Self {
        self.block_table = Some(table.into());
        self
    }

    /// Hides a key from a query where `mask` is zero. It is `[batch, heads, queries, keys]`, unless
    /// [`mask_strides`](crate::Attention::mask_strides) broadcast it.
    #[doc(alias = "attn_mask", alias = "key_padding_mask")]
    pub fn boolean_mask(mut self, mask: impl Into<View<'a, u8>>) -> Self {
        self.boolean_mask = Some(mask.into());
        self
    }

    /// Adds `mask` to the scores, after the scale and the soft cap. Minus infinity hides the key.
    /// It is laid out as a [`boolean_mask`](Self::boolean_mask) is, and a call takes only one of
    /// them.
    #[doc(alias = "attn_mask", alias = "attn_bias", alias = "ALiBi")]
    pub fn additive_mask(mut self, mask: impl Into<View<'a, T>>) -> Self {
        self.additive_mask = Some(mask.into());
        self
    }

    /// Also writes each query's `ln Σ exp(score)`, or minus infinity if it sees no key. The array
    /// is a dense `[batch, heads, queries]`, or `[heads, total]` for packed queries.
    #[doc(alias = "LSE", alias = "softmax_lse", alias = "logsumexp")]
    pub fn log_sum_exp(mut self, log_sum_exp: impl Into<ViewMut<'a, f32>>) -> Self {
        self.log_sum_exp = Some(log_sum_exp.into());
        self
    }

    /// All that is read.
    pub(super) fn tables(&self) -> Tables<View<'a, u32>, View<'a, u8>, View<'a, T>> {
        let Self { key_lengths, query_offsets, block_table, boolean_mask, additive_mask, .. } =
            *self;
        (key_lengths, query_offsets, block_table, boolean_mask, additive_mask)
    }

    pub(super) fn lengths(&self) -> ExtraLengths {
        ExtraLengths {
            key_lengths: self.key_lengths.map(|view| view.len()),
            query_offsets: self.query_offsets.map(|view| view.len()),
            block_table: self.block_table.map(|view| view.len()),
            boolean_mask: self.boolean_mask.map(|view| view.len()),
            additive_mask: self.additive_mask.map(|view| view.len()),
            log_sum_exp: self.log_sum_exp.as_ref().map(|view| view.len()),
        }
    }
}
