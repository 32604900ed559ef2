//! A checked problem.
//!
//! A "head" here is one key and value head of one batch entry. The query heads that share it are
//! interleaved into its "rows", as `kernels/problem.cuh` describes.

use cudalane::{Error, ErrorKind, Result};

use super::Attention;
use super::layout::{Strides, axes_nest, check_array, dense};
use crate::float::ElementType;

pub(super) const OPERATION: &str = "attention";
pub(super) const MAX_DIMENSION: usize = 256;
/// The most keys or rows in a head. Kernels hold differences of positions in 32 bits.
pub(super) const MAX_LENGTH: usize = 1 << 30;

/// The lengths of those extra arrays that a call has.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ExtraLengths {
    pub key_lengths: Option<usize>,
    pub query_offsets: Option<usize>,
    pub block_table: Option<usize>,
    pub boolean_mask: Option<usize>,
    pub additive_mask: Option<usize>,
    pub log_sum_exp: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pages {
    pub count: usize,
    pub size: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Mask {
    pub is_additive: bool,
    /// Between batch entries, heads, queries and keys.
    pub strides: [usize; 4],
}

/// A problem whose arrays are long enough.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub element: ElementType,
    pub batch: usize,
    /// Over the whole batch.
    pub heads: usize,
    pub heads_per_batch: usize,
    pub group: usize,
    /// This, `rows` and `keys` are the most in any batch entry.
    pub queries: usize,
    pub rows: usize,
    pub keys: usize,
    /// Either dimension may be zero.
    pub dimension: usize,
    pub value_dimension: usize,
    /// A window sets it too.
    pub causal: bool,
    /// `None` if it would hide nothing.
    pub window: Option<usize>,
    pub scale: f32,
    pub softcap: Option<f32>,
    pub q: Strides,
    pub k: Strides,
    pub v: Strides,
    pub out: Strides,
    /// Whether Q, K, V and the output start on multiples of 16 bytes. `check` assumes so.
    pub starts_aligned: bool,
    pub has_key_lengths: bool,
    /// How many queries a packed Q has. Its batch strides are then zero.
    pub packed_queries: Option<usize>,
    /// This and the mask are `None` if there are no keys.
    pub pages: Option<Pages>,
    pub mask: Option<Mask>,
    pub log_sum_exp: Option<Strides>,
}

impl Problem {
    /// Checks `options` against the lengths of Q, K, V and the output, and of the `extras`. Gives
    /// `None` if there is nothing to write.
    pub fn check(
        options: &Attention,
        element: ElementType,
        lengths: [usize; 4],
        extras: ExtraLengths,
    ) -> Result<Option<Self>> {
        let problem = Self::check_any(options, element, lengths, extras)?;
        let has_channels = problem.value_dimension > 0 || problem.log_sum_exp.is_some();
        Ok(Some(problem).filter(|problem| problem.rows > 0 && has_channels))
    }

    /// Like [`check`](Self::check), and gives a problem without rows if there is no query.
    pub fn check_any(
        options: &Attention,
        element: ElementType,
        lengths: [usize; 4],
        extras: ExtraLengths,
    ) -> Result<Self> {
        let &Attention { batch, heads, key_heads, keys, dimension, packed_queries, .. } = options;
        let value_dimension = options.value_dimension;
        let group = check_scalars(options)?;
        check_tables(options, &extras)?;

        let [entries, positions] = packed_queries.map_or([batch, options.queries], |all| [1, all]);
        let like_q = |name, channels: usize, strides: Option<Strides>, length| {
            let sizes = [entries, heads, positions, channels];
            let by_token = packed_queries.map(|_| [0, channels, heads.saturating_mul(channels)]);
            check_array(name, sizes, strides.or(by_token).unwrap_or(dense(sizes)), length)
        };
        let like_k = |name, channels, strides: Option<Strides>, length| {
            let Pages { count, size } = options.pages.unwrap_or(Pages { count: batch, size: keys });
            let sizes = [count, key_heads, size, channels];
            check_array(name, sizes, strides.unwrap_or(dense(sizes)), length)
        };
        let q = like_q("Q", dimension, options.q_strides, lengths[0])?;
        let k = like_k("K", dimension, options.k_strides, lengths[1])?;
        let v = like_k("V", value_dimension, options.v_strides, lengths[2])?;
        let out = like_q("the output", value_dimension, options.out_strides, lengths[3])?;
        let log_sum_exp = extras.log_sum_exp.map(|length| {
            like_q("the log-sum-exp", 1, Some(dense([entries, heads, positions, 1])), length)
        });
        let (log_sum_exp, mask) = (log_sum_exp.transpose()?, check_mask(options, &extras)?);

        let queries = if [batch, heads].contains(&0) { 0 } else { options.queries.min(positions) };
        let is_empty = queries == 0 || value_dimension == 0 && log_sum_exp.is_none();
        let out_sizes = [entries, heads, positions, value_dimension];
        if !is_empty && !axes_nest(out_sizes, out) {
            return invalid(format!(
                "the output's strides {out:?} overlap or interleave for the shape {out_sizes:?}"
            ));
        }
        // Unless the queries are packed, each of these has a result of its own.
        let all_rows = batch.checked_mul(heads).and_then(|heads| heads.checked_mul(queries));
        if !is_empty && all_rows.is_none_or(|rows| rows > isize::MAX as usize) {
            let message =
                format!("{batch} entries of {heads} heads and {queries} queries are too many");
            return Err(Error::new(ErrorKind::Overflow, OPERATION, message));
        }
        Ok(Self {
            element,
            batch,
            heads: batch.saturating_mul(key_heads),
            heads_per_batch: key_heads,
            group: group.max(1),
            queries,
            rows: queries * group,
            keys,
            dimension,
            value_dimension,
            causal: options.causal || options.window.is_some(),
            window: options.window.filter(|&window| window < keys),
            scale: options.scale.unwrap_or((dimension.max(1) as f64).sqrt().recip() as f32),
            softcap: options.softcap,
            q,
            k,
            v,
            out,
            starts_aligned: true,
            has_key_lengths: extras.key_lengths.is_some(),
            packed_queries,
            pages: options.pages.filter(|_| keys > 0),
            mask: mask.filter(|_| keys > 0),
            log_sum_exp,
        })
    }

