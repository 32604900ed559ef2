"""Time eager PyTorch on ResNet-18, and write what the `resnet` example needs to run the same work.

FOLDER receives `weights.safetensors` and, for each batch size N, `batch-N.safetensors`, which holds
the `input` and PyTorch's `logits` in f32 and f64. Without a GPU nothing is timed.
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import torch
from common import allow_tf32, describe_setup, measure
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models import resnet18

PRECISIONS = {"f32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16}
SIDE = 224


def build(weights: Path | None) -> nn.Module:
    """Load the model, or draw its weights and statistics from the seed."""
    model: nn.Module = resnet18()
    if weights is not None:
        model.load_state_dict(load_file(weights))
        return model.eval()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(0.0, 0.2)
            norm.get_buffer("running_mean").normal_(0.0, 0.2)
            norm.get_buffer("running_var").uniform_(0.5, 1.5)
    return model.eval()


def main() -> None:
    """Write the files, then time each batch size in each precision."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", type=Path, help="default: seeded random weights")
    parser.add_argument("--batch", type=int, action="append", help="default: 1 and 32")
    parser.add_argument("--precision", action="append", choices=PRECISIONS, help="default: all")
    parser.add_argument("--json", action="store_true", help="print a line of JSON a measurement")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    on_gpu = torch.cuda.is_available()
    if on_gpu and not arguments.json:
        print(describe_setup())
    model = build(arguments.weights)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), arguments.folder / "weights.safetensors")

    device = "cuda" if on_gpu else "cpu"
    model.to(device)
    for batch in arguments.batch or [1, 32]:
        x = torch.randn(batch, 3, SIDE, SIDE).to(device)
        allow_tf32(False)
        exact = copy.deepcopy(model).double()(x.double())
        tensors = {"input": x, "logits.f32": model(x), "logits.f64": exact}
        save_file(tensors, arguments.folder / f"batch-{batch}.safetensors")
        for precision in (arguments.precision or PRECISIONS) if on_gpu else []:
            allow_tf32(precision == "tf32")
            dtype = PRECISIONS[precision]
            run = partial(copy.deepcopy(model).to(dtype), x.to(dtype))
            measure(f"ResNet-18, batch {batch}", precision, run, exact).print(arguments.json)


if __name__ == "__main__":
    main()
