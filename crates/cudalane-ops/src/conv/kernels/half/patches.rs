//! Lays out the patches of `patches.cuh`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Result, View};

use super::filters::{BLOCK_PIECES, PIECE, PIECE_BYTES, Packing, ROW_BYTES};
use crate::conv::problem::{Axis, LIMIT, Problem};
use crate::divisor::Divisor;
use crate::jit::{Twin, twin};
use crate::tensor_map::{Swizzle, TensorMap};

pub(super) const TABLE_PIECES: usize = 1024;
const WIDEST_STRIP: usize = 256;
/// TMA copies at most this many rows at once.
const LONGEST_BOX: usize = 256;

#[rustfmt::skip]
pub(super) const PATCHES: Twin = twin!(Argument as Patches {
    strip_width, strip_height, strips, columns, lines, x_stride, chunk_passes, packing, pixels,
    passes, pass_blocks, gathered, by_tma, swizzle, row_pitch, phase_pitch, line_pitch, bytes, buffers, stages,
});

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Argument {
    strip_width: Divisor,
    strip_height: Divisor,
    strips: Divisor,
    columns: Divisor,
    lines: Divisor,
    x_stride: Divisor,
    chunk_passes: Divisor,
    packing: Packing,
    pixels: u32,
    passes: u32,
    pass_blocks: u32,
    gathered: u32,
    by_tma: u32,
    swizzle: u32,
    row_pitch: u32,
    phase_pitch: u32,
    line_pitch: u32,
    bytes: u32,
    buffers: u32,
    stages: u32,
}

/// The patches of one problem, for one size of tile.
#[derive(Clone, Copy)]
pub(super) struct Patches {
    pub packing: Packing,
    pub gathered: bool,
    pub strip_width: usize,
    /// Those of all strips.
    pub pixels: usize,
    /// The most rows in a patch, and the bytes that it may take.
    pub rows: usize,
    pub bytes: usize,
    /// The distances between a line's remainders, and between lines.
    pitches: [usize; 2],
}

/// The input positions under `outputs` neighbouring windows.
fn span(axis: &Axis, outputs: usize) -> usize {
    (outputs - 1) * axis.stride + (axis.filter - 1) * axis.dilation + 1
}

/// Whether each pixel reads only the input at its own position.
pub(super) fn is_pointwise(Problem { y, x, .. }: &Problem) -> bool {
    [y, x].iter().all(|axis| [axis.filter, axis.stride, axis.output] == [1, 1, axis.input])
}

fn is_swizzled(packing: &Packing) -> bool {
    packing.pieces() == BLOCK_PIECES
}

fn row_pitch(packing: &Packing) -> usize {
    if is_swizzled(packing) { ROW_BYTES } else { (packing.pieces() | 1) * PIECE_BYTES }
}

impl Patches {
    /// A patch for each k-block, if the kernels can count the pixels and the lines in 32 bits.
    pub fn gathered(problem: &Problem, packing: Packing, tile: usize) -> Option<Self> {
        let (pixels, rows) = (problem.pixels(), tile * BLOCK_PIECES / packing.pieces());
        let (strip_width, bytes) = (problem.x.output, rows * row_pitch(&packing));
        let fits = pixels <= LIMIT && problem.batch * span(&problem.y, problem.y.output) <= LIMIT;
        let pitches = [0; 2];
        fits.then_some(Self { packing, gathered: true, strip_width, pixels, rows, bytes, pitches })
    }

