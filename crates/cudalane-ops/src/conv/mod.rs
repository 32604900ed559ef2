//! Convolution, fused with a bias, a batch norm, a residual and ReLU.
//!
//! [`Conv::prepare`] does all the work that depends only on the weights. [`PreparedConv`] then
//! checks each call into a `Problem`. On a GPU, `plan` gives that to the kernel with the lowest
//! estimated time: an implicit GEMM (`hopper`, `ampere`, `half` or `tiled`), or `direct`.

mod backward;
mod cpu;
mod kernels;
mod plan;
mod problem;
mod weights;

use std::marker::PhantomData;

use cudalane::{Buffer, DeviceKind, Result, Stream, View, ViewMut};

pub use self::backward::ConvGradients;
use self::kernels::{Call, half, prepare};
use self::plan::Planner;
use self::problem::{Axis, Bank, OPERATION, Problem, check_len, elements, invalid};
use self::weights::Wide;
pub use self::weights::{BatchNorm, ConvWeights};
use crate::cpu_product::Sums;
use crate::float::ElementType;
use crate::jit::Unit;
use crate::plan::Target;
use crate::{Float, Kernels, dry_run};

/// Every compilation that a convolution can need.
pub(crate) fn units() -> impl Iterator<Item = &'static Unit> {
    kernels::units().chain(backward::units())
}

/// The layer Y = ReLU(norm(X ⋆ W + bias) + residual), where ⋆ is the cross-correlation of NCHW or
/// NHWC images with OIHW filters, as in PyTorch. Everything but ⋆ is optional.
///
/// Pairs of options are `[height, width]`. In f32, the result has f32 accuracy however the operands
/// are scaled. In bf16 and f16, the sums and all fused steps are in f32, and each output is rounded
/// once. NaN and infinity spread as in IEEE arithmetic, and the same call gives the same bits.
///
/// ```
/// use cudalane::Device;
/// use cudalane_ops::{Conv, ConvWeights};
///
/// let stream = Device::auto()?.stream()?;
/// let (filters, bias) = (stream.upload(&[-1.0f32, 1.0])?, stream.upload(&[0.5f32])?);
/// let weights = ConvWeights::new(&filters).bias(&bias);
/// let layer = Conv::new([1, 1, 1, 2]).relu(true).prepare(&stream, weights)?;
///
/// let (shape, x) = ([1, 1, 1, 4], stream.upload(&[1.0f32, 4.0, 2.0, 3.0])?);
/// let mut y = stream.zeros(layer.output_shape(shape)?.iter().product())?;
/// layer.run(&stream, shape, &x, &mut y)?;
/// assert_eq!(stream.download(&y)?, [3.5, 0.0, 1.5]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias = "conv2d", alias = "convolution", alias = "implicit GEMM", alias = "depthwise")]
#[must_use = "nothing happens until `prepare` is called"]
pub struct Conv {
    filters: [usize; 4],
    stride: [usize; 2],
    /// Before and after each side.
    padding: [[usize; 2]; 2],
    dilation: [usize; 2],
    groups: usize,
    channels_last: bool,
    relu: bool,
    kernels: Kernels,
    /// On the CPU.
    sums: Sums,
}

impl Conv {
    /// A layer whose filters are `[output channels, input channels / groups, height, width]`.
    pub fn new(filters: [usize; 4]) -> Self {
        Self {
            filters,
            stride: [1; 2],
            padding: [[0; 2]; 2],
            dilation: [1; 2],
            groups: 1,
            channels_last: false,
            relu: false,
            kernels: Kernels::Auto,
            sums: Sums::F32,
        }
    }

    /// Sets the distance from one window to the next, which is 1 by default.
    pub fn stride(mut self, stride: [usize; 2]) -> Self {
        self.stride = stride;
        self
    }

    /// Adds this many zeros to both ends of each side. It may exceed the filter's size.
    pub fn padding(mut self, padding: [usize; 2]) -> Self {
        self.padding = padding.map(|zeros| [zeros; 2]);
        self
    }

