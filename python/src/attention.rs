//! Attention on arrays of [batch, heads, sequence, dimension], which may all leave out leading axes.

use cudalane::{Buffer, Result, Stream};
use cudalane_ops::{Attention, AttentionExtras, Float};
use pyo3::prelude::*;

use crate::array::{Array, Dtype, broadcast, with_float};
use crate::error::require;
use crate::library::{Library, Object, Order};

fn sizes(array: &Array) -> [usize; 4] {
    let mut sizes = [1; 4];
    sizes[4 - array.shape.len()..].copy_from_slice(&array.shape);
    sizes
}

fn all_strides(array: &Array) -> Option<[usize; 4]> {
    array.strides(4)?.try_into().ok()
}

/// Those of all but the channels, which have to be adjacent.
pub fn row_strides(array: &Array) -> Option<[usize; 3]> {
    let [batch, head, position, channel] = all_strides(array)?;
    (channel == 1 || sizes(array)[3] == 1 || array.is_empty()).then_some([batch, head, position])
}

/// `array`, or a copy of its `object` whose channels are adjacent, with its strides.
pub fn arrange<'py>(
    library: &Library<'py>,
    object: &Object<'py>,
    array: Array,
) -> PyResult<(Array, [usize; 3])> {
    let shape = array.shape.clone();
    library.arrange((object, array), (&shape, None), row_strides)
}

pub fn result_shape(q: &Array, v: &Array) -> Vec<usize> {
    [&q.shape[..q.shape.len() - 1], &v.shape[v.shape.len() - 1..]].concat()
}

/// Gives the operation, which lacks only the result's strides, and its arrays as it takes them.
pub fn check<'py>(
    library: &Library<'py>,
    inputs: &[Object<'py>; 3],
    (causal, scale, mask): (bool, Option<f32>, Option<&Object<'py>>),
    log_sum_exp: Option<&Object<'py>>,
) -> PyResult<(Attention, [Array; 3], Extras)> {
    let array = |index: usize| library.array(&inputs[index], ["q", "k", "v"][index]);
    let (q, k, v) = (array(0)?, array(1)?, array(2)?);
    q.require_float()?;
    [&k, &v].into_iter().try_for_each(|array| array.require_like(&q))?;
    let axes = q.shape.len();
    require!(
        (2..=4).contains(&axes) && [k.shape.len(), v.shape.len()] == [axes; 2],
        PyValueError,
        "{q}, {k} and {v} must all have the same 2, 3 or 4 of the axes (batch, heads, sequence, dimension)"
    );
    let [batch, heads, queries, dimension] = sizes(&q);
    let ([_, key_heads, keys, _], [.., value_dimension]) = (sizes(&k), sizes(&v));
    let is_matched = sizes(&k) == [batch, key_heads, keys, dimension];
    require!(is_matched, PyValueError, "{q} and {k} differ in their batch or dimension");
    let is_matched = sizes(&v) == [batch, key_heads, keys, value_dimension];
    require!(is_matched, PyValueError, "{k} and {v} differ in more than their dimension");

    let mut attention = Attention::new(batch, heads, queries, keys, dimension)
        .key_heads(key_heads)
        .value_dimension(value_dimension)
        .causal(causal);
    attention = scale.into_iter().fold(attention, Attention::scale);
    let mut extras = Extras { mask: None, log_sum_exp: None };
    if let Some(object) = mask {
        let (mask, scores) = (library.array(object, "mask")?, [batch, heads, queries, keys]);
        mask.require_device_of(&q)?;
        let (dtype, own) = (mask.dtype, q.dtype);
        let is_known = dtype == Dtype::BOOL || dtype == own;
        require!(is_known, PyTypeError, "mask is {dtype}, and neither bool nor {own}, as q is");
        let fits = broadcast(&mask.shape, &scores).is_some_and(|common| common == scores);
        require!(fits, PyValueError, "{mask} does not broadcast to the scores, {scores:?}");
        let shape = mask.shape.clone();
        let (mask, strides) = library.arrange((object, mask), (&shape, None), all_strides)?;
        (attention, extras.mask) = (attention.mask_strides(strides), Some(mask));
    }
    if let Some(object) = log_sum_exp {
        let array = library.array(object, "log_sum_exp")?;
        array.require_device_of(&q)?;
        let fits = array.dtype == Dtype::F32 && array.is_dense(0..array.shape.len());
        require!(fits, PyValueError, "{array} is not a dense array of float32");
        extras.log_sum_exp = Some(array);
    }

    let ((q, of_q), (k, of_k)) =
        (arrange(library, &inputs[0], q)?, arrange(library, &inputs[1], k)?);
    let (v, of_v) = arrange(library, &inputs[2], v)?;
    Ok((attention.q_strides(of_q).k_strides(of_k).v_strides(of_v), [q, k, v], extras))
}

/// The result's axes nest in `order`. `log_sum_exp` receives a dense [batch, heads, queries].
#[pyfunction]
#[pyo3(signature = (library, inputs, causal, scale, mask, order=None, log_sum_exp=None))]
pub fn attention<'py>(
    library: Library<'py>,
    inputs: [Object<'py>; 3],
    causal: bool,
    scale: Option<f32>,
    mask: Option<&Object<'py>>,
    order: Order,
    log_sum_exp: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let (attention, [q, k, v], extras) =
        check(&library, &inputs, (causal, scale, mask), log_sum_exp)?;
    let (out, result) = library.empty(&inputs[0], &result_shape(&q, &v), order)?;
    let (result, of_out) = arrange(&library, &out, result)?;
    let (gpu, run) = (q.gpu, with_float!(q.dtype, T => run::<T> as Run));
    library.run(gpu, move |stream| {
        run(stream, attention.out_strides(of_out), [q, k, v, result], extras)
    })?;
    Ok(out)
}

pub struct Extras {
    pub mask: Option<Array>,
    pub log_sum_exp: Option<Array>,
}

/// A boolean mask, an additive one, or neither.
pub struct Masks<T: Float>(Option<Buffer<u8>>, Option<Buffer<T>>);

impl<T: Float> Masks<T> {
    pub fn new(stream: &Stream, mask: Option<Array>) -> Result<Self> {
        Ok(match mask {
            Some(mask) if mask.dtype == Dtype::BOOL => Self(Some(mask.buffer(stream)?), None),
            mask => Self(None, mask.map(|mask| mask.buffer(stream)).transpose()?),
        })
    }

    pub fn extras(&self) -> AttentionExtras<'_, T> {
        let extras = self.0.iter().fold(AttentionExtras::new(), AttentionExtras::boolean_mask);
        self.1.iter().fold(extras, AttentionExtras::additive_mask)
    }
}

type Run = fn(&Stream, Attention, [Array; 4], Extras) -> Result<()>;

fn run<T: Float>(
    stream: &Stream,
    attention: Attention,
    arrays: [Array; 4],
    Extras { mask, log_sum_exp }: Extras,
) -> Result<()> {
    let [q, k, v, out] = arrays.map(|array| array.buffer::<T>(stream));
    let masks = Masks::new(stream, mask)?;
    let mut logs = log_sum_exp.map(|array| array.buffer(stream)).transpose()?;
    let extras = logs.iter_mut().fold(masks.extras(), AttentionExtras::log_sum_exp);
    attention.run_with(stream, &q?, &k?, &v?, extras, &mut out?)
}
