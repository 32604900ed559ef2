//! `Reduce` and `Argmax`.

use cudalane::Stream;
use cudalane_ops::{Argmax, Float, Reduce};
use testkit::{Outcome, Rng, ensure};

use crate::matrix::{Layout, Matrix, ROUNDING};

/// The first NaN, or else the first largest.
pub fn argmax(row: &[f64]) -> Option<usize> {
    let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    row.iter().position(|x| x.is_nan()).or_else(|| row.iter().position(|&x| x == largest))
}

pub fn max(row: &[f64]) -> f64 {
    argmax(row).map_or(f64::NEG_INFINITY, |index| row[index])
}

fn check<T: Float>(stream: &Stream, x: &Matrix<T>) -> Outcome {
    let Layout { rows, columns, stride, .. } = x.layout;
    let exact: Vec<_> = (0..rows).map(|row| x.row(row)).collect();
    let mut wide = Matrix::<f32>::blank(stream, Layout::dense(rows, 1))?;
    let mut same = Matrix::<T>::blank(stream, Layout::dense(rows, 1))?;
    let sum = |row: usize, divisor: usize| {
        let size: f64 = exact[row].iter().map(|x| x.abs()).sum();
        [(exact[row].iter().sum::<f64>() / divisor as f64, ROUNDING * size / divisor as f64)]
    };
    Reduce::sum(rows, columns).row_stride(stride).run(stream, x.view(), wide.view_mut())?;
    wide.check(stream, |row| sum(row, 1))?;
    Reduce::mean(rows, columns).row_stride(stride).run(stream, x.view(), same.view_mut())?;
    same.check(stream, |row| sum(row, columns))?;
    Reduce::max(rows, columns).row_stride(stride).run(stream, x.view(), same.view_mut())?;
    same.check(stream, |row| [(max(&exact[row]), 0.0)])?;
    Reduce::min(rows, columns).row_stride(stride).run(stream, x.view(), wide.view_mut())?;
    wide.check(stream, |row| [(-max(&exact[row].iter().map(|x| -x).collect::<Vec<_>>()), 0.0)])?;

    let mut indices = stream.upload(&vec![77; rows + 1])?;
    Argmax::new(rows, columns).row_stride(stride).run(stream, x.view(), &mut indices)?;
    let expected = exact.iter().map(|row| argmax(row).map_or(u32::MAX, |index| index as u32));
    ensure!(expected.chain([77]).eq(stream.download(&indices)?), "argmax of {:?}", x.layout);
    Ok(())
}

pub fn layouts<T: Float>(stream: &Stream) -> Outcome {
    let mut rng = Rng::with_seed(7);
    Layout::all()
        .try_for_each(|layout| check(stream, &Matrix::<T>::random(stream, layout, &mut rng)?))
}

pub fn special_values<T: Float>(stream: &Stream) -> Outcome {
    let (inf, nan) = (f32::INFINITY, f32::NAN);
    let rows = [
        [inf, nan, -nan],
        [2.0, 5.0, 5.0],
        [-inf, -inf, -inf],
        [-0.0, 0.0, -1.0],
        [1.0, inf, inf],
        [-nan, 1.0, nan],
    ];
    for (columns, filler) in [3, 96, 5001, 150_000].into_iter().flat_map(|n| [(n, -inf), (n, -1.0)])
    {
        check(stream, &Matrix::<T>::spread(stream, &rows, columns, filler)?)?;
    }
    Ok(())
}
