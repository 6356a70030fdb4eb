"""SageAttention 2.2's and 3's functions, with their arguments, defaults and results. They have no gradients.

`qk_quant_gran`, `pv_accum_dtype`, `quantization_backend` and `per_block_mean` pick among that library's kernels, which
all approximate one result. attnc checks their values, and always uses its own scales and sums in f32.
"""

from typing import Any

from torch import Tensor

from ._compute import why_chip_lacks
from ._core import Error, Status
from ._functions import attention
from ._numbers import plain
from ._ops import needs_gradient, whole_rows
from ._peers import mask_tensors, refuse, refuse_given, top_left_attention

__all__ = [
    "sageattn",
    "sageattn3_blackwell",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

_CHOICES = {
    "qk_quant_gran": ("per_warp", "per_thread"),
    "pv_accum_dtype": ("fp16", "fp16+fp32", "fp32", "fp32+fp16", "fp32+fp32"),
    "quantization_backend": ("triton", "cuda"),
    "per_block_mean": (False, True),
}


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise Error(Status.INVALID, f"{name} is {value!r}, but must be one of {choices}")


def _scale_of(sm_scale: float | None, options: dict[str, Any]) -> float | None:
    """Checks the other options too. Programs that put `sageattn` in the place of SDPA pass it SDPA's keywords."""
    for name, value in options.items():
        if name in _CHOICES:
            _check_choice(name, value, _CHOICES[name])
        elif name not in ("smooth_k", "smooth_v", "scale", "dropout_p", "enable_gqa") and value is not None:
            refuse(name, "SageAttention would ignore it")
    if not options.get("smooth_k", True):
        refuse("smooth_k=False", "attnc always smooths the keys that it quantises")
    refuse_given("attnc does not smooth the values", smooth_v=options.get("smooth_v"))
    refuse_given("these functions are for inference", dropout_p=options.get("dropout_p"))
    if sm_scale is not None and options.get("scale") is not None:
        raise Error(Status.INVALID, "sm_scale and scale must not both be given")
    return options.get("scale") if sm_scale is None else sm_scale


def _check_tensors(rank: int, masks: dict[str, Tensor], **factors: Tensor) -> None:
    for name, tensor in factors.items():
        if tensor.dim() != rank:
            raise Error(Status.INVALID, f"{name} has {tensor.dim()} axes, but must have {rank}")
    if learner := needs_gradient(factors | masks):
        raise Error(Status.UNSUPPORTED, f"{learner} requires a gradient, but SageAttention has no backward pass")


def _dense(
    compute: str | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    _check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
    scale, masks = _scale_of(sm_scale, options), mask_tensors(attn_mask)
    _check_tensors(4, masks, q=q, k=k, v=v)
    out = rows = q.new_empty((*q.shape[:-1], v.shape[-1]))  # contiguous, whatever the strides of q
    if tensor_layout == "HND":
        q, k, v, rows = (tensor.transpose(1, 2) for tensor in (q, k, v, out))
    more = {"compute": compute, "out": rows, "return_lse": bool(return_lse), "_casts": False}
    found = top_left_attention(q, k, v, masks, bool(is_causal), scale, **more)
    return (out, found[1]) if return_lse else out


def _with_wide_values(q: Tensor) -> str | None:
    """int8 rounds the values to FP8 on every chip that can multiply those, so only 16 bits keep them whole there."""
    return "int8" if why_chip_lacks(q.device, "fp8") else None


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """The tensors are [B, H, S, D] for "HND" and [B, S, H, D] for "NHD". The LSE is [B, H, Sq], in natural units."""
    return _dense("int8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(qk_quant_gran=qk_quant_gran, pv_accum_dtype=pv_accum_dtype, smooth_k=smooth_k, smooth_v=smooth_v)
    return _dense("int8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(qk_quant_gran=qk_quant_gran, pv_accum_dtype=pv_accum_dtype, smooth_k=smooth_k)
    return _dense("int8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(qk_quant_gran=qk_quant_gran, pv_accum_dtype=pv_accum_dtype, smooth_k=smooth_k, smooth_v=smooth_v)
    return _dense(_with_wide_values(q), q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(quantization_backend=quantization_backend, smooth_k=smooth_k)
    return _dense(_with_wide_values(q), q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, **kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """The tensors are [total, H, D]."""
    scale = _scale_of(sm_scale, kwargs | {"smooth_k": smooth_k})
    _check_tensors(3, {}, q=q, k=k, v=v)
    more: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "_casts": False}
    if plain("is_causal", is_causal):  # top-left, which is attnc's own only if the lengths are equal
        more |= {"causal": True} if cu_seqlens_q is cu_seqlens_k else {"mask": "kv_idx <= q_idx"}
    return attention(whole_rows(q), whole_rows(k), whole_rows(v), scale=scale, compute="int8", **more)


def sageattn3_blackwell(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    per_block_mean: bool = True,
    **kwargs: Any,
) -> Tensor:
    """Attention in MXFP4 on tensors of [B, H, S, D]."""
    if is_causal and q.shape[2:3] != k.shape[2:3]:
        refuse("is_causal with unequal lengths", "SageAttention 3 does not say where that mask is anchored")
    scale = kwargs.pop("sm_scale", None)
    return _dense("mxfp4", q, k, v, "HND", is_causal, scale, False, attn_mask, per_block_mean=per_block_mean, **kwargs)
