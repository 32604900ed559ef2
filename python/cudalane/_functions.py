"""The operations on arrays."""

import functools
import operator
from typing import Literal, TypeVar

from . import _native
from ._dispatch import adopt

Array = TypeVar("Array")
Field = Literal["babybear", "koalabear", "goldilocks", "bn254", "bls12-381"]
Pair = int | tuple[int, int]

# A plan holds its tables, of up to a few MiB.
_plan = functools.lru_cache(maxsize=32)(_native.Ntt)


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b`, by NumPy's rules for vectors and batches.

    Both are float32, float16 or bfloat16. The sums are float32 in any case.
    """
    library, (a, b) = adopt(a=a, b=b)
    return library.finish(_native.matmul(library, a, b))


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Array | None = None,
) -> Array:
    """Return softmax(scale·q·kᵀ)·v, for arrays of (batch, heads, sequence, dimension).

    All three may leave out the batch, or the batch and the heads. `k` and `v` may have fewer heads
    than `q`, and `v` a dimension of its own. `scale` is 1/√dimension by default.

    With `causal`, the last query sees every key. `mask` broadcasts to (batch, heads, queries,
    keys). It is boolean, where true is seen, or is of `q`'s type and is added to the scores. A
    query that sees no key gives zeros.
    """
    if scale is not None and not hasattr(scale, "__float__"):
        raise TypeError(f"scale must be a number, not {scale!r}")
    if mask is None:
        library, (q, k, v) = adopt(q=q, k=k, v=v)
    else:
        library, (q, k, v, mask) = adopt(q=q, k=k, v=v, mask=mask)
    return library.finish(_native.attention(library, (q, k, v), bool(causal), scale, mask))


def conv2d(
    x: Array, w: Array, *, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1, groups: int = 1
) -> Array:
    """Return the cross-correlation of the images `x` with the filters `w`, as in PyTorch.

    `x` is (batch, channels, height, width), and `w` is (outputs, channels / groups, height, width).
    If `x` is stored with its channels last, so is the result.
    """
    steps = [_pair("stride", stride), _pair("padding", padding), _pair("dilation", dilation)]
    library, (x, w) = adopt(x=x, w=w)
    return library.finish(_native.conv2d(library, x, w, steps, _count("groups", groups)))


def ntt(x: Array, field: Field, *, inverse: bool = False) -> Array:
    """Evaluate the polynomials whose n coefficients are in `x` at the n-th roots of unity.

    `x` is uint32 of (…, n) for the 31-bit fields, uint64 of (…, n) for Goldilocks, and uint64 of
    (…, n, 4) for the others, with the least significant limb first. Signed types of those widths
    serve too. n is a power of two, and both sides are in natural order.
    """
    if not isinstance(field, str):
        raise TypeError(f"field must be a name, not {field!r}")
    library, (given,) = adopt(x=x)
    result: Array = _plan(library.gpu, field, tuple(given.shape[-2:])).run(
        library, given, bool(inverse)
    )
    return library.finish(result)


def _count(name: str, value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not 0 <= number < 2**63:
        raise ValueError(f"{name} is {number}, which is out of range")
    return number


def _pair(name: str, value: Pair) -> list[int]:
    numbers = [
        _count(name, one) for one in (value if isinstance(value, tuple | list) else [value] * 2)
    ]
    if len(numbers) != 2:
        raise ValueError(f"{name} must be one integer, or (height, width), not {value!r}")
    return numbers
