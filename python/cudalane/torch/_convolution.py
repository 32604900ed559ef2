"""Convolution, and those of its gradients that are themselves a convolution or a product."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._pytorch import library_of
from ._routing import Kernel, slower, takes, unsuitable

# Each call first packs its filters, in a few launches of their own.
LEAST_WORK = 1 << 30


class Layer(NamedTuple):
    """The last arguments of `aten::convolution`."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def steps(self) -> list[list[int]]:
        """Return the stride, the padding and the dilation, each as a pair."""
        return [[steps[0], steps[-1]] for steps in (self.stride, self.padding, self.dilation)]


class Cudnn(NamedTuple):
    """The settings of PyTorch's own kernel."""

    enabled: bool
    allows_tf32: bool


def _output_shape(x: Tensor, w: Tensor, layer: Layer) -> tuple[int, ...] | None:
    """Return it, unless the arguments disagree."""
    if any(len(steps) not in (1, 2) for steps in layer[:3]):
        return None
    (batch, channels, *image), (outputs, inputs, *taps) = x.shape, w.shape
    stride, padding, dilation = layer.steps()
    if min(*stride, *dilation, *taps, *image, layer.groups) < 1 or min(padding) < 0:
        return None
    room = [image[i] + 2 * padding[i] - dilation[i] * (taps[i] - 1) - 1 for i in range(2)]
    if min(room) < 0 or channels != inputs * layer.groups or outputs % layer.groups:
        return None
    return batch, outputs, room[0] // stride[0] + 1, room[1] // stride[1] + 1


def _obstacle(
    x: Tensor, w: Tensor, bias: Tensor | None, gradient: Tensor | None, layer: Layer, cudnn: Cudnn
) -> str:
    if layer.transposed or x.ndim != 4 or w.ndim != 4:
        return "transposed, or not in two dimensions"
    if reason := unsuitable(x, w, bias, gradient):
        return reason
    shape = _output_shape(x, w, layer)
    has_bad_bias = bias is not None and bias.shape != w.shape[:1]
    if shape is None or has_bad_bias or (gradient is not None and gradient.shape != shape):
        return "invalid arguments"
    if not cudnn.enabled:
        return "cuDNN is off, which changes the result's layout"
    return slower(shape[0] * shape[2] * shape[3] * w.numel(), LEAST_WORK, cudnn.allows_tf32)


def _is_channels_last(x: Tensor, w: Tensor) -> bool:
    """Say how cuDNN would store its results. A compiled graph relies on that."""
    layout = torch._C._conv_determine_backend_memory_format(x, w, torch._C._ConvBackend.Cudnn)
    return bool(layout == torch.channels_last)


def _convolution(
    pytorch: Kernel, x: Tensor, w: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    layer, cudnn = Layer(*options[:6]), Cudnn(*options[-2:])
    if not takes("convolution", _obstacle(x, w, bias, None, layer, cudnn)):
        return pytorch(x, w, bias, *options)
    channels_last = _is_channels_last(x, w)
    return _native.conv2d(library_of(x), x, w, layer.steps(), layer.groups, bias, channels_last)


def _mirrored_padding(w: Tensor, layer: Layer) -> list[int]:
    _, padding, dilation = layer.steps()
    return [dilation[axis] * (w.shape[2 + axis] - 1) - padding[axis] for axis in range(2)]


def _input_gradient(gradient: Tensor, w: Tensor, layer: Layer, channels_last: bool) -> Tensor:
    """Convolve with the filters mirrored, and with their inputs and outputs exchanged."""
    mirrored = w.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
    if w.shape[2:] != (1, 1):
        mirrored = mirrored.flip(2, 3)
    steps = [[1, 1], _mirrored_padding(w, layer), layer.steps()[2]]
    return _native.conv2d(
        library_of(w), gradient, mirrored, steps, layer.groups, None, channels_last
    )


def _pointwise_gradient(gradient: Tensor, x: Tensor, layer: Layer, channels_last: bool) -> Tensor:
    """Multiply the gradient by the input, with the sum running over all pixels."""
    (down, across), library = layer.steps()[0], library_of(x)
    x = x[:, :, ::down, ::across]
    outputs, inputs, plane = gradient.shape[1], x.shape[1], math.prod(x.shape[2:])
    # In NCHW, either each image gives a product of its own, or both factors are copied.
    if not channels_last and outputs * inputs < (outputs + inputs) * plane:
        total = _native.matmul(library, gradient.flatten(2), x.flatten(2).mT).sum(0)
    else:
        left, right = (images.transpose(0, 1).flatten(1) for images in (gradient, x))
        total = _native.matmul(library, left, right.mT)
    return total[:, :, None, None]


def _convolution_backward(
    pytorch: Kernel, gradient: Tensor, x: Tensor, w: Tensor, bias_shape: object, *options: Any
) -> Any:
    layer, wanted = Layer(*options[:-1]), list(options[-1])
    cudnn = Cudnn(torch.backends.cudnn.enabled, torch.backends.cudnn.conv.fp32_precision == "tf32")
    reason, ours = _obstacle(x, w, None, gradient, layer, cudnn), {}
    if wanted[0]:
        is_convolution = reason or (
            set(layer.stride) == {1} and min(_mirrored_padding(w, layer)) >= 0
        )
        if takes(
            "convolution, input's gradient",
            reason if is_convolution else "strided, or padded widely",
        ):
            ours[0] = _input_gradient(gradient, w, layer, _is_channels_last(x, w))
    if wanted[1]:
        is_product = reason or (
            w.shape[2:] == (1, 1) and not any(layer.padding) and layer.groups == 1
        )
        if takes("convolution, filters' gradient", reason if is_product else "not pointwise"):
            ours[1] = _pointwise_gradient(gradient, x, layer, _is_channels_last(x, w))
    rest = [is_wanted and index not in ours for index, is_wanted in enumerate(wanted)]
    theirs = pytorch(gradient, x, w, bias_shape, *layer, rest) if any(rest) else [None] * 3
    return tuple(ours.get(index, result) for index, result in enumerate(theirs))


# `convolution` calls `_convolution`, and TorchScript calls only that.
KERNELS: dict[str, Kernel] = {
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
