//! The copies around the products of the backward pass, on each device. `maps.cu` has the kernels.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cudalane::{DeviceKind, Grid, Result, Stream, Value, View, ViewMut};
use rayon::prelude::*;

use super::super::problem::{Axis, LIMIT, OPERATION, Problem};
use crate::Float;
use crate::divisor::{DIVISOR, Divisor};
use crate::float::{ElementType, ViaF32};
use crate::jit::{self, Family, Twin, Unit, files, twin};

#[rustfmt::skip]
const TWINS: &[Twin] = &[
    DIVISOR,
    twin!(Permutation { sizes, strides, start, len, count }),
    twin!(Sweep { input, output, stride, dilation, filter, padding }),
    twin!(Unfolding {
        y, x, channels, inputs, quarter, pixels, image, channel, position, column_image,
        column_position, column_group, column_input, column_tap, count,
    }),
];

pub static UNITS: LazyLock<[Unit; 3]> = LazyLock::new(|| {
    let unit = Unit::new(Family::Portable, "conv-backward", files!["maps.cu"])
        .twins(TWINS)
        .expects("BATCH", BATCH);
    ElementType::ALL.map(|element| unit.clone().element(element))
});

/// The fewest elements that are worth a task of the CPU's.
const GRAIN: usize = 1 << 12;
/// The elements of a GPU's thread, unless that would leave it with few.
const BATCH: usize = 4;
const FEW_THREADS: usize = 1 << 17;

