//! Cuts a task's stages into passes, and sizes their tiles.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cudalane::{Attribute, Device, Result};

use super::tile::{Launch, SECTOR_BYTES, Span};
use super::variant::Variant;
use crate::jit::lock;
use crate::ntt::task::Task;

/// A tile that is spread out grows until its pieces are this long.
const SHORTEST_PIECE_BYTES: u32 = 64;
/// Tiles shrink to give more multiprocessors work, but not below 2 to this power of threads.
const FEWEST_THREAD_BITS: u32 = 6;
/// The threads on each multiprocessor at which a pass counts as filling the device.
const FILLING_THREADS: u64 = 768;
/// A plan forgets its schedules when it has this many, as batches of many sizes would make it.
const MOST_SCHEDULES: usize = 256;

/// Where the data lies between passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Route {
    /// In the output, in its order. So only the first pass can reorder.
    Direct,
    /// In scratch memory, never mirrored.
    ThroughScratch,
}

type Passes = Arc<[Launch]>;

/// The passes of the tasks that a plan has run.
pub(super) struct Schedules {
    variant: &'static Variant,
    multiprocessors: u32,
    known: Mutex<HashMap<(Task, Route), Passes>>,
}

impl Schedules {
    pub(super) fn new(device: &Device, variant: &'static Variant) -> Result<Self> {
        let multiprocessors = device.attribute(Attribute::MULTIPROCESSOR_COUNT)?;
        Ok(Self { variant, multiprocessors, known: Mutex::default() })
    }

    pub(super) fn get(&self, task: Task, route: Route) -> Passes {
        let mut known = lock(&self.known);
        if known.len() == MOST_SCHEDULES {
            known.clear();
        }
        let make = || passes(&task, route, self.variant, self.multiprocessors).into();
        known.entry((task, route)).or_insert_with(make).clone()
    }
}

/// The passes of `task`, in the order that they run.
fn passes(task: &Task, route: Route, variant: &Variant, multiprocessors: u32) -> Vec<Launch> {
    let mut first_stage = task.log_factor;
    let span = |stages| {
        first_stage += stages;
        (first_stage - stages, stages)
    };
    let mut spans: Vec<_> = split(task, route, variant).into_iter().map(span).collect();
    if task.inverse {
        spans.reverse();
    }
    let between_mirrored = route == Route::Direct && task.output_mirrored;
    let launch = |(i, &(first_stage, stages)): (usize, &(u32, u32))| {
        let (is_first, is_last) = (i == 0, i + 1 == spans.len());
        let span = Span {
            first_stage,
            stages,
            source_mirrored: if is_first { task.input_mirrored } else { between_mirrored },
            destination_mirrored: if is_last { task.output_mirrored } else { between_mirrored },
        };
        let mut launch = tiled(task, variant, multiprocessors, span);
        launch.pass.is_first = is_first.into();
        launch.pass.is_last = is_last.into();
        launch.pass.fills_device = (launch.blocks * task.limbs as u64 * u64::from(launch.threads)
            >= FILLING_THREADS * u64::from(multiprocessors))
        .into();
        launch.pass.descending = (i % 2) as u32;
        launch
    };
    spans.iter().enumerate().map(launch).collect()
}

/// The number of stages in each pass, in forward order.
fn split(task: &Task, route: Route, variant: &Variant) -> Vec<u32> {
    let ([usual, most], [usual_long, most_long]) =
        (variant.strided_stages, variant.contiguous_stages);
    let mut left = task.stages();
    if left <= most || left <= most_long && !task.interleaved {
        return vec![left];
    }

    // One pass may be long: the last if nothing is mirrored, or the first if everything is.
    let coalesces_alone = u64::from(variant.element_bytes) >= SECTOR_BYTES;
    let keeps_order = route == Route::Direct && task.input_mirrored == task.output_mirrored;
    let mut stages = Vec::new();
    let mut count = left.div_ceil(most);
    if coalesces_alone || keeps_order && !task.interleaved {
        count = left.saturating_sub(most_long).div_ceil(most).max(1);
        stages.push(left.saturating_sub(count * usual).clamp(usual_long, most_long));
        left -= stages[0];
    }
    // The others share the rest, in whole rounds where they can.
    for passes_left in (1..=count).rev() {
        let share = left.div_ceil(passes_left);
        let whole_rounds = share.next_multiple_of(variant.log_points);
        let taken = if whole_rounds <= usual && whole_rounds < left { whole_rounds } else { share };
        stages.push(taken);
        left -= taken;
    }
    // The short pass goes away from the mirrored end, whose pieces are only as long as its rows.
    let coefficients_mirrored =
        if task.inverse { task.output_mirrored } else { task.input_mirrored };
    if coalesces_alone || !coefficients_mirrored {
        stages.reverse();
    }
    stages
}

