//! Multiplies polynomials with tfhe-rs's own kernels, on cudalane's streams and memory.

use std::ptr::null_mut;

#[cfg(not(old))]
use tfhe_cuda_backend::bindings::{
    cleanup_cuda_wrapping_polynomial_mul_one_to_many_64 as clean_up,
    cuda_wrapping_polynomial_mul_one_to_many_64_async as multiply,
    scratch_cuda_wrapping_polynomial_mul_one_to_many_64_async as prepare,
};
#[cfg(old)]
use tfhe_cuda_backend::bindings::{
    cleanup_wrapping_polynomial_mul_one_to_many_64 as clean_up,
    cuda_wrapping_polynomial_mul_one_to_many_64 as multiply,
    scratch_wrapping_polynomial_mul_one_to_many_64 as prepare,
};
#[cfg(not(old))]
use tfhe_cuda_backend::cuda_bind::cuda_create_stream_ffi as cuda_create_stream;
use tfhe_cuda_backend::cuda_bind::*;

const N: usize = 256;
const BYTES: u64 = 8 * N as u64;

fn main() {
    let [a, b] = [3, 5].map(|power| (1..=N as u64).map(|i| i.pow(power)).collect::<Vec<_>>());
    let mut found = vec![0u64; N];
    // SAFETY: each pointer holds a polynomial until the stream has finished.
    unsafe {
        let (stream, mut scratch) = (cuda_create_stream(0), null_mut());
        let [left, right, product] = [(); 3].map(|()| cuda_malloc_async(BYTES, stream, 0));
        cuda_memcpy_async_to_gpu(left, a.as_ptr().cast(), BYTES, stream, 0);
        cuda_memcpy_async_to_gpu(right, b.as_ptr().cast(), BYTES, stream, 0);
        cuda_memset_async(product, 0, BYTES, stream, 0);
        prepare(stream, 0, N as u32, &mut scratch);
        multiply(stream, 0, product, left, scratch, right, N as u32, 1);
        clean_up(stream, 0, scratch);
        cuda_memcpy_async_to_cpu(found.as_mut_ptr().cast(), product, BYTES, stream, 0);
        cuda_synchronize_stream(stream, 0);
        [left, right, product].into_iter().for_each(|memory| cuda_drop(memory, 0));
        cuda_destroy_stream(stream, 0);
    }
    for (k, found) in found.into_iter().enumerate() {
        let term = |i: usize| match a[i].wrapping_mul(b[(N + k - i) % N]) {
            wrapped if i > k => wrapped.wrapping_neg(),
            product => product,
        };
        assert_eq!(found, (0..N).map(term).fold(0, u64::wrapping_add), "coefficient {k}");
    }
    println!("ok");
}
