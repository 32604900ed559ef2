//! The launches of `hopper.cu` and `ampere.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Buffer, Grid, Implicit, Result, Value, View};

use super::{Alignment, Cluster, SWIZZLE_ROW, Schedule, layout};
use crate::gemm::call::{Call, Resources};
use crate::gemm::kernels::copy::Lines;
use crate::gemm::kernels::reduce;
use crate::gemm::problem::Operand;
use crate::jit::{self, Twin, twin};
use crate::plan::Target;
use crate::tensor_map::{Swizzle, TensorMap};

/// A warp writes this many rows of C.
pub const PATCH_ROWS: usize = 16;

/// As in `output.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stores {
    Singles,
    Pairs,
    Tiles,
}

/// As in `output.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tiling {
    count: u32,
    down: u32,
    across: u32,
    pair: u32,
    sharers: u32,
    a_box: u32,
    b_box: u32,
    stores: u32,
    b_is_constant: u32,
}

impl Tiling {
    pub const TWIN: Twin =
        twin!(Tiling { count, down, across, pair, sharers, a_box, b_box, stores, b_is_constant });
}

/// The columns in one TMA store from a tile of so many.
pub fn piece_columns(columns: usize) -> usize {
    if (columns / 2).is_multiple_of(SWIZZLE_ROW) { SWIZZLE_ROW } else { SWIZZLE_ROW / 2 }
}

impl Schedule {
    pub fn run(&self, call: Call, resources: Resources) -> Result<()> {
        let mut problem = call.problem;
        let copy = |lines: Option<Lines>, from, operand: &mut Operand| {
            let Some(lines) = lines else { return Ok(None) };
            *operand = Operand { rows: operand.rows, ..lines.copied() };
            // SAFETY: the kernels read no further than the end of a line.
            unsafe { lines.copy(&call, from) }.map(Some)
        };
        let [of_a, of_b] = self.alignment.copies(&problem);
        let (a, b) = (copy(of_a, call.a, &mut problem.a)?, copy(of_b, call.b, &mut problem.b)?);
        let b_is_constant = call.b_is_constant && b.is_none();
        let (a, b) =
            (a.as_ref().map_or(call.a, Buffer::view), b.as_ref().map_or(call.b, Buffer::view));
        let call = Call { problem, a, b, b_is_constant, ..call };
        reduce::run(call, self.split, resources, |call| self.launch(call, &resources.target))
    }

    /// A and B are aligned.
    fn launch(&self, call: Call, target: &Target) -> Result<()> {
        let (tile, stores, [pair, sharers]) =
            (self.tile, Alignment::of(&call).stores(self.tile), self.cluster.sizes());
        let Call { stream, problem, a, b, b_is_constant, bias, residual, c, .. } = call;
        let [down, across] = tile.sides(&problem, pair);
        let rows = |operand: Operand, rows| if operand.is_k_major() { rows } else { SWIZZLE_ROW };
        let is_in_sides = pair > 1 || problem.is_gated();
        let (a_box, b_box) =
            (rows(problem.a, tile.rows), rows(problem.b, tile.columns >> u8::from(is_in_sides)));
        let tiling = Value(Tiling {
            count: tile.count(&problem, pair) as u32,
            down: down as u32,
            across: across as u32,
            pair: pair as u32,
            sharers: sharers as u32,
            a_box: a_box as u32,
            b_box: b_box as u32,
            stores: stores as u32,
            b_is_constant: b_is_constant.into(),
        });
        let kernel = jit::load(stream.device(), &tile.unit, "gemm_half")?;
        let blocks = (self.clusters(&problem, target) * pair * sharers, self.split.splits);
        let grid =
            Grid::new(blocks, tile.threads).shared_memory(tile.shared_bytes).overlap_previous(true);
        let split = reduce::argument(&problem, self.split);
        if !tile.is_hopper() {
            let arguments = (a, b, c, bias, residual, Value(problem), split, tiling);
            // SAFETY: the problem stays within its buffers, which are aligned as `stores` says, and
            // `c` has room for each split.
            return unsafe { stream.launch(&kernel, grid, arguments) };
        }

        let map = |memory: View<u8>, (sizes, strides), [columns, rows]: [usize; 2]| {
            let swizzle = if columns == SWIZZLE_ROW { Swizzle::Bytes128 } else { Swizzle::Bytes64 };
            TensorMap::tiled(memory.cast::<u16>()?, sizes, strides, [columns, rows, 1], swizzle)
                .map(Value)
        };
        let [of_a, of_b] = layout::lines(&problem);
        let a_map = map(a, of_a.axes(), [SWIZZLE_ROW, a_box])?;
        let b_map = map(b, of_b.axes(), [SWIZZLE_ROW, b_box])?;
        let like_c = |memory| {
            map(memory, layout::c_axes(&problem), [piece_columns(tile.columns), PATCH_ROWS])
        };
        let c_map =
            if stores == Stores::Tiles { like_c(c.view())? } else { Value(TensorMap::zeroed()) };
        let addend = residual.filter(|_| stores == Stores::Tiles).map_or(Ok(c_map), like_c)?;
        let grid = if self.cluster == Cluster::None { grid } else { grid.cluster(pair * sharers) };
        let arguments = (
            a_map,
            b_map,
            c_map,
            addend,
            c,
            bias,
            residual,
            Value(problem),
            split,
            tiling,
            Implicit((a, b)),
        );
        // SAFETY: as above, and the maps describe the problem's own matrices.
        unsafe { stream.launch(&kernel, grid, arguments) }
    }
}