fn tiled(task: &Task, variant: &Variant, multiprocessors: u32, span: Span) -> Launch {
    let with_pieces = |bytes: u32| span.stages + (bytes / variant.element_bytes).ilog2();
    let is_contiguous = span.stages > variant.strided_stages[1]
        || !task.interleaved
            && !span.destination_mirrored
            && !span.source_mirrored
            && span.first_stage + span.stages == task.log_len - task.log_residue;
    let [least, wanted] = match is_contiguous {
        true => [span.stages + task.log_residue; 2],
        false => [SECTOR_BYTES as u32, SHORTEST_PIECE_BYTES].map(with_pieces),
    };
    let mut bits = wanted.clamp(variant.tile_bits, variant.most_tile_bits);
    let least = least.max(variant.log_points + FEWEST_THREAD_BITS);
    let elements = (task.batch * task.limbs) << task.log_len;
    while bits > least && elements >> bits <= multiprocessors as usize / 2 {
        bits -= 1;
    }
    Launch::new(task, variant, span, bits)
}

#[cfg(test)]
mod tests {
    use super::super::pass::ROW;
    use super::super::variant::{MEDIUM, NARROW, WIDE};
    use super::*;
    use crate::ntt::task::MAX_LOG_LEN;

    /// What sm_75 allows a block.
    const SHARED_BYTES: u32 = 64 << 10;

    #[test]
    fn every_pass_fits_the_smallest_gpu() {
        let shapes = [(0, 1), (0, 3), (0, 1000), (2, 1), (9, 64)];
        for (variant, (log_factor, batch)) in
            [NARROW, MEDIUM, WIDE].into_iter().flat_map(|v| shapes.map(|s| (v, s)))
        {
            for (log_len, flags) in (log_factor..=MAX_LOG_LEN - batch_bits(batch))
                .flat_map(|n| (0..32).map(move |f| (n, f)))
            {
                let [interleaved, inverse, input_mirrored, output_mirrored, scratch] =
                    std::array::from_fn(|bit| flags >> bit & 1 == 1);
                let task = Task {
                    log_len,
                    log_factor,
                    batch,
                    interleaved,
                    inverse,
                    input_mirrored,
                    output_mirrored,
                    ..Task::ONE
                };
                let route = if scratch { Route::ThroughScratch } else { Route::Direct };
                assert_fits(&task, route, &variant);
            }
        }
    }

    #[test]
    fn every_pass_of_a_ring_fits_the_smallest_gpu() {
        let shapes = [(1, 1), (1, 32), (3, 5), (1000, 2)];
        for (variant, (batch, limbs)) in
            [NARROW, MEDIUM].into_iter().flat_map(|v| shapes.map(|s| (v, s)))
        {
            for (log_len, flags) in (0..=24).flat_map(|n| (0..8).map(move |f| (n, f))) {
                let (log_residue, inverse) = (log_len.min(flags / 2), flags % 2 == 1);
                let task = Task { log_len, log_residue, batch, limbs, inverse, ..Task::ONE };
                assert_fits(&task, Route::Direct, &variant);
            }
        }
    }

    #[test]
    fn an_inverse_has_the_passes_of_the_transform_that_it_undoes() {
        for (log_len, flags) in (1..=30).flat_map(|n| (0..16).map(move |f| (n, f))) {
            let [interleaved, input_mirrored, output_mirrored, scratch] =
                std::array::from_fn(|bit| flags >> bit & 1 == 1);
            let forward =
                Task { log_len, interleaved, input_mirrored, output_mirrored, ..Task::ONE };
            let inverse = Task {
                inverse: true,
                input_mirrored: output_mirrored,
                output_mirrored: input_mirrored,
                ..forward
            };
            let route = if scratch { Route::ThroughScratch } else { Route::Direct };
            for variant in [NARROW, MEDIUM, WIDE] {
                assert_eq!(split(&forward, route, &variant), split(&inverse, route, &variant));
            }
        }
    }

    fn assert_fits(task: &Task, route: Route, variant: &Variant) {
        let passes = passes(task, route, variant, 40);
        assert_eq!(passes.iter().map(|launch| launch.pass.bits[ROW]).sum::<u32>(), task.stages());
        for Launch { pass, blocks, threads, shared_bytes } in passes {
            assert!(pass.bits[ROW] > 0 || task.stages() == 0, "{task:?}");
            assert!(pass.bits.iter().all(|&bits| bits <= u32::BITS), "{task:?}");
            assert!(threads << variant.log_points <= 1 << variant.most_tile_bits, "{task:?}");
            assert!(shared_bytes <= SHARED_BYTES && blocks < 1 << 31, "{task:?}");
        }
    }

    fn batch_bits(batch: usize) -> u32 {
        batch.next_power_of_two().ilog2()
    }
}
