//! The launch of `pooling.cu`.

use bytemuck::{Pod, Zeroable};
use cudalane::{Attribute, Result, Stream, Value, View, ViewMut};

use super::problem::{Axis, Problem};
use crate::Float;
use crate::divisor::{DIVISOR, Divisor};
use crate::float::ElementType;
use crate::jit::{self, Twin, Unit, twin};
use crate::rows::team::{self, MOST_THREADS, Team, WARP};
use crate::rows::{sources, width};

/// Of the square of taps that a thread loads at a time.
const SIDE: usize = 3;
/// A thread does so little that smaller blocks could not be started fast enough.
const THREADS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    items: usize,
    images: usize,
    channels: Divisor,
    columns: Divisor,
    lines: Divisor,
    y: Axis,
    x: Axis,
    across: u32,
    counts_padding: u32,
}

const TWINS: &[Twin] = &[
    Axis::TWIN,
    DIVISOR,
    twin!(Argument as Problem { items, images, channels, columns, lines, y, x, across, counts_padding }),
];

/// The images that a thread takes.
fn group(width: usize) -> usize {
    if width == 1 { 4 } else { 1 }
}

fn unit(element: ElementType, width: usize, averages: bool) -> Unit {
    team::unit(false, |family| {
        let unit = Unit::new(family, "rows-pooling", sources!["pooling.cu"]).twins(TWINS);
        let unit = unit.element(element).define("WIDTH", width).expects("SIDE", SIDE);
        let unit = unit.expects("IMAGES", group(width));
        unit.define("SUMMARY", if averages { "Sum" } else { "Maximum" })
    })
}

pub(crate) fn units() -> impl Iterator<Item = Unit> {
    width::variants(width::vector)
        .flat_map(|(element, width)| [true, false].map(|averages| unit(element, width, averages)))
}

pub(super) fn run<T: Float>(
    stream: &Stream,
    problem: &Problem,
    input: View<T>,
    output: ViewMut<T>,
) -> Result<()> {
    let (device, Problem { images, channels, y, x, .. }) = (stream.device(), *problem);
    let addresses = [input.address(), output.address()];
    let width = width::or_one::<T>(width::vector(T::ELEMENT_TYPE), &[channels], &addresses);
    let kernel = jit::load(device, &unit(T::ELEMENT_TYPE, width, problem.averages), "pool")?;
    let channels = channels / width;
    let items = images.div_ceil(group(width)) * problem.pixels() * channels;

    // Lanes share a window only as far as the GPU would otherwise have idle threads.
    let multiprocessors = device.attribute(Attribute::MULTIPROCESSOR_COUNT)? as usize;
    let most = (multiprocessors * MOST_THREADS).div_ceil(items).clamp(1, WARP).next_power_of_two();
    let squares = |axis: Axis| (axis.window as usize).div_ceil(SIDE).next_power_of_two();
    let across = squares(x).min(most);
    let team = Team::in_block((across * squares(y)).min(most));

    let (across, counts_padding) = (across as u32, problem.counts_padding.into());
    let [channels, columns, lines] =
        [channels, x.output as usize, y.output as usize].map(Divisor::new);
    let argument =
        Argument { items, images, channels, columns, lines, y, x, across, counts_padding };
    // SAFETY: both arrays hold their shapes, in whole aligned chunks, and windows are clipped.
    unsafe {
        stream.launch(&kernel, team.grid_of(THREADS, items, 1), (input, output, Value(argument)))
    }
}
