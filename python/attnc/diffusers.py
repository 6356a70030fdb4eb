"""attnc as an attention backend of Hugging Face's diffusers."""

from typing import Any

import torch
from diffusers.models import attention_dispatch as dispatch
from torch import Tensor

from ._functions import autocast
from ._ops import attention_gradients, whole_rows
from ._peers import mask_tensors, refuse, refuse_given, top_left_attention
from ._ring import ring_attention

__all__ = ["register"]


def _parallel_forward(
    ctx: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    _save_ctx: bool = True,
    _parallel_config: Any = None,
) -> Any:
    """One rank's share, between the exchanges that diffusers makes."""
    out, lse = top_left_attention(query, key, value, mask_tensors(attn_mask), False, scale, return_lse=True)
    if _save_ctx:
        ctx.save_for_backward(query, key, value, out, lse.transpose(1, 2), attn_mask)
        ctx.scalars = {} if scale is None else {"scale": scale}
    return (out, lse.transpose(1, 2)) if return_lse else out


def _parallel_backward(ctx: Any, grad_out: Tensor, **shard: Tensor) -> list[Tensor]:
    """A ring passes each shard's keys and values, with the output and LSE over all of them."""
    *saved, mask = ctx.saved_tensors
    q, k, v, out, lse = (dict(zip(("query", "key", "value", "out", "lse"), saved, strict=True)) | shard).values()
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse.float().transpose(1, 2), "dout": grad_out}
    return attention_gradients(tensors | mask_tensors(mask), {}, ctx.scalars, dict.fromkeys("qkv", q.dtype))


def _masked_ring(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, config: Any, **more: Any) -> Any:
    """diffusers' own ring would apply one rank's mask to every rank's keys."""
    key_mask = mask_tensors(mask).get("key_mask")
    if key_mask is None or config.ulysses_degree > 1 or getattr(config, "ring_anything", False):
        refuse("attn_mask", "with ring_degree above 1 it must be a bool mask of keys, on a plain ring of equal shards")
    if key_mask.shape[1] == k.shape[1] * config.ring_degree:
        key_mask = key_mask.chunk(config.ring_degree, dim=1)[config._ring_local_rank]
    return ring_attention(q, k, v, group=config._ring_mesh.get_group(), key_mask=key_mask, return_lse=True, **more)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """The LSE is [B, Sq, H] under context parallelism and otherwise [B, H, Sq], as with diffusers' flash backend."""
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    if _parallel_config is None:
        more = {"dropout": dropout_p, "return_lse": return_lse}
        return top_left_attention(query, key, value, mask_tensors(attn_mask), is_causal, scale, **more)

    refuse_given("context parallelism is on", dropout_p=dropout_p != 0, is_causal=is_causal)
    if attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled():
        refuse("the gradient of attn_mask", "context parallelism is on")
    named = {"q": query, "k": key, "v": value}
    autocast(named)
    query, key, value = map(whole_rows, named.values())
    config = _parallel_config.context_parallel_config
    if attn_mask is not None and config.ring_degree > 1:
        out, lse = _masked_ring(query, key, value, attn_mask, config, scale=scale)
        return (out, lse.transpose(1, 2)) if return_lse else out
    return dispatch._templated_context_parallel_attention(
        *(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse),
        forward_op=_parallel_forward,
        backward_op=_parallel_backward,
        _parallel_config=_parallel_config,
    )


def register() -> None:
    """Makes `model.set_attention_backend("attnc")` and `with attention_backend("attnc")` work."""
    names = dispatch.AttentionBackendName
    if "ATTNC" not in names.__members__:  # diffusers takes only the members of this enum, and has no way to add one
        member = str.__new__(names, "attnc")
        member._name_, member._value_ = "ATTNC", "attnc"
        type.__setattr__(names, "ATTNC", member)
        names._member_map_["ATTNC"] = names._value2member_map_["attnc"] = member
        names._member_names_.append("ATTNC")
    dispatch._AttentionBackendRegistry.register(names("attnc"), supports_context_parallel=True)(_attention)
