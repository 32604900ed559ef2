//! cuBLAS and its CPU side. The values are small integers, so every result is exact in every type.

use cudalane::blas::{Blas, Element, Product, Real, Strided};
use cudalane::{Device, ErrorKind, bf16, f16};
use testkit::{Need, Outcome, Rng, Suite, assert_error};

trait Number: Element + PartialEq + std::fmt::Debug {
    fn of(value: f32) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $convert:expr),*) => {$(
        impl Number for $type {
            fn of(value: f32) -> Self {
                $convert(value)
            }
        }
    )*};
}
numbers!(f32: f32::from, f64: f64::from, f16: f16::from_f32, bf16: bf16::from_f32);

fn all<T: Number>(values: &[f32]) -> Vec<T> {
    values.iter().copied().map(T::of).collect()
}

fn products<T: Number<Scalar: Number>>(device: &Device) -> Outcome {
    let (stream, blas, mut rng) = (device.stream()?, Blas::new(device)?, Rng::with_seed(1));
    for case in 0..40 {
        let [m, n, k, batches] = [9, 9, 9, 4].map(|most| rng.usize(usize::from(case >= 8)..most));
        let (flip_a, flip_b, beta) = (rng.bool(), rng.bool(), f32::from(rng.bool()) * 3.0);
        // Odd cases start each matrix one element late, and even ones keep it aligned.
        let (leading, stride, skip) = (rng.usize(9..12), 128, case % 2);
        let [a, b, mut c] =
            [(); 3].map(|()| (0..600).map(|_| f32::from(rng.i8(-2..3))).collect::<Vec<_>>());
        let mut expected = c.clone();
        for (batch, i, j) in (0..batches * m * n).map(|at| (at / (m * n), at / n % m, at % n)) {
            let at = |flip, row, column| {
                skip + batch * stride
                    + if flip { column * leading + row } else { row * leading + column }
            };
            let sum: f32 = (0..k).map(|l| a[at(flip_a, i, l)] * b[at(flip_b, l, j)]).sum();
            expected[at(false, i, j)] = 2.0 * sum + beta * c[at(false, i, j)];
            if beta == 0.0 {
                c[at(false, i, j)] = f32::NAN;
            }
        }

        let (a, b) = (stream.upload(&all::<T>(&a))?, stream.upload(&all::<T>(&b))?);
        let (alpha, beta) = (T::Scalar::of(2.0), T::Scalar::of(beta));
        let one = Product::new(m, n, k)
            .transpose_a(flip_a)
            .transpose_b(flip_b)
            .leading_dimensions(leading, leading, leading);
        let (mut strided, mut listed) =
            (stream.upload(&all::<T>(&c))?, stream.upload(&all::<T>(&c))?);
        let many = one.batches(batches).batch_strides(stride, stride, stride);
        blas.gemm(
            &stream,
            many,
            alpha,
            a.slice(skip..)?,
            b.slice(skip..)?,
            beta,
            strided.slice_mut(skip..)?,
        )?;
        let (mut triples, mut rest) = (Vec::new(), listed.slice_mut(skip..)?);
        for start in (0..batches).map(|batch| skip + batch * stride) {
            let matrix;
            (matrix, rest) = rest.split_at(stride)?;
            triples.push((a.slice(start..)?, b.slice(start..)?, matrix));
        }
        blas.gemm_batched(&stream, one, alpha, beta, triples)?;
        assert_eq!(stream.download(&strided)?, all::<T>(&expected), "{many:?}");
        assert_eq!(stream.download(&listed)?, all::<T>(&expected), "{one:?}");
    }
    Ok(())
}

/// 2¹² + 1 is more than either 16-bit type can hold.
fn products_to_f32<T: Number<Scalar = f32>>(device: &Device) -> Outcome {
    let (stream, blas) = (device.stream()?, Blas::new(device)?);
    let a = stream.upload(&all::<T>(&[64.0, 1.0, 2.0, 3.0]))?;
    let mut c = stream.upload(&[0.25f32; 4])?;
    blas.gemm_to_f32(&stream, Product::new(2, 2, 2).transpose_b(true), 1.0, &a, &a, 2.0, &mut c)?;
    assert_eq!(stream.download(&c)?, [4097.5, 131.5, 131.5, 13.5]);
    blas.gemm_to_f32(&stream, Product::new(1, 1, 2).batches(2), -1.0, &a, &a, 0.0, &mut c)?;
    assert_eq!(stream.download(&c)?, [-4097.0, -13.0, 131.5, 13.5]);
    Ok(())
}