    /// How many blocks of `block_rows` cover the rows of every head.
    pub fn row_blocks(&self, block_rows: usize) -> usize {
        self.heads * self.rows.div_ceil(block_rows)
    }

    /// The channels that a kernel needs room for.
    pub fn channels(&self) -> usize {
        self.dimension.max(self.value_dimension).max(1)
    }

    /// The most keys that the queries of one batch entry see between them.
    pub fn seen_keys(&self) -> usize {
        self.window.map_or(self.keys, |window| self.keys.min(window + self.queries - 1))
    }

    /// Whether each row of Q, K, V and the output is whole 16-byte vectors, given that the arrays
    /// start on one.
    pub fn has_aligned_rows(&self) -> bool {
        let strides = [self.q, self.k, self.v, self.out];
        let mut sizes =
            strides.as_flattened().iter().chain([&self.dimension, &self.value_dimension]);
        sizes.all(|size| size.is_multiple_of(16 / self.element.bytes()))
    }

    /// Whether a soft cap or an additive mask changes the scores' values.
    pub fn rescores(&self) -> bool {
        self.softcap.is_some() || self.mask.is_some_and(|mask| mask.is_additive)
    }
}

pub(super) fn invalid<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidInput, OPERATION, message))
}

/// Returns how many query heads share a key head.
fn check_scalars(options: &Attention) -> Result<usize> {
    let &Attention { heads, key_heads, queries, keys, .. } = options;
    for (name, size) in [("", options.dimension), ("value ", options.value_dimension)] {
        if size > MAX_DIMENSION {
            return invalid(format!("the {name}dimension is {size}; the limit is {MAX_DIMENSION}"));
        }
    }
    if !heads.is_multiple_of(key_heads) {
        return invalid(format!(
            "{heads} query heads are not a multiple of {key_heads} key and value heads"
        ));
    }
    if let Some(scale) = options.scale.filter(|scale| !scale.is_finite()) {
        return invalid(format!("the scale is {scale}; it must be finite"));
    }
    if let Some(cap) = options.softcap.filter(|&cap| !cap.is_finite() || cap <= 0.0) {
        return invalid(format!("the soft cap is {cap}; it must be finite and above 0"));
    }
    if options.window == Some(0) {
        return invalid("the window is 0; it must be at least 1, for the query's own key".into());
    }
    if keys > MAX_LENGTH {
        return invalid(format!("there are {keys} keys; the limit is {MAX_LENGTH}"));
    }
    let group = heads.checked_div(key_heads).unwrap_or(0);
    if queries.saturating_mul(group) > MAX_LENGTH {
        return invalid(format!(
            "{queries} queries in each of {group} heads share a key head; the limit is \
             {MAX_LENGTH} in all"
        ));
    }
    Ok(group)
}

/// Checks the key lengths, the query offsets and the block table, with the options that they need.
fn check_tables(options: &Attention, extras: &ExtraLengths) -> Result<()> {
    let &Attention { batch, keys, packed_queries, pages, .. } = options;
    for (option, has_option, table, has_table) in [
        (
            "packed_queries",
            packed_queries.is_some(),
            "query_offsets",
            extras.query_offsets.is_some(),
        ),
        ("pages", pages.is_some(), "block_table", extras.block_table.is_some()),
    ] {
        if has_option != has_table {
            let (given, missing) = if has_option { (option, table) } else { (table, option) };
            return invalid(format!("the call has `{given}`, so it needs `{missing}` too"));
        }
    }
    if let Some(length) = extras.key_lengths.filter(|&length| length != batch) {
        return invalid(format!("there are {length} key lengths for a batch of {batch}"));
    }
    if let Some(length) = extras.query_offsets.filter(|length| length.checked_sub(1) != Some(batch))
    {
        return invalid(format!(
            "there are {length} query offsets for a batch of {batch}, which needs one more than that"
        ));
    }
    let Some((Pages { count, size }, length)) = pages.zip(extras.block_table) else {
        return Ok(());
    };
    if size == 0 || count == 0 && batch > 0 && keys > 0 {
        return invalid(format!("a cache of {count} pages of {size} keys has room for none"));
    }
    let width = keys.div_ceil(size);
    if batch.checked_mul(width) != Some(length) {
        return invalid(format!(
            "the block table has {length} elements, but {keys} keys in pages of {size} need the \
             shape [{batch}, {width}]"
        ));
    }
    Ok(())
}

fn check_mask(options: &Attention, extras: &ExtraLengths) -> Result<Option<Mask>> {
    let (length, is_additive) = match (extras.boolean_mask, extras.additive_mask) {
        (None, None) => return Ok(None),
        (Some(length), None) => (length, false),
        (None, Some(length)) => (length, true),
        (Some(_), Some(_)) => {
            return invalid("the call has a boolean and an additive mask; it takes one".into());
        }
    };
    let sizes = [options.batch, options.heads, options.queries, options.keys];
    let [entry, head, query] = dense(sizes);
    let strides = options.mask_strides.unwrap_or([entry, head, query, 1]);
    Ok(Some(Mask { is_additive, strides: check_array("the mask", sizes, strides, length)? }))
}
