//! Matrix products, with NumPy's rules for vectors and batches.

use cudalane::{Result, Stream};
use cudalane_ops::{Epilogue, Float, Gemm};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::{Array, broadcast, with_float};
use crate::error::require;
use crate::library::{Library, Object};

/// A batch of matrices, as [`Gemm`] takes one.
struct Layout {
    is_transposed: bool,
    leading: usize,
    batch_stride: usize,
}

impl Layout {
    /// That of `array` as a `batch` of matrices of `rows` × `columns`, if it has one.
    fn of(array: &Array, batch: &[usize], [rows, columns]: [usize; 2]) -> Option<Self> {
        if array.is_empty() {
            return Some(Self { is_transposed: false, leading: columns, batch_stride: 0 });
        }
        let strides = array.strides(batch.len() + 2)?;
        let (of_batch, &[mut down, across]) = strides.split_last_chunk()?;
        if array.shape.len() == 1 {
            down = across;
        }
        let leading = |(lines, between), (length, within)| {
            let leading = if lines == 1 { length } else { between };
            ((length == 1 || within == 1) && leading >= length).then_some(leading)
        };
        let plain = leading((rows, down), (columns, across));
        let leading = plain.or(leading((columns, across), (rows, down)))?;

        let axes = || batch.iter().zip(of_batch).rev().filter(|(size, _)| **size > 1);
        let batch_stride = axes().next().map_or(0, |(_, &stride)| stride);
        axes().try_fold(batch_stride, |next, (size, &stride)| {
            (stride == next).then(|| next * size)
        })?;
        Some(Self { is_transposed: plain.is_none(), leading, batch_stride })
    }
}

/// `alpha·a·b + bias + beta·out`. The bias is one row, and `out` is dense.
#[pyfunction]
#[pyo3(signature = (library, a, b, bias=None, out=None, alpha=1.0, beta=0.0))]
pub fn matmul<'py>(
    library: Library<'py>,
    a: &Object<'py>,
    b: &Object<'py>,
    bias: Option<&Object<'py>>,
    out: Option<Object<'py>>,
    alpha: f32,
    beta: f32,
) -> PyResult<Object<'py>> {
    let (left, right) = (library.array(a, "a")?, library.array(b, "b")?);
    left.require_float()?;
    right.require_like(&left)?;
    let mismatch = |why: &str| PyValueError::new_err(format!("{left} and {right} {why}"));
    let (a_batch, m, k) = match left.shape[..] {
        [] => return Err(mismatch("must each have an axis")),
        [k] => (&[][..], None, k),
        [ref batch @ .., m, k] => (batch, Some(m), k),
    };
    let (b_batch, b_rows, n) = match right.shape[..] {
        [] => return Err(mismatch("must each have an axis")),
        [k] => (&[][..], k, None),
        [ref batch @ .., k, n] => (batch, k, Some(n)),
    };
    if k != b_rows {
        return Err(mismatch(&format!("have inner sizes of {k} and {b_rows}")));
    }
    let batch = broadcast(a_batch, b_batch);
    let batch = batch.ok_or_else(|| mismatch("have batches that do not broadcast"))?;
    let shape = Vec::from_iter(batch.iter().copied().chain(m).chain(n));
    let (out, result) = match out {
        Some(out) => library.array(&out, "out").map(|array| (out, array))?,
        None => library.empty(a, &shape, None)?,
    };
    result.require_like(&left)?;
    let fits = result.shape == shape && result.is_dense(0..shape.len());
    require!(fits, PyValueError, "{result} is not a dense array of {shape:?}");
    if result.is_empty() {
        return Ok(out);
    }

    let arrange = |object, array: Array, sides: [usize; 2]| {
        let whole =
            if array.shape.len() > 2 { [&batch[..], &sides].concat() } else { array.shape.clone() };
        library.arrange((object, array), (&whole, None), |array| Layout::of(array, &batch, sides))
    };
    let (mut m, n, mut batches) = (m.unwrap_or(1), n.unwrap_or(1), batch.iter().product());
    let ((left, of_a), (right, of_b)) = (arrange(a, left, [m, k])?, arrange(b, right, [k, n])?);
    let bias =
        bias.map(|bias| library.dense(bias, library.array(bias, "bias")?, None)).transpose()?;
    bias.iter().try_for_each(|bias| bias.require_like(&left))?;
    // Matrices that follow one another and share B are one tall matrix.
    if !of_a.is_transposed && of_a.batch_stride == m * of_a.leading && of_b.batch_stride == 0 {
        (m, batches) = (m * batches, 1);
    }
    let gemm = Gemm::new(m, n, k)
        .transpose_a(of_a.is_transposed)
        .transpose_b(of_b.is_transposed)
        .leading_dimensions(of_a.leading, of_b.leading, n)
        .batches(batches)
        .batch_strides(of_a.batch_stride, of_b.batch_stride, m * n)
        .alpha(alpha)
        .beta(beta);
    let (gpu, run) = (left.gpu, with_float!(left.dtype, T => run::<T> as Run));
    library.run(gpu, move |stream| run(stream, gemm, [left, right, result], bias))?;
    Ok(out)
}

type Run = fn(&Stream, Gemm, [Array; 3], Option<Array>) -> Result<()>;

fn run<T: Float>(
    stream: &Stream,
    gemm: Gemm,
    arrays: [Array; 3],
    bias: Option<Array>,
) -> Result<()> {
    let [a, b, c] = arrays.map(|array| array.buffer::<T>(stream));
    let bias = bias.map(|bias| bias.buffer(stream)).transpose()?;
    let epilogue = bias.iter().fold(Epilogue::new(), Epilogue::bias);
    gemm.run_with(stream, &a?, &b?, epilogue, &mut c?)
}
