//! For this workspace's drop-in libraries, and not stable: the stages that join the parts of a
//! 256-bit transform that is split over several buffers. They run only on a GPU.

use bytemuck::{Pod, Zeroable};
use cudalane::{Attribute, Device, Grid, Kernel, Result, Stream, Value, ViewMut};

use super::invalid;
use crate::field::Field;
use crate::jit::{self, Family, Twin, Unit, files, twin};

type Element = [u64; 4];

/// The most rows that a matrix has.
pub const MOST_ROWS: usize = 8;
const THREADS: usize = 128;

/// Its twin is in `columns.cu`. All but `p` are in Montgomery form, and suit the direction.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Setup {
    p: Element,
    one: Element,
    ratio: Element,
    /// The powers of the root of unity whose order is the number of rows.
    roots: [Element; MOST_ROWS / 2],
    /// Each row's factor in the first column, and its ratio over the width of the grid.
    weights: [Element; MOST_ROWS],
    steps: [Element; MOST_ROWS],
    columns: u64,
    negated_inverse: u32,
    is_inverse: u16,
    /// Whether the ratio is other than 1.
    varies: u16,
}

pub(crate) fn unit() -> Unit {
    const TWINS: &[Twin] = &[twin!(Setup {
        p,
        one,
        ratio,
        roots,
        weights,
        steps,
        columns,
        negated_inverse,
        is_inverse,
        varies
    })];
    let files = files![
        "columns.cu",
        "../../field/kernels/montgomery.cuh",
        "../../field/kernels/pieces.cuh"
    ];
    Unit::new(Family::Portable, "ntt-columns", files).twins(TWINS).expects("THREADS", THREADS)
}

fn kernel(device: &Device, rows: usize) -> Result<Kernel> {
    if !matches!(rows, 2 | 4 | MOST_ROWS) {
        return Err(invalid(format!("a transform has 2, 4 or 8 parts, not {rows}")));
    }
    jit::load(device, &unit(), &format!("ntt_columns_{rows}"))
}

/// Loads the kernels, which [`Columns::run`] otherwise does.
pub fn preload(device: &Device) -> Result<()> {
    [2, 4, MOST_ROWS].into_iter().try_for_each(|rows| kernel(device, rows).map(drop))
}

/// A transform in the order `Nr` of each column of a matrix, or the inverse of that.
#[derive(Clone, Copy, Debug)]
pub struct Columns {
    /// The field.
    pub field: Field<Element>,
    /// Column i is on the coset of `shift`·`ratio`^i. Both are plain.
    pub shift: Element,
    /// See `shift`.
    pub ratio: Element,
    /// Whether this undoes the transform.
    pub inverse: bool,
}

impl Columns {
    /// Replaces the values in `rows`, of which there are 2, 4 or 8 of one length.
    pub fn run(&self, stream: &Stream, rows: Vec<ViewMut<'_, Element>>) -> Result<()> {
        let (device, count) = (stream.device(), rows.len());
        let (kernel, columns) = (kernel(device, count)?, rows[0].len());
        if rows.iter().any(|row| row.len() != columns) {
            return Err(invalid("the parts of a transform differ in length".into()));
        }
        let resident = kernel.blocks_per_multiprocessor(THREADS as u32, 0)?
            * device.attribute(Attribute::MULTIPROCESSOR_COUNT)?;
        let blocks = columns.div_ceil(THREADS).min(resident as usize);
        let setup = Value(self.setup(count, columns, blocks * THREADS)?);
        let mut rows = rows.into_iter();
        let [a, b, c, d, e, f, g, h] = std::array::from_fn(|_| rows.next());
        let arguments = (a, b, c, d, e, f, g, h, setup);
        // SAFETY: the kernel addresses `columns` elements of each of its first `count` rows.
        unsafe { stream.launch(&kernel, Grid::new(blocks, THREADS), arguments) }
    }

    fn setup(&self, rows: usize, columns: usize, threads: usize) -> Result<Setup> {
        fn powers<const N: usize>(
            field: &Field<Element>,
            first: Element,
            x: Element,
        ) -> [Element; N] {
            std::array::from_fn(|n| field.modulus.encode(field.mul(first, field.pow(x, n as u64))))
        }

        const ONE: Element = [1, 0, 0, 0];
        let (field, modulus) = (&self.field, &self.field.modulus);
        let factors = [self.shift, self.ratio, field.root_of_unity(rows)?, [rows as u64, 0, 0, 0]];
        let [shift, ratio, root, scale] = match self.inverse {
            true => factors.map(|x| field.inverse(x)),
            false => [factors[0], factors[1], factors[2], ONE],
        };
        Ok(Setup {
            p: modulus.p,
            one: modulus.one(),
            ratio: modulus.encode(ratio),
            roots: powers(field, ONE, root),
            weights: powers(field, scale, shift),
            steps: powers(field, ONE, field.pow(ratio, threads as u64)),
            columns: columns as u64,
            negated_inverse: modulus.negated_inverse[0] as u32,
            is_inverse: self.inverse.into(),
            varies: (ratio != ONE).into(),
        })
    }
}
