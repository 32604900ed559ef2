//! AIRs that between them use all that `p3-uni-stark` offers. They are one type, so that Plonky3's
//! prover and verifier are built only once for each field.

use std::borrow::Cow;

use p3_air::AirBuilder;
use p3_air::{Air, BaseAir, ExtensionBuilder, WindowAccess};
use p3_field::{Field, PrimeCharacteristicRing};
use p3_matrix::dense::RowMajorMatrix;
use testkit::Rng;

#[derive(Clone, Copy, Debug)]
pub enum TestAir {
    /// Three public values: the first two terms, and the last.
    Fibonacci,
    /// Triples (a, b, a^(degree − 1)·b), which do not read the next row.
    Powers { triples: usize, degree: usize },
    /// A running sum of products of preprocessed and periodic columns, whose longest period is given.
    Fixed { height: usize, period: usize, reads_next: bool },
    /// Inputs, and their images under rounds of mixing, which keep `lanes` values alive at once.
    Mixing { lanes: usize },
    /// (a, b, ab, a + b), held by one identity in the extension field and one outside it.
    Extension,
    /// No constraint, with a declared degree.
    Free { degree: usize },
    /// A constant column, whose AIR does not declare that it reads the next row.
    Undeclared,
}

fn fixed_value<F: Field>(column: usize, row: usize) -> F {
    F::from_usize(1000 * column + row + 2).cube()
}

fn mix<T: PrimeCharacteristicRing>(mut state: Vec<T>) -> Vec<T> {
    for round in 0..4 {
        let lane = |index: usize| state[index % state.len()].clone();
        state = (0..state.len())
            .map(|i| lane(i).double() - lane(i + 1) + -lane(7 * i + round))
            .collect();
    }
    let sum: T = state.iter().cloned().sum();
    state.into_iter().map(|value| value * sum.clone()).collect()
}

impl TestAir {
    /// A trace that satisfies the AIR, and its public values.
    pub fn witness<F: Field>(self, height: usize) -> (RowMajorMatrix<F>, Vec<F>) {
        let (mut rng, width) = (Rng::with_seed(height as u64), BaseAir::<F>::width(&self));
        let mut cells: Vec<F> = (0..height * width).map(|_| F::from_u32(rng.u32(..))).collect();
        for index in 0..height {
            let (earlier, row) = cells[..(index + 1) * width].split_at_mut(index * width);
            match (self, earlier) {
                (Self::Fibonacci, &mut [.., a, b]) => row.copy_from_slice(&[b, a + b]),
                (Self::Powers { degree, .. }, _) => {
                    for [a, b, c] in row.as_chunks_mut().0 {
                        *c = a.exp_u64(degree as u64 - 1) * *b;
                    }
                }
                (Self::Fixed { reads_next, .. }, &mut [.., sum, x]) => {
                    let periodic: Vec<F> = self.periodic_values(index - 1);
                    let fixed = fixed_value::<F>(0, index - 1) * x
                        + fixed_value::<F>(2, index - 1 + usize::from(reads_next));
                    row[0] = sum + fixed * periodic[0] + periodic[1] * periodic[2];
                }
                (Self::Mixing { lanes }, _) => {
                    let (inputs, outputs) = row.split_at_mut(lanes);
                    outputs.copy_from_slice(&mix(inputs.to_vec()));
                }
                (Self::Extension, _) => (row[2], row[3]) = (row[0] * row[1], row[0] + row[1]),
                _ => {}
            }
        }
        let public_values = match self {
            Self::Fibonacci => vec![cells[0], cells[1], cells[cells.len() - 1]],
            _ => Vec::new(),
        };
        (RowMajorMatrix::new(cells, width), public_values)
    }
}

impl<F: Field> BaseAir<F> for TestAir {
    fn width(&self) -> usize {
        match *self {
            Self::Fibonacci | Self::Fixed { .. } => 2,
            Self::Powers { triples, .. } => 3 * triples,
            Self::Mixing { lanes } => 2 * lanes,
            Self::Extension => 4,
            Self::Free { .. } | Self::Undeclared => 1,
        }
    }

