//! The launches of `stark.cu`. Their callers have checked every size.

mod instruction;

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Attribute, Buffer, Error, ErrorKind, Grid, Kernel, Result, Value, View};

use self::instruction::{Encoder, Instruction, SHARED_REGISTERS};
use super::{Codeword, Columns, Extension, Inputs, Program, Steps};
use crate::field::{Field, Quartic};
use crate::jit::{self, Family, Twin, Unit, files, twin};

const WARP: usize = 32;
const TILE: usize = 32;
const TILE_THREADS: usize = 256;

pub(super) const MOST_POINTS: usize = 2;
const TERMS: usize = 4;
const COLUMNS_PER_WARP: usize = 8;
/// An interpolation is cut into slices until it has this many warps, or the most slices.
const ENOUGH_WARPS: usize = 1 << 14;
const MOST_SLICES: usize = 1 << 10;

const ROWS_PER_THREAD: usize = 4;
const INTERPRETER_THREADS: usize = 128;
/// The words in one of a block's registers.
const REGISTER_WORDS: usize = ROWS_PER_THREAD * INTERPRETER_THREADS;
/// A program whose registers spill runs on a few blocks for each multiprocessor, or on fewer if
/// they would spill more words than this.
const SPILLING_BLOCKS: usize = 7;
const MOST_SPILLED_WORDS: usize = 64 << 20;

/// The points shift·root^i for i below 2^`log_size`, in bit-reversed order.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Domain {
    pub shift: u32,
    pub root: u32,
    pub log_size: u32,
}

/// That a sum of columns has a `value` at a `point`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Claim {
    pub point: Extension,
    pub value: Extension,
    /// What the claim's quotient is multiplied by.
    pub weight: Extension,
}

/// Base-2 logarithms: of the trace's height, the quotient's rows, the period, and two strides.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sizes {
    pub height: u32,
    pub rows: u32,
    pub period: u32,
    pub trace: u32,
    pub preprocessed: u32,
}

static UNITS: LazyLock<[(Quartic, Unit); 2]> = LazyLock::new(|| {
    const TWINS: &[Twin] = &[
        twin!(Domain { shift, root, log_size }),
        twin!(Claim { point, value, weight }),
        twin!(Sizes { height, rows, period, trace, preprocessed }),
        Instruction::TWIN,
    ];
    let files = files![
        "stark.cu",
        "constraints.cuh",
        "domain.cuh",
        "openings.cuh",
        "../../field/kernels/monty31.cuh"
    ];
    let constants = [
        ("TILE", TILE),
        ("TILE_THREADS", TILE_THREADS),
        ("MOST_POINTS", MOST_POINTS),
        ("TERMS", TERMS),
        ("COLUMNS_PER_WARP", COLUMNS_PER_WARP),
        ("ROWS_PER_THREAD", ROWS_PER_THREAD),
        ("INTERPRETER_THREADS", INTERPRETER_THREADS),
    ];
    let unit = Unit::new(Family::Portable, "stark", files).twins(TWINS);
    let constants = constants
        .into_iter()
        .chain(instruction::CONSTANTS.map(|(name, value)| (name, value as usize)));
    let unit = constants.fold(unit, |unit, (name, value)| unit.expects(name, value));
    [(Quartic::baby_bear(), "BabyBear"), (Quartic::koala_bear(), "KoalaBear")]
        .map(|(field, name)| (field, unit.clone().define("FIELD", name)))
});

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    UNITS.iter().map(|(_, unit)| unit.clone())
}

pub(super) fn unit(field: &Field<u32>) -> Result<&'static (Quartic, Unit)> {
    UNITS.iter().find(|(known, _)| known.base() == *field).ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, "prove", "the field is not BabyBear or KoalaBear")
    })
}

impl Steps {
    fn kernel(&self, entry: &str) -> Result<Kernel> {
        jit::load(self.stream.device(), self.unit, entry)
    }

    pub(super) fn launch_transpose(
        &self,
        rows: View<u32>,
        columns: &mut Buffer<u32>,
        log_height: u32,
    ) -> Result<()> {
        let width = rows.len() >> log_height;
        let grid =
            Grid::new(width.div_ceil(TILE) * (1usize << log_height).div_ceil(TILE), TILE_THREADS);
        let arguments = (rows, columns, log_height, width as u32);
        // SAFETY: both buffers hold a matrix of this shape.
        unsafe { self.stream.launch(&self.kernel("stark_transpose")?, grid, arguments) }
    }

    pub(super) fn launch_weights(
        &self,
        weights: &mut Buffer<Extension>,
        domain: Domain,
        point: Extension,
        scale: Extension,
    ) -> Result<()> {
        let grid = Grid::cover(weights.len());
        let arguments = (weights, Value(domain), Value(point), Value(scale));
        // SAFETY: there is a weight for each point, in an allocation of their own, so aligned.
        unsafe { self.stream.launch(&self.kernel("stark_weights")?, grid, arguments) }
    }

