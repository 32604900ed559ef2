from collections.abc import Sequence
from typing import TypeVar

from ._libraries import Library, Order

_Array = TypeVar("_Array")

class OwnStream:
    def __init__(self, gpu: int) -> None: ...
    @property
    def handle(self) -> int: ...
    def hand_over(self, consumer: int) -> None: ...

class Ntt:
    def __init__(self, gpu: int | None, field: str, last_axes: Sequence[int]) -> None: ...
    def run(self, library: Library, x: _Array, inverse: bool) -> _Array: ...

def matmul(
    library: Library,
    a: _Array,
    b: _Array,
    bias: _Array | None = None,
    out: _Array | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> _Array: ...
def attention(
    library: Library,
    inputs: tuple[_Array, _Array, _Array],
    causal: bool,
    scale: float | None,
    mask: object,
    order: Order = None,
    log_sum_exp: _Array | None = None,
) -> _Array: ...
def conv2d(
    library: Library,
    x: _Array,
    w: _Array,
    steps: Sequence[Sequence[int]],
    groups: int,
    bias: _Array | None = None,
    channels_last: bool | None = None,
) -> _Array: ...
def attention_backward(
    library: Library,
    inputs: tuple[_Array, _Array, _Array],
    saved: tuple[_Array, _Array, _Array],
    scoring: tuple[bool, float | None, object],
    order: Order,
    wanted: Sequence[bool],
) -> list[_Array | None]: ...
def conv2d_backward(
    library: Library,
    arrays: tuple[_Array, _Array, _Array],
    steps: Sequence[Sequence[int]],
    groups: int,
    channels_last: bool,
    wanted: Sequence[bool],
) -> list[_Array | None]: ...
