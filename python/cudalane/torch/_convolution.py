"""Convolution, and its backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._pytorch import library_of
from ._routing import Kernel, Route, Work, is_forced, slower, takes, unsuitable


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
    return slower(shape[0] * shape[2] * shape[3] * w.numel(), Work.CONVOLUTION, cudnn.allows_tf32)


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


def _convolution_backward(
    pytorch: Kernel, gradient: Tensor, x: Tensor, w: Tensor, bias_shape: object, *options: Any
) -> Any:
    layer, wanted = Layer(*options[:-1]), options[-1]
    cudnn = Cudnn(torch.backends.cudnn.enabled, torch.backends.cudnn.conv.fp32_precision == "tf32")
    reason = _obstacle(x, w, None, gradient, layer, cudnn)
    if not reason and layer.groups > 1 and not is_forced():
        reason = "grouped"
    if not takes("convolution, backward", reason):
        return pytorch(gradient, x, w, bias_shape, *options)
    channels_last = _is_channels_last(x, w)
    of_x, of_w, of_bias = _native.conv2d_backward(
        library_of(x), (x, w, gradient), layer.steps(), layer.groups, channels_last, wanted
    )
    if channels_last and of_w is not None:
        of_w = of_w.contiguous(memory_format=torch.channels_last)
    return of_x, of_w, of_bias


# `convolution` calls `_convolution`, and TorchScript calls only that.
ROUTES = {
    "_convolution": Route("convolution", _convolution, Work.CONVOLUTION, 0),
    "convolution_backward": Route(
        "convolution, backward", _convolution_backward, Work.CONVOLUTION, 1
    ),
}
