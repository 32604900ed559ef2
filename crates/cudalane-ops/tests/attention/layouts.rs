//! Shapes, masks, groups and strides.

use cudalane_ops::Attention;
use testkit::{Outcome, Rng, ensure};

use crate::case::{Case, POISON, TOLERANCE, within};
use crate::common::Target;
use crate::number::Number;
use crate::options::DENSE;
use crate::placement::Layout;
use crate::reference;

pub fn every_kernel<T: Number>(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(1);
    for shape in include!("shapes.rs") {
        let mut case = Case::new(shape, 1, false, &mut rng);
        case.check_as::<T>(target, &[[Layout::SequenceFirst; 4]])?;
        case.causal = true;
        case.check_as::<T>(target, &[[Layout::Gaps(1); 4]])?;
    }
    Ok(())
}

pub fn seeded_shapes(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(2);
    for _ in 0..150 {
        let shape = [2.0, 2.0, 8.5, 9.5, 8.0].map(|bits| (rng.f64() * bits).exp2() as usize);
        let case = Case::new(shape, rng.usize(1..=3), rng.bool(), &mut rng);
        let mixed = [(); 4].map(|()| Layout::draw(&mut rng));
        case.check_in(target, &[[Layout::Dense; 4], mixed])?;
    }
    Ok(())
}

pub fn edges_of_tiles<T: Number>(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(3);
    for edge in [8, 16, 32, 64, 128, 192, 256] {
        for size in [edge - 1, edge, edge + 1] {
            let dimension = size.min(256);
            let shapes = [
                [1, 2, size, 70, 12],
                [1, 2, 9, size, 12],
                [1, 1, size, size, 12],
                [2, 1, 70, 67, dimension],
            ];
            for shape in shapes.into_iter().chain([[300, 2, 1, 3, dimension]]) {
                for causal in [false, true] {
                    Case::new(shape, 1, causal, &mut rng).check_as::<T>(target, DENSE)?;
                }
            }
        }
    }
    Ok(())
}

pub fn rows_that_see_no_key(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(4);
    for (queries, keys, causal) in [(9, 2, true), (700, 300, true), (400, 1, true), (70, 0, false)]
    {
        let case = Case::new([2, 2, queries, keys, 24], 2, causal, &mut rng);
        let result = case.run(target)?;
        within(&result, &reference::exact(&case), TOLERANCE, &case)?;
        for head in result.chunks(queries * case.dimension) {
            let blind = &head[..(queries - keys) * case.dimension];
            ensure!(blind.iter().all(|&value| value == 0.0), "{case}");
        }
    }
    Ok(())
}

/// A batch stride of zero gives every entry the same keys and values.
pub fn broadcast_keys(target: &Target) -> Outcome {
    let (stream, [batch, heads, keys, dimension]) = (&target.stream, [3, 2, 150, 20]);
    let mut case = Case::new([batch, heads, 80, keys, dimension], 2, true, &mut Rng::with_seed(5));
    let entry = heads * keys * dimension;
    let (k, v) = (stream.upload(&case.k[..entry])?, stream.upload(&case.v[..entry])?);
    (case.k, case.v) = (case.k[..entry].repeat(batch), case.v[..entry].repeat(batch));

    let strides = [0, keys * dimension, dimension];
    let mut out = stream.upload(&vec![POISON; case.q.len()])?;
    let attention = case.attention(target).k_strides(strides).v_strides(strides);
    attention.run(stream, &stream.upload(&case.q)?, &k, &v, &mut out)?;
    within(&stream.download(&out)?, &reference::exact(&case), TOLERANCE, &case)
}

pub fn zero_sizes(target: &Target) -> Outcome {
    let stream = &target.stream;
    let input = stream.zeros::<f32>(32)?;
    for axis in 0..5 {
        let mut shape = [2; 5];
        shape[axis] = 0;
        let [batch, heads, queries, keys, dimension] = shape;
        let mut out = stream.upload(&[7.0; 16])?;
        let attention = Attention::new(batch, heads, queries, keys, dimension);
        attention.kernels(target.kernels).run(stream, &input, &input, &input, &mut out)?;
        let expected = if keys == 0 { 0.0 } else { 7.0 };
        ensure!(stream.download(&out)? == [expected; 16], "{shape:?}");
    }
    Ok(())
}

pub fn repeatable_bits<T: Number>(target: &Target) -> Outcome {
    let mut rng = Rng::with_seed(6);
    for shape in [[2, 3, 500, 600, 64], [1, 2, 2, 9000, 100], [50, 8, 5, 6, 16]] {
        let case = Case::new(shape, 2, true, &mut rng);
        let run = || case.run_as::<T>(target, DENSE[0]).map(|results| results.out);
        let first = run()?;
        for _ in 0..3 {
            ensure!(run()? == first, "{case}");
        }
    }
    Ok(())
}
