"""Matrix products. Their gradients are products too, so autograd brings those here as well."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._pytorch import library_of
from ._routing import Kernel, Route, Work, slower, takes, unsuitable


def _obstacle(axes: int, a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor | None) -> str:
    left, right = a.shape, b.shape
    if not (len(left) == len(right) == axes and left[-1] == right[-2] and left[:-2] == right[:-2]):
        return "invalid arguments"
    if reason := unsuitable(a, b, addend, out):
        return reason
    shape = (*left[:-1], right[-1])
    if out is not None and not (out.shape == shape and out.is_contiguous()):
        return "out is not dense, or has to be resized"
    if out is not None:
        read = (a, b) if addend is None or addend is out else (a, b, addend)
        if any(torch._C._is_alias_of(out, tensor) for tensor in read):
            return "out shares memory with an input"
    if addend is not None and addend.shape != shape[-1:]:
        sizes = zip(reversed(addend.shape), reversed(shape), strict=False)
        if addend.ndim > axes or any(size not in (1, whole) for size, whole in sizes):
            return "invalid arguments"
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return slower(a.numel() * right[-1], Work.PRODUCT, allows_tf32)


def _multiply(
    name: str, axes: int, pytorch: Kernel, a: Tensor, b: Tensor, **options: Any
) -> Tensor:
    out = options.get("out")
    if not takes(name, _obstacle(axes, a, b, None, out)):
        return pytorch(a, b, **options)
    return _native.matmul(library_of(a), a, b, None, out)


def _multiply_and_add(
    name: str, axes: int, pytorch: Kernel, addend: Tensor, a: Tensor, b: Tensor, **options: Any
) -> Tensor:
    alpha, beta, out = options.get("alpha", 1), options.get("beta", 1), options.get("out")
    # With an α of zero, PyTorch keeps NaN in the factors from the result.
    is_plain = alpha != 0 and not isinstance(alpha + beta, complex)
    if not takes(name, _obstacle(axes, a, b, addend, out) if is_plain else "α is zero or complex"):
        return pytorch(addend, a, b, **options)
    library = library_of(a)
    if beta == 1 and addend.shape == b.shape[-1:]:
        return _native.matmul(library, a, b, addend, out, alpha)
    if beta != 0:
        out = (a.new_empty((*a.shape[:-1], b.shape[-1])) if out is None else out).copy_(addend)
    return _native.matmul(library, a, b, None, out, alpha, beta)


# torch.compile calls the `out` forms.
ROUTES = {
    name + form: Route(name, functools.partial(kernel, name, axes), Work.PRODUCT, first)
    for name, axes, kernel, first in (
        ("mm", 2, _multiply, 0),
        ("bmm", 3, _multiply, 0),
        ("addmm", 2, _multiply_and_add, 1),
        ("baddbmm", 3, _multiply_and_add, 1),
    )
    for form in ("", ".out")
}
