"""Time PyTorch's convolution + batch norm + ReLU in f32, TF32, bf16 and f16, in NCHW and NHWC.

A case is written as `cudalane bench conv` prints it: the input's shape, the filters' shape, the
stride, the padding, the dilation and the groups. With none, the reference layers are timed.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from common import Measurement, allow_tf32, describe_setup, measure, randn
from torch.nn import functional

EPSILON = 1e-5
# Errors are measured on the first images: two, or as many as hold this many values.
CHECKED_INPUTS = 1 << 16
# Layers of ResNet-50.
REFERENCE = [
    "32x3x224x224 64x3x7x7 s2 p3,3 d1 g1",
    "32x64x56x56 64x64x3x3 s1 p1,1 d1 g1",
    "32x128x28x28 128x128x3x3 s1 p1,1 d1 g1",
    "32x256x14x14 256x256x3x3 s1 p1,1 d1 g1",
    "32x512x7x7 512x512x3x3 s1 p1,1 d1 g1",
    "32x64x56x56 256x64x1x1 s1 p0,0 d1 g1",
    "32x1024x14x14 256x1024x1x1 s1 p0,0 d1 g1",
]
PRECISIONS = {
    "f32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
}
DEFAULT_PRECISIONS = ["f32", "tf32", "bf16"]
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


@dataclass(frozen=True)
class Layer:
    """The sizes of one case."""

    name: str
    images: list[int]
    filters: list[int]
    # The stride, padding and dilation, then the groups, as PyTorch takes them.
    options: tuple[list[int], list[int], list[int], int]

    @staticmethod
    def parse(name: str) -> "Layer":
        """Read a case's name."""
        n = [int(number) for number in re.findall(r"\d+", name)]
        if len(n) != 13:
            raise SystemExit(f"{name!r} is not a case like {REFERENCE[0]!r}")
        return Layer(name, n[:4], n[4:8], ([n[8]] * 2, n[9:11], [n[11]] * 2, n[12]))

    def bare(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        """Run the convolution alone."""
        return functional.conv2d(x, w, None, *self.options)

    def separate(self, x: torch.Tensor, w: torch.Tensor, norm: torch.Tensor) -> torch.Tensor:
        """Run three operations. The rows of `norm` are gamma, beta, mean and variance."""
        gamma, beta, mean, variance = norm
        y = self.bare(x, w)
        return functional.batch_norm(y, mean, variance, gamma, beta, eps=EPSILON).relu_()

    def fused(self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        """Run cuDNN's fused operation, on filters and a bias that have the norm folded in."""
        return torch.cudnn_convolution_relu(x, w, bias, *self.options)


def measurements(layer: Layer, precisions: list[str], given: str | None) -> Iterator[Measurement]:
    """Time PyTorch's paths in each precision and layout, on data of the `given` type or f32."""
    x, w, norm = randn(*layer.images), randn(*layer.filters), randn(4, layer.filters[0])
    # A positive beta keeps ReLU from clearing the whole of a small result.
    norm[1], norm[3] = norm[1].abs(), norm[3].abs() + 0.5
    if given:
        x, w, norm = (tensor.to(PRECISIONS[given]).float() for tensor in (x, w, norm))
    checked = x[: max(2, CHECKED_INPUTS // x[0].numel())]
    torch.backends.cudnn.benchmark = False
    exact = layer.separate(checked.double(), w.double(), norm.double())
    exact_bare = layer.bare(checked.double(), w.double())
    torch.backends.cudnn.benchmark = True
    gamma, beta, mean, variance = norm
    scale = gamma / (variance + EPSILON).sqrt()
    folded, bias = w * scale[:, None, None, None], beta - mean * scale

    for precision, layout in product(precisions, LAYOUTS):
        allow_tf32(precision == "tf32")
        dtype = PRECISIONS[precision]
        images, plain, scaled = (
            tensor.to(dtype).contiguous(memory_format=LAYOUTS[layout]) for tensor in (x, w, folded)
        )
        paths = {
            "separate": partial(layer.separate, images, plain, norm),
            "fused": partial(layer.fused, images, scaled, bias.to(dtype)),
        }
        if given:
            paths["bare"] = partial(layer.bare, images, plain)
        for path, run in paths.items():
            peer = f"{precision} {path} {layout}"
            try:
                yield measure(layer.name, peer, run, exact_bare if path == "bare" else exact)
            except RuntimeError as error:
                # cuDNN has no fused kernel for some layers.
                if path != "fused":
                    raise
                print(f"{layer.name}: no path {peer}: {error}", file=sys.stderr)


def main() -> None:
    """Time the cases on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument(
        "--precision", action="append", choices=PRECISIONS, help="default: all but f16"
    )
    parser.add_argument(
        "--data",
        choices=["bf16", "f16"],
        help="round the data to this type first, and also time the bare convolution",
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON a measurement")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    if not arguments.json:
        print(describe_setup())
    for layer in map(Layer.parse, dict.fromkeys(arguments.cases or REFERENCE)):
        precisions = arguments.precision or DEFAULT_PRECISIONS
        for measurement in measurements(layer, precisions, arguments.data):
            measurement.print(arguments.json)


if __name__ == "__main__":
    main()
