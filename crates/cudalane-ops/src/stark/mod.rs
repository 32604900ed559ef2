//! For `cudalane-plonky3`, and not stable: the steps of a STARK's prover that are neither
//! transforms nor hashes.
//!
//! Elements are words in Montgomery form. With g the field's generator, row r of a matrix of height
//! N holds its columns' values at g·ω^k, where ω has order N and k is r with its bits reversed. So
//! the first half of the rows is the same kind of matrix, of half the height.

mod circuit;
mod cpu;
mod kernels;
mod program;
mod quotient;

pub use circuit::{Circuit, Gate, Operator, Selector, Table, Term};
use cudalane::{Buffer, DeviceKind, Error, ErrorKind, Result, Stream, View};
pub use kernels::Claim;
use kernels::Domain;
pub(crate) use kernels::units;
pub use program::Program;
pub use quotient::Inputs;

use crate::dry_run;
use crate::field::{Field, log_of};

/// An element of the quartic extension.
pub type Extension = [u32; 4];

/// A column-major matrix, with at least one column, whose height is a power of two.
#[derive(Debug)]
pub struct Columns {
    words: Buffer<u32>,
    width: usize,
    log_height: u32,
}

impl Columns {
    /// Takes `words` as so many columns.
    pub fn new(words: Buffer<u32>, width: usize) -> Result<Self> {
        Ok(Self { log_height: log_height(words.len(), width)?, words, width })
    }

    /// The columns, one after another.
    pub fn words(&self) -> View<'_, u32> {
        self.words.view()
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        1 << self.log_height
    }

    fn check_has(&self, log_rows: u32) -> Result<()> {
        let height = self.height();
        check(log_rows <= self.log_height, || format!("{height} rows are fewer than 2^{log_rows}"))
    }
}

/// One column of [`Extension`] elements, whose height is a power of two.
#[derive(Debug)]
pub struct Codeword(Buffer<Extension>);

impl Codeword {
    /// Four words for each row.
    pub fn words(&self) -> Result<View<'_, u32>> {
        self.0.view().cast()
    }

    fn log_height(&self) -> u32 {
        self.0.len().ilog2()
    }
}

/// Runs the steps on one stream, in one field. None of them waits on the host.
#[derive(Clone, Debug)]
pub struct Steps {
    stream: Stream,
    field: Field<u32>,
    host: cpu::Host,
    unit: &'static crate::jit::Unit,
}

impl Steps {
    /// `field` is BabyBear or KoalaBear.
    pub fn new(stream: &Stream, field: &Field<u32>) -> Result<Self> {
        let (extension, unit) = kernels::unit(field)?;
        Ok(Self { stream: stream.clone(), field: *field, host: cpu::Host::new(*extension), unit })
    }

    /// Turns a row-major matrix into a column-major one, with its rows in bit-reversed order.
    pub fn transpose(&self, rows: View<u32>, width: usize) -> Result<Buffer<u32>> {
        let log_height = log_height(rows.len(), width)?;
        // SAFETY: either branch writes every element.
        let mut columns = unsafe { self.stream.uninit(rows.len())? };
        if self.is_on_host(rows.len()) {
            self.stream.compute("transpose", (rows, &mut columns), move |(rows, columns)| {
                cpu::transpose(rows, columns, log_height);
                Ok(())
            })?;
        } else {
            self.launch_transpose(rows, &mut columns, log_height)?;
        }
        Ok(columns)
    }

    /// For each x of the first 2^`log_rows` rows, `scale`·x/(`point` − x).
    pub fn weights(&self, log_rows: u32, point: Extension, scale: Extension) -> Result<Codeword> {
        let (domain, host) = (self.domain(log_rows)?, self.host);
        // SAFETY: either branch writes every element.
        let mut weights = unsafe { self.stream.uninit(1 << log_rows)? };
        if self.is_on_host(0) {
            self.stream.compute("weights", &mut weights, move |weights| {
                host.weights(weights, domain, point, scale);
                Ok(())
            })?;
        } else {
            self.launch_weights(&mut weights, domain, point, scale)?;
        }
        Ok(Codeword(weights))
    }

