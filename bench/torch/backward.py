"""Time the backward passes of attention and convolution in f32, beside PyTorch's with TF32 off.

Both sides are called through PyTorch's dispatcher. It prints a report in the form of
`cudalane bench --json`.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence

import cudalane.torch
import torch
from common import allow_tf32, median_ms, randn, relative_error
from conv import LAYOUTS, REFERENCE, Layer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

SHAPES = [(8, 12, 1024, 64), (4, 16, 4096, 64), (4, 16, 4096, 128)]
# A result is wrong if its error is more than so many times PyTorch's.
MOST_ERROR = 2
Row = dict[str, object]


def race(
    suite: str, case: str, run: Callable[[], Sequence[Tensor]], exact: Sequence[Tensor]
) -> Row:
    """Return a row of the report. `exact` may cover only the first entries and heads."""

    def measure() -> tuple[float, float]:
        pairs = zip(run(), exact, strict=True)
        errors = [relative_error(a[tuple(map(slice, b.shape))], b) for a, b in pairs]
        return median_ms(run), max(errors)

    theirs, their_error = measure()
    with cudalane.torch.enable(always=True):
        ms, error = measure()
    print(
        f"{case}: {ms:.3f} ms, {theirs / ms:.2f}×, {error:.1e} {their_error:.1e}", file=sys.stderr
    )
    if not error <= MOST_ERROR * their_error:
        raise RuntimeError(f"{case}: the error is {error:.1e}, and PyTorch's {their_error:.1e}")
    peer = {"name": "PyTorch", "ms": theirs, "error": their_error, "speedup": theirs / ms}
    return {"suite": suite, "case": case, "ms": ms, "error": error, "peers": [peer]}


def attention(shape: Sequence[int], causal: bool) -> Row:
    """Time dQ, dK and dV, after PyTorch's own forward pass."""
    *qkv, slopes = (randn(*shape) for _ in range(4))
    leaves = [x[:1, :2].double().requires_grad_() for x in qkv]
    out = scaled_dot_product_attention(*leaves, is_causal=causal)
    exact = torch.autograd.grad(out, leaves, slopes[:1, :2].double())
    aten = torch.ops.aten
    saved = aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.0, causal)
    arguments = slopes, *qkv, None, *saved, 0.0, [True, True, True, False], causal
    case = "x".join(map(str, shape)) + (" causal" if causal else "")
    backward = aten._scaled_dot_product_efficient_attention_backward.default
    return race("attention-backward", case, lambda: backward(*arguments)[:3], exact)


def convolution(layer: Layer, layout: str) -> Row:
    """Time the gradients of the input and the filters."""
    x, w = randn(*layer.images), randn(*layer.filters)
    arrays = [
        array.contiguous(memory_format=LAYOUTS[layout])
        for array in (torch.randn_like(layer.bare(x, w)), x, w)
    ]
    *steps, groups = layer.options
    options = None, *steps, False, [0, 0], groups, [True, True, False]
    backward = torch.ops.aten.convolution_backward.default
    exact = backward(*(array.double() for array in arrays), *options)[:2]
    case = f"{layer.name} {layout}"
    return race("conv-backward", case, lambda: backward(*arrays, *options)[:2], exact)


def rows() -> Iterator[Row]:
    """Measure the three shapes, and then the seven layers in each layout."""
    for shape in SHAPES:
        yield from (attention(shape, causal) for causal in (False, True))
    for layout in LAYOUTS:
        yield from (convolution(Layer.parse(name), layout) for name in REFERENCE)


if __name__ == "__main__":
    torch.manual_seed(0)
    allow_tf32(False)
    torch.backends.cudnn.benchmark = True
    print(json.dumps({"name": torch.cuda.get_device_name(), "results": list(rows())}, indent=1))
