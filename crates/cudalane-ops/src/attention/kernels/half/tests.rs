//! Runs every plan on small problems, against the CPU.

use std::collections::BTreeSet;

use cudalane::{Buffer, Grid, Stream, ViewMut};
use half::{bf16, f16};
use testkit::{Context, Outcome, Rng, anyhow, ensure, gaussian};

use super::super::arrays;
use super::*;
use crate::float::ViaF32;
use crate::plan::check::{Expected, gpu};
use crate::{Attention, AttentionExtras, Float, Kernels};

/// Two entries, each with a key head and three query heads.
#[derive(Clone, Copy, Debug, Default)]
struct Case {
    queries: usize,
    keys: usize,
    dimensions: [usize; 2],
    causal: bool,
    window: Option<usize>,
    softcap: Option<f32>,
    /// Makes it a serving call: paged, packed and ragged, with NaN in the unused cache.
    page_size: Option<usize>,
    /// Hides key 1, which holds NaN.
    has_mask: bool,
}

const GROUP: usize = 3;

struct Data<T: Float> {
    qkv: [Buffer<T>; 3],
    tables: [Buffer<u32>; 3],
    mask: Buffer<u8>,
}

impl Case {
    /// The second entry is the shorter in a serving call.
    fn lengths(&self, most: usize) -> [usize; 2] {
        [most, if self.page_size.is_some() { most.div_ceil(3) } else { most }]
    }

    fn entry_pages(&self) -> usize {
        self.page_size.map_or(1, |size| self.keys.div_ceil(size))
    }

    fn rows(&self) -> usize {
        GROUP * self.lengths(self.queries).iter().sum::<usize>()
    }

    fn attention(&self) -> Attention {
        let [dimension, value_dimension] = self.dimensions;
        let plain = Attention::new(2, GROUP, self.queries, self.keys, dimension).key_heads(1);
        let plain = plain.value_dimension(value_dimension).causal(self.causal);
        let plain = self.window.map_or(plain, |keys| plain.window(keys));
        let plain = self.softcap.map_or(plain, |cap| plain.softcap(cap));
        let plain = if self.has_mask { plain.mask_strides([0, 0, 0, 1]) } else { plain };
        let serving = |size| plain.pages(2 * self.entry_pages(), size);
        self.page_size.map_or(plain, |size| serving(size).packed_queries(self.rows() / GROUP))
    }

    fn upload<T: Float>(&self, stream: &Stream) -> Result<Data<T>> {
        let rng = &mut Rng::with_seed(1);
        let (page_size, pages) = (self.page_size.unwrap_or(self.keys), 2 * self.entry_pages());
        let ([first, second], lengths) = (self.lengths(self.queries), self.lengths(self.keys));
        // The table lists the pages backwards.
        let is_unused = |row: usize| {
            let page = self.page_size.map_or(row / page_size, |_| pages - 1 - row / page_size);
            let key = page % self.entry_pages() * page_size + row % page_size;
            key >= lengths[page / self.entry_pages()] || (self.has_mask && key == 1)
        };
        let mut array = |rows: usize, channels: usize, is_nan: &dyn Fn(usize) -> bool| {
            let values = gaussian(rng, rows * channels).into_iter().enumerate();
            let value =
                |(at, value)| T::narrow(if is_nan(at / channels) { f32::NAN } else { value });
            stream.upload(&values.map(value).collect::<Vec<_>>())
        };
        let q = array(self.rows(), self.dimensions[0], &|_| false)?;
        let [k, v] = self.dimensions.map(|channels| array(pages * page_size, channels, &is_unused));
        let words = |words: &[usize]| {
            stream.upload(&words.iter().map(|&word| word as u32).collect::<Vec<_>>())
        };
        let table: Vec<_> = (0..pages).rev().collect();
        let tables = [words(&lengths)?, words(&[0, first, first + second])?, words(&table)?];
        let mask: Vec<_> = (0..self.keys).map(|key| u8::from(key % 7 != 1)).collect();
        Ok(Data { qkv: [q, k?, v?], tables, mask: stream.upload(&mask)? })
    }

    fn extras<'a, T: Float>(&self, data: &'a Data<T>) -> AttentionExtras<'a, T> {
        let ([lengths, offsets, table], extras) = (&data.tables, AttentionExtras::new());
        let extras = if self.has_mask { extras.boolean_mask(&data.mask) } else { extras };
        match self.page_size {
            Some(_) => extras.key_lengths(lengths).query_offsets(offsets).block_table(table),
            None => extras,
        }
    }

    fn run<T: Float>(&self, stream: &Stream, data: &Data<T>, out: ViewMut<T>) -> Result<()> {
        let [q, k, v] = &data.qkv;
        self.attention().run_with(stream, q, k, v, self.extras(data), out)
    }

    fn expected<T: Float>(&self) -> anyhow::Result<Expected<T>> {
        let length = self.rows() * self.dimensions[1];
        Expected::new(length, |cpu, out| self.run(cpu, &self.upload(cpu)?, out))
    }

    /// Runs each way of launching each kernel that serves the case, and notes its unit.
    fn check<T: Float>(&self, stream: &Stream, target: Target, reached: &mut Reached) -> Outcome {
        let (attention, element) = (self.attention(), T::ELEMENT_TYPE);
        let expected = self.expected::<T>()?;
        let (data, target) = (self.upload::<T>(stream)?, Target { element, ..target });
        let lengths = self.extras(&data).lengths();
        let problem = Problem::check(&attention, element, [usize::MAX; 4], lengths)?;
        let problem = problem.context("it is empty")?;
        for plan in launches(&problem, &target) {
            let run = |out: ViewMut<T>| {
                let qkv = data.qkv.each_ref().map(Buffer::view);
                let (inputs, out) = arrays(qkv, self.extras(&data), out)?;
                plan.run(Call::new(stream, &target, &problem, inputs, &out), out)
            };
            let name = || format!("{self:?}, {} {plan}", plan.unit().id);
            expected.check(stream, run).with_context(name)?;
            reached.insert(&plan.unit().id);
        }
        Ok(())
    }
}

