"""Finds the library that a call's arrays belong to."""

import sys
from typing import Any

import numpy

from ._libraries import CuPy, Immutable, Library, NumPy

# DLPack's device types: the host's memory, pinned or not, and a GPU's, managed or not.
ON_HOST, ON_GPU = (1, 3), (2, 13)


def adopt(**arrays: Any) -> tuple[Library, list[Any]]:
    """Return the one library of `arrays`, and each as an array of that library."""
    names, pairs = list(arrays), [_adopt(name, array) for name, array in arrays.items()]
    first = pairs[0][0]
    for name, (library, _) in zip(names, pairs, strict=True):
        if library.gpu != first.gpu:
            raise ValueError(
                f"{name} is on {_where(library)}, but {names[0]} is on {_where(first)}"
            )
        if library.module is not first.module:
            theirs, ours = library.module.__name__, first.module.__name__
            raise TypeError(f"{name} is an array of {theirs}, but {names[0]} is one of {ours}")
    return first, [array for _, array in pairs]


def _where(library: Library) -> str:
    return "the CPU" if library.gpu is None else f"GPU {library.gpu}"


def _is_of(array: object, module: str, kind: str) -> bool:
    return module in sys.modules and isinstance(array, getattr(sys.modules[module], kind, ()))


def _adopt(name: str, array: Any) -> tuple[Library, Any]:
    if _is_of(array, "torch", "Tensor"):
        from ._pytorch import adopt_tensor

        return adopt_tensor(name, array)
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"{name} is of the type {type(array).__name__}, which is no DLPack array")
    kind, number = array.__dlpack_device__()
    if kind not in ON_HOST + ON_GPU:
        raise ValueError(f"{name} is on {kind!r}, which is neither the CPU nor a CUDA GPU")
    gpu = number if kind in ON_GPU else None
    if isinstance(array, numpy.ndarray):
        return NumPy(numpy, None), array
    if _is_of(array, "cupy", "ndarray"):
        return CuPy(sys.modules["cupy"], gpu), array
    if hasattr(array, "__array_namespace__"):
        return Immutable(array.__array_namespace__(), gpu), array
    if gpu is None:
        return NumPy(numpy, None), numpy.from_dlpack(array)
    raise TypeError(f"{name}'s type, {type(array).__name__}, has no namespace to make a result in")
