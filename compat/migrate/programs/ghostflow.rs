//! Multiplies matrices through GhostFlow's own declarations.

use std::ptr::null_mut;

use ghostflow_ffi::*;

fn main() {
    // A is 2 × 3, B is 3 × 2, and C follows them.
    let mut values = [1f32, 2., 3., 4., 5., 6., 1., 0., 0., 1., 1., 1., 0., 0., 0., 0.];
    let (host, bytes, mut device) = (values.as_mut_ptr().cast(), size_of_val(&values), null_mut());
    // SAFETY: both pointers hold all three matrices.
    unsafe {
        assert_eq!(cudaMalloc(&mut device, bytes), 0);
        assert_eq!(cudaMemcpy(device, host, bytes, cudaMemcpyKind::cudaMemcpyHostToDevice), 0);
        let a = device.cast::<f32>();
        launch_optimized_sgemm(a, a.add(6), a.add(12), 2, 2, 3, 1., 0., null_mut());
        assert_eq!(cudaMemcpy(host, device, bytes, cudaMemcpyKind::cudaMemcpyDeviceToHost), 0);
    }
    assert_eq!(values[12..], [4., 5., 10., 11.]);
    println!("ok");
}
