//! Opens the commitments outside the domain, and proves the values with FRI.

use cudalane::Result;
use cudalane_ops::stark::{Claim, Codeword};
use p3_field::PrimeCharacteristicRing;
use p3_fri::{PcsProverTranscript, PcsShape};

use super::challenger::Challenger;
use super::commit::Committed;
use super::fri::Folding;
use super::stages::Stopwatch;
use super::{Challenge, Plan, Rows, to_words};
use crate::field::Field;

/// A commitment, with its columns' values at ζ and perhaps at the next point.
pub(super) struct Opened<'a, F: Field> {
    committed: &'a Committed<F>,
    pub values: Vec<Vec<Challenge<F>>>,
    /// The width of the matrices that Plonky3 takes the columns for. If there are several, there
    /// is one point.
    matrix_width: usize,
}

/// The proof of all opened values.
pub(super) struct Argument<F: Field> {
    pub batch_witness: F,
    pub fri: Folding<F>,
    pub inputs: Vec<Rows<F>>,
}

/// ζ and the next point, with the barycentric weights of those that are needed.
pub(super) struct Points<F: Field> {
    points: [Challenge<F>; 2],
    weights: Vec<Codeword>,
}

impl<F: Field> Plan<F> {
    pub(super) fn points(&self, zeta: Challenge<F>) -> Result<Points<F>> {
        let log_height = self.shape.log_degree;
        let points = [zeta, zeta * F::two_adic_generator(log_height)];
        // On the coset gH, f(z) = ((z/g)^n − 1)/n · Σ f(x)·x/(z − x). Both points have one z^n.
        let vanishing = (zeta * F::GENERATOR.inverse()).exp_power_of_2(log_height) - F::ONE;
        let scale = to_words(vanishing * F::ONE.div_2exp_u64(log_height as u64));
        let opens_next = self.shape.opens_main_next_row || self.shape.opens_preprocessed_next_row;
        let weights = points[..1 + usize::from(opens_next)]
            .iter()
            .map(|&point| self.steps.weights(log_height as u32, to_words(point), scale));
        Ok(Points { points, weights: weights.collect::<Result<_>>()? })
    }

    pub(super) fn open<'a>(
        &self,
        committed: &'a Committed<F>,
        matrix_width: usize,
        points: &Points<F>,
        at_next: bool,
    ) -> Result<Opened<'a, F>> {
        let values = points.weights[..1 + usize::from(at_next)].iter().map(|weights| {
            self.download_challenges(self.steps.interpolate(&committed.columns, weights)?.view())
        });
        Ok(Opened { committed, values: values.collect::<Result<_>>()?, matrix_width })
    }

    pub(super) fn prove_openings(
        &self,
        challenger: &mut Challenger<F>,
        points: Points<F>,
        opened: &[&Opened<F>],
        stopwatch: &mut Stopwatch,
    ) -> Result<Argument<F>> {
        let Points { points, weights } = points;
        drop(weights);
        let claimed = opened.iter().map(|opened| opened.by_matrix()).collect();
        let shape = PcsShape::from_opened_values(&self.settings.fri, &claimed);
        let mut transcript = PcsProverTranscript::<_, F, Challenge<F>>::new(challenger, shape);
        transcript.claimed_openings(&claimed);
        let (alpha, batch_witness) = transcript.batch_phase();

        let result = transcript.delegate(|challenger| {
            let codeword = self.reduce(opened, points, alpha)?;
            stopwatch.lap("combine the openings")?;
            let inputs: Vec<_> = opened.iter().map(|opened| opened.committed).collect();
            self.fri(challenger, codeword, &inputs, stopwatch)
        });
        transcript.finish();

        let (fri, answers) = result?;
        let inputs = answers.into_iter().zip(opened).map(|(answer, opened)| {
            let split = |row: &Vec<F>| row.chunks(opened.matrix_width).map(<[F]>::to_vec).collect();
            (answer.rows.iter().map(split).collect(), answer.proof)
        });
        Ok(Argument {
            batch_witness: batch_witness.unwrap_or_default(),
            fri,
            inputs: inputs.collect(),
        })
    }

    /// The sum of (f(z) − f(x))/(z − x) over every column f and its points z, by powers of `alpha`.
    fn reduce(
        &self,
        opened: &[&Opened<F>],
        points: [Challenge<F>; 2],
        alpha: Challenge<F>,
    ) -> Result<Codeword> {
        let mut codeword = self.steps.zeros(self.log_codeword() as u32)?;
        let mut weight = Challenge::<F>::ONE;
        for Opened { committed: Committed { columns, .. }, values, .. } in opened {
            let powers: Vec<_> = alpha.powers().take(columns.width()).collect();
            let claims = values.iter().zip(points).map(|(values, point)| {
                let value = values.iter().zip(&powers).map(|(&value, &power)| value * power).sum();
                let [point, value, factor] = [point, value, weight].map(to_words);
                weight *= alpha.exp_u64(values.len() as u64);
                Claim { point, value, weight: factor }
            });
            let claims: Vec<_> = claims.collect();
            let powers: Vec<_> = powers.into_iter().map(to_words).collect();
            self.steps.reduce(columns, &powers, &claims, &mut codeword)?;
        }
        Ok(codeword)
    }
}

impl<F: Field> Opened<'_, F> {
    /// The values as Plonky3 nests them: by matrix, then by point.
    fn by_matrix(&self) -> Vec<Vec<Vec<Challenge<F>>>> {
        let starts = (0..self.committed.columns.width()).step_by(self.matrix_width);
        let matrix = |start: usize| {
            self.values.iter().map(|values| values[start..][..self.matrix_width].to_vec()).collect()
        };
        starts.map(matrix).collect()
    }
}
