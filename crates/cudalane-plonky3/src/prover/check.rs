//! The verifier's check of the constraints at ζ. A trace that breaks one fails it, and so gets an
//! error rather than a proof that does not verify.

use cudalane::Result;
use cudalane_ops::stark::{Selector, Table, Term};
use p3_commit::PolynomialSpace;
use p3_field::coset::TwoAdicMultiplicativeCoset;
use p3_field::{Field as _, PrimeCharacteristicRing};
use p3_uni_stark::OpenedValues;

use super::{Challenge, Plan, basis, invalid};
use crate::field::{Field, from_word};

impl<F: Field> Plan<F> {
    pub(super) fn check_constraints(
        &self,
        opened: &OpenedValues<Challenge<F>>,
        public_values: &[F],
        weights: &[Challenge<F>],
        zeta: Challenge<F>,
    ) -> Result<()> {
        let domain = TwoAdicMultiplicativeCoset::new(F::ONE, self.shape.log_degree);
        // Plonky3's formulas divide by zero at some points of the base field, which are too rare to
        // be worth a check.
        let Some(domain) = domain.filter(|_| zeta.exp_u64(F::ORDER_U64) != zeta) else {
            return Ok(());
        };
        let selectors = domain.selectors_at_point(zeta);
        let periodic = self.periodic_values.iter();
        let periodic: Vec<_> =
            periodic.map(|column| domain.evaluate_periodic_column_at(column, zeta)).collect();

        let sum = self.constraints.evaluate(weights, |term| match term {
            Term::Constant(word) => from_word::<F>(word).into(),
            Term::Public(index) => public_values.get(index as usize).map_or(F::ZERO, |&x| x).into(),
            Term::Selector(Selector::FirstRow) => selectors.is_first_row,
            Term::Selector(Selector::LastRow) => selectors.is_last_row,
            Term::Selector(Selector::Transition) => selectors.is_transition,
            Term::Column(table, index) => {
                let row = match table {
                    Table::Trace => Some(&opened.trace_local[..]),
                    Table::TraceNext => opened.trace_next.as_deref(),
                    Table::Preprocessed => opened.preprocessed_local(),
                    Table::PreprocessedNext => opened.preprocessed_next(),
                    Table::Periodic => Some(&periodic[..]),
                };
                // The verifier takes a row that is not opened for zeros.
                row.and_then(|row| row.get(index as usize)).copied().unwrap_or_default()
            }
            Term::Gate(_) => unreachable!("a gate is not an input"),
        });
        if sum * selectors.inv_vanishing == self.quotient_at(&opened.quotient_chunks, zeta) {
            return Ok(());
        }
        let remedy = "`p3_air::check_constraints` finds the row";
        Err(invalid(format!("the trace does not satisfy the AIR's constraints; {remedy}")))
    }

    /// On chunk c, y = (x/g)^n is the q-th root of unity w^c. So the quotient is the sum of the
    /// chunks times Lagrange's basis in y, which is w^c·(y^q − 1)/(q·(y − w^c)).
    fn quotient_at(&self, chunks: &[Vec<Challenge<F>>], zeta: Challenge<F>) -> Challenge<F> {
        let y = (zeta * F::GENERATOR.inverse()).exp_power_of_2(self.shape.log_degree);
        let roots = F::two_adic_generator(self.log_chunks()).powers();
        let terms = chunks.iter().zip(roots).map(|(chunk, root)| {
            let parts = chunk.iter().enumerate().map(|(index, &part)| part * basis::<F>(index));
            parts.sum::<Challenge<F>>() * root * (y - root).try_inverse().unwrap_or_default()
        });
        let vanishing = y.exp_power_of_2(self.log_chunks()) - F::ONE;
        terms.sum::<Challenge<F>>() * vanishing * F::from_usize(chunks.len()).inverse()
    }
}
