//! Plans and launches `direct.cu`, which can run any convolution.

use std::fmt;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{Grid, Result, Value};

use super::estimate::whole_call;
use super::geometry::{AXIS, GEOMETRY, Geometry};
use super::reduce::{self, Epilogue};
use super::{Call, for_images, splits};
use crate::conv::problem::{LIMIT, Problem};
use crate::divisor::{DIVISOR, Divisor};
use crate::float::ElementType;
use crate::jit::{self, Family, Twin, Unit, files, twin};
use crate::plan::{Costs, SplitK, Target};

const THREADS: usize = 128;
const WARP: usize = 32;
/// The taps that a strip of one position loads at once.
const BURST: usize = 8;
/// The rows from one position of a sliding strip to the next. It keeps them all within 32 bits.
const MOST_STEP: usize = 1 << 26;
const SPLITS: &[usize] = &[1, 4, 16, 64, 256];
/// The fewest input channels for which a warp may share a strip.
const FEWEST_SHARED: usize = 8;

/// What a thread, or `lanes` of them, computes: `length` positions of `channels` channels.
#[derive(Clone, Copy)]
struct Strip {
    sliding: bool,
    length: usize,
    channels: usize,
    lanes: usize,
}

impl Strip {
    /// The filter rows that it loads at once while it slides.
    fn slide(&self) -> usize {
        if self.channels == 1 { 3 } else { 1 }
    }

    /// The blocks whose registers fit in a multiprocessor.
    fn resident(&self) -> usize {
        if self.channels == 1 { 8 } else { 4 }
    }
}

struct Variant {
    unit: Unit,
    strip: Strip,
    /// The element type, and whether it is NHWC.
    images: (ElementType, bool),
}

static VARIANTS: LazyLock<Vec<Variant>> = LazyLock::new(|| {
    const STRIPS: Twin =
        twin!(Strips { inner_sets, spacing, bands, channel_sets, groups, count, k_per_split });
    let files = files!["direct.cu", "epilogue.cuh", "geometry.cuh"];
    let variant = |strip: Strip, images| {
        let unit = Unit::new(Family::Portable, "conv-direct", files)
            .twins(&[DIVISOR, AXIS, GEOMETRY, STRIPS])
            .expects("THREADS", THREADS)
            .expects("BURST", BURST)
            .expects("SLIDE", strip.slide())
            .define("SLIDING", u8::from(strip.sliding))
            .define("STRIP_LENGTH", strip.length)
            .define("STRIP_CHANNELS", strip.channels)
            .define("STRIP_LANES", strip.lanes);
        Variant { unit: for_images(unit, images), strip, images }
    };
    let burst = Strip { sliding: false, length: 1, channels: 1, lanes: 1 };
    let (spread, sliding) =
        (Strip { length: 4, ..burst }, Strip { sliding: true, length: 8, ..burst });
    let of_four = |(strip, last)| (Strip { channels: 4, ..strip }, last);
    let singles =
        [(burst, false), (spread, false), (sliding, false), (burst, true), (sliding, true)];
    let all = singles.into_iter().flat_map(|one| [one, of_four(one)]);
    let all = all.chain([(Strip { lanes: WARP, ..sliding }, true)]);
    // In 16 bits, the tensor cores take most layers that have several channels in a group.
    let few = singles
        .into_iter()
        .filter(|(strip, _)| strip.length != spread.length)
        .chain([(sliding, false), (sliding, true)].map(of_four));
    let halves = few.flat_map(|one| ElementType::HALVES.map(|element| (one, element)));
    all.map(|one| (one, ElementType::F32))
        .chain(halves)
        .map(|((strip, last), element)| variant(strip, (element, last)))
        .collect()
});

pub(super) fn units() -> impl Iterator<Item = &'static Unit> {
    VARIANTS.iter().map(|variant| &variant.unit)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Strips {
    inner_sets: Divisor,
    spacing: Divisor,
    bands: Divisor,
    channel_sets: Divisor,
    groups: Divisor,
    count: u64,
    k_per_split: u64,
}

#[derive(Clone, Copy)]
pub struct Plan {
    variant: &'static Variant,
    spacing: usize,
    bands: usize,
    strips: usize,
    split: SplitK,
}

/// There is always one, because a burst without split-K suits every problem.
pub fn plans(problem: &Problem, target: &Target) -> impl Iterator<Item = Plan> {
    let (Problem { batch, bank, .. }, plane) = (*problem, problem.output_plane());
    let Problem { y, x, .. } = problem.upright();
    let variants = VARIANTS.iter().filter(move |Variant { strip, images, .. }| {
        *images == (target.element, bank.channels_last)
            && (!strip.sliding || y.stride * y.dilation <= MOST_STEP)
            && (strip.lanes == 1 || bank.inputs >= FEWEST_SHARED)
    });
    let plans = variants.flat_map(move |variant| {
        let Strip { sliding, length, channels, lanes } = variant.strip;
        let (spacing, granule) = match sliding {
            true => (y.dilation.min(y.output) * x.output, lanes * y.filter * x.filter),
            false => (plane.div_ceil(length), BURST),
        };
        let bands = plane.div_ceil(spacing * length);
        let digits = [spacing, bands, bank.outputs.div_ceil(channels), bank.groups];
        let strips = digits.into_iter().fold(batch, usize::saturating_mul);
        splits(bank.k, SPLITS, granule).map(move |split| Plan {
            variant,
            spacing,
            bands,
            strips,
            split,
        })
    });
    plans.filter(|plan| {
        (plan.variant.strip.lanes == 1 || plan.blocks() <= LIMIT)
            && reduce::fits(problem, plan.split, target)
    })
}

