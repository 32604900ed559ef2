//! The three gradients, each as a few forward operations.

use std::ops::Range;

use cudalane::{Buffer, DeviceKind, Result, Stream, View, ViewMut};

use super::super::problem::{Axis, Bank, OPERATION, Problem};
use super::super::{Conv, ConvWeights};
use super::hopper;
use super::maps::{Columns, Windows, permute};
use crate::cpu_product::Sums;
use crate::plan::Target;
use crate::{Float, Gemm, Kernels, Reduce};

/// The columns of as many images as fit in this are made at once.
const WORKSPACE_BYTES: usize = 256 << 20;
/// Rows of so many elements start on 16 bytes in every type.
const ALIGNED: usize = 8;
/// In NHWC, groups of fewer inputs would be copied in pieces too short to fill a sector.
const FEWEST_INPUTS: usize = 8;
/// In NCHW, a plane of at least this many positions is worth a product of its own.
const LEAST_PLANE: usize = 512;
/// In NHWC, each level of the bias's sum adds so many terms.
const LEVEL_TERMS: usize = 64;

/// A checked call whose output is not empty. Nor is the gradient that a method is given.
pub struct Pass<'a, T: Float> {
    pub stream: &'a Stream,
    pub problem: Problem,
    pub kernels: Kernels,
    pub d_output: View<'a, T>,
}

/// Whether the columns of these images are the images themselves.
fn is_pointwise(problem: &Problem) -> bool {
    let is_identity = |axis: Axis| axis.filter == 1 && axis.padding == 0 && axis.stride == 1;
    [problem.y, problem.x].into_iter().all(|axis| is_identity(axis) && axis.input == axis.output)
}

/// The padding with which the mirrored filters take the output back to the input, if there is one.
fn mirrored_padding(axis: Axis) -> Option<[usize; 2]> {
    let before = ((axis.filter - 1) * axis.dilation).checked_sub(axis.padding);
    let after = (axis.input + axis.padding).checked_sub(axis.output);
    before.zip(after).filter(|_| axis.stride == 1).map(Into::into)
}

