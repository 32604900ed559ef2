"""Sends an unmodified PyTorch model's f32 products, attention and convolutions to our kernels.

The kernels replace PyTorch's at the dispatcher's CUDA key. That lies below autograd, autocast and
`torch.compile`, so all of those work as before. It needs PyTorch 2.9 or later.
"""

from types import TracebackType

from . import _attention, _convolution, _products, _routing

__all__ = ["disable", "enable", "stats"]

_ROUTES = _products.ROUTES | _attention.ROUTES | _convolution.ROUTES


class Enabled:
    """What `enable` returns. The end of a `with` block on it undoes that call."""

    def __init__(self, ticket: object) -> None:
        self._ticket = ticket

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        _routing.withdraw(self._ticket)


def enable(*, always: bool = False) -> Enabled:
    """Take over from now on, in every thread, or for the length of a `with` block.

    A call that we do not support, or that PyTorch would run faster, still goes to PyTorch's kernel.
    With `always`, we take every call that we support.
    """
    mode = _routing.Mode.ALWAYS if always else _routing.Mode.WHERE_FASTER
    return Enabled(_routing.request(mode, _ROUTES))


def disable() -> None:
    """Give every operation back to PyTorch."""
    _routing.withdraw()


def stats(*, reset: bool = False) -> dict[str, dict[str, int]]:
    """Count the calls of each operation by where they went, and why.

    For example, `{"mm": {"cudalane": 12, "PyTorch: too small to gain": 1}}`. A CUDA graph's calls
    count when it is captured. `reset` starts the counts again.
    """
    counts: dict[str, dict[str, int]] = {}
    for (operation, reason), count in sorted(_routing.counts(reset).items()):
        counts.setdefault(operation, {})[f"PyTorch: {reason}" if reason else "cudalane"] = count
    return counts