/// What one thread does.
struct Counts {
    /// The turns of its two inner loops.
    outer: usize,
    inner: usize,
    /// The inputs that it loads, and how often it waits for ones that miss the cache.
    loads: usize,
    misses: usize,
}

impl Plan {
    pub fn unit(&self) -> &'static Unit {
        &self.variant.unit
    }

    /// Sliding strips run down a lone row as if it were a column.
    fn as_seen(&self, problem: &Problem) -> Problem {
        if self.variant.strip.sliding { problem.upright() } else { *problem }
    }

    fn blocks(&self) -> usize {
        self.strips.div_ceil(THREADS / self.variant.strip.lanes)
    }

    fn counts(&self, Problem { y, x, .. }: &Problem) -> Counts {
        let (strip, k) = (self.variant.strip, self.split.k_per_split);
        let inputs = k.div_ceil(strip.lanes * y.filter * x.filter);
        if strip.sliding {
            let outer = inputs * x.filter * y.stride.min(y.filter);
            let inner = outer * y.filter.div_ceil(y.stride * strip.slide());
            let loads = outer * (strip.length - 1) + inner * strip.slide();
            Counts { outer, inner, loads, misses: inputs }
        } else if strip.length == 1 {
            let outer = k.div_ceil(BURST);
            Counts { outer, inner: inputs, loads: outer * BURST, misses: outer }
        } else {
            Counts {
                outer: k.div_ceil(x.filter),
                inner: k,
                loads: k * strip.length,
                misses: inputs,
            }
        }
    }

    /// How far a warp's loads and its stores are from coalescing, from 0 to 1.
    fn scatter(&self, Problem { bank, x, .. }: &Problem) -> [f64; 2] {
        let Strip { length, channels, lanes, .. } = self.variant.strip;
        let sets = bank.outputs.div_ceil(channels);
        if bank.channels_last {
            let distance = (bank.inputs * x.stride).min(WARP);
            let apart = if lanes == 1 { WARP.div_ceil(sets) * distance } else { 0 };
            [apart as f64 / (WARP * WARP) as f64, 1.0 / (bank.groups * sets).min(WARP) as f64]
        } else {
            [if length > 1 && self.spacing < WARP { 1.0 / self.spacing as f64 } else { 0.0 }; 2]
        }
    }

    pub fn estimate(&self, problem: &Problem, target: &Target, costs: &Costs) -> f64 {
        let [_, _, _, _, _, _, start, outer_work, inner_work, gathered, scattered, ..] = *costs;
        let [.., outer_wait, inner_wait, miss, _, _] = *costs;
        let seen = self.as_seen(problem);
        let Counts { outer, inner, loads, misses } = self.counts(&seen);
        let [outer, inner, loads, misses] = [outer, inner, loads, misses].map(|count| count as f64);
        let [loads_apart, stores_apart] = self.scatter(&seen);
        let blocks = target.share(self.blocks().saturating_mul(self.split.splits));
        let stores = target.share(problem.outputs() * self.split.splits);

        let block =
            start + outer * outer_work + inner * inner_work + loads * loads_apart * gathered;
        let work = blocks.ceil() * block + stores * stores_apart * scattered;
        let waves = (blocks / self.variant.strip.resident() as f64).max(1.0);
        let wait = waves * (outer * outer_wait + inner * inner_wait + misses * miss);
        whole_call(problem, (self.split, 1), (work * work + wait * wait).sqrt(), target, costs)
    }

    pub fn run(&self, call: Call) -> Result<()> {
        let Call { stream, problem, input, filters, .. } = call;
        let kernel = jit::load(stream.device(), self.unit(), "conv_direct")?;
        let grid = Grid::new((self.blocks(), self.split.splits), THREADS).overlap_previous(true);
        let channel_sets = problem.bank.outputs.div_ceil(self.variant.strip.channels);
        let all_sets = channel_sets * problem.bank.groups;
        let strips = Value(Strips {
            // A block that has fewer channels has more positions, which share their inputs.
            inner_sets: Divisor::new(if all_sets.is_multiple_of(WARP) { WARP } else { all_sets }),
            spacing: Divisor::new(self.spacing),
            bands: Divisor::new(self.bands),
            channel_sets: Divisor::new(channel_sets),
            groups: Divisor::new(problem.bank.groups),
            count: self.strips as u64,
            k_per_split: self.split.k_per_split as u64,
        });
        let geometry = Value(Geometry::new(&self.as_seen(&problem)));
        // SAFETY: the buffers have the problem's sizes, and in each split the strips cover exactly
        // its outputs.
        unsafe {
            reduce::run(call, self.split, |Epilogue { affine, residual, output, relu }| {
                let arguments = (input, filters, affine, residual, output, relu, geometry, strips);
                stream.launch(&kernel, grid, arguments)
            })
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.split.fmt(f)
    }
}