    /// Adds `[top, bottom, left, right]` zeros, in place of [`padding`](Self::padding).
    ///
    /// TensorFlow's `SAME` padding is uneven for most strided layers, and a causal convolution pads
    /// only on the left.
    #[doc(alias = "asymmetric padding", alias = "pads", alias = "SAME", alias = "causal")]
    pub fn uneven_padding(mut self, [top, bottom, left, right]: [usize; 4]) -> Self {
        self.padding = [[top, bottom], [left, right]];
        self
    }

    /// Sets the distance from one tap of a filter to the next, which is 1 by default.
    pub fn dilation(mut self, dilation: [usize; 2]) -> Self {
        self.dilation = dilation;
        self
    }

    /// Divides the input and output channels into independent groups. With one group for each
    /// input channel, the layer is depthwise.
    pub fn groups(mut self, groups: usize) -> Self {
        self.groups = groups;
        self
    }

    /// Whether the input, the residual and the output are stored as NHWC. By default they are NCHW.
    ///
    /// As with PyTorch's `channels_last`, only the memory changes: shapes are still given as
    /// `[batch, channels, height, width]`. The filters stay OIHW.
    #[doc(alias = "NHWC", alias = "layout", alias = "memory_format")]
    pub fn channels_last(mut self, channels_last: bool) -> Self {
        self.channels_last = channels_last;
        self
    }

    /// Whether negative results become zero. By default they do not.
    pub fn relu(mut self, relu: bool) -> Self {
        self.relu = relu;
        self
    }

    /// Forces a family of GPU kernels. The portable kernels in any case serve the very large
    /// filters and images that the tensor-core kernels cannot index.
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.kernels = kernels;
        self
    }

    /// The shape of the output for an input of `[batch, channels, height, width]`.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if the channels disagree with the
    /// filters or the groups; a stride, a dilation or a side of the filter is zero; the filter is
    /// larger than the padded image; or the channels, a padded side or the weights of one filter
    /// number more than 2³⁰. [`Overflow`](cudalane::ErrorKind::Overflow) if the input or the output
    /// does not fit in the address space.
    pub fn output_shape(&self, input: [usize; 4]) -> Result<[usize; 4]> {
        Ok(self.problem(input)?.output())
    }

    /// Queues the work that depends only on the weights, and returns a layer for any input shape.
    ///
    /// The layer has its own copy of the weights, which takes about three times their size where
    /// tensor cores may run it. Later changes to `weights` do not reach it.
    ///
    /// # Errors
    /// [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if an array has the wrong length, or an
    /// option is one that [`output_shape`](Self::output_shape) refuses for every input.
    pub fn prepare<T: Float>(
        &self,
        stream: &Stream,
        weights: ConvWeights<'_, T>,
    ) -> Result<PreparedConv<T>> {
        let (bank, given) = (self.bank()?, weights.filters);
        check_len("filter bank", given.len(), self.filters)?;
        let affine = weights.fold(stream, bank.channels())?;
        let filters = weights::arrange(stream, bank, Wide::new(stream, given)?)?;
        let packed = match (stream.device().kind(), T::ELEMENT_TYPE) {
            (DeviceKind::Cpu, _) => None,
            (_, ElementType::F32) => {
                prepare::pack(stream, &bank, given.cast()?, &self.target::<T>(stream)?)?
            }
            (_, ElementType::Bf16 | ElementType::F16) => {
                half::filters::pack(stream, &bank, given.cast()?, &self.target::<T>(stream)?)?
            }
        };
        Ok(PreparedConv {
            conv: *self,
            filters,
            affine,
            packed,
            planner: Planner::default(),
            element: PhantomData,
        })
    }

    fn target<T: Float>(&self, stream: &Stream) -> Result<Target> {
        Target::new(OPERATION, stream.device(), T::ELEMENT_TYPE, self.kernels)
    }

    fn bank(&self) -> Result<Bank> {
        for (name, steps) in [("stride", self.stride), ("dilation", self.dilation)] {
            if steps.contains(&0) {
                return Err(invalid(format!("the {name} has to be at least 1, not {steps:?}")));
            }
        }
        Bank::new(self.filters, self.groups, self.channels_last)
    }

    fn problem(&self, input: [usize; 4]) -> Result<Problem> {
        let (bank, [batch, channels, height, width]) = (self.bank()?, input);
        let expected = bank.groups * bank.inputs;
        if channels != expected {
            return Err(invalid(format!(
                "the input of shape {input:?} has {channels} channels, but filters of shape {:?} \
                 with groups = {} need {expected}",
                self.filters, bank.groups
            )));
        }
        let axis = |name, size, i: usize| {
            Axis::new(
                name,
                size,
                bank.sides[i],
                [self.stride[i], self.dilation[i]],
                self.padding[i],
            )
        };
        let problem =
            Problem { batch, bank, y: axis("height", height, 0)?, x: axis("width", width, 1)? };
        elements("input", input)?;
        elements("output", problem.output())?;
        Ok(problem)
    }
}

