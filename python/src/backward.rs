//! The backward passes, for `cudalane.torch`. Each gives `None` for a gradient that is not wanted.

use cudalane::{Buffer, Result, Stream};
use cudalane_ops::{Attention, AttentionGradients, Conv, ConvGradients, Float};
use pyo3::prelude::*;

use crate::array::{Array, with_float};
use crate::attention::{self, Extras, Masks};
use crate::conv;
use crate::error::{exception, require};
use crate::library::{Library, Object, Order};

type Gradients<T> = [Option<T>; 3];

/// New arrays like `like`, each of a shape and an order.
fn allocate<'py>(
    library: &Library<'py>,
    like: &Object<'py>,
    wanted: [bool; 3],
    layouts: [(&[usize], Order); 3],
) -> PyResult<(Gradients<Object<'py>>, Gradients<Array>)> {
    let (mut objects, mut arrays) = (Gradients::default(), Gradients::default());
    for (index, (shape, order)) in layouts.into_iter().enumerate().filter(|&(at, _)| wanted[at]) {
        (objects[index], arrays[index]) = Some(library.empty(like, shape, order)?).unzip();
    }
    Ok((objects, arrays))
}

fn buffers<T: Float>(stream: &Stream, arrays: Gradients<Array>) -> Result<Gradients<Buffer<T>>> {
    let [a, b, c] = arrays.map(|array| array.map(|array| array.buffer(stream)).transpose());
    Ok([a?, b?, c?])
}

/// `saved` is the result, its log-sum-exp and its gradient. `scoring` is `causal`, the scale and the
/// mask. The axes of the gradients of q, k and v nest in `order`.
#[pyfunction]
pub fn attention_backward<'py>(
    library: Library<'py>,
    inputs: [Object<'py>; 3],
    saved: [Object<'py>; 3],
    scoring: (bool, Option<f32>, Option<Object<'py>>),
    order: Order,
    wanted: [bool; 3],
) -> PyResult<Gradients<Object<'py>>> {
    let ((causal, scale, mask), [out, log_sum_exp, d_out]) = (scoring, saved);
    let (attention, [q, k, v], extras) =
        attention::check(&library, &inputs, (causal, scale, mask.as_ref()), Some(&log_sum_exp))?;
    let like_result = |object, name| {
        let array = library.array(object, name)?;
        array.require_like(&q)?;
        let shape = attention::result_shape(&q, &v);
        require!(array.shape == shape, PyValueError, "{array} is not of the shape {shape:?}");
        attention::arrange(&library, object, array)
    };
    let ((out, of_out), (d_out, of_d_out)) =
        (like_result(&out, "out")?, like_result(&d_out, "d_out")?);
    let layouts = [&q, &k, &v].map(|array| (&array.shape[..], order));
    let (objects, arrays) = allocate(&library, &inputs[0], wanted, layouts)?;
    let [of_q, of_k, of_v] = arrays
        .each_ref()
        .map(|it| it.as_ref().and_then(attention::row_strides).unwrap_or_default());
    let layout = (attention.out_strides(of_out), [of_q, of_k, of_v, of_d_out]);
    let (gpu, run) = (q.gpu, with_float!(q.dtype, T => of_attention::<T> as OfAttention));
    library.run(gpu, move |stream| run(stream, layout, [q, k, v, out, d_out], extras, arrays))?;
    Ok(objects)
}

type Strided = (Attention, [[usize; 3]; 4]);
type OfAttention = fn(&Stream, Strided, [Array; 5], Extras, Gradients<Array>) -> Result<()>;

fn of_attention<T: Float>(
    stream: &Stream,
    (attention, [of_q, of_k, of_v, of_out]): Strided,
    arrays: [Array; 5],
    Extras { mask, log_sum_exp }: Extras,
    gradients: Gradients<Array>,
) -> Result<()> {
    let [q, k, v, out, d_out] = arrays.map(|array| array.buffer::<T>(stream));
    let logs = log_sum_exp.expect("the log-sum-exp was given").buffer(stream)?;
    let (out, d_out, masks) = (out?, d_out?, Masks::new(stream, mask)?);
    let [mut d_q, mut d_k, mut d_v] = buffers::<T>(stream, gradients)?;
    let gradients = AttentionGradients::new(&out, &logs, &d_out).strides(of_q, of_k, of_v, of_out);
    let gradients = d_q.iter_mut().fold(gradients, AttentionGradients::q);
    let gradients = d_k.iter_mut().fold(gradients, AttentionGradients::k);
    let gradients = d_v.iter_mut().fold(gradients, AttentionGradients::v);
    attention.backward(stream, &q?, &k?, &v?, masks.extras(), gradients)
}

/// `arrays` are x, w and the result's gradient. It gives the gradients of x, w and the bias.
#[pyfunction]
pub fn conv2d_backward<'py>(
    library: Library<'py>,
    arrays: [Object<'py>; 3],
    steps: [[usize; 2]; 3],
    groups: usize,
    channels_last: bool,
    wanted: [bool; 3],
) -> PyResult<Gradients<Object<'py>>> {
    let [x, w, d_y] = &arrays;
    let (images, filters, slopes) =
        (library.array(x, "x")?, library.array(w, "w")?, library.array(d_y, "d_y")?);
    let (conv, shape, order) = conv::check(&images, &filters, steps, groups, Some(channels_last))?;
    let output = conv.output_shape(shape).map_err(exception)?;
    slopes.require_like(&images)?;
    require!(slopes.shape == output, PyValueError, "{slopes} is not of the shape {output:?}");
    let layouts = [(&shape[..], order), (&filters.shape[..], None), (&output[1..2], None)];
    let (objects, gradients) = allocate(&library, x, wanted, layouts)?;
    let (gpu, run) = (images.gpu, with_float!(images.dtype, T => of_conv::<T> as OfConv));
    let arrays = [
        library.dense(x, images, order)?,
        library.dense(w, filters, None)?,
        library.dense(d_y, slopes, order)?,
    ];
    library.run(gpu, move |stream| run(stream, conv, shape, arrays, gradients))?;
    Ok(objects)
}

type OfConv = fn(&Stream, Conv, [usize; 4], [Array; 3], Gradients<Array>) -> Result<()>;

fn of_conv<T: Float>(
    stream: &Stream,
    conv: Conv,
    shape: [usize; 4],
    arrays: [Array; 3],
    gradients: Gradients<Array>,
) -> Result<()> {
    let [x, w, d_y] = arrays.map(|array| array.buffer::<T>(stream));
    let (d_y, [mut d_x, mut d_w, mut d_bias]) = (d_y?, buffers::<T>(stream, gradients)?);
    let gradients = d_x.iter_mut().fold(ConvGradients::new(&d_y), ConvGradients::input);
    let gradients = d_w.iter_mut().fold(gradients, ConvGradients::filters);
    let gradients = d_bias.iter_mut().fold(gradients, ConvGradients::bias);
    conv.backward(stream, shape, &x?, &w?, gradients)
}