type Reached = BTreeSet<&'static str>;

/// For each unit that serves the problem, two launches that between them take every path.
fn launches(problem: &Problem, target: &Target) -> Vec<Plan> {
    let [whole, split] = [1, 2].map(|splits| SplitK::new(problem.keys, splits, 64));
    let blocks = if target.capability >= (9, 0) { 2 } else { 1 };
    let mut plans: Vec<_> = candidates(problem, target).collect();
    plans.retain(|plan| target.allows(plan.unit().family));
    plans.dedup_by_key(|plan| plan.unit());
    let both = |plan| match plan {
        Plan::Decode(tile, _) => [(split, 1, 3), (whole, blocks, 2)]
            .map(|(split, blocks, warps)| decode::Spread { split, blocks, warps })
            .map(|spread| Plan::Decode(tile, spread)),
        Plan::Ampere(tile, _) => [whole, split].map(|split| Plan::Ampere(tile, split)),
        Plan::Hopper(tile, _) => {
            [hopper::Order::Fixed, hopper::Order::Counted].map(|order| Plan::Hopper(tile, order))
        }
    };
    plans.into_iter().flat_map(both).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn every_half_plan() -> Outcome {
    let ((stream, target), mut reached) = (gpu(2)?, Reached::new());
    for (channels, queries, keys) in [(64, 200, 300), (128, 70, 270), (256, 40, 140)] {
        let plain = Case { queries: 3, keys, dimensions: [channels; 2], ..Case::default() };
        let narrow = Case { dimensions: [channels - 24, channels - 8], ..plain };
        let serving = Case { queries, causal: true, page_size: Some(16), ..narrow };
        let local = Case { queries: 2, window: Some(70), softcap: Some(2.0), ..serving };
        let masked = Case { queries: 1, keys: 70, has_mask: true, ..narrow };
        for case in [serving, local, masked] {
            case.check::<bf16>(&stream, target, &mut reached)?;
        }
        plain.check::<f16>(&stream, target, &mut reached)?;
    }
    let mut allowed = units().filter(|unit| unit.family.runs_on(target.capability));
    let missed = allowed.find(|unit| !reached.contains(&*unit.id));
    ensure!(missed.is_none(), "no case ran {:?}", missed.map(|unit| unit.id));
    Ok(())
}

#[test]
fn every_kernel_fits_the_shared_memory_of_its_smallest_gpu() {
    assert!(hopper::TILES.iter().all(|tile| tile.shared_bytes <= 227 << 10));
    assert!(ampere::TILES.iter().all(|tile| tile.shared_bytes <= 99 << 10));
    let target = Target { element: ElementType::Bf16, ..Target::h100(Kernels::Auto) };
    for (batch, dimension) in [1, 16, 132].into_iter().flat_map(|b| Width::CHANNELS.map(|d| (b, d)))
    {
        let attention = Attention::new(batch, 8, 1, 1 << 16, dimension).key_heads(1);
        let problem =
            Problem::check(&attention, target.element, [usize::MAX; 4], Default::default());
        let problem = problem.unwrap().unwrap();
        let bytes = candidates(&problem, &target).filter_map(|plan| match plan {
            Plan::Decode(tile, spread) => Some(tile.shared_bytes(problem.rows, spread)),
            _ => None,
        });
        assert!(bytes.max().is_some_and(|bytes| bytes <= 99 << 10), "{attention:?}");
    }
}

/// The decode kernel starts while the kernel that writes its tables is still running.
#[test]
#[ignore = "needs a GPU"]
fn decode_takes_the_tables_that_the_previous_kernel_leaves() -> Outcome {
    const LATE_COPY: &str = r#"
extern "C" __global__ void late_copy(const unsigned* from, unsigned* to) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const long long start = clock64(); clock64() - start < 10000000;) {}
  to[threadIdx.x] = from[threadIdx.x];
}"#;
    let (stream, _) = gpu(1)?;
    let late_copy = stream.device().compile(LATE_COPY)?.kernel("late_copy")?;
    let case = Case { queries: 2, keys: 300, dimensions: [64; 2], ..Case::default() };
    let case = Case { causal: true, page_size: Some(16), ..case };
    let (expected, mut data) = (case.expected::<bf16>()?, case.upload::<bf16>(&stream)?);
    // The first call loads the kernel, which waits for the device.
    expected.check(&stream, |out| case.run(&stream, &data, out))?;
    for which in 0..data.tables.len() {
        let stale = stream.zeros(data.tables[which].len())?;
        let right = std::mem::replace(&mut data.tables[which], stale);
        expected.check(&stream, |out| {
            let (grid, table) = (Grid::new(1, right.len()), &mut data.tables[which]);
            // SAFETY: each thread copies one word, and both buffers have a word for each.
            unsafe { stream.launch(&late_copy, grid, (&right, table))? };
            case.run(&stream, &data, out)
        })?;
    }
    Ok(())
}