    fn num_public_values(&self) -> usize {
        if let Self::Fibonacci = self { 3 } else { 0 }
    }

    fn preprocessed_width(&self) -> usize {
        if let Self::Fixed { .. } = self { 3 } else { 0 }
    }

    fn preprocessed_trace(&self) -> Option<RowMajorMatrix<F>> {
        let Self::Fixed { height, .. } = *self else { return None };
        Some(RowMajorMatrix::new((0..3 * height).map(|i| fixed_value(i % 3, i / 3)).collect(), 3))
    }

    fn num_periodic_columns(&self) -> usize {
        if let Self::Fixed { .. } = self { 3 } else { 0 }
    }

    fn periodic_columns(&self) -> Cow<'_, [Vec<F>]> {
        let Self::Fixed { period, .. } = *self else { return Cow::Borrowed(&[]) };
        let column = |period| (0..period).map(|row| fixed_value(period, row)).collect();
        [period.div_ceil(4), period, 1].into_iter().map(column).collect()
    }

    fn main_next_row_columns(&self) -> Vec<usize> {
        match self {
            Self::Powers { .. } | Self::Extension | Self::Undeclared => Vec::new(),
            _ => (0..BaseAir::<F>::width(self)).collect(),
        }
    }

    fn preprocessed_next_row_columns(&self) -> Vec<usize> {
        if let Self::Fixed { reads_next: true, .. } = self { vec![2] } else { Vec::new() }
    }

    fn max_constraint_degree(&self) -> Option<usize> {
        if let Self::Free { degree } = *self { Some(degree) } else { None }
    }
}

impl<AB: ExtensionBuilder> Air<AB> for TestAir {
    fn eval(&self, builder: &mut AB) {
        let main = builder.main();
        let (row, next) = (main.current_slice(), main.next_slice());
        match *self {
            Self::Fibonacci => {
                let public = builder.public_values().to_vec();
                builder.when_first_row().assert_eq(row[0], public[0]);
                builder.when_first_row().assert_eq(row[1], public[1]);
                builder.when_transition().assert_eq(row[1], next[0]);
                builder.when_transition().assert_eq(row[0] + row[1], next[1]);
                builder.when_last_row().assert_eq(row[1], public[2]);
            }
            Self::Powers { degree, .. } => {
                for &[a, b, c] in row.as_chunks().0 {
                    builder.assert_eq(a.into().exp_u64(degree as u64 - 1) * b, c);
                }
            }
            Self::Fixed { reads_next, .. } => {
                let fixed = builder.preprocessed().clone();
                let second = if reads_next { fixed.next_slice() } else { fixed.current_slice() };
                let fixed = fixed.current_slice()[0] * row[1] + second[2];
                let [p, q, r] = [0, 1, 2].map(|index| builder.periodic_values()[index].into());
                builder.when_transition().assert_eq(row[0] + fixed * p + q * r, next[0]);
            }
            Self::Mixing { lanes } => {
                let images = mix(row[..lanes].iter().map(|&input| input.into()).collect());
                for (image, &output) in images.into_iter().zip(&row[lanes..]) {
                    builder.assert_eq::<AB::Expr, _>(image, output);
                }
            }
            Self::Extension => {
                let [a, b, product, sum] = [0, 1, 2, 3].map(|i| AB::ExprEF::from(row[i].into()));
                let (g, h) = (AB::EF::GENERATOR.exp_u64(11), AB::EF::GENERATOR.exp_u64(22));
                builder.assert_eq_ext((a + g) * (b + g), product + sum * g + h);
                builder.assert_eq(row[0] + row[1], row[3]);
            }
            Self::Undeclared => builder.assert_eq(row[0], next[0]),
            Self::Free { .. } => {}
        }
    }
}
