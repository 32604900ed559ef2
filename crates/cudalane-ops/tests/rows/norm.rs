//! `Norm`.

use cudalane::Stream;
use cudalane_ops::probe::ViaF32;
use cudalane_ops::{Float, Kernels, Norm, NormTerms};
use testkit::{Context, Outcome, Rng};

use crate::matrix::{Expected, Layout, Matrix, ROUNDING};

const EPSILON: f32 = 0.01;

fn norm(layout: Layout, is_layer: bool, kernels: Kernels) -> Norm {
    let new = if is_layer { Norm::layer } else { Norm::rms };
    new(layout.rows, layout.columns).epsilon(EPSILON).kernels(kernels)
}

/// Before the weight and the bias.
fn normalised(x: Vec<f64>, is_layer: bool) -> impl Iterator<Item = Expected> {
    let mean_of =
        |term: &dyn Fn(f64) -> f64| x.iter().map(|&x| term(x)).sum::<f64>() / x.len() as f64;
    let (mean, size) = if is_layer { (mean_of(&|x| x), mean_of(&f64::abs)) } else { (0.0, 0.0) };
    let deviation = (mean_of(&|x| (x - mean).powi(2)) + f64::from(EPSILON)).sqrt();
    let expected = move |x: f64| ((x - mean) / deviation, ROUNDING * (x.abs() + size) / deviation);
    x.into_iter().map(expected)
}

pub fn layouts<T: Float>(stream: &Stream, kernels: Kernels) -> Outcome {
    let mut rng = Rng::with_seed(5);
    for (index, layout) in Layout::all().enumerate() {
        // Each layout has two opposite mixes of the four options.
        for options in [index, !index] {
            let [has_weight, has_bias, has_residual, is_layer] =
                [0, 1, 2, 3].map(|bit| options >> bit & 1 == 1);
            let x = Matrix::<T>::random(stream, layout, &mut rng)?;
            let affine = Matrix::random(stream, Layout::dense(2, layout.columns), &mut rng)?;
            let mut residual = Matrix::random(stream, layout.wider(), &mut rng)?;
            let mut out = Matrix::blank(stream, layout.wider())?;
            let mut terms = NormTerms::new();
            if has_weight {
                terms = terms.weight(affine.view().slice(..layout.columns)?);
            }
            if has_bias {
                terms = terms.bias(affine.view().slice(layout.columns..)?);
            }
            if has_residual {
                terms = terms.residual(residual.view_mut());
            }
            let norm =
                norm(layout, is_layer, kernels).row_strides(layout.stride, out.layout.stride);
            norm.run_with(stream, x.view(), terms, out.view_mut())?;

            let input = |row| -> Vec<f64> {
                let sum = |(x, y): (f64, f64)| T::narrow((x + y) as f32).widen().into();
                let pairs = x.row(row).into_iter().zip(residual.row(row));
                if has_residual { pairs.map(sum).collect() } else { x.row(row) }
            };
            if has_residual {
                residual.check(stream, |row| input(row).into_iter().map(|sum| (sum, 0.0)))?;
            }
            let weights = if has_weight { affine.row(0) } else { vec![1.0; layout.columns] };
            let biases = if has_bias { affine.row(1) } else { vec![0.0; layout.columns] };
            let row = |row| {
                let terms = normalised(input(row), is_layer).zip(&weights).zip(&biases);
                terms.map(|(((value, slack), weight), bias)| {
                    (value * weight + bias, slack * weight.abs() + ROUNDING * bias.abs())
                })
            };
            out.check(stream, row)
                .with_context(|| format!("{norm:?}, options {:b}", options % 16))?;
        }
    }
    Ok(())
}

/// A row's values stay in that row, and a large mean does not swamp the variance.
pub fn special_values<T: Float>(stream: &Stream, kernels: Kernels) -> Outcome {
    let rows = [[1.0, f32::NAN], [1024.0, 1024.0], [f32::INFINITY, 2.0], [1032.0, 1008.0]];
    for columns in [2, 64, 5000, 70_000] {
        let x = Matrix::<T>::spread(stream, &rows, columns, 1024.0)?;
        let ones = Matrix::new(stream, Layout::dense(1, columns), |_, _| 1.0)?;
        let mut out = Matrix::blank(stream, x.layout)?;
        for is_layer in [false, true] {
            norm(x.layout, is_layer, kernels).run(stream, x.view(), ones.view(), out.view_mut())?;
            out.check(stream, |row| normalised(x.row(row), is_layer))?;
        }
    }
    Ok(())
}

/// Parts of a long row whose means differ have to add their distances to the variance.
pub fn drifting_rows<T: Float>(stream: &Stream, kernels: Kernels) -> Outcome {
    for columns in [33_000, 50_257, 300_001] {
        let ramp =
            |row: usize, column: usize| 10.0 * row as f32 + 8.0 * column as f32 / columns as f32;
        let x = Matrix::<T>::new(stream, Layout::dense(3, columns), ramp)?;
        let mut out = Matrix::blank(stream, x.layout)?;
        norm(x.layout, true, kernels).run_with(
            stream,
            x.view(),
            NormTerms::new(),
            out.view_mut(),
        )?;
        out.check(stream, |row| normalised(x.row(row), true))?;
    }
    Ok(())
}

/// So many of them read the weights from copies. The last few, alone, do not.
pub fn many_long_unaligned_rows<T: Float>(stream: &Stream, kernels: Kernels) -> Outcome {
    const COLUMNS: usize = 50_257;
    let (mut rng, layout) = (Rng::with_seed(7), Layout::dense(688, COLUMNS));
    let x = Matrix::<T>::random(stream, layout, &mut rng)?;
    let affine = Matrix::random(stream, Layout::dense(2, COLUMNS), &mut rng)?;
    let last_rows = |rows: usize| -> cudalane::Result<Vec<f32>> {
        let (weight, bias) = (affine.view().slice(..COLUMNS)?, affine.view().slice(COLUMNS..)?);
        let (x, mut out) =
            (x.view().slice((layout.rows - rows) * COLUMNS..)?, stream.zeros(rows * COLUMNS)?);
        let terms = NormTerms::new().weight(weight).bias(bias);
        norm(Layout { rows, ..layout }, true, kernels).run_with(stream, x, terms, &mut out)?;
        Ok(stream.download(out.slice((rows - 8) * COLUMNS..)?)?.into_iter().map(T::widen).collect())
    };
    testkit::ensure!(last_rows(layout.rows)? == last_rows(8)?);
    Ok(())
}