    /// For each column, the sum of its first rows times `weights`, as four words.
    pub fn interpolate(&self, columns: &Columns, weights: &Codeword) -> Result<Buffer<u32>> {
        columns.check_has(weights.log_height())?;
        if !self.is_on_host(columns.words.len()) {
            return self.launch_interpolate(columns, weights);
        }
        let (mut sums, host) = (self.stream.zeros(4 * columns.width)?, self.host);
        let operands = (&columns.words, &weights.0, &mut sums);
        self.stream.compute("interpolate", operands, move |(columns, weights, sums)| {
            host.interpolate(columns, weights, sums.as_chunks_mut().0);
            Ok(())
        })?;
        Ok(sums)
    }

    /// A codeword of 2^`log_rows` zeros.
    pub fn zeros(&self, log_rows: u32) -> Result<Codeword> {
        self.domain(log_rows)?;
        self.stream.zeros(1 << log_rows).map(Codeword)
    }

    /// Adds weight·(value − m(x))/(point − x) to `codeword` for each of one or two `claims`, where m
    /// is the sum of the columns times `powers`.
    pub fn reduce(
        &self,
        columns: &Columns,
        powers: &[Extension],
        claims: &[Claim],
        codeword: &mut Codeword,
    ) -> Result<()> {
        columns.check_has(codeword.log_height())?;
        let (width, count) = (columns.width, claims.len());
        check(powers.len() == width, || format!("{width} columns need as many powers"))?;
        check(count <= kernels::MOST_POINTS, || format!("{count} claims are too many"))?;
        let (domain, powers) = (self.domain(codeword.log_height())?, self.stream.upload(powers)?);
        if !self.is_on_host(columns.words.len()) {
            return self.launch_reduce(columns, &powers, domain, claims, codeword);
        }
        let (claims, host) = (claims.to_vec(), self.host);
        let operands = (&columns.words, &powers, &mut codeword.0);
        self.stream.compute("reduce", operands, move |(columns, powers, codeword)| {
            host.reduce(columns, powers, domain, &claims, codeword);
            Ok(())
        })
    }

    /// Halves a codeword: (f(x) + f(−x))/2 + `beta`·(f(x) − f(−x))/2x, where x has no shift.
    pub fn fold(&self, codeword: &Codeword, beta: Extension) -> Result<Codeword> {
        let (host, modulus) = (self.host, self.field.modulus);
        let log_size = codeword.log_height().checked_sub(1);
        let halved_inverses = Domain {
            shift: modulus.inverse(modulus.encode(2)),
            root: modulus.inverse(self.field.root(codeword.log_height())),
            log_size: log_size.ok_or_else(|| invalid("one value cannot be folded".into()))?,
        };
        // SAFETY: either branch writes every element.
        let mut folded = unsafe { self.stream.uninit(codeword.0.len() / 2)? };
        if self.is_on_host(0) {
            self.stream.compute("fold", (&codeword.0, &mut folded), move |(values, folded)| {
                host.fold(values, folded, halved_inverses, beta);
                Ok(())
            })?;
        } else {
            self.launch_fold(codeword, &mut folded, halved_inverses, beta)?;
        }
        Ok(Codeword(folded))
    }

    /// The points of a matrix of 2^`log_size` rows.
    fn domain(&self, log_size: u32) -> Result<Domain> {
        self.field.check_two_adicity(log_size).map_err(invalid)?;
        let shift = self.field.modulus.encode(self.field.generator());
        Ok(Domain { shift, root: self.field.root(log_size), log_size })
    }

    /// Whether a step on a matrix of so many `words` takes the CPU's branch.
    fn is_on_host(&self, words: usize) -> bool {
        self.stream.device().kind() == DeviceKind::Cpu
            || dry_run::is_hopeless::<u32>(&self.stream, words)
    }
}

fn log_height(words: usize, width: usize) -> Result<u32> {
    let is_matrix = (1..1 << 31).contains(&width) && words.is_multiple_of(width);
    check(is_matrix && words / width < 1 << 31, || {
        format!("{words} elements do not make a matrix of {width} columns")
    })?;
    log_of("height", words / width).map_err(invalid)
}

fn check(holds: bool, cause: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(invalid(cause())) }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, "prove", message)
}
