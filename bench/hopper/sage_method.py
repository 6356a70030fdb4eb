"""The arithmetic of SageAttention 2's 8-bit kernel for Hopper (arXiv 2411.10958), emulated in PyTorch on any device.

It has every rounding of `sageattn_qk_int8_pv_fp8_cuda_sm90` with its defaults, but its sums are in full f32, which
the matrix cores' are not. So it errs in that library's favour.
"""

import math

import torch
from torch import Tensor

KEY_BLOCK = 128
LARGEST_E4M3 = 448.0


def rounded_to_int8(rows: Tensor, groups: Tensor) -> Tensor:
    """The rows of a group share a scale."""
    rows = rows.float()
    peaks = rows.new_zeros(len(rows) + KEY_BLOCK).scatter_reduce(0, groups, rows.abs().amax(-1), "amax")
    scales = peaks[groups, None] / 127 + 1e-7
    return (rows / scales).round() * scales


def rounded_to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn).float()


def sage_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, rows: Tensor | None = None) -> Tensor:
    """The output at `rows` of one head, whose tensors are [tokens, head size] in 16 bits. `causal` is top-left."""
    query, key = torch.arange(len(q), device=q.device), torch.arange(len(k), device=q.device)
    rows = query if rows is None else rows
    # A scale covers what one thread holds of the scores: 2 queries of 16, and 2 keys of every 8 in a block.
    queries = rounded_to_int8(q, query // 16 * 8 + query % 8)[rows]
    keys = rounded_to_int8(k - k.mean(0), key // KEY_BLOCK * 4 + key % 8 // 2)
    units = v.float().abs().amax(0).clamp(min=1e-30) / LARGEST_E4M3
    values = rounded_to_e4m3(v.float() / units) * units

    scores = queries @ keys.T * scale
    if causal:
        scores = scores.where(key <= rows[:, None], -math.inf)
    blocks = torch.nn.functional.pad(scores, (0, -len(k) % KEY_BLOCK), value=-math.inf).unflatten(1, (-1, KEY_BLOCK))
    tops = blocks.amax(-1, keepdim=True).cummax(1).values
    weights, fades = (blocks - tops).exp() * LARGEST_E4M3, (tops - tops[:, -1:]).exp()
    out = (rounded_to_e4m3(weights) * fades).flatten(1)[:, : len(k)] @ values
    return (out / (weights * fades).sum((1, 2))[:, None]).to(q.dtype)  # the divisor sums the unrounded weights