    /// A patch for all taps, in the strips that leave the least to do, if any fit in `room` bytes.
    /// Up to `spare` bytes, its lines are padded against bank conflicts.
    pub fn shared(
        problem: &Problem,
        packing: Packing,
        tile: usize,
        [room, spare]: [usize; 2],
    ) -> Option<Self> {
        let (taps, width) = (packing.taps as usize, problem.x.output);
        if taps == 1 || packing.chunk_blocks as usize * BLOCK_PIECES > TABLE_PIECES {
            return None;
        }
        // Work is counted in one pixel's products for a tap. Loading a row is about two of those.
        // In NCHW it is four, and each run of loads or stores also wastes some 16 elements.
        let work = |patches: &Self| {
            let run = (patches.strip_width * problem.x.stride) as f64;
            let per_row = if problem.bank.channels_last { 2.0 } else { 4.0 + 64.0 / run };
            patches.pixels as f64 * ((tile * taps) as f64 + patches.rows as f64 * per_row)
        };
        // NCHW stores pairs of pixels, or eights if its rows allow.
        let step =
            if !problem.bank.channels_last && width.is_multiple_of(PIECE) { PIECE } else { 2 };
        let widths = [width].into_iter().chain((PIECE..width.min(WIDEST_STRIP)).step_by(step));
        let all =
            widths.filter_map(|width| Self::in_strips(problem, packing, [tile, width], spare));
        all.filter(|patches| patches.bytes <= room).min_by(|a, b| work(a).total_cmp(&work(b)))
    }

    fn in_strips(
        problem: &Problem,
        packing: Packing,
        [tile, width]: [usize; 2],
        spare: usize,
    ) -> Option<Self> {
        let Problem { batch, y, x, .. } = problem;
        let strips = batch * x.output.div_ceil(width);
        let pixels = (strips * y.output).checked_mul(width).filter(|&pixels| pixels <= LIMIT)?;
        strips.checked_mul(span(y, y.output)).filter(|&lines| lines <= LIMIT)?;

        // Tiles start on multiples of their size, which bounds how late in a row they can start.
        let latest = width - (1 << width.trailing_zeros().min(tile.trailing_zeros()));
        let latest = if tile.is_multiple_of(width) { 0 } else { latest };
        let output_rows = (latest + tile).div_ceil(width).min(strips * y.output);
        let seams = (output_rows - 1).div_ceil(y.output).min(strips - 1);
        let lines = span(y, output_rows) + seams * span(y, 1).saturating_sub(y.stride);

        let (columns, pitch) = (span(x, width), row_pitch(&packing));
        let phase_pitch = columns.div_ceil(x.stride) * pitch;
        let least = phase_pitch * x.stride.min(columns);
        // Where it can, the next row of pixels carries on in the banks where this one stopped.
        let step = if is_swizzled(&packing) { ROW_BYTES } else { PIECE_BYTES };
        let bank_of = |bytes: usize| bytes / step % BLOCK_PIECES;
        let mut padded = (0..BLOCK_PIECES).map(|more| least + more * step);
        let padded =
            padded.find(|&line| bank_of(line) * y.stride % BLOCK_PIECES == bank_of(width * pitch));
        let line_pitch = padded.filter(|line| line.saturating_mul(lines) <= spare).unwrap_or(least);
        Some(Self {
            packing,
            gathered: false,
            strip_width: width,
            pixels,
            bytes: lines.checked_mul(line_pitch)?,
            rows: lines * columns,
            pitches: [phase_pitch, line_pitch],
        })
    }

    /// The k-blocks in a pass.
    pub fn pass_blocks(&self) -> usize {
        if self.gathered { 1 } else { self.packing.chunk_blocks as usize }
    }

    pub fn passes(&self) -> usize {
        self.packing.k_blocks as usize / self.pass_blocks()
    }

    /// Whether TMA can load these patches from an aligned input: as lines, or as runs of pixels.
    pub fn suit_tma(&self, problem: &Problem) -> bool {
        let Problem { bank, x, .. } = problem;
        let has_lines = x.stride == 1 && span(x, self.strip_width) <= LONGEST_BOX;
        bank.channels_last
            && is_swizzled(&self.packing)
            && bank.inputs.is_multiple_of(PIECE)
            && if self.gathered { is_pointwise(problem) } else { has_lines }
    }

