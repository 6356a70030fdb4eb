"""AITER's attention functions, with its arguments, defaults and results.

`max_seqlen`, `min_seqlen` and `num_splits` change no result, and attnc needs none of them: it reads lengths on the
device, computes every sequence, and picks its own splits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._core import Error, Status
from ._functions import attention
from ._peers import dropout_options, refuse_given, whole_rows, window_of

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]

_ROUNDINGS = ("nearest-even", "nearest-away", "truncate")


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    *,
    dropout_p: float = 0.0,
    logits_soft_cap: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 0,
    **more: Any,
) -> Any:
    if how_v3_bf16_cvt not in (0, 1, 2):
        raise Error(Status.INVALID, f"how_v3_bf16_cvt is {how_v3_bf16_cvt}, but must be 0, 1 or 2")
    window = window_of(window_size, causal)
    result = attention(
        whole_rows(q),
        whole_rows(k),
        whole_rows(v),
        causal=causal,
        scale=softmax_scale,
        window=window,
        sink_tokens=window_size[2] if window and len(window_size) > 2 else 0,
        softcap=max(logits_soft_cap, 0.0),
        round_on_gfx942=_ROUNDINGS[how_v3_bf16_cvt] if q.dtype == torch.bfloat16 else None,
        return_lse=return_lse,
        **dropout_options("dropout_p", dropout_p),
        **more,
    )
    if not return_attn_probs:
        return result
    return (*result, q.new_empty(0)) if return_lse else (result, q.new_empty(0))


def _lengths(offsets: Tensor | None) -> Tensor | None:
    return None if offsets is None else offsets.diff()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    num_splits: int = 0,
) -> Any:
    """q is [B, Sq, H, D]; k and v are [B, Sk, Hk, D]. The steps of `cu_seqlens` are each sample's length."""
    return _attention(
        *(q, k, v, softmax_scale, causal, window_size),
        dropout_p=dropout_p,
        deterministic=deterministic,
        return_lse=return_lse,
        return_attn_probs=return_attn_probs,
        how_v3_bf16_cvt=how_v3_bf16_cvt,
        bias=bias,
        alibi_slopes=alibi_slopes,
        seqlens_q=_lengths(cu_seqlens_q),
        seqlens_k=_lengths(cu_seqlens_kv),
        sinks=sink_ptr,
    )


def _packed(side: str, offsets: Tensor, padded: Tensor | None) -> dict[str, Any]:
    if padded is None:
        return {f"cu_seqlens_{side}": offsets}
    return {f"cu_seqlens_{side}": padded, f"seqlens_{side}": offsets.diff()}


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
) -> Any:
    """q is [total, H, D]; k and v are [total, Hk, D]. `bias` is [total, max_seqlen_k]."""
    refuse_given("attnc has no paged caches", block_table=block_table)
    more = _packed("q", cu_seqlens_q, cu_seqlens_q_padded) | _packed("k", cu_seqlens_k, cu_seqlens_k_padded)
    if bias is not None:
        more["score"] = "score + row_bias[first_row[b] + q_idx, kv_idx]"
        more["tensors"] = {"row_bias": bias, "first_row": more["cu_seqlens_q"]}
    return _attention(
        *(q, k, v, softmax_scale, causal, window_size),
        dropout_p=dropout_p,
        logits_soft_cap=logits_soft_cap,
        deterministic=deterministic,
        return_lse=return_lse,
        return_attn_probs=return_attn_probs,
        how_v3_bf16_cvt=how_v3_bf16_cvt,
        alibi_slopes=alibi_slopes,
        out=out,
        sinks=sink_ptr,
        **more,
    )
