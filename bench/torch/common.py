"""Timing, error measurement and output for the PyTorch peers."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch

# Larger than any card's L2 cache.
FLUSH_BYTES = 256 << 20
BUDGET_MS = 40.0
FEWEST_RUNS, MOST_RUNS = 5, 50


@dataclass(frozen=True)
class Measurement:
    """One way of running one case."""

    case: str
    peer: str
    ms: float
    error: float

    def print(self, as_json: bool) -> None:
        """Print a table row, or one line of JSON."""
        row = f"{self.case:44} {self.peer:22} {self.ms:9.4f} ms  error {self.error:.1e}"
        print(json.dumps(asdict(self)) if as_json else row, flush=True)


def describe_setup() -> str:
    """Name the card and the library versions."""
    cudnn = torch.backends.cudnn.version()
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {cudnn}"


def allow_tf32(allowed: bool) -> None:
    """Let cuBLAS and cuDNN round f32 operands to TF32, or forbid it."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def randn(*shape: int) -> torch.Tensor:
    """Return standard normal f32 values on the GPU."""
    return torch.randn(*shape, device="cuda")


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the relative L2 error. `exact` is f64, and may cover only the leading entries."""
    error = (result[: len(exact)].double() - exact).norm()
    return float(error / exact.norm()) if error else 0.0


def median_ms(run: Callable[[], object]) -> float:
    """Return the median device time of `run`, starting each run with a cold L2 cache.

    The host queues a run while the device is still flushing, so Python's time is not counted
    unless the run takes longer to queue than to execute.
    """
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def sample(count: int) -> float:
        starts = [torch.cuda.Event(enable_timing=True) for _ in range(count)]
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(count)]
        for start, end in zip(starts, ends, strict=True):
            flush.zero_()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        times: list[float] = [s.elapsed_time(e) for s, e in zip(starts, ends, strict=True)]
        return statistics.median(times)

    run()
    return sample(max(FEWEST_RUNS, min(MOST_RUNS, int(BUDGET_MS / sample(1)))))


def measure(
    case: str, peer: str, run: Callable[[], torch.Tensor], exact: torch.Tensor
) -> Measurement:
    """Check `run` against `exact`, then time it."""
    error = relative_error(run(), exact)
    return Measurement(case, peer, median_ms(run), error)
