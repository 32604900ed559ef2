//! FRI: commits to a codeword and folds it, round after round, and then answers the queries.

use cudalane::Result;
use cudalane_ops::merkle::{Matrix, Tree};
use cudalane_ops::stark::Codeword;
use p3_field::{BasedVectorSpace, PrimeCharacteristicRing};
use p3_fri::{FriShape, ProverTranscript};
use p3_merkle_tree::PrunedMerklePaths;

use super::challenger::Challenger;
use super::commit::{Answer, Committed, Query};
use super::stages::Stopwatch;
use super::{Cap, Challenge, Plan, to_words};
use crate::field::Field;

/// FRI's part of a proof.
#[derive(Default)]
pub(crate) struct Folding<F: Field> {
    pub caps: Vec<Cap<F>>,
    pub witnesses: Vec<F>,
    pub final_polynomial: Vec<Challenge<F>>,
    pub query_witness: F,
    /// For each round: each query's siblings, and a proof.
    pub openings: Vec<(Siblings<F>, PrunedMerklePaths<F, 8>)>,
}

type Siblings<F> = Vec<Vec<Challenge<F>>>;

/// One round's codeword, committed with the values that fold into one as a row.
struct Round {
    codeword: Codeword,
    log_arity: usize,
    tree: Tree,
}

fn rows(codeword: &Codeword, log_arity: usize) -> Result<Matrix<'_>> {
    let (words, width) = (codeword.words()?, 4 << log_arity);
    Matrix::row_major(words, words.len() / width, width)
}

type Transcript<'a, 'b, F> = ProverTranscript<'a, Challenger<'b, F>, F, Challenge<F>>;

impl<F: Field> Plan<F> {
    /// Proves that `codeword` has a low degree, and opens the `inputs` that it was made from.
    pub(super) fn fri(
        &self,
        challenger: &mut Challenger<F>,
        codeword: Codeword,
        inputs: &[&Committed<F>],
        stopwatch: &mut Stopwatch,
    ) -> Result<(Folding<F>, Vec<Answer<F>>)> {
        let (parameters, failure) = (&self.settings.fri, challenger.failure());
        let shape = FriShape::new(parameters, &[self.log_codeword()], self.log_codeword());
        let log_arities = shape.log_arities.clone();
        let mut transcript = Transcript::new(challenger, shape);

        let mut proof = Folding::default();
        let rounds = self.fold(&mut transcript, codeword, &log_arities, &mut proof);
        let rounds = rounds.and_then(|rounds| stopwatch.lap("fold").map(|()| rounds));
        if let Err(error) = &rounds {
            // This transcript cannot be aborted, and panics unless it is played to its end.
            failure.get_or_init(|| error.clone());
            for _ in proof.caps.len()..log_arities.len() {
                let _ = transcript.commit_round(F::ZERO);
            }
            proof.final_polynomial = Challenge::zero_vec(parameters.final_poly_len());
        }
        let (indices, witness) = transcript.query_phase(&proof.final_polynomial);
        transcript.finish();
        proof.query_witness = witness.unwrap_or_default();
        let rounds = rounds?;
        stopwatch.lap("grind")?;

        let inputs = inputs.iter().map(|input| input.query(indices.clone()));
        let mut queries = inputs.collect::<Result<Vec<_>>>()?;
        let (first_round, mut folded_bits) = (queries.len(), 0);
        for Round { codeword, log_arity, tree } in &rounds {
            folded_bits += log_arity;
            let indices = indices.iter().map(|index| index >> folded_bits).collect();
            queries.push(Query { tree, matrix: rows(codeword, *log_arity)?, indices });
        }
        let mut answers = self.answer(&queries)?;

        // The verifier works out the queried value of each row, so only the others are sent.
        let mut indices = indices;
        for (answer, log_arity) in answers.drain(first_round..).zip(log_arities) {
            let siblings = answer.rows.into_iter().zip(&mut indices).map(|(row, index)| {
                let mut values = Challenge::reconstitute_from_base(row);
                let _ = values.remove(*index % values.len());
                *index >>= log_arity;
                values
            });
            proof.openings.push((siblings.collect(), answer.proof));
        }
        Ok((proof, answers))
    }

    /// Fills in `proof` up to its final polynomial.
    fn fold(
        &self,
        transcript: &mut Transcript<F>,
        mut codeword: Codeword,
        log_arities: &[usize],
        proof: &mut Folding<F>,
    ) -> Result<Vec<Round>> {
        let mut rounds = Vec::new();
        for &log_arity in log_arities {
            let (tree, cap) = self.hash(&self.settings.fri.mmcs, rows(&codeword, log_arity)?)?;
            let (mut beta, witness) = transcript.commit_round(&cap);
            proof.caps.push(cap);
            proof.witnesses.push(witness.unwrap_or_default());

            // A fold of a higher arity is binary folds by β, β², β⁴ and so on.
            let mut folded = self.steps.fold(&codeword, to_words(beta))?;
            for _ in 1..log_arity {
                beta = beta.square();
                folded = self.steps.fold(&folded, to_words(beta))?;
            }
            rounds.push(Round { codeword, log_arity, tree });
            codeword = folded;
        }

        let words = 4 * self.settings.fri.final_poly_len();
        let mut coefficients = self.stream.zeros(words)?;
        self.final_transform.inverse(
            &self.stream,
            codeword.words()?.slice(..words)?,
            &mut coefficients,
        )?;
        proof.final_polynomial = self.download_challenges(coefficients.view())?;
        Ok(rounds)
    }
}
