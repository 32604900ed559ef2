//! Extends polynomials with cudalane's NTT, and transposes them with SP1's own kernel.

use std::ffi::{c_void, CStr};
use std::ptr::null_mut;

use sp1_gpu_sys::dft::*;
use sp1_gpu_sys::runtime::*;
use sp1_gpu_sys::transpose::transpose_kernel_koala_bear;

const P: u64 = 0x7f00_0001;
const LEN: usize = 32;
const POINTS: usize = 4 * LEN;
const COUNT: usize = 5;

fn power(base: u64, exponent: u64) -> u64 {
    (0..64).rev().fold(1, |x, bit| x * x % P * if exponent >> bit & 1 == 1 { base } else { 1 } % P)
}

fn ok(status: CudaRustError) {
    // SAFETY: a status is a string that is never freed.
    unsafe { assert!(status == CUDA_SUCCESS_CSL, "{:?}", CStr::from_ptr(status.message)) }
}

fn main() {
    let coefficients: Vec<u32> = (0..LEN * COUNT).map(|i| power(7, i as u64) as u32).collect();
    let mut found = vec![0u32; POINTS * COUNT];
    // SAFETY: each pointer holds the extended polynomials until the stream has finished.
    unsafe {
        let (mut stream, bytes) = (CudaStreamHandle(null_mut()), size_of_val(&*found));
        ok(sppark_init(DEFAULT_STREAM));
        ok(cuda_stream_create(&mut stream));
        let mut memory = [null_mut(); 3];
        memory.iter_mut().for_each(|memory| ok(cuda_malloc_async(memory, bytes, stream)));
        let [input, columns, rows] = memory;
        let from = coefficients.as_ptr().cast();
        ok(cuda_mem_copy_host_to_device_async(input, from, size_of_val(&*coefficients), stream));
        let (one, log_len) = (power(2, 32) as u32, LEN.ilog2());
        ok(batch_coset_dft(
            columns.cast(),
            input.cast(),
            log_len,
            2,
            one,
            COUNT as u32,
            false,
            stream,
        ));

        let values = [columns as usize, rows as usize, COUNT, POINTS, 1];
        let mut arguments =
            values.each_ref().map(|x| (x as *const usize).cast_mut().cast::<c_void>());
        let (kernel, threads) = (transpose_kernel_koala_bear(), Dim3::new(8, 8, 1));
        ok(cuda_launch_kernel(kernel, Dim3::x(1), threads, arguments.as_mut_ptr(), 0, stream));
        ok(cuda_mem_copy_device_to_host_async(found.as_mut_ptr().cast(), rows, bytes, stream));
        memory.into_iter().for_each(|memory| ok(cuda_free_async(memory, stream)));
        ok(cuda_stream_synchronize(stream));
    }
    for (at, found) in found.into_iter().enumerate() {
        let x = 3 * power(3, (P - 1) / POINTS as u64 * (at / COUNT) as u64) % P;
        let polynomial = coefficients[at % COUNT * LEN..][..LEN].iter();
        let expected = polynomial.rfold(0, |sum, &c| (sum * x + u64::from(c)) % P);
        assert_eq!(u64::from(found), expected, "value {at}");
    }
    println!("ok");
}