impl<T: Float> Pass<'_, T> {
    /// Its user writes each element before any result depends on it.
    fn workspace<U: Float>(&self, len: usize) -> Result<Buffer<U>> {
        if self.stream.device().kind() == DeviceKind::Cpu {
            return self.stream.zeros(len);
        }
        // SAFETY: the host never reads it, and no kernel takes an address from it.
        unsafe { self.stream.uninit(len) }
    }

    /// The runs of images whose columns fit the workspace, each with its own problem.
    fn runs(&self) -> impl Iterator<Item = (Range<usize>, Problem)> {
        let problem @ Problem { batch, bank, .. } = self.problem;
        let bytes = (bank.groups * bank.k * size_of::<T>()).saturating_mul(problem.output_plane());
        // A dry run may be of any size, and only its first and longest run counts for memory.
        let most = if self.stream.device().kind() == DeviceKind::DryRun { 1 << 10 } else { batch };
        let images = batch.div_ceil(batch.div_ceil((WORKSPACE_BYTES / bytes).max(1)));
        (0..batch).step_by(images).take(most).map(move |first| {
            let run = first..batch.min(first + images);
            (run.clone(), Problem { batch: run.len(), ..problem })
        })
    }

    /// The part of an array of all images that those of `run` have.
    fn part(&self, len: usize, run: &Range<usize>) -> Range<usize> {
        let image = len / self.problem.batch;
        run.start * image..run.end * image
    }

    /// At a stride of one it is a convolution with the mirrored filters. Otherwise each window's
    /// gradient is a pointwise convolution, and they are added where they overlap.
    pub fn of_input(&self, filters: View<T>, mut d_input: ViewMut<T>) -> Result<()> {
        let Self { stream, problem: problem @ Problem { bank, y, x, .. }, d_output, .. } = *self;
        let taps = y.filter * x.filter;
        let [group, output] = [(bank.groups, bank.outputs * bank.k), (bank.outputs, bank.k)]
            .map(|(size, stride)| (size, stride as isize));
        let input = (bank.inputs, taps as isize);
        let prepare = |conv: Conv, axes| {
            let mut arranged = self.workspace(filters.len())?;
            permute(stream, axes, filters, arranged.view_mut())?;
            let conv = conv.groups(bank.groups).channels_last(bank.channels_last);
            Conv { kernels: self.kernels, sums: Sums::F64, ..conv }
                .prepare::<T>(stream, ConvWeights::new(&arranged))
        };

        // Where the input is far larger than the output, that would mostly multiply padding.
        let is_dense = problem.input_plane() <= 2 * problem.output_plane();
        if let Some(([top, bottom], [left, right])) =
            mirrored_padding(y).zip(mirrored_padding(x)).filter(|_| is_dense)
        {
            let conv = Conv::new([bank.groups * bank.inputs, bank.outputs, y.filter, x.filter])
                .dilation([y.dilation, x.dilation])
                .uneven_padding([top, bottom, left, right]);
            let layer = prepare(conv, [group, input, output, (taps, -1)])?;
            return layer.run(stream, problem.output(), d_output, d_input);
        }

        let (axes, columns) = match bank.channels_last {
            true => ([group, (taps, 1), input, output], Columns::Pixels),
            false => ([group, input, (taps, 1), output], Columns::Planes),
        };
        let layer = prepare(Conv::new([bank.groups * bank.k, bank.outputs, 1, 1]), axes)?;
        self.runs().try_for_each(|(run, part)| {
            let windows = Windows::new(part, columns);
            let mut columns = self.workspace(windows.len)?;
            let from = d_output.slice(self.part(d_output.len(), &run))?;
            layer.run(stream, part.output(), from, &mut columns)?;
            let to = d_input.slice_mut(self.part(d_input.len(), &run))?;
            windows.fold(stream, columns.view(), to)
        })
    }

    /// The columns of `images`, unless they are the images as those lie.
    fn unfolded(
        &self,
        problem: Problem,
        layout: Columns,
        images: View<T>,
    ) -> Result<Option<Buffer<T>>> {
        if is_pointwise(&problem) && !matches!(layout, Columns::Rows(_)) {
            return Ok(None);
        }
        let windows = Windows::new(problem, layout);
        let mut columns = self.workspace(windows.len)?;
        windows.unfold(self.stream, images, columns.view_mut())?;
        Ok(Some(columns))
    }

    /// It is the output's gradient times the input's columns, with the sum over all pixels.
    pub fn of_filters(&self, input: View<T>, d_filters: ViewMut<T>) -> Result<()> {
        let Self { stream, problem: problem @ Problem { bank, .. }, d_output, .. } = *self;
        let Bank { groups, inputs, k, channels_last, .. } = bank;
        // In NCHW, either each image gives a product of its own, or both factors are copied.
        let is_by_image =
            !channels_last && groups == 1 && problem.output_plane() >= LEAST_PLANE.max(k);
        let has_copies = !(is_pointwise(&problem) && (channels_last || is_by_image));
        let mut implicit = None;
        if has_copies && stream.device().kind() != DeviceKind::Cpu {
            let target = Target::new(OPERATION, stream.device(), T::ELEMENT_TYPE, self.kernels)?;
            implicit = hopper::Plan::new(problem, &target);
        }
        let is_by_pixel =
            channels_last && (inputs >= FEWEST_INPUTS || !has_copies || implicit.is_some());
        let sums = match implicit {
            Some(plan) => plan.run(stream, input.cast()?, d_output.cast()?)?,
            None => self.products(input, is_by_image, is_by_pixel)?,
        };
        let taps = k / inputs;
        let [of_input, of_tap] = if is_by_pixel { [1, inputs] } else { [taps, 1] };
        let axes = [(1, 0), (bank.channels(), k), (inputs, of_input), (taps, of_tap)];
        permute(stream, axes.map(|(size, stride)| (size, stride as isize)), sums.view(), d_filters)
    }

    /// Partial sums of the filters' gradient. `is_by_pixel` makes each filter `[tap][input]`.
    fn products(
        &self,
        input: View<T>,
        is_by_image: bool,
        is_by_pixel: bool,
    ) -> Result<Buffer<f32>> {
        let Self { stream, problem: problem @ Problem { batch, bank, .. }, d_output, .. } = *self;
        let Bank { groups, outputs, k, channels_last, .. } = bank;
        let (plane, weights) = (problem.output_plane(), bank.channels() * k);
        let mut sums = self.workspace(weights * if is_by_image { batch } else { 1 })?;
        for (run, part) in self.runs() {
            let images = input.slice(self.part(input.len(), &run))?;
            let slopes = d_output.slice(self.part(d_output.len(), &run))?;
            let (pixels, pitch) = (part.pixels(), part.pixels().next_multiple_of(ALIGNED));
            // Each factor has its layout, its leading dimension and the distance between its matrices.
            let of = |rows: usize, is_by_pixel| match (is_by_image, is_by_pixel) {
                (true, _) => (Columns::Planes, plane, rows * plane),
                (false, true) => (Columns::Pixels, groups * rows, rows),
                (false, false) => (Columns::Rows(pitch), pitch, rows.saturating_mul(pitch)),
            };
            let (left, right) = (of(outputs, channels_last), of(k, is_by_pixel));
            let copies = [
                self.unfolded(outputs_of(part), left.0, slopes)?,
                self.unfolded(part, right.0, images)?,
            ];
            let [a, b] = [(&copies[0], slopes), (&copies[1], images)]
                .map(|(copy, given)| copy.as_ref().map_or(given, Buffer::view));
            let (gemm, first) = match is_by_image {
                true => (Gemm::new(outputs, k, plane).batches(run.len()), run.start * weights),
                false => {
                    (Gemm::new(outputs, k, pixels).batches(groups).beta((run.start > 0).into()), 0)
                }
            };
            gemm.transpose_a(channels_last)
                .transpose_b(!is_by_pixel)
                .leading_dimensions(left.1, right.1, k)
                .batch_strides(left.2, right.2, outputs * k)
                .kernels(self.kernels)
                .sums(Sums::F64)
                .run_to_f32(stream, a, b, sums.slice_mut(first..)?)?;
        }
        Ok(sums)
    }

    /// It is a sum over all pixels, in levels.
    pub fn of_bias(&self, d_bias: ViewMut<T>) -> Result<()> {
        let Self { stream, problem, d_output, .. } = *self;
        let (channels, plane) = (d_bias.len(), problem.output_plane());
        let in_order = |len| [(1, 0), (1, 0), (1, 0), (len, 1)];
        let fewer = |len: usize| (len / channels).div_ceil(LEVEL_TERMS) * channels;
        let len = if problem.bank.channels_last { fewer(d_output.len()) } else { channels * plane };
        let mut sums = self.workspace::<f32>(len)?;
        permute(stream, in_order(len), d_output, sums.view_mut())?;
        if !problem.bank.channels_last {
            let planes = std::mem::replace(&mut sums, self.workspace(channels)?);
            Reduce::sum(channels, plane).run(stream, &planes, &mut sums)?;
        }
        while fewer(sums.len()) > channels {
            let next = self.workspace(fewer(sums.len()))?;
            let terms = std::mem::replace(&mut sums, next);
            permute(stream, in_order(sums.len()), terms.view(), sums.view_mut())?;
        }
        permute(stream, in_order(channels), sums.view(), d_bias)
    }
}

/// The pointwise problem whose input is the output of `problem`.
fn outputs_of(Problem { batch, bank, y, x }: Problem) -> Problem {
    let same = |Axis { output, .. }| Axis {
        input: output,
        output,
        filter: 1,
        stride: 1,
        padding: 0,
        dilation: 1,
    };
    let bank = Bank { inputs: bank.outputs, k: bank.outputs, sides: [1; 2], ..bank };
    Problem { batch, bank, y: same(y), x: same(x) }
}
