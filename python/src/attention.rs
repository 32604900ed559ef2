//! Attention on arrays of [batch, heads, sequence, dimension], which may all leave out leading axes.

use cudalane::{Result, Stream};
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
fn row_strides(array: &Array) -> Option<[usize; 3]> {
    let [batch, head, position, channel] = all_strides(array)?;
    (channel == 1 || sizes(array)[3] == 1 || array.is_empty()).then_some([batch, head, position])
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

    let shape = [&q.shape[..axes - 1], &[value_dimension]].concat();
    let (out, result) = library.empty(&inputs[0], &shape, order)?;
    let arrange = |object, array: Array| {
        let shape = array.shape.clone();
        library.arrange((object, array), (&shape, None), row_strides)
    };
    let ((q, of_q), (k, of_k)) = (arrange(&inputs[0], q)?, arrange(&inputs[1], k)?);
    let ((v, of_v), (result, of_out)) = (arrange(&inputs[2], v)?, arrange(&out, result)?);
    let attention = attention.q_strides(of_q).k_strides(of_k).v_strides(of_v).out_strides(of_out);
    let (gpu, run) = (q.gpu, with_float!(q.dtype, T => run::<T> as Run));
    library.run(gpu, move |stream| run(stream, attention, [q, k, v, result], extras))?;
    Ok(out)
}

struct Extras {
    mask: Option<Array>,
    log_sum_exp: Option<Array>,
}

type Run = fn(&Stream, Attention, [Array; 4], Extras) -> Result<()>;

fn run<T: Float>(
    stream: &Stream,
    attention: Attention,
    arrays: [Array; 4],
    Extras { mask, log_sum_exp }: Extras,
) -> Result<()> {
    let [q, k, v, out] = arrays.map(|array| array.buffer::<T>(stream));
    let (booleans, terms) = match mask {
        Some(mask) if mask.dtype == Dtype::BOOL => (Some(mask.buffer(stream)?), None),
        mask => (None, mask.map(|mask| mask.buffer(stream)).transpose()?),
    };
    let mut logs = log_sum_exp.map(|array| array.buffer(stream)).transpose()?;
    let extras = booleans.iter().fold(AttentionExtras::new(), AttentionExtras::boolean_mask);
    let extras = terms.iter().fold(extras, AttentionExtras::additive_mask);
    let extras = logs.iter_mut().fold(extras, AttentionExtras::log_sum_exp);
    attention.run_with(stream, &q?, &k?, &v?, extras, &mut out?)
}
