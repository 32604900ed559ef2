//! Convolution of images that are stored as NCHW or NHWC.

use cudalane::{Result, Stream};
use cudalane_ops::{Conv, ConvWeights, Float};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::{Array, with_float};
use crate::error::exception;
use crate::library::{Library, Object, Order};

const NHWC: [usize; 4] = [0, 2, 3, 1];

fn sizes(array: &Array, axes: &str) -> PyResult<[usize; 4]> {
    let wrong = |_| PyValueError::new_err(format!("{array} must have the axes ({axes})"));
    array.shape[..].try_into().map_err(wrong)
}

/// Gives the layer, the images' shape, and the order of their axes. `steps` are the stride, the
/// padding and the dilation.
pub fn check(
    images: &Array,
    filters: &Array,
    steps: [[usize; 2]; 3],
    groups: usize,
    channels_last: Option<bool>,
) -> PyResult<(Conv, [usize; 4], Order)> {
    images.require_float()?;
    filters.require_like(images)?;
    let shape = sizes(images, "batch, channels, height, width")?;
    let is_nhwc = || !images.is_dense(0..4) && images.is_dense(NHWC.into_iter());
    let order = channels_last.unwrap_or_else(is_nhwc).then_some(NHWC);
    let [stride, padding, dilation] = steps;
    let conv = Conv::new(sizes(filters, "outputs, inputs / groups, height, width")?)
        .stride(stride)
        .padding(padding)
        .dilation(dilation)
        .groups(groups)
        .channels_last(order.is_some());
    Ok((conv, shape, order))
}

/// The result is stored as `x` is, unless `channels_last` says.
#[pyfunction]
#[pyo3(signature = (library, x, w, steps, groups, bias=None, channels_last=None))]
pub fn conv2d<'py>(
    library: Library<'py>,
    x: &Object<'py>,
    w: &Object<'py>,
    steps: [[usize; 2]; 3],
    groups: usize,
    bias: Option<&Object<'py>>,
    channels_last: Option<bool>,
) -> PyResult<Object<'py>> {
    let (images, filters) = (library.array(x, "x")?, library.array(w, "w")?);
    let (conv, shape, order) = check(&images, &filters, steps, groups, channels_last)?;
    let (out, result) = library.empty(x, &conv.output_shape(shape).map_err(exception)?, order)?;

    let bias =
        bias.map(|bias| library.dense(bias, library.array(bias, "bias")?, None)).transpose()?;
    bias.iter().try_for_each(|bias| bias.require_like(&images))?;
    let (gpu, run) = (images.gpu, with_float!(images.dtype, T => run::<T> as Run));
    let arrays = [library.dense(x, images, order)?, library.dense(w, filters, None)?, result];
    library.run(gpu, move |stream| run(stream, conv, shape, arrays, bias))?;
    Ok(out)
}

type Run = fn(&Stream, Conv, [usize; 4], [Array; 3], Option<Array>) -> Result<()>;

fn run<T: Float>(
    stream: &Stream,
    conv: Conv,
    shape: [usize; 4],
    arrays: [Array; 3],
    bias: Option<Array>,
) -> Result<()> {
    let [x, w, y] = arrays.map(|array| array.buffer::<T>(stream));
    let (w, bias) = (w?, bias.map(|bias| bias.buffer(stream)).transpose()?);
    let weights = bias.iter().fold(ConvWeights::new(&w), ConvWeights::bias);
    conv.prepare(stream, weights)?.run(stream, shape, &x?, &mut y?)
}
