"""Puts our kernels in PyTorch's dispatcher, and counts where each call goes."""

import ctypes
import enum
import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _gate

# It is given PyTorch's own kernel, and then the operation's arguments.
Kernel = Callable[..., Any]

DISPATCH_KEY = "CUDA"
# By operation, and by the reason that PyTorch ran it, which is empty if we did.
_counts: Counter[tuple[str, str]] = Counter()
# These two, and the numbers of each `Mode` and `Work`, are also in `gate.cpp`.
NOT_FLOAT32, TOO_SMALL = "not float32", "too small to gain"


class Mode(enum.IntEnum):
    """Which calls we take."""

    OFF = 0
    WHERE_FASTER = 1
    ALWAYS = 2


class Work(enum.IntEnum):
    """How two arguments give a call's multiply-adds."""

    PRODUCT = 0
    ATTENTION = 1
    CONVOLUTION = 2


# Our calls take the host some tens of microseconds longer. From here the GPU saves more than that.
LEAST_WORK = {Work.PRODUCT: 1 << 31, Work.ATTENTION: 1 << 29, Work.CONVOLUTION: 1 << 30}


class Route(NamedTuple):
    """How we take over one operation."""

    # What `stats` calls it.
    name: str
    kernel: Kernel
    work: Work
    # The place of the first of the two arguments that size the work.
    first: int


class _Registration:
    """Our kernels in the dispatcher, each behind a gate if those could be built."""

    def __init__(self, routes: Mapping[str, Route]) -> None:
        if not hasattr(torch.library, "get_kernel"):
            version = torch.__version__
            raise RuntimeError(f"cudalane.torch needs PyTorch 2.9 or later, not {version}")
        self.library, self.native = torch.library.Library("aten", "IMPL"), _gate.library()
        self.gates: list[tuple[str, ctypes.c_void_p]] = []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operation, route in routes.items():
                self._add(operation, route)

    def _add(self, operation: str, route: Route) -> None:
        kernel = _bind(route.kernel, torch.library.get_kernel(f"aten::{operation}", DISPATCH_KEY))
        if self.native:
            name, _, overload = f"aten::{operation}".encode().partition(b".")
            sizing = route.work.value, route.first, ctypes.c_double(LEAST_WORK[route.work])
            gate = self.native.new_gate(name, overload, DISPATCH_KEY.encode(), *sizing)
            self.gates.append((route.name, ctypes.c_void_p(gate)))
        self.library.impl(operation, kernel, DISPATCH_KEY, with_keyset=True)
        if self.native:
            self.native.install(self.gates[-1][1])

    def update(self) -> None:
        """Give the gates the mode, and take their counts."""
        if self.native:
            self.native.set_mode(_mode.value)
            for name, gate in self.gates:
                for number, reason in enumerate((NOT_FLOAT32, TOO_SMALL)):
                    _counts[name, reason] += self.native.take_count(gate, number)

    def remove(self) -> None:
        """Give the operations back. PyTorch crashes if another thread is calling one."""
        while self.native and self.gates:
            self.native.delete_gate(self.gates.pop()[1])
        self.library._destroy()


_lock = threading.Lock()
# The mode that each `enable` in force has asked for, oldest first.
_requests: dict[object, Mode] = {}
_mode = Mode.OFF
_registration: _Registration | None = None


def request(mode: Mode, routes: Mapping[str, Route]) -> object:
    """Change to `mode`, and return a ticket that withdraws the request."""
    global _mode, _registration
    with _lock:
        _registration = _registration or _Registration(routes)
        _mode = _requests[ticket := object()] = mode
        _registration.update()
    return ticket


def withdraw(ticket: object = None) -> None:
    """Withdraw one request, or all. The latest that remains sets the mode."""
    global _mode, _registration
    with _lock:
        for withdrawn in list(_requests) if ticket is None else [ticket]:
            _requests.pop(withdrawn, None)
        _mode = next(reversed(_requests.values()), Mode.OFF)
        if _registration:
            _registration.update()
            if _mode is Mode.OFF and threading.active_count() == 1:
                _registration.remove()
                _registration = None


def counts(reset: bool) -> Counter[tuple[str, str]]:
    """Return the calls so far, by operation and by the reason that PyTorch ran them."""
    with _lock:
        if _registration:
            _registration.update()
        so_far = +_counts.copy()
        if reset:
            _counts.clear()
    return so_far


def _bind(kernel: Kernel, original: Any) -> Kernel:
    def run(keys: object, *arguments: Any, **options: Any) -> Any:
        if _mode is Mode.OFF:
            return original.call_boxed(keys, *arguments, **options)
        return kernel(functools.partial(original.call_boxed, keys), *arguments, **options)

    # Between the graphs of a compiled function, Dynamo would trace this too.
    untraced: Kernel = torch.compiler.disable(run)
    return untraced


def takes(operation: str, reason: str) -> bool:
    """Count a call, and say whether it is ours: it is if there is no `reason` against that."""
    _counts[operation, reason] += 1
    return not reason


def unsuitable(first: Tensor, *others: Tensor | None) -> str:
    """Return the reason, if there is one, that these tensors are not for our f32 kernels."""
    device = first.get_device()
    for tensor in (first, *others):
        if tensor is not None and tensor.dtype is not torch.float32:
            return NOT_FLOAT32
        if tensor is not None and tensor.get_device() != device:
            return "on several devices"
    return ""


def is_forced() -> bool:
    """Say whether we take calls that PyTorch would run faster."""
    return _mode is Mode.ALWAYS


def slower(work: int, kind: Work, allows_tf32: bool = False) -> str:
    """Return the reason, if there is one, that PyTorch is faster at `work` multiply-adds."""
    if work == 0:
        return "empty"
    if is_forced():
        return ""
    if work < LEAST_WORK[kind]:
        return TOO_SMALL
    return "TF32 is allowed" if allows_tf32 else ""
