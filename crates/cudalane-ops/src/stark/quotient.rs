//! The constraints' weighted sum, divided by the polynomial that vanishes on the trace's domain.

use cudalane::{Buffer, Result};

use super::kernels::Sizes;
use super::{Columns, Extension, Program, Steps, Table, Term, check, cpu};

/// What a [`Program`] reads.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// The base-2 logarithm of the trace's height, before its extension.
    pub log_height: u32,
    /// The same of the number of chunks. The quotient has so many times the trace's rows.
    pub log_chunks: u32,
    /// The extended trace, with at least the quotient's rows.
    pub trace: &'a Columns,
    /// The same for the preprocessed columns.
    pub preprocessed: Option<&'a Columns>,
    /// One period of the periodic columns, extended by the number of chunks.
    pub periodic: Option<&'a Columns>,
    /// The public values.
    pub public: &'a [u32],
    /// Each constraint's weight.
    pub weights: &'a [Extension],
}

impl Inputs<'_> {
    /// The sizes, if `program` reads only what is here.
    fn sizes(&self, program: &Program) -> Result<Sizes> {
        let rows = self.log_height.saturating_add(self.log_chunks);
        self.preprocessed.into_iter().chain([self.trace]).try_for_each(|m| m.check_has(rows))?;
        let periodic_rows = self.periodic.map_or(rows, |columns| columns.log_height);
        check((self.log_chunks..=rows).contains(&periodic_rows), || {
            "the periodic columns do not suit the trace".into()
        })?;
        check(self.weights.len() == program.constraints, || {
            format!("{} constraints need as many weights", program.constraints)
        })?;
        for term in program.inputs() {
            let (index, count) = match term {
                Term::Public(index) => (index, self.public.len()),
                Term::Column(table, index) => (index, self.table(table).map_or(0, Columns::width)),
                _ => continue,
            };
            check((index as usize) < count, || format!("a constraint reads {term:?} of {count}"))?;
        }
        Ok(Sizes {
            height: self.log_height,
            rows,
            period: periodic_rows - self.log_chunks,
            trace: self.trace.log_height,
            preprocessed: self.preprocessed.map_or(0, |columns| columns.log_height),
        })
    }

    fn table(&self, table: Table) -> Option<&Columns> {
        match table {
            Table::Trace | Table::TraceNext => Some(self.trace),
            Table::Preprocessed | Table::PreprocessedNext => self.preprocessed,
            Table::Periodic => self.periodic,
        }
    }
}

impl Steps {
    /// The quotient's values, as four columns for each chunk, of the trace's height.
    ///
    /// With q chunks, chunk c has the points g·ω^(c + q·k), in the bit-reversed order of k.
    pub fn quotient(&self, program: &Program, inputs: Inputs) -> Result<Buffer<u32>> {
        let log = inputs.sizes(program)?;
        let (domain, field, host) = (self.domain(log.rows)?, self.field, self.host);
        let last_point = field.modulus.inverse(field.root(log.height));
        if !self.is_on_host(inputs.trace.words.len()) {
            return self.launch_quotient(program, inputs, log, domain, last_point);
        }

        let mut quotient = self.stream.zeros(4 << log.rows)?;
        let (program, public) = (program.clone(), inputs.public.to_vec());
        let weights = inputs.weights.to_vec();
        let [preprocessed, periodic] =
            [inputs.preprocessed, inputs.periodic].map(|columns| columns.map(Columns::words));
        let operands = (inputs.trace.words(), preprocessed, periodic, &mut quotient);
        self.stream.compute(
            "quotient",
            operands,
            move |(trace, preprocessed, periodic, out)| {
                let interpreter = cpu::Interpreter {
                    host,
                    program: &program,
                    trace,
                    preprocessed: preprocessed.unwrap_or_default(),
                    periodic: periodic.unwrap_or_default(),
                    public: &public,
                    weights: &weights,
                    log,
                    domain,
                    last_point,
                };
                interpreter.quotient(out);
                Ok(())
            },
        )?;
        Ok(quotient)
    }
}
