"""Time PyTorch's attention, and measure its error against f64.

A case is BATCHxHEADSxQUERIESxKEYSxDIMENSION, then optionally `-kvN` for N key and value heads,
then optionally `-causal`. These are the names that `cudalane bench attention` prints.
"""

import argparse
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from common import Measurement, allow_tf32, describe_setup, measure, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

REFERENCE_SHAPES = [
    "8x12x1024x1024x64",
    "4x16x4096x4096x64",
    "4x16x4096x4096x128",
    "64x12x197x197x64",
    "256x8x49x49x32",
]
# The f64 reference stores its scores, so it covers only the leading heads that this many allow.
REFERENCE_SCORES = 1 << 26


@dataclass(frozen=True)
class Peer:
    """One of PyTorch's ways to compute attention."""

    name: str
    dtype: torch.dtype
    backend: SDPBackend
    tf32: bool = False


F32_PEERS = [
    Peer("f32 efficient", torch.float32, SDPBackend.EFFICIENT_ATTENTION),
    Peer("f32 math", torch.float32, SDPBackend.MATH),
]
# The fused f32 kernel ignores the TF32 switch, so only the math path has a TF32 form.
TF32_PEER = Peer("tf32 math", torch.float32, SDPBackend.MATH, tf32=True)
BF16_PEERS = [
    Peer("bf16 efficient", torch.bfloat16, SDPBackend.EFFICIENT_ATTENTION),
    Peer("bf16 flash", torch.bfloat16, SDPBackend.FLASH_ATTENTION),
    Peer("bf16 cudnn", torch.bfloat16, SDPBackend.CUDNN_ATTENTION),
]


@dataclass(frozen=True)
class Case:
    """The sizes of one problem."""

    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    dimension: int
    key_heads: int
    causal: bool


def parse_case(name: str) -> Case:
    """Read a case from its name."""
    match = re.fullmatch(r"(\d+)x(\d+)x(\d+)x(\d+)x(\d+)(?:-kv(\d+))?(-causal)?", name)
    if match is None:
        raise argparse.ArgumentTypeError(f"{name} is not a case such as 1x8x64x64x32-kv2-causal")
    batch, heads, queries, keys, dimension = map(int, match.groups()[:5])
    key_heads = int(match[6] or heads)
    if 0 in (batch, heads, queries, keys, dimension, key_heads) or heads % key_heads:
        raise argparse.ArgumentTypeError(f"{name} has a zero size or heads that do not group")
    return Case(name, batch, heads, queries, keys, dimension, key_heads, match[7] is not None)


def attend(case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Run attention on [key heads over the batch, group, sequence, dimension] arrays.

    K and V have a group of one, and are broadcast without a copy. That lets the fused f32 kernel,
    which has no option for grouped queries, run them.
    """
    k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
    if not case.causal or case.queries == 1:
        return scaled_dot_product_attention(q, k, v)
    if case.queries == case.keys:
        return scaled_dot_product_attention(q, k, v, is_causal=True)
    return scaled_dot_product_attention(q, k, v, causal_lower_right(case.queries, case.keys))


def measure_case(case: Case, peers: list[Peer]) -> Iterator[Measurement]:
    """Measure each of `peers` that supports `case`, on inputs of the first one's type."""
    entries, group = case.batch * case.key_heads, case.heads // case.key_heads
    q = randn(entries, group, case.queries, case.dimension)
    k, v = (randn(entries, 1, case.keys, case.dimension) for _ in range(2))
    q, k, v = (x.to(peers[0].dtype) for x in (q, k, v))
    checked = max(1, REFERENCE_SCORES // (group * max(case.queries, case.dimension) * case.keys))
    exact = attend(case, *(x[:checked].double() for x in (q, k, v)))
    for peer in peers:
        allow_tf32(peer.tf32)
        run = partial(attend, case, *(x.to(peer.dtype) for x in (q, k, v)))
        try:
            with sdpa_kernel(peer.backend), warnings.catch_warnings(action="ignore"):
                measurement = measure(case.name, peer.name, run, exact)
        except RuntimeError as error:
            print(f"{case.name}: no {peer.name}: {str(error).splitlines()[0]}", file=sys.stderr)
        else:
            yield measurement


def main() -> None:
    """Measure the cases on the command line, or the reference shapes."""
    defaults = [parse_case(shape + mask) for shape in REFERENCE_SHAPES for mask in ("", "-causal")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=parse_case, default=defaults)
    types = parser.add_mutually_exclusive_group()
    types.add_argument("--f32-only", action="store_true", help="skip TF32 and bf16")
    types.add_argument("--bf16-only", action="store_true", help="round the inputs to bf16 first")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each result")
    arguments = parser.parse_args()
    print(describe_setup(), file=sys.stderr)
    torch.manual_seed(0)
    peers = F32_PEERS if arguments.f32_only else [*F32_PEERS, TF32_PEER, *BF16_PEERS]
    for case in arguments.cases:
        for result in measure_case(case, BF16_PEERS if arguments.bf16_only else peers):
            result.print(arguments.json)


if __name__ == "__main__":
    main()
