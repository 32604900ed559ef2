//! The kernels, each with its variants, its estimate and its launch. A dry run takes the same path,
//! so it counts the workspaces.

pub(super) mod ampere;
mod argument;
pub(super) mod backward;
pub(super) mod direct;
pub(super) mod half;
pub(super) mod hopper;
mod merge;
pub(super) mod scope;
pub(super) mod tiled;
mod work;

use cudalane::{Attribute, Implicit, Result, Stream, Value, View, ViewMut};

use super::AttentionExtras;
use super::problem::Problem;
use crate::Float;
use crate::jit::Unit;
use crate::plan::Target;
use argument::{Argument, PROBLEM, STRIDES};

/// The most blocks along a grid's first axis.
const MAX_BLOCKS: usize = i32::MAX as usize;
/// Channels in a subtile, the unit in which `tiled.cu` and `hopper.cu` cover the dimension.
const SUBTILE_CHANNELS: usize = 64;

/// The key lengths, the query offsets, the block table and the mask.
type Tables<'a> = (Words<'a>, Words<'a>, Words<'a>, Option<View<'a, u8>>);
type Words<'a> = Option<View<'a, u32>>;

/// What a call reads. Arrays of the element type are bytes.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    qkv: [View<'a, u8>; 3],
    tables: Tables<'a>,
}

impl<'a> Inputs<'a> {
    fn new<T: Float>([q, k, v]: [View<'a, T>; 3], extras: &AttentionExtras<'a, T>) -> Result<Self> {
        let mask = extras.boolean_mask.or(extras.additive_mask.map(View::cast).transpose()?);
        let tables = (extras.key_lengths, extras.query_offsets, extras.block_table, mask);
        Ok(Self { qkv: [q.cast()?, k.cast()?, v.cast()?], tables })
    }

    /// Whether Q, K, V and the output start on multiples of 16 bytes.
    pub fn start_aligned(&self, out: &Output) -> bool {
        self.start_aligned_with(out.values.address())
    }

    fn start_aligned_with(&self, out: u64) -> bool {
        let mut addresses = self.qkv.iter().map(View::address).chain([out]);
        addresses.all(|address| address.is_multiple_of(16))
    }
}

/// What a call writes.
pub(super) struct Output<'a> {
    /// The bytes of the output.
    values: ViewMut<'a, u8>,
    log_sum_exp: Option<ViewMut<'a, f32>>,
}

impl Output<'_> {
    /// For one launch of several.
    fn reborrow(&mut self) -> Output<'_> {
        let log_sum_exp = self.log_sum_exp.as_mut().map(ViewMut::view_mut);
        Output { values: self.values.view_mut(), log_sum_exp }
    }
}

/// A call's arrays, without their element type.
pub(super) fn arrays<'a, T: Float>(
    qkv: [View<'a, T>; 3],
    extras: AttentionExtras<'a, T>,
    out: ViewMut<'a, T>,
) -> Result<(Inputs<'a>, Output<'a>)> {
    let inputs = Inputs::new(qkv, &extras)?;
    Ok((inputs, Output { values: out.cast()?, log_sum_exp: extras.log_sum_exp }))
}

/// What every launch of one call takes.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    stream: &'a Stream,
    target: &'a Target,
    problem: &'a Problem,
    /// It points to the tables and the log-sum-exp, so a launch that takes it takes
    /// [`implicit`](Self::implicit) too.
    argument: Value<Argument>,
    q: View<'a, u8>,
    k: View<'a, u8>,
    v: View<'a, u8>,
    tables: Tables<'a>,
}

impl<'a> Call<'a> {
    pub fn new(
        stream: &'a Stream,
        target: &'a Target,
        problem: &'a Problem,
        inputs: Inputs<'a>,
        out: &Output,
    ) -> Self {
        let Inputs { qkv: [q, k, v], tables } = inputs;
        let log_sum_exp = out.log_sum_exp.as_ref().map_or(0, ViewMut::address);
        let argument = Value(Argument::new(problem, inputs, [out.values.address(), log_sum_exp]));
        Self { stream, target, problem, argument, q, k, v, tables }
    }

    /// Orders the memory that `argument` points to. A launch that does not write the log-sum-exp
    /// gives `None`.
    fn implicit<'b>(
        &self,
        log_sum_exp: Option<ViewMut<'b, f32>>,
    ) -> Implicit<(Tables<'a>, Option<ViewMut<'b, f32>>)> {
        Implicit((self.tables, log_sum_exp))
    }

    /// How many heads a tensor-core kernel takes together, if it reads `head_bytes` of each.
    fn section_heads(&self, head_bytes: usize) -> Result<u32> {
        let half_cache = self.stream.device().attribute(Attribute::L2_CACHE_SIZE)? as usize / 2;
        let heads = if self.problem.causal { half_cache / head_bytes.max(1) } else { 1 };
        Ok(heads.clamp(1, self.problem.heads) as u32)
    }
}

/// Every unit.
pub(crate) fn units() -> impl Iterator<Item = Unit> {
    let tiled = tiled::TILES.iter().map(|tile| &tile.unit);
    let ampere = ampere::TILES.iter().map(|tile| &tile.unit);
    let hopper = hopper::TILES.iter().map(|tile| &tile.unit);
    let others = direct::UNITS.iter().chain(&*merge::UNITS);
    let forward = tiled.chain(ampere).chain(hopper).chain(others).cloned().chain(half::units());
    forward.chain(backward::units())
}
