"""The fused kernel that `scaled_dot_product_attention` takes in f32, and its backward pass.

Either side's backward pass can follow the other's forward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._pytorch import library_of
from ._routing import Kernel, Route, Work, slower, takes, unsuitable

MOST_CHANNELS = 256
# PyTorch's kernel stores its result and its gradients as (batch, queries, heads, dimension).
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
    return slower(q.numel() * k.shape[2], Work.ATTENTION)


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
        # PyTorch's backward pass expects zero for a query that sees no key.
        logs.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=0.0)
    if padding := -logs.shape[2] % LOG_SUM_EXP_TILE:
        logs = torch.constant_pad_nd(logs, (0, padding), math.inf)
    # The last two are the state of a dropout, which nothing reads.
    seed, offset = (torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2))
    return out, logs, seed, offset


def _efficient_attention_backward(pytorch: Kernel, *arguments: Any, **options: Any) -> Any:
    gradient, q, k, v, bias, out, logs, _seed, _offset, dropout = arguments[:10]
    wanted: Sequence[bool] = arguments[10]
    causal = any(arguments[11:])
    reason = _obstacle(q, k, v, bias, dropout, causal) or unsuitable(q, gradient, out, logs)
    if not reason and wanted[3] and bias is not None:
        reason = "the mask has a gradient"
    if not takes("attention, backward", reason):
        return pytorch(*arguments, **options)
    saved = out, logs[:, :, : q.shape[2]].contiguous(), gradient
    scoring = causal, options.get("scale"), bias
    library = library_of(q)
    found = _native.attention_backward(library, (q, k, v), saved, scoring, RESULT_ORDER, [True] * 3)
    return *found, None


ROUTES = {
    "_scaled_dot_product_efficient_attention": Route(
        "attention", _efficient_attention, Work.ATTENTION, 0
    ),
    "_scaled_dot_product_efficient_attention_backward": Route(
        "attention, backward", _efficient_attention_backward, Work.ATTENTION, 1
    ),
}