    /// The map of `input` that `hopper.cu` describes, if TMA can load these patches from it.
    pub fn map(&self, problem: &Problem, input: View<u16>) -> Result<Option<TensorMap>> {
        let Problem { batch, bank, y, x } = *problem;
        let ([width, height, images], rows) = match self.gathered {
            true => ([self.pixels, 1, 1], self.rows),
            false => ([x.input, y.input, batch], span(&x, self.strip_width)),
        };
        if input.is_empty() {
            return Ok(None);
        }
        let (sizes, pixel) =
            ([bank.inputs, bank.groups, width, height, images], bank.groups * bank.inputs);
        let strides = [1, bank.inputs, pixel, pixel * width, pixel * width * height];
        let suits =
            self.suit_tma(problem) && TensorMap::suits::<u16, 5>(input.address(), sizes, strides);
        let tile = [BLOCK_PIECES * PIECE, 1, rows, 1, 1];
        suits.then(|| TensorMap::tiled(input, sizes, strides, tile, Swizzle::Bytes128)).transpose()
    }

    pub fn argument(&self, Problem { y, x, .. }: &Problem, rings: Rings, by_tma: bool) -> Argument {
        Argument {
            strip_width: Divisor::new(self.strip_width),
            strip_height: Divisor::new(y.output),
            strips: Divisor::new(x.output.div_ceil(self.strip_width)),
            columns: Divisor::new(span(x, self.strip_width)),
            lines: Divisor::new(span(y, y.output)),
            x_stride: Divisor::new(x.stride),
            chunk_passes: Divisor::new(self.packing.chunk_blocks as usize / self.pass_blocks()),
            packing: self.packing,
            pixels: self.pixels as u32,
            passes: self.passes() as u32,
            pass_blocks: self.pass_blocks() as u32,
            gathered: self.gathered.into(),
            by_tma: by_tma.into(),
            swizzle: if is_swizzled(&self.packing) { (ROW_BYTES - PIECE_BYTES) as u32 } else { 0 },
            row_pitch: row_pitch(&self.packing) as u32,
            phase_pitch: self.pitches[0] as u32,
            line_pitch: self.pitches[1] as u32,
            bytes: self.bytes as u32,
            buffers: rings.buffers as u32,
            stages: rings.stages as u32,
        }
    }
}

/// The patches, and the k-blocks of filters, that a block's shared memory has room for.
#[derive(Clone, Copy)]
pub(super) struct Rings {
    pub buffers: usize,
    pub stages: usize,
}

impl Rings {
    pub fn is_within(&self, most: Self) -> bool {
        self.buffers <= most.buffers && self.stages <= most.stages
    }
}

#[cfg(test)]
mod tests {
    use testkit::{Outcome, Rng};

    use super::*;
    use crate::Conv;

    /// Repeats `Patches::line_of` in `patches.cuh` for every tile.
    #[test]
    fn every_tile_fits_its_patch() -> Outcome {
        let mut rng = Rng::with_seed(1);
        for _ in 0..2000 {
            let mut pair = |most| [(); 2].map(|()| rng.usize(1..=most));
            let ([rows, columns], [height, width]) = (pair(5), pair(70));
            let conv = Conv::new([8, 8, rows, columns]).stride(pair(6)).dilation(pair(2));
            let problem = conv.padding([4, 4]).problem([rng.usize(1..40), 8, height, width])?;
            let (Problem { y, x, .. }, tile) = (problem, 64 * rng.usize(1..=4));
            let (packing, width) = (Packing::new(&problem.bank), rng.usize(1..=x.output));
            let patches =
                Patches::in_strips(&problem, packing, [tile, width], 50_000).expect("it is small");

            let line_of = |pixel: usize| {
                let row = pixel.min(patches.pixels - 1) / width;
                row / y.output * span(&y, y.output) + row % y.output * y.stride
            };
            let [phase_pitch, line_pitch] = patches.pitches;
            let place = |at| at % x.stride * phase_pitch + at / x.stride * row_pitch(&packing);
            assert!((0..span(&x, width)).all(|at| place(at) + row_pitch(&packing) <= line_pitch));
            for first in (0..patches.pixels).step_by(tile) {
                let lines = line_of(first + tile - 1) - line_of(first) + span(&y, 1);
                assert!(lines * line_pitch <= patches.bytes, "{problem:?}, {width}, {tile}");
            }
        }
        Ok(())
    }
}
