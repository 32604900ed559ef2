"""What the native functions need of an array library: its arrays, its memory and its stream.

A result is always an array that the caller's library made, so that library's rules govern its life.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import numpy

from ._native import OwnStream

Array = TypeVar("Array")
# The order in which an array's axes nest, slowest first, unless that is C's.
Order = Sequence[int] | None
# DLPack's numbers for the legacy default stream, and for no ordering at all.
DEFAULT_STREAM, NO_STREAM = 1, -1

own_stream = functools.cache(OwnStream)


@dataclass(frozen=True)
class Library:
    """One library, on the CPU or on one GPU."""

    module: ModuleType
    gpu: int | None

    def export(self, array: Any, name: str) -> object:
        """Return a DLPack capsule of `array`, which is ready on `stream()`."""
        raise NotImplementedError

    def empty(self, like: Any, shape: Sequence[int], order: Order) -> Any:
        """Return a new dense array of `like`'s type."""
        raise NotImplementedError

    def copy(self, array: Any, shape: Sequence[int], order: Order) -> Any:
        """Return a dense copy of `array`, broadcast to `shape`."""
        dense = self.empty(array, shape, order)
        dense[...] = array
        return dense

    def stream(self) -> int | OwnStream:
        """Return the stream to run on. The handle of the library's own comes with `workspace`."""
        raise NotImplementedError

    def workspace(self, size: int) -> tuple[int, object]:
        """Return the address of `size` bytes, and an owner that frees them in stream order."""
        raise NotImplementedError

    def finish(self, result: Array) -> Array:
        """Return `result` as the caller may use it."""
        return result


def capsule(array: Any, stream: int | None) -> object:
    """Ask for DLPack 1, which has read-only arrays, and else for the version before it."""
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        return array.__dlpack__(stream=stream)


class NumPy(Library):
    """NumPy's arrays."""

    def export(self, array: Any, name: str) -> object:
        if array.dtype.kind not in "biufc" or array.dtype.type in (
            numpy.longdouble,
            numpy.clongdouble,
        ):
            raise TypeError(f"{name} is {array.dtype}, which NumPy cannot pass through DLPack")
        try:
            return capsule(array, None)
        except BufferError:
            # DLPack has no byte order, and no strides that split an element.
            return capsule(self.copy(array, array.shape, None), None)

    def empty(self, like: Any, shape: Sequence[int], order: Order) -> Any:
        dtype = like.dtype.newbyteorder("=")
        if order is None:
            return self.module.empty(shape, dtype)
        stored = self.module.empty([shape[axis] for axis in order], dtype)
        return stored.transpose([order.index(axis) for axis in range(len(order))])


class CuPy(NumPy):
    """CuPy's arrays, on its current stream."""

    def export(self, array: Any, name: str) -> object:
        return capsule(array, NO_STREAM)

    def empty(self, like: Any, shape: Sequence[int], order: Order) -> Any:
        with like.device:
            return super().empty(like, shape, order)

    def copy(self, array: Any, shape: Sequence[int], order: Order) -> Any:
        with array.device:
            return super().copy(array, shape, order)

    def stream(self) -> int:
        return int(self.module.cuda.get_current_stream(self.gpu).ptr)

    def workspace(self, size: int) -> tuple[int, object]:
        with self.module.cuda.Device(self.gpu):
            memory = self.module.cuda.alloc(size)
        return memory.ptr, memory


class Immutable(Library):
    """A library of the array API standard, such as JAX, which lends no stream.

    The work runs on a stream of ours, and DLPack's protocol orders it in both directions.
    """

    def export(self, array: Any, name: str) -> object:
        return capsule(array, None if self.gpu is None else own_stream(self.gpu).handle)

    def empty(self, like: Any, shape: Sequence[int], order: Order) -> Any:
        if order is None:
            return self.module.empty(tuple(shape), dtype=like.dtype, device=like.device)
        stored = self.empty(like, [shape[axis] for axis in order], None)
        return self.module.permute_dims(stored, tuple(map(order.index, range(len(order)))))

    def copy(self, array: Any, shape: Sequence[int], order: Order) -> Any:
        flat = self.module.reshape(self.module.broadcast_to(array, tuple(shape)), (-1,), copy=True)
        return self.module.reshape(flat, tuple(shape))

    def stream(self) -> OwnStream:
        return own_stream(self.gpu)

    def finish(self, result: Array) -> Array:
        if self.gpu is None:
            return result
        ordered: Array = self.module.from_dlpack(_Pending(result, self.stream()))
        return ordered


@dataclass(frozen=True)
class _Pending:
    """An array that a stream of ours is writing."""

    array: Any
    writer: OwnStream

    def __dlpack_device__(self) -> object:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        if stream != NO_STREAM:
            self.writer.hand_over(stream or DEFAULT_STREAM)
        return self.array.__dlpack__(stream=stream, **options)
