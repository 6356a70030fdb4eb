"""attnc as an attention backend of Hugging Face's diffusers."""

from typing import Any

from diffusers.models import attention_dispatch as dispatch
from torch import Tensor

from ._peers import dropout_options, mask_tensors, refuse, top_left_attention
from ._ring import ring_attention

__all__ = ["register"]


def _local(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    **more: Any,
) -> Any:
    return top_left_attention(
        q, k, v, mask_tensors(mask), is_causal, scale, **dropout_options("dropout_p", dropout_p), **more
    )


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
    out, lse = _local(query, key, value, attn_mask, dropout_p, is_causal, scale, return_lse=True)
    return (out, lse.transpose(1, 2)) if return_lse else out


def _parallel_backward(ctx: Any, grad_out: Tensor, **shard: Tensor) -> Any:
    refuse("the gradient of attention", "attnc has no backward pass")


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
        return _local(query, key, value, attn_mask, dropout_p, is_causal, scale, return_lse=return_lse)
    config = _parallel_config.context_parallel_config
    if attn_mask is not None and config.ring_degree > 1:
        if dropout_p or is_causal:
            refuse("dropout_p" if dropout_p else "is_causal", "it cannot join attn_mask with ring_degree above 1")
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
