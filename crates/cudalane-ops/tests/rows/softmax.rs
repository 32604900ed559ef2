//! `Softmax`.

use cudalane::Stream;
use cudalane_ops::{Float, Kernels, Softmax};
use testkit::{Outcome, Rng, ensure, gaussian, relative_error};

use crate::matrix::{Expected, Layout, Matrix, ROUNDING};

fn reference(x: Vec<f64>, scale: f64, is_log: bool) -> impl Iterator<Item = Expected> {
    let peak = x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let shift = x.iter().map(|x| ((x - peak) * scale).exp()).sum::<f64>().ln();
    x.into_iter().map(move |x| {
        let log = (x - peak) * scale - shift;
        let slack = ROUNDING * (1.0 - log.max(f64::MIN) / 4.0);
        if is_log { (log, slack) } else { (log.exp(), slack * log.exp() + 2e-38) }
    })
}

pub fn layouts<T: Float>(stream: &Stream, kernels: Kernels) -> Outcome {
    let mut rng = Rng::with_seed(6);
    for layout in Layout::all() {
        let mut x = Matrix::<T>::random(stream, layout, &mut rng)?;
        let mut out = Matrix::blank(stream, layout.wider())?;
        let softmax = Softmax::new(layout.rows, layout.columns).kernels(kernels);
        let sharp = softmax.scale(2.5).row_strides(layout.stride, out.layout.stride);
        sharp.run(stream, x.view(), out.view_mut())?;
        out.check(stream, |row| reference(x.row(row), 2.5, false))?;
        let log = softmax.log(true).scale(0.75).row_strides(layout.stride, layout.stride);
        log.run_in_place(stream, x.view_mut())?;
        x.check(stream, |row| reference(x.row(row), 0.75, true))?;
    }
    Ok(())
}

/// An error in a row's sum reaches all of the row, and its gradient.
pub fn long_rows_in_f32(stream: &Stream, kernels: Kernels) -> Outcome {
    let (rows, columns) = (64, 50_257);
    let x =
        Vec::from_iter(gaussian(&mut Rng::with_seed(8), rows * columns).iter().map(|x| 2.0 * x));
    let mut out = stream.upload(&x)?;
    Softmax::new(rows, columns).kernels(kernels).run_in_place(stream, &mut out)?;
    let exact = |row: &[f32]| reference(row.iter().map(|&x| x.into()).collect(), 1.0, false);
    let expected = Vec::from_iter(x.chunks(columns).flat_map(exact).map(|(share, _)| share));
    let error = relative_error(&stream.download(&out)?, &expected);
    ensure!(error < 1.3e-7, "the error is {error:.2e}");
    Ok(())
}

pub fn special_values<T: Float>(stream: &Stream, kernels: Kernels) -> Outcome {
    let (inf, nan) = (f32::INFINITY, f32::NAN);
    let rows = [[-inf, 3.0], [nan, 1.0], [6e4, 59_968.0], [inf, 0.0], [-inf, -inf], [-6e4, -6e4]];
    for columns in [2, 64, 5000, 70_000] {
        let x = Matrix::<T>::spread(stream, &rows, columns, -inf)?;
        let mut out = Matrix::blank(stream, x.layout)?;
        for is_log in [false, true] {
            let softmax = Softmax::new(rows.len(), columns).log(is_log).kernels(kernels);
            softmax.run(stream, x.view(), out.view_mut())?;
            out.check(stream, |row| reference(x.row(row), 1.0, is_log))?;
        }
    }
    Ok(())
}