/// # Safety
/// `entry`, given `map`, stays within `from` and `to`.
unsafe fn launch<F: Float, T: Float>(
    stream: &Stream,
    (entry, threads): (&str, usize),
    (from, to): (View<F>, ViewMut<T>),
    map: impl Pod,
) -> Result<()> {
    let element =
        if T::ELEMENT_TYPE == ElementType::F32 { F::ELEMENT_TYPE } else { T::ELEMENT_TYPE };
    let kernel = jit::load(stream.device(), &UNITS[element as usize], entry)?;
    // SAFETY: by the caller's promise.
    unsafe { stream.launch(&kernel, Grid::cover(threads.min(LIMIT)), (from, to, Value(map))) }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Permutation {
    sizes: [Divisor; 4],
    strides: [isize; 4],
    start: usize,
    len: usize,
    count: usize,
}

/// Fills `to`, a dense array of `axes`, with the sum in f64 of the parts of `from`. Each is as long
/// as `to`, but the last may be shorter. An axis is its size and its stride in a part, and runs
/// backwards if that is negative. The two types are the same, or one is f32.
///
/// # Panics
/// If `to` is empty or the lengths disagree, which is a bug in the caller.
pub fn permute<F: Float, T: Float>(
    stream: &Stream,
    axes: [(usize, isize); 4],
    from: View<F>,
    to: ViewMut<T>,
) -> Result<()> {
    let reach = |(size, stride): (usize, isize)| (size - 1) * stride.unsigned_abs();
    let start = axes.into_iter().filter(|axis| axis.1 < 0).map(reach).sum::<usize>();
    let (count, len) = (to.len(), from.len());
    assert!(len >= count && axes.into_iter().map(reach).sum::<usize>() < count);
    if stream.device().kind() == DeviceKind::Cpu {
        return stream.compute(OPERATION, (from, to), move |(from, to)| {
            to.par_iter_mut().enumerate().with_min_len(GRAIN).for_each(|(index, to)| {
                let step = |(offset, rest): (usize, usize), &(size, stride): &(usize, isize)| {
                    (offset.wrapping_add_signed((rest % size) as isize * stride), rest / size)
                };
                let (offset, _) = axes.iter().rev().fold((start, index), step);
                let terms = from[offset..].iter().step_by(count).map(|x| f64::from(x.widen()));
                *to = T::narrow(terms.sum::<f64>() as f32);
            });
            Ok(())
        });
    }
    let (sizes, strides) = (axes.map(|axis| Divisor::new(axis.0)), axes.map(|axis| axis.1));
    let entry = match (F::ELEMENT_TYPE, T::ELEMENT_TYPE) {
        (ElementType::F32, _) => "conv_permute_from_f32",
        (_, ElementType::F32) => "conv_permute_to_f32",
        _ => "conv_permute",
    };
    let map = Permutation { sizes, strides, start, len, count };
    // SAFETY: the assertion keeps each offset within a part.
    unsafe {
        launch(stream, (entry, count.div_ceil(BATCH).max(count.min(FEW_THREADS))), (from, to), map)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sweep {
    input: Divisor,
    output: Divisor,
    stride: Divisor,
    dilation: Divisor,
    filter: u32,
    padding: u32,
}

impl From<Axis> for Sweep {
    fn from(axis: Axis) -> Self {
        let [input, output, stride, dilation] =
            [axis.input, axis.output, axis.stride, axis.dilation].map(Divisor::new);
        let (filter, padding) = (axis.filter as u32, axis.padding as u32);
        Self { input, output, stride, dilation, filter, padding }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Unfolding {
    y: Sweep,
    x: Sweep,
    channels: Divisor,
    inputs: Divisor,
    quarter: Divisor,
    pixels: Divisor,
    image: usize,
    channel: usize,
    position: usize,
    column_image: usize,
    column_position: usize,
    column_group: usize,
    column_input: usize,
    column_tap: usize,
    count: usize,
}

/// How the columns of a problem lie, which have an element for each tap of each window.
#[derive(Clone, Copy, PartialEq)]
pub enum Columns {
    /// [image][channel][tap][position].
    Planes,
    /// [channel][tap][image][position], where each tap's elements start so far after the last's.
    Rows(usize),
    /// [image][position][group][tap][input].
    Pixels,
}

/// The layouts of a problem's images and columns, neither of which is empty.
#[derive(Clone, Copy)]
pub struct Windows {
    problem: Problem,
    map: Unfolding,
    /// The elements that the columns span.
    pub len: usize,
}

impl Windows {
    pub fn new(problem: Problem, columns: Columns) -> Self {
        let Problem { batch, bank, y, x } = problem;
        let (channels, plane) = (bank.groups * bank.inputs, problem.output_plane());
        let (all, taps) = (bank.groups * bank.k, y.filter * x.filter);
        let image_len = all.saturating_mul(plane);
        let by_tap = |pitch: usize| [bank.k, taps, 1].map(|rows| rows.saturating_mul(pitch));
        let ([column_image, column_position], [column_group, column_input, column_tap], len) =
            match columns {
                Columns::Planes => ([image_len, 1], by_tap(plane), image_len.saturating_mul(batch)),
                Columns::Rows(pitch) => ([plane, 1], by_tap(pitch), all.saturating_mul(pitch)),
                Columns::Pixels => {
                    ([image_len, all], [bank.k, 1, bank.inputs], image_len.saturating_mul(batch))
                }
            };
        let [channel, position] = bank.strides(channels, problem.input_plane());
        let image = channels * problem.input_plane();
        let [channels, inputs, quarter, pixels] =
            [channels, bank.inputs, channels.div_ceil(BATCH), problem.pixels()].map(Divisor::new);
        #[rustfmt::skip]
        let map = Unfolding {
            y: y.into(), x: x.into(), channels, inputs, quarter, pixels, image, channel, position,
            column_image, column_position, column_group, column_input, column_tap,
            count: batch * image,
        };
        Self { problem, map, len }
    }

    /// Calls `visit` with the offset of each element of the columns, and with that of the element of
    /// the images under it, unless it is padding.
    fn for_each(&self, mut visit: impl FnMut(usize, Option<usize>)) {
        let Self { problem: Problem { batch, bank, y, x }, map, .. } = *self;
        let under = |axis: Axis, output: usize, tap: usize| {
            let at = (output * axis.stride + tap * axis.dilation).checked_sub(axis.padding);
            at.filter(|&at| at < axis.input)
        };
        let planes = (0..batch).flat_map(|n| (0..bank.groups * bank.inputs).map(move |c| (n, c)));
        for (image, channel) in planes {
            let plane = image * map.image + channel * map.channel;
            let first = image * map.column_image
                + channel / bank.inputs * map.column_group
                + channel % bank.inputs * map.column_input;
            for (tap, down) in
                (0..y.filter * x.filter).flat_map(|t| (0..y.output).map(move |d| (t, d)))
            {
                let (row, s) = (under(y, down, tap / x.filter), tap % x.filter);
                for across in 0..x.output {
                    let place = row.zip(under(x, across, s)).map(|(row, at)| row * x.input + at);
                    let position = (down * x.output + across) * map.column_position;
                    let column = first + tap * map.column_tap + position;
                    visit(column, place.map(|place| plane + place * map.position));
                }
            }
        }
    }

    /// Copies each window of `images` into `columns` (im2col).
    ///
    /// # Panics
    /// If either is too short, which is a bug in the caller.
    pub fn unfold<T: Float>(
        self,
        stream: &Stream,
        images: View<T>,
        columns: ViewMut<T>,
    ) -> Result<()> {
        assert!(images.len() >= self.map.count && columns.len() >= self.len);
        if stream.device().kind() == DeviceKind::Cpu {
            return stream.compute(OPERATION, (images, columns), move |(images, columns)| {
                self.for_each(|to, from| columns[to] = from.map_or(T::zeroed(), |at| images[at]));
                Ok(())
            });
        }
        let bank = self.problem.bank;
        let threads = self.problem.pixels() * (bank.groups * bank.inputs).div_ceil(BATCH);
        // SAFETY: by the assertion.
        unsafe { launch(stream, ("conv_im2col", threads), (images, columns), self.map) }
    }

    /// Sets each element of `images` to the sum of those of `columns` that lie on it (col2im).
    ///
    /// # Panics
    /// As [`unfold`](Self::unfold) does.
    pub fn fold<T: Float>(
        self,
        stream: &Stream,
        columns: View<T>,
        images: ViewMut<T>,
    ) -> Result<()> {
        assert!(images.len() == self.map.count && columns.len() >= self.len);
        if stream.device().kind() == DeviceKind::Cpu {
            let mut sums = stream.zeros::<f64>(images.len())?;
            let operands = (columns, &mut sums, images);
            return stream.compute(OPERATION, operands, move |(columns, sums, images)| {
                self.for_each(|from, to| {
                    to.into_iter().for_each(|to| sums[to] += f64::from(columns[from].widen()))
                });
                images.iter_mut().zip(sums).for_each(|(to, sum)| *to = T::narrow(*sum as f32));
                Ok(())
            });
        }
        // SAFETY: by the assertion.
        unsafe { launch(stream, ("conv_col2im", self.map.count), (columns, images), self.map) }
    }
}
