"""Time unmodified f32 models with and without `cudalane.torch.enable()`, with TF32 off.

It prints a report in the form of `cudalane bench --json`.
"""

import argparse
import contextlib
import copy
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable

import cudalane.torch
import torch
import torchvision
import transformers
from common import allow_tf32, relative_error
from torch import Tensor
from torch.nn import Module

# Times that the host bounds are noisy, so a batch of one takes more rounds.
ROUNDS, ROUNDS_IF_SHORT = 5, 15
# Each round of each side takes about this long.
SECONDS = 0.06
# Errors are measured on so many of a batch's entries.
CHECKED = 8
# A result is wrong if its error is more than so many times PyTorch's.
MOST_ERROR = 4


def bert() -> tuple[Module, Tensor]:
    """Return BERT-base, and 32 sequences of 512 tokens."""
    config = transformers.BertConfig()
    return transformers.BertModel(config), torch.randint(config.vocab_size, (32, 512))


def vit() -> tuple[Module, Tensor]:
    """Return ViT-base, and 64 images."""
    return transformers.ViTModel(transformers.ViTConfig()), torch.randn(64, 3, 224, 224)


def resnet() -> tuple[Module, Tensor]:
    """Return ResNet-50, and 64 images."""
    return torchvision.models.resnet50(), torch.randn(64, 3, 224, 224)


MODELS = {"BERT-base": bert, "ViT-base": vit, "ResNet-50": resnet}


def step(model: Module, x: Tensor, is_training: bool) -> list[Tensor]:
    """Return the output, or the gradients of a fixed linear function of it."""
    with torch.set_grad_enabled(is_training):
        out = model(x)
        out = getattr(out, "last_hidden_state", out)
    if not is_training:
        return [out]
    weights = torch.arange(out.shape[-1], device="cuda").sin().to(out.dtype).expand_as(out)
    gradients = torch.autograd.grad(out, list(model.parameters()), weights, allow_unused=True)
    return [gradient for gradient in gradients if gradient is not None]


def side(is_ours: bool) -> contextlib.AbstractContextManager[None]:
    """Run a block on our kernels, or on PyTorch's."""
    if threading.active_count() > 1:
        raise RuntimeError("beside another thread, PyTorch's calls would pass through Python too")
    return cudalane.torch.enable() if is_ours else contextlib.nullcontext()


def wall_ms(run: Callable[[], object], count: int) -> float:
    """Return the mean time of calls that follow one another, with Python's time counted."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / count


def race(run: Callable[[], object], rounds: int) -> list[float]:
    """Return our median time and PyTorch's. They take turns, after a round that is not counted."""
    times: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(rounds + 1):
        for is_ours, own in times.items():
            with side(is_ours):
                own.append(wall_ms(run, max(1, int(SECONDS * 1e3 / own[-1])) if own else 1))
    return [statistics.median(own[1:]) for own in times.values()]


def errors(model: Module, x: Tensor, is_training: bool) -> list[float]:
    """Return our error against f64, and PyTorch's."""

    def run(model: Module, x: Tensor) -> Tensor:
        return torch.cat([part.flatten() for part in step(model, x, is_training)])

    exact = run(copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x)
    theirs = relative_error(run(model, x), exact)
    with cudalane.torch.enable(always=True):
        return [relative_error(run(model, x), exact), theirs]


def measure(name: str, model: Module, x: Tensor, is_training: bool) -> dict[str, object]:
    """Return a row of the report. Dropout is off, and batch norm trains in a backward pass."""
    model.eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train(is_training)
    error, their_error = errors(model, x[:CHECKED], is_training)
    if not error <= MOST_ERROR * their_error:
        raise RuntimeError(f"{name}: the error is {error:.1e}, and PyTorch's {their_error:.1e}")
    cudalane.torch.stats(reset=True)
    rounds = ROUNDS if len(x) > 1 else ROUNDS_IF_SHORT
    ms, theirs = race(lambda: step(model, x, is_training), rounds)
    case = f"{name}, batch {len(x)}, {'forward and backward' if is_training else 'forward'}"
    print(f"{case}: {theirs / ms:.2f}× {cudalane.torch.stats()}", file=sys.stderr)
    peer = {"name": "PyTorch", "ms": theirs, "error": their_error, "speedup": theirs / ms}
    return {"suite": "pytorch", "case": case, "ms": ms, "error": error, "peers": [peer]}


def main() -> None:
    """Measure each model at its batch, and at a batch of one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="only the models whose name holds this text")
    only = parser.parse_args().only
    torch.manual_seed(0)
    allow_tf32(False)
    torch.backends.cudnn.benchmark = True
    rows = []
    for name, build in MODELS.items():
        if only in name:
            with torch.device("cuda"):
                model, x = build()
            rows += [
                measure(name, model, batch, mode) for batch in (x, x[:1]) for mode in (False, True)
            ]
    print(json.dumps({"name": torch.cuda.get_device_name(), "results": rows}, indent=1))


if __name__ == "__main__":
    main()