    pub(super) fn launch_interpolate(
        &self,
        columns: &Columns,
        weights: &Codeword,
    ) -> Result<Buffer<u32>> {
        let (width, rows) = (columns.width, weights.0.len());
        let groups = width.div_ceil(COLUMNS_PER_WARP);
        let slices =
            ENOUGH_WARPS.div_ceil(groups).min(rows.div_ceil(TERMS * WARP)).min(MOST_SLICES);
        let (kernel, grid) =
            (self.kernel("stark_interpolate")?, Grid::cover(groups * slices * WARP));
        // SAFETY: the kernel writes four words for each slice of each column, and the columns have
        // at least the weights' rows. Weights and parts are whole allocations, so aligned.
        unsafe {
            let mut parts = self.stream.uninit(4 * slices * width)?;
            let (stride, width, rows) = (columns.height(), width as u32, rows as u32);
            let arguments =
                (&columns.words, &weights.0, &mut parts, stride, width, rows, slices as u32);
            self.stream.launch(&kernel, grid, arguments)?;
            self.sum(parts, slices)
        }
    }

    pub(super) fn launch_reduce(
        &self,
        columns: &Columns,
        powers: &Buffer<Extension>,
        domain: Domain,
        claims: &[Claim],
        codeword: &mut Codeword,
    ) -> Result<()> {
        let mut padded = [Claim::zeroed(); MOST_POINTS];
        padded[..claims.len()].copy_from_slice(claims);
        let grid = Grid::cover(codeword.0.len());
        let arguments = (
            &columns.words,
            powers,
            &mut codeword.0,
            columns.height(),
            columns.width as u32,
            Value(domain),
            Value(padded),
            claims.len() as u32,
        );
        // SAFETY: the codeword has the domain's size, each column has at least that, and there is a
        // power for each column. Powers and codeword are whole allocations, so aligned.
        unsafe { self.stream.launch(&self.kernel("stark_reduce")?, grid, arguments) }
    }

    pub(super) fn launch_fold(
        &self,
        codeword: &Codeword,
        folded: &mut Buffer<Extension>,
        halved_inverses: Domain,
        beta: Extension,
    ) -> Result<()> {
        let grid = Grid::cover(folded.len());
        let arguments = (&codeword.0, folded, Value(halved_inverses), Value(beta));
        // SAFETY: `folded` has the domain's size, and the codeword twice that. Both are aligned.
        unsafe { self.stream.launch(&self.kernel("stark_fold")?, grid, arguments) }
    }

    pub(super) fn launch_quotient(
        &self,
        program: &Program,
        inputs: Inputs,
        log: Sizes,
        domain: Domain,
        last_point: u32,
    ) -> Result<Buffer<u32>> {
        let (stream, rows, segments) = (&self.stream, 1usize << log.rows, program.segments());
        let trace_is_vectors = rows >= ROWS_PER_THREAD
            && inputs.trace.words.address().is_multiple_of(16)
            && u32::try_from(inputs.trace.height() * size_of::<u32>()).is_ok();
        let encoder = Encoder { public: inputs.public, trace_is_vectors };
        let code: Vec<_> = program.steps.iter().map(|&step| encoder.instruction(step)).collect();
        let code = stream.upload(&code)?;
        let (starts, weights) = (stream.upload(&program.starts)?, stream.upload(inputs.weights)?);

        // SAFETY: the kernel writes four columns, of the domain's size.
        let selectors = unsafe {
            let mut selectors = stream.uninit::<u32>(4 * rows)?;
            let arguments = (&mut selectors, Value(domain), log.height, last_point);
            stream.launch(&self.kernel("stark_selectors")?, Grid::cover(rows), arguments)?;
            selectors
        };

        let shared = program.registers.min(SHARED_REGISTERS as usize);
        let spilled_words = (program.registers - shared) * REGISTER_WORDS;
        let mut blocks = rows.div_ceil(REGISTER_WORDS) * segments;
        if let Some(room) = MOST_SPILLED_WORDS.checked_div(spilled_words) {
            let multiprocessors = stream.device().attribute(Attribute::MULTIPROCESSOR_COUNT)?;
            blocks = blocks.min(room).min(multiprocessors as usize * SPILLING_BLOCKS).max(1);
        }
        let grid = Grid::new(blocks, INTERPRETER_THREADS)
            .shared_memory(shared * REGISTER_WORDS * size_of::<u32>());
        // SAFETY: every column, row and weight that the program reads exists, by `Inputs::sizes`.
        // Each block has room for all of its registers, and writes each before reading it. Every
        // segment writes all of its share.
        unsafe {
            let mut spilled = stream.uninit::<u32>(blocks * spilled_words)?;
            let mut shares = stream.uninit(segments * 4 * rows)?;
            let arguments = (
                &code,
                &starts,
                &weights,
                inputs.trace.words(),
                inputs.preprocessed.map(Columns::words),
                inputs.periodic.map(Columns::words),
                &selectors,
                &mut spilled,
                &mut shares,
                Value(log),
                segments as u32,
            );
            stream.launch(&self.kernel("stark_constraints")?, grid, arguments)?;
            self.sum(shares, segments)
        }
    }

    /// Adds up the `count` vectors that make up `parts`.
    fn sum(&self, parts: Buffer<u32>, count: usize) -> Result<Buffer<u32>> {
        if count == 1 {
            return Ok(parts);
        }
        let len = parts.len() / count;
        // SAFETY: the kernel reads `count` vectors of this length, and writes all of one.
        unsafe {
            let mut sum = self.stream.uninit(len)?;
            let arguments = (&parts, &mut sum, len, count as u32);
            self.stream.launch(&self.kernel("stark_sum")?, Grid::cover(len), arguments)?;
            Ok(sum)
        }
    }
}
