//! A drop-in for GhostFlow's three kernels. `cudalane_ghostflow.h` describes each.
//!
//! Each needs its stream to be live, and its pointers to hold arrays of the shapes that it is given
//! until the work has run.

#![allow(missing_docs, clippy::missing_safety_doc, clippy::too_many_arguments)]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use compat_common::{Memory, address, classify, complain, device_of, guard, invalid, overlap};
use cudalane::sys::driver::CUstream;
use cudalane::{Buffer, Result, Stream};
use cudalane_ops::{Attention, BatchNorm, Conv, ConvWeights, Gemm};

thread_local!(static LAST_ERROR: RefCell<Option<CString>> = const { RefCell::new(None) });

#[unsafe(no_mangle)]
pub extern "C" fn cudalane_ghostflow_last_error() -> *const c_char {
    let message =
        |last: &RefCell<Option<CString>>| last.borrow().as_ref().map(|text| text.as_ptr());
    LAST_ERROR.try_with(message).ok().flatten().unwrap_or_default()
}

fn finish(function: &'static str, body: impl FnOnce() -> Result<()>) {
    let error = guard(function, body).err().inspect(|error| complain(function, error));
    let message = error.and_then(|error| CString::new(format!("{function}: {error}")).ok());
    // A thread that is ending has no one left to ask.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
}

fn sizes<const N: usize>(named: [(&str, c_int); N]) -> Result<[usize; N]> {
    match named.iter().find(|(_, size)| *size < 0) {
        Some((name, size)) => Err(invalid(format!("{name} is {size}, which is negative"))),
        None => Ok(named.map(|(_, size)| size as usize)),
    }
}

/// An array's name, pointer and shape.
type Array<'a> = (&'a str, *const f32, &'a [usize]);

/// Adopts the caller's stream, its inputs, and its output, which overlaps none of them.
unsafe fn adopt<const N: usize>(
    stream: CUstream,
    inputs: [Array; N],
    output: Array,
) -> Result<(Stream, [Buffer<f32>; N], Buffer<f32>)> {
    // SAFETY: the stream is live.
    let stream = unsafe { Stream::from_raw(&device_of(stream)?, stream) }?;
    let buffer = |(name, pointer, shape): Array| {
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        if len > 0 && classify(stream.device(), address(pointer))? == Memory::Pageable {
            return Err(invalid(format!(
                "{name} ({pointer:p}) is not memory that the GPU can use"
            )));
        }
        // SAFETY: the pointer holds an array of this shape, which the caller orders on this stream.
        unsafe { Buffer::<f32>::from_raw(&stream, address(pointer), len) }
    };
    let (result, span) =
        (buffer(output)?, |buffer: &Buffer<f32>| (buffer.address(), 4 * buffer.len()));
    let separate = |array: Array| match buffer(array)? {
        input if overlap(span(&input), span(&result)) => {
            Err(invalid(format!("{} overlaps {}", output.0, array.0)))
        }
        input => Ok(input),
    };
    let inputs = inputs.into_iter().map(separate).collect::<Result<Vec<_>>>()?;
    let inputs = inputs.try_into().map_err(|_| invalid("an input was lost"))?;
    Ok((stream, inputs, result))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn launch_optimized_sgemm(
    a: *const f32,
    b: *const f32,
    c: *mut f32,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: f32,
    beta: f32,
    stream: CUstream,
) {
    finish("launch_optimized_sgemm", || {
        let [m, n, k] = sizes([("M", m), ("N", n), ("K", k)])?;
        // SAFETY: the contract is the same.
        let (stream, [a, b], mut c) =
            unsafe { adopt(stream, [("A", a, &[m, k]), ("B", b, &[k, n])], ("C", c, &[m, n])) }?;
        Gemm::new(m, n, k).alpha(alpha).beta(beta).run(&stream, &a, &b, &mut c)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn launch_fused_attention(
    q: *const f32,
    k: *const f32,
    v: *const f32,
    output: *mut f32,
    batch: c_int,
    heads: c_int,
    seq_len: c_int,
    head_dim: c_int,
    scale: f32,
    stream: CUstream,
) {
    finish("launch_fused_attention", || {
        let shape = &sizes([
            ("batch", batch),
            ("heads", heads),
            ("seq_len", seq_len),
            ("head_dim", head_dim),
        ])?;
        let inputs = [("Q", q, &shape[..]), ("K", k, shape), ("V", v, shape)];
        // SAFETY: the contract is the same.
        let (stream, [q, k, v], mut output) =
            unsafe { adopt(stream, inputs, ("output", output, shape)) }?;
        let [batch, heads, len, dimension] = *shape;
        Attention::new(batch, heads, len, len, dimension).scale(scale).run(
            &stream,
            &q,
            &k,
            &v,
            &mut output,
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn launch_fused_conv_bn_relu(
    input: *const f32,
    weight: *const f32,
    bn_weight: *const f32,
    bn_bias: *const f32,
    bn_mean: *const f32,
    bn_var: *const f32,
    output: *mut f32,
    batch: c_int,
    in_channels: c_int,
    out_channels: c_int,
    in_h: c_int,
    in_w: c_int,
    out_h: c_int,
    out_w: c_int,
    kernel_h: c_int,
    kernel_w: c_int,
    stride_h: c_int,
    stride_w: c_int,
    pad_h: c_int,
    pad_w: c_int,
    eps: f32,
    stream: CUstream,
) {
    finish("launch_fused_conv_bn_relu", || {
        let image = sizes([
            ("batch", batch),
            ("in_channels", in_channels),
            ("in_h", in_h),
            ("in_w", in_w),
        ])?;
        let result = sizes([
            ("batch", batch),
            ("out_channels", out_channels),
            ("out_h", out_h),
            ("out_w", out_w),
        ])?;
        let [height, width] = sizes([("kernel_h", kernel_h), ("kernel_w", kernel_w)])?;
        let (filters, channels) = ([result[1], image[1], height, width], &result[1..2]);
        let conv = Conv::new(filters)
            .stride(sizes([("stride_h", stride_h), ("stride_w", stride_w)])?)
            .padding(sizes([("pad_h", pad_h), ("pad_w", pad_w)])?)
            .relu(true);
        let expected = conv.output_shape(image)?;
        if result != expected {
            return Err(invalid(format!(
                "out_h and out_w give {result:?}, but the output is {expected:?}"
            )));
        }
        let inputs = [
            ("input", input, &image[..]),
            ("weight", weight, &filters),
            ("bn_weight", bn_weight, channels),
            ("bn_bias", bn_bias, channels),
            ("bn_mean", bn_mean, channels),
            ("bn_var", bn_var, channels),
        ];
        // SAFETY: the contract is the same.
        let (stream, inputs, mut output) =
            unsafe { adopt(stream, inputs, ("output", output, &result)) }?;
        let [input, weight, gamma, beta, mean, variance] = &inputs;
        let weights =
            ConvWeights::new(weight).norm(BatchNorm::new(gamma, beta, mean, variance).epsilon(eps));
        conv.prepare(&stream, weights)?.run(&stream, image, input, &mut output)
    })
}