fn vectors<T: Number + Real>(device: &Device) -> Outcome {
    let (stream, other, blas) = (device.stream()?, device.stream()?, Blas::new(device)?);
    let (x, mut y) =
        (stream.upload(&all::<T>(&[3.0, 9.0, 4.0]))?, stream.upload(&all::<T>(&[1.0, 2.0]))?);
    let (ends, mut results) =
        (Strided::new(x.view(), 2), stream.upload(&all::<T>(&[f32::NAN; 4]))?);
    blas.axpy(&stream, T::of(2.0), ends, &mut y)?;
    blas.dot(&other, ends, &y, results.slice_mut(0..1)?)?;
    blas.nrm2(&stream, ends, results.slice_mut(1..2)?)?;
    blas.dot(&stream, x.slice(..0)?, y.slice(..0)?, results.slice_mut(2..3)?)?;
    blas.nrm2(&stream, x.slice(..0)?, results.slice_mut(3..)?)?;
    let graph =
        device.capture(|stream| blas.scal(stream, T::of(-2.0), Strided::new(y.view_mut(), 2)))?;
    assert_error(
        blas.axpy(&stream, T::of(1.0), &x, &mut y),
        ErrorKind::InvalidInput,
        &["3 elements", "has 2"],
    );
    assert_error(
        blas.nrm2(&stream, Strided::new(x.view(), 0), &mut y),
        ErrorKind::InvalidInput,
        &["zero"],
    );
    assert_error(blas.nrm2(&stream, &x, &mut y), ErrorKind::InvalidInput, &["one element"]);
    drop(blas);
    (0..2).try_for_each(|_| other.replay(&graph))?;
    assert_eq!(stream.download(&y)?, all::<T>(&[28.0, 10.0]));
    assert_eq!(stream.download(&results)?, all::<T>(&[61.0, 5.0, 0.0, 0.0]));
    Ok(())
}

fn shapes(device: &Device) -> Outcome {
    let (stream, blas) = (device.stream()?, Blas::new(device)?);
    let (six, mut c) = (stream.zeros::<f32>(6)?, stream.zeros::<f32>(8)?);
    for (product, kind, words) in [
        (Product::new(2, 2, 4), ErrorKind::InvalidInput, "A (2 × 4, leading dimension 4) needs 8"),
        (
            Product::new(2, 2, 3).leading_dimensions(3, 1, 2),
            ErrorKind::InvalidInput,
            "rows that overlap",
        ),
        (
            Product::new(2, 2, 3).batches(2).batch_strides(0, 0, 3),
            ErrorKind::InvalidInput,
            "batches that overlap",
        ),
        (Product::new(usize::MAX, 2, 3), ErrorKind::Overflow, "address space"),
        (Product::new(0, 0, 1 << 31), ErrorKind::InvalidInput, "2^31"),
    ] {
        assert_error(blas.gemm(&stream, product, 1.0, &six, &six, 0.0, &mut c), kind, &[words]);
    }
    Ok(stream.synchronize()?)
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("a_zero_alpha_reads_neither_operand", |device| {
        let (stream, blas) = (device.stream()?, Blas::new(device)?);
        for (side, beta) in [(1, 2.0), (70, 2.0), (70, 0.0)] {
            let (nan, mut c) = (
                stream.upload(&vec![f32::NAN; side * side])?,
                stream.upload(&vec![3.0; side * side])?,
            );
            blas.gemm(&stream, Product::new(side, side, side), 0.0, &nan, &nan, beta, &mut c)?;
            assert!(stream.download(&c)? == vec![3.0 * beta; side * side]);
        }
        Ok(())
    });
    suite.on_devices("a_large_product_has_every_block", |device| {
        let (stream, blas, [m, n]) = (device.stream()?, Blas::new(device)?, [1030, 2050]);
        let ramp = |len| stream.upload(&(0..len).map(|index| index as f64).collect::<Vec<_>>());
        let mut c = stream.zeros(m * n)?;
        blas.gemm(&stream, Product::new(m, n, 1), 1.0, &ramp(m)?, &ramp(n)?, 0.0, &mut c)?;
        assert!(
            stream.download(&c)?.into_iter().eq((0..m * n).map(|at| (at / n * (at % n)) as f64))
        );
        Ok(())
    });
    type Test = fn(&Device) -> Outcome;
    let tests: [(&str, Test); 9] = [
        ("blas_gemm_f32", products::<f32>),
        ("blas_gemm_f64", products::<f64>),
        ("blas_gemm_f16", products::<f16>),
        ("blas_gemm_bf16", products::<bf16>),
        ("blas_gemm_f16_to_f32", products_to_f32::<f16>),
        ("blas_gemm_bf16_to_f32", products_to_f32::<bf16>),
        ("blas_vectors_f32", vectors::<f32>),
        ("blas_vectors_f64", vectors::<f64>),
        ("blas_shapes_are_checked", shapes),
    ];
    for (name, test) in tests {
        suite.test(&format!("cpu::{name}"), &[], move || test(&Device::cpu()));
        suite.on_gpu(name, &[Need::Cublas], test);
    }
}
