//! Defaults, and calls that are refused.

use cudalane::{Device, ErrorKind};
use cudalane_ops::{Gemm, Kernels};
use testkit::{Outcome, assert_error};

pub fn defaults(device: &Device) -> Outcome {
    let stream = device.stream()?;
    let a = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0])?;
    let product = |gemm: Gemm| {
        let mut c = stream.upload(&[10.0; 4])?;
        gemm.run(&stream, &a, &a, &mut c)?;
        stream.download(&c)
    };
    assert_eq!(product(Gemm::new(2, 2, 3))?, [22.0, 28.0, 49.0, 64.0]);
    assert_eq!(product(Gemm::new(2, 2, 3).transpose_a(true))?, [35.0, 44.0, 44.0, 56.0]);
    assert_eq!(product(Gemm::new(1, 2, 2).batches(2))?, [7.0, 10.0, 43.0, 50.0]);
    let spaced = Gemm::new(1, 1, 1).batches(2).leading_dimensions(3, 4, 2);
    assert_eq!(product(spaced)?, [1.0, 10.0, 20.0, 10.0]);
    assert_eq!(product(Gemm::new(2, 2, 0).alpha(f32::INFINITY).beta(-0.5))?, [-5.0; 4]);
    // A stride that is never taken may have any value.
    let unused = Gemm::new(1, 2, 1).leading_dimensions(usize::MAX, usize::MAX, usize::MAX);
    assert_eq!(product(unused.batch_strides(usize::MAX, 1, 0))?, [1.0, 2.0, 10.0, 10.0]);
    assert_eq!(product(Gemm::new(0, usize::MAX, 0).batches(usize::MAX))?, [10.0; 4]);
    Ok(())
}

pub fn refusals(device: &Device) -> Outcome {
    use ErrorKind::{InvalidInput, Overflow};
    let stream = device.stream()?;
    let a = stream.zeros::<f32>(12)?;
    let mut c = stream.upload(&[7.0; 12])?;
    let square = Gemm::new(2, 2, 2);
    let cases: [(Gemm, ErrorKind, &[&str]); 10] = [
        (Gemm::new(13, 1, 1), InvalidInput, &["A (13 × 1", "needs 13", "holds 12"]),
        (Gemm::new(1, 4, 4), InvalidInput, &["B (4 × 4", "needs 16"]),
        (Gemm::new(4, 4, 1), InvalidInput, &["C (4 × 4", "needs 16"]),
        (square.batches(4), InvalidInput, &["4 batches", "needs 16"]),
        (square.leading_dimensions(2, 1, 2), InvalidInput, &["B", "leading dimension 1"]),
        (square.batches(2).batch_strides(4, 4, 0), InvalidInput, &["C", "overlap"]),
        (square.batches(2).batch_strides(4, 4, 3), InvalidInput, &["C", "overlap"]),
        (Gemm::new(1 << 32, 1, 1 << 32), Overflow, &["A", "4294967296"]),
        (square.batches(usize::MAX), Overflow, &["A"]),
        (square.leading_dimensions(2, 2, usize::MAX), Overflow, &["C"]),
    ];
    for (gemm, kind, words) in cases {
        assert_error(gemm.run(&stream, &a, &a, &mut c), kind, words);
    }
    assert_eq!(stream.download(&c)?, [7.0; 12]);
    Ok(())
}

pub fn the_cpu_ignores_the_kernel_family() -> Outcome {
    let stream = Device::cpu().stream()?;
    let (a, mut c) = (stream.upload(&[3.0f32])?, stream.zeros(1)?);
    Gemm::new(1, 1, 1).kernels(Kernels::Hopper).run(&stream, &a, &a, &mut c)?;
    assert_eq!(stream.download(&c)?, [9.0]);
    Ok(())
}
