"""The forward pass of the fused kernel that `scaled_dot_product_attention` takes in f32.

Its backward pass stays PyTorch's, and reads our result and our log-sum-exp.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._pytorch import library_of
from ._routing import Kernel, slower, takes, unsuitable

LEAST_WORK = 1 << 24
MOST_CHANNELS = 256
# PyTorch's kernel stores its result as (batch, queries, heads, dimension).
RESULT_ORDER = (0, 2, 1, 3)
# It pads each row of the log-sum-exp to a multiple of this.
LOG_SUM_EXP_TILE = 32


def _obstacle(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool
) -> str:
    if not q.ndim == k.ndim == v.ndim == 4:
        return "invalid arguments"
    if reason := unsuitable(q, k, v, bias):
        return reason
    if dropout:
        return "dropout"
    # PyTorch aligns that mask to the first key, and we to the last.
    if causal and q.shape[2] != k.shape[2]:
        return "causal, with more or fewer keys than queries"
    if max(q.shape[3], v.shape[3]) > MOST_CHANNELS:
        return f"a dimension above {MOST_CHANNELS}"
    return slower(q.numel() * k.shape[2], LEAST_WORK)


def _efficient_attention(
    pytorch: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    wants_log_sum_exp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if not takes("attention", _obstacle(q, k, v, bias, dropout, causal)):
        return pytorch(q, k, v, bias, wants_log_sum_exp, dropout, causal, scale=scale)
    batch, heads, queries, _ = q.shape
    logs = q.new_empty(batch, heads, queries if wants_log_sum_exp else 0)
    wanted = logs if wants_log_sum_exp else None
    out = _native.attention(library_of(q), (q, k, v), causal, scale, bias, RESULT_ORDER, wanted)
    if wants_log_sum_exp and bias is not None:
        # The backward pass expects zero for a query that sees no key.
        logs.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=0.0)
    if padding := -logs.shape[2] % LOG_SUM_EXP_TILE:
        logs = torch.constant_pad_nd(logs, (0, padding), math.inf)
    # The last two are the state of a dropout, which nothing reads.
    seed, offset = (torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2))
    return out, logs, seed, offset


KERNELS: dict[str, Kernel] = {"_scaled_dot_product_efficient_attention": _efficient_attention}
