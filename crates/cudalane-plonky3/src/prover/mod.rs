//! The protocol of `p3-uni-stark`, with its polynomials on the device.
//!
//! Plonky3's own transcripts run on the host, and only what they absorb is downloaded.
//!
//! 1. Extend the trace and commit to it (`commit`). That gives α.
//! 2. Add up the constraints by powers of α (`constraints`), divide by the vanishing polynomial,
//!    and commit to that quotient. That gives ζ.
//! 3. Open every column at ζ (`openings`), and check the constraints there (`check`).
//! 4. Combine the openings into one codeword, and prove its degree (`fri`).

mod air;
pub(crate) mod challenger;
mod check;
mod commit;
mod constraints;
mod fri;
mod openings;
mod plan;
mod stages;

use std::cell::OnceCell;

pub use air::Builder;
pub(crate) use air::Description;
use challenger::Challenger;
use commit::Committed;
use cudalane::{Buffer, Error, ErrorKind, Result};
use cudalane_ops::stark::{Extension, Inputs};
use openings::{Argument, Opened};
use p3_field::BasedVectorSpace;
use p3_field::extension::BinomialExtensionField;
use p3_matrix::dense::{DenseMatrix, DenseStorage};
use p3_merkle_tree::PrunedMerklePaths;
use p3_symmetric::MerkleCap;
use p3_uni_stark::{OpenedValues, PreprocessedOpenedValues, StarkProverTranscript};
pub(crate) use plan::{Plan, check_height};
pub use stages::Stage;
pub(crate) use stages::Stopwatch;

use crate::field::{Field, words};

pub(crate) type Challenge<F> = BinomialExtensionField<F, 4>;
pub(crate) type Cap<F> = MerkleCap<F, [F; 8]>;
/// For each query, each matrix's row; and a proof of them all.
type Rows<F> = (Vec<Vec<Vec<F>>>, PrunedMerklePaths<F, 8>);

/// A proof, with none of the configuration's types but the field.
#[allow(missing_debug_implementations)]
pub struct Pieces<F: Field> {
    pub(crate) log_height: usize,
    pub(crate) trace: Cap<F>,
    pub(crate) quotient: Cap<F>,
    pub(crate) ood_witness: F,
    pub(crate) opened_values: OpenedValues<Challenge<F>>,
    pub(crate) batch_witness: F,
    pub(crate) fri: fri::Folding<F>,
    pub(crate) inputs: Vec<Rows<F>>,
}

type Transcript<'a, 'b, F> = StarkProverTranscript<'a, Challenger<'b, F>, F, Challenge<F>>;

impl<F: Field> Plan<F> {
    /// `trace` is row-major, and has the plan's shape.
    pub(crate) fn prove(
        &self,
        trace: Buffer<u32>,
        public_values: &[F],
        stopwatch: &mut Stopwatch,
    ) -> Result<Pieces<F>> {
        check_public_values(public_values.len(), self.shape.num_public_values)?;
        let failure = OnceCell::new();
        let mut challenger = Challenger::new(self, &failure);
        let mut transcript = Transcript::new(&mut challenger, self.shape.clone());
        let result = self.play(&mut transcript, trace, public_values, stopwatch);
        match result {
            Ok(_) => transcript.finish(),
            Err(_) => transcript.abort(),
        }
        failure.get().map_or(result, |error| Err(error.clone()))
    }

