//! All that the proofs of one AIR at one height share.

use cudalane::{Buffer, DeviceKind, Result, Stream, View};
use cudalane_ops::ntt::{Batch, Ntt, Order};
use cudalane_ops::stark::{Circuit, Columns, Program, Steps, Table, Term};
use p3_field::BasedVectorSpace;
use p3_fri::FriParameters;
use p3_uni_stark::StarkShape;

use super::air::Description;
use super::commit::{Committed, Extender};
use super::constraints::Constraints;
use super::{Cap, Challenge, invalid};
use crate::config::Settings;
use crate::field::{Field, from_word, words};

pub(crate) struct Plan<F: Field> {
    pub(crate) stream: Stream,
    pub(crate) shape: StarkShape,
    pub(super) steps: Steps,
    pub(super) settings: Settings<F>,
    pub(super) constraints: Constraints,
    pub(super) program: Program,
    /// By FRI's blow-up, or by the number of the quotient's chunks if that is more.
    pub(super) trace_extender: Extender,
    /// By FRI's blow-up.
    pub(super) quotient_extender: Extender,
    /// From the first rows of FRI's last codeword to its coefficients.
    pub(super) final_transform: Ntt<u32>,
    pub(super) preprocessed: Option<Committed<F>>,
    pub(super) periodic_values: Vec<Vec<F>>,
    /// One period, on the quotient's domain.
    pub(super) periodic: Option<Columns>,
}

impl<F: Field> Plan<F> {
    pub(crate) fn new(stream: &Stream, settings: Settings<F>, air: Description<F>) -> Result<Self> {
        let (fri, height) = (&settings.fri, air.height);
        let (log_height, log_chunks) = (height.ilog2() as usize, air.log_chunks());
        check_height(&air, fri)?;
        let constraints = Constraints::of(&air)?;
        check_next_rows(&air, &constraints.circuit)?;
        let final_transform = Ntt::new(stream, &F::on_device(), fri.final_poly_len())?;
        let mut plan = Self {
            stream: stream.clone(),
            shape: StarkShape {
                log_ext_degree: log_height,
                log_degree: log_height,
                main_width: air.layout.main_width,
                preprocessed_width: air.layout.preprocessed_width,
                num_public_values: air.layout.num_public_values,
                num_periodic_columns: air.layout.num_periodic_columns,
                num_quotient_chunks: 1 << log_chunks,
                opens_main_next_row: air.opens_next_row,
                opens_preprocessed_next_row: air.opens_next_preprocessed_row,
                has_randomization: false,
                ood_pow_bits: settings.ood_proof_of_work_bits,
            },
            steps: Steps::new(stream, &F::on_device())?,
            program: Program::compile(&constraints.circuit, height << log_chunks)?,
            constraints,
            trace_extender: Extender::new::<F>(stream, height, fri.blowup().max(1 << log_chunks))?,
            quotient_extender: Extender::new::<F>(stream, height, fri.blowup())?,
            final_transform: final_transform
                .with_order(Order::Rn)
                .with_batch(Batch::Interleaved(4)),
            settings,
            preprocessed: None,
            periodic_values: air.periodic,
            periodic: None,
        };
        if let Some(matrix) = air.preprocessed {
            let columns = plan.extend(stream.upload(words(&matrix.values))?, matrix.width)?;
            plan.preprocessed = Some(plan.commit(columns)?);
        }
        plan.periodic = plan.extend_periodic()?;
        Ok(plan)
    }

    pub(crate) fn preprocessed_cap(&self) -> Option<&Cap<F>> {
        self.preprocessed.as_ref().map(|committed| &committed.cap)
    }

    pub(super) fn log_chunks(&self) -> usize {
        self.shape.num_quotient_chunks.ilog2() as usize
    }

    /// The base-2 logarithm of the number of rows in a commitment.
    pub(super) fn log_codeword(&self) -> usize {
        self.shape.log_degree + self.settings.fri.log_blowup
    }

    /// The low-degree extension of a row-major matrix of the trace's height.
    pub(super) fn extend(&self, rows: Buffer<u32>, width: usize) -> Result<Columns> {
        let columns = self.steps.transpose(rows.view(), width)?;
        drop(rows);
        self.trace_extender.extend(&self.stream, columns, &[F::GENERATOR])
    }

    /// A column of period m is a polynomial in x^(n/m), so one period of it covers the domain.
    fn extend_periodic(&self) -> Result<Option<Columns>> {
        let columns = &self.periodic_values;
        let Some(period) = columns.iter().map(Vec::len).max() else { return Ok(None) };
        let row = |index| columns.iter().map(move |column| column[index % column.len()]);
        let rows = self.stream.upload(words(&(0..period).flat_map(row).collect::<Vec<_>>()))?;
        let shift = F::GENERATOR.exp_power_of_2(self.shape.log_degree - period.ilog2() as usize);
        let extender = Extender::new::<F>(&self.stream, period, self.shape.num_quotient_chunks)?;
        extender
            .extend(&self.stream, self.steps.transpose(rows.view(), columns.len())?, &[shift])
            .map(Some)
    }

    pub(crate) fn is_dry(&self) -> bool {
        self.stream.device().kind() == DeviceKind::DryRun
    }

    /// A dry run has no data, and goes on with zeros. What it allocates does not depend on them.
    pub(super) fn download(&self, words: View<u32>) -> Result<Vec<u32>> {
        if self.is_dry() { Ok(vec![0; words.len()]) } else { self.stream.download(words) }
    }

    pub(super) fn download_challenges(&self, words: View<u32>) -> Result<Vec<Challenge<F>>> {
        let elements: Vec<F> = self.download(words)?.into_iter().map(from_word).collect();
        Ok(Challenge::reconstitute_from_base(elements))
    }
}

/// The verifier takes zeros for a next row that is not opened.
fn check_next_rows<F: Field>(air: &Description<F>, circuit: &Circuit) -> Result<()> {
    let terms = circuit.gates.iter().flat_map(|(_, terms)| terms).chain(&circuit.constraints);
    for term in terms {
        let method = match term {
            Term::Column(Table::TraceNext, _) if !air.opens_next_row => "main_next_row_columns",
            Term::Column(Table::PreprocessedNext, _) if !air.opens_next_preprocessed_row => {
                "preprocessed_next_row_columns"
            }
            _ => continue,
        };
        return Err(invalid(format!("the AIR reads the next row, but its `{method}` is empty")));
    }
    Ok(())
}

pub(crate) fn check_height<F: Field, M>(
    air: &Description<F>,
    fri: &FriParameters<M>,
) -> Result<()> {
    let (log_height, log_chunks) = (air.height.ilog2() as usize, air.log_chunks());
    let most = F::TWO_ADICITY;
    for (log_factor, factor) in [(fri.log_blowup, "blow-up"), (log_chunks, "quotient's degree")] {
        if log_height + log_factor > most {
            return Err(invalid(format!(
                "the trace's height, 2^{log_height}, times the {factor}, 2^{log_factor}, is past \
                 the field's limit of 2^{most}"
            )));
        }
    }
    if fri.log_final_poly_len > 0 && log_height <= fri.log_final_poly_len {
        return Err(invalid(format!(
            "the trace's height, 2^{log_height}, is not above the length of FRI's final \
             polynomial, 2^{}",
            fri.log_final_poly_len
        )));
    }
    Ok(())
}
