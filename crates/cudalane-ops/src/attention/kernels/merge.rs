//! Split-K over the keys: its workspace, and the launch of `merge.cu`.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result, Value, ViewMut};

use super::super::problem::Problem;
use super::{Call, Output, PROBLEM, STRIDES};
use crate::divisor::DIVISOR;
use crate::float::ElementType;
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::plan::{SplitK, Target};

const THREADS: usize = 256;
/// The channels that a block covers.
const CHANNELS: usize = 32;
/// A split is whole tiles of every kernel.
pub(super) const GRANULE: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Splits {
    count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub(super) struct Partial {
    largest: f32,
    factor: f32,
    total: f32,
    padding: f32,
}

/// Those of a kernel that includes `split_k.cuh`.
pub(super) const TWINS: &[Twin] = &[
    DIVISOR,
    STRIDES,
    PROBLEM,
    twin!(Splits as SplitK { count }),
    twin!(Partial { largest, factor, total, padding }),
];

/// In the order of [`ElementType::ALL`].
pub(super) static UNITS: LazyLock<[Unit; 3]> = LazyLock::new(|| {
    let files = files!["merge.cu", "split_k.cuh", "problem.cuh"];
    ElementType::ALL.map(|element| {
        Unit::new(Family::Portable, "attention-merge", files)
            .element(element)
            .twins(TWINS)
            .expects("WARPS * WARP", THREADS)
            .expects("SplitK::GRANULE", GRANULE)
    })
});

/// Where a kernel's results go: the output, or each split's weighted sums in f32 and `partials`.
pub(super) struct Results<'a> {
    pub split: SplitK,
    pub out: Output<'a>,
    pub partials: Option<ViewMut<'a, Partial>>,
}

impl Results<'_> {
    pub fn splits(&self) -> Value<Splits> {
        Value(Splits { count: self.split.splits as u32 })
    }
}

/// The whole of the keys, and the splits that give each multiprocessor about so many blocks. The
/// kernels take only their number, and divide the keys that each batch entry really has.
pub(super) fn splits<const N: usize>(
    problem: &Problem,
    target: &Target,
    block_rows: usize,
    rising_blocks: [usize; N],
) -> impl Iterator<Item = SplitK> + use<N> {
    let (keys, row_blocks) = (problem.seen_keys(), problem.row_blocks(block_rows));
    let wanted = rising_blocks.map(|blocks| target.multiprocessors * blocks / row_blocks);
    let mut last = 1;
    let splits = wanted.into_iter().map(move |wanted| SplitK::new(keys, wanted, GRANULE));
    let splits = splits.filter(move |split| std::mem::replace(&mut last, split.splits) < last);
    [SplitK::whole(keys)].into_iter().chain(splits)
}

/// One writes the log-sum-exp even if there are no channels.
fn channel_blocks(problem: &Problem) -> usize {
    problem.value_dimension.div_ceil(CHANNELS).max(1)
}

pub(super) fn estimate(problem: &Problem, split: SplitK, target: &Target, costs: [f64; 4]) -> f64 {
    let [launch, per_sum, per_block, per_split] = costs;
    let blocks = problem.heads * problem.rows * channel_blocks(problem);
    let launch = launch + target.share(blocks) * per_block + split.splits as f64 * per_split;
    split.reduction(blocks * CHANNELS, target, [launch, per_sum])
}

/// Has `attend` write every element of its results, and joins them if the keys are split.
pub(super) fn run(
    call: Call,
    split: SplitK,
    out: Output,
    attend: impl FnOnce(Results) -> Result<()>,
) -> Result<()> {
    let Call { stream, problem, argument, .. } = call;
    if split.splits == 1 {
        return attend(Results { split, out, partials: None });
    }
    let kernel = jit::load(stream.device(), &UNITS[problem.element as usize], "attention_merge")?;
    // Only grids of a few blocks for each multiprocessor are split, so the sizes are small.
    let rows = problem.heads * problem.rows;
    // SAFETY: `attend` writes the sums of each row that exists, for each split, before
    // merge.cu reads them.
    let mut sums = unsafe { stream.uninit::<f32>(rows * split.splits * problem.value_dimension)? };
    // SAFETY: and likewise each row's `Partial`.
    let mut partials = unsafe { stream.uninit::<Partial>(rows * split.splits)? };
    let to_sums = Output { values: sums.view_mut().cast()?, log_sum_exp: None };
    let results = Results { split, out: to_sums, partials: Some(partials.view_mut()) };
    let splits = results.splits();
    attend(results)?;

    let blocks = (rows, channel_blocks(problem));
    let grid = Grid::new(blocks, THREADS).overlap_previous(true);
    let arguments =
        (argument, &sums, &partials, splits, out.values, call.implicit(out.log_sum_exp));
    // SAFETY: the arguments match merge.cu, which first waits for the previous kernel.
    unsafe { stream.launch(&kernel, grid, arguments) }
}
