"""Puts our kernels in PyTorch's dispatcher, and counts where each call goes."""

import enum
import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# It is given PyTorch's own kernel, and then the operation's arguments.
Kernel = Callable[..., Any]

DISPATCH_KEY = "CUDA"
# By operation, and by the reason that PyTorch ran it, which is empty if we did.
COUNTS: Counter[tuple[str, str]] = Counter()


class Mode(enum.Enum):
    """Which calls we take."""

    OFF = enum.auto()
    WHERE_FASTER = enum.auto()
    ALWAYS = enum.auto()


_lock = threading.Lock()
# The mode that each `enable` in force has asked for, oldest first.
_requests: dict[object, Mode] = {}
_mode = Mode.OFF
# Dropping it removes its kernels from the dispatcher.
_registration: torch.library.Library | None = None


def request(mode: Mode, kernels: Mapping[str, Kernel]) -> object:
    """Change to `mode`, and return a ticket that withdraws the request."""
    global _mode, _registration
    with _lock:
        _registration = _registration or _register(kernels)
        _mode = _requests[ticket := object()] = mode
    return ticket


def withdraw(ticket: object = None) -> None:
    """Withdraw one request, or all. The latest that remains sets the mode."""
    global _mode, _registration
    with _lock:
        for withdrawn in list(_requests) if ticket is None else [ticket]:
            _requests.pop(withdrawn, None)
        _mode = next(reversed(_requests.values()), Mode.OFF)
        # PyTorch crashes if a kernel is removed while another thread is calling it.
        if _mode is Mode.OFF and threading.active_count() == 1:
            _registration = None


def _register(kernels: Mapping[str, Kernel]) -> torch.library.Library:
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(f"cudalane.torch needs PyTorch 2.9 or later, not {torch.__version__}")
    originals = {name: torch.library.get_kernel(f"aten::{name}", DISPATCH_KEY) for name in kernels}
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            library.impl(name, _bind(kernel, originals[name]), DISPATCH_KEY, with_keyset=True)
    return library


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
    COUNTS[operation, reason] += 1
    return not reason


def unsuitable(first: Tensor, *others: Tensor | None) -> str:
    """Return the reason, if there is one, that these tensors are not for our f32 kernels."""
    device = first.get_device()
    for tensor in (first, *others):
        if tensor is not None and tensor.dtype is not torch.float32:
            return "not float32"
        if tensor is not None and tensor.get_device() != device:
            return "on several devices"
    return ""


def slower(work: int, least_work: int, allows_tf32: bool = False) -> str:
    """Return the reason, if there is one, that PyTorch is faster at `work` multiply-adds."""
    if work == 0:
        return "empty"
    if _mode is Mode.ALWAYS:
        return ""
    if work < least_work:
        return "too small to gain"
    return "TF32 is allowed" if allows_tf32 else ""