    fn play(
        &self,
        transcript: &mut Transcript<F>,
        trace: Buffer<u32>,
        public_values: &[F],
        stopwatch: &mut Stopwatch,
    ) -> Result<Pieces<F>> {
        let shape = &self.shape;
        let trace = self.extend(trace, shape.main_width)?;
        stopwatch.lap("extend the trace")?;
        let trace = self.commit(trace)?;
        let alpha = transcript.constraint_phase(&trace.cap, self.preprocessed_cap(), public_values);
        stopwatch.lap("hash the trace")?;

        let weights = self.constraints.weights(alpha);
        let quotient = self.quotient(&trace, public_values, &weights)?;
        stopwatch.lap("evaluate the constraints")?;
        let quotient = self.commit_quotient(quotient)?;
        let (zeta, ood_witness) = transcript.ood_phase(&quotient.cap, None);
        stopwatch.lap("commit to the quotient")?;

        let points = self.points(zeta)?;
        let main = self.open(&trace, shape.main_width, &points, shape.opens_main_next_row)?;
        let chunks = self.open(&quotient, 4, &points, false)?;
        let fixed = self.preprocessed.as_ref().map(|committed| {
            self.open(
                committed,
                shape.preprocessed_width,
                &points,
                shape.opens_preprocessed_next_row,
            )
        });
        let fixed = fixed.transpose()?;
        let opened_values = opened_values(&main, &chunks, fixed.as_ref());
        if !self.is_dry() {
            self.check_constraints(&opened_values, public_values, &weights, zeta)?;
        }
        stopwatch.lap("open and check")?;

        let opened: Vec<_> = [&main, &chunks].into_iter().chain(&fixed).collect();
        let Argument { batch_witness, fri, inputs } = transcript
            .delegate(|challenger| self.prove_openings(challenger, points, &opened, stopwatch))?;
        stopwatch.lap("answer the queries")?;
        Ok(Pieces {
            log_height: shape.log_degree,
            trace: trace.cap,
            quotient: quotient.cap,
            ood_witness: ood_witness.unwrap_or_default(),
            opened_values,
            batch_witness,
            fri,
            inputs,
        })
    }

    fn quotient(
        &self,
        trace: &Committed<F>,
        public_values: &[F],
        weights: &[Challenge<F>],
    ) -> Result<Buffer<u32>> {
        let inputs = Inputs {
            log_height: self.shape.log_degree as u32,
            log_chunks: self.log_chunks() as u32,
            trace: &trace.columns,
            preprocessed: self.preprocessed.as_ref().map(|committed| &committed.columns),
            periodic: self.periodic.as_ref(),
            public: words(public_values),
            weights: &weights.iter().copied().map(to_words).collect::<Vec<_>>(),
        };
        self.steps.quotient(&self.program, inputs)
    }

    /// Chunk c is known on the coset g·ω^c, so it reaches the coset g by a shift of ω^−c.
    fn commit_quotient(&self, chunks: Buffer<u32>) -> Result<Committed<F>> {
        let step = F::two_adic_generator(self.shape.log_degree + self.log_chunks()).inverse();
        let shifts: Vec<_> = step.powers().take(self.shape.num_quotient_chunks).collect();
        self.commit(self.quotient_extender.extend(&self.stream, chunks, &shifts)?)
    }
}

fn opened_values<F: Field>(
    trace: &Opened<F>,
    quotient: &Opened<F>,
    preprocessed: Option<&Opened<F>>,
) -> OpenedValues<Challenge<F>> {
    OpenedValues {
        trace_local: trace.values[0].clone(),
        trace_next: trace.values.get(1).cloned(),
        preprocessed: preprocessed.map(|Opened { values, .. }| PreprocessedOpenedValues {
            local: values[0].clone(),
            next: values.get(1).cloned(),
        }),
        quotient_chunks: quotient.values[0].chunks(4).map(<[_]>::to_vec).collect(),
        random: None,
    }
}

/// X to the power `index`, which is below four.
fn basis<F: Field>(index: usize) -> Challenge<F> {
    Challenge::from_basis_coefficients_fn(|other| F::from_bool(other == index))
}

fn to_words<F: Field>(value: Challenge<F>) -> Extension {
    let coefficients: &[F] = value.as_basis_coefficients_slice();
    std::array::from_fn(|index| words(coefficients)[index])
}

pub(crate) fn check_matrix<F: Field>(
    name: &str,
    matrix: &DenseMatrix<F, impl DenseStorage<F>>,
    height: usize,
    width: usize,
) -> Result<()> {
    let (len, given) = (matrix.values.borrow().len(), matrix.width);
    let cause = match len.checked_div(given) {
        _ if given != width => format!("has {given} columns, but the AIR has {width}"),
        None => "has no columns".into(),
        Some(_) if len % width != 0 => {
            format!("has {len} values, which do not fill rows of {width}")
        }
        Some(rows) if rows != height => format!("has {rows} rows, but should have {height}"),
        Some(_) => return Ok(()),
    };
    Err(invalid(format!("the {name} {cause}")))
}

pub(crate) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, "prove", message)
}

pub(crate) fn check_public_values(given: usize, declared: usize) -> Result<()> {
    if given != declared {
        return Err(invalid(format!("the AIR has {declared} public values, but got {given}")));
    }
    Ok(())
}