/// A layer with its weights, ready to run on the device that prepared it. See [`Conv`].
#[derive(Debug)]
pub struct PreparedConv<T: Float> {
    conv: Conv,
    /// In f32: OIHW, or for NHWC transposed as the device needs them.
    filters: Buffer<f32>,
    /// Each output channel's scale and shift, which stand for the bias and the norm.
    affine: Buffer<f32>,
    /// The filters again, as the tensor cores read them.
    packed: Option<Buffer<u8>>,
    planner: Planner,
    element: PhantomData<T>,
}

impl<T: Float> PreparedConv<T> {
    /// The same as [`Conv::output_shape`].
    pub fn output_shape(&self, input: [usize; 4]) -> Result<[usize; 4]> {
        self.conv.output_shape(input)
    }

    /// Queues the layer on `stream` for an input of this `shape`, without waiting for it.
    ///
    /// # Errors
    /// Those of [`Conv::output_shape`], and [`InvalidInput`](cudalane::ErrorKind::InvalidInput) if
    /// a buffer is not exactly as long as its shape needs.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        shape: [usize; 4],
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.queue(stream, shape, input.into(), None, output.into())
    }

    /// Like [`run`](Self::run), and adds `residual`, which has the output's shape, before the ReLU.
    pub fn run_with_residual<'a>(
        &self,
        stream: &Stream,
        shape: [usize; 4],
        input: impl Into<View<'a, T>>,
        residual: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.queue(stream, shape, input.into(), Some(residual.into()), output.into())
    }

    fn queue(
        &self,
        stream: &Stream,
        shape: [usize; 4],
        input: View<T>,
        residual: Option<View<T>>,
        output: ViewMut<T>,
    ) -> Result<()> {
        let problem = self.conv.problem(shape)?;
        check_len("input", input.len(), shape)?;
        check_len("output", output.len(), problem.output())?;
        residual.map_or(Ok(()), |added| check_len("residual", added.len(), problem.output()))?;
        if output.is_empty() {
            return Ok(());
        }
        let on_host = stream.device().kind() == DeviceKind::Cpu
            || dry_run::is_hopeless::<T>(stream, output.len());
        let call = self.call(stream, problem, input, residual, output)?;
        if on_host {
            cpu::queue(call, self.conv.sums)
        } else {
            self.planner.run(call, &self.conv.target::<T>(stream)?)
        }
    }

    fn call<'a>(
        &'a self,
        stream: &'a Stream,
        problem: Problem,
        input: View<'a, T>,
        residual: Option<View<'a, T>>,
        output: ViewMut<'a, T>,
    ) -> Result<Call<'a>> {
        Ok(Call {
            stream,
            problem,
            element: T::ELEMENT_TYPE,
            input: input.cast()?,
            filters: self.filters.view(),
            packed: self.packed.as_ref().map(Buffer::view),
            affine: self.affine.view(),
            residual: residual.map(View::cast).transpose()?,
            output: output.cast()?,
            relu: self.conv.relu,
        })
    }
}
