"""Models and pipelines of Hugging Face's diffusers on attnc, and attnc as one of its attention backends."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models import attention_dispatch as dispatch
from torch import Tensor

from ._compute import MODES, compute_for, mode_of
from ._functions import autocast
from ._gradients import attention_gradients
from ._layers import restore_layers, switch_layers
from ._ops import whole_rows
from ._peers import mask_tensors, refuse, refuse_given, top_left_attention
from ._processors import LENIENT_BACKENDS, flat_mask_of_keys, is_perturbed, serves
from ._ring import ring_attention

__all__ = ["register", "restore", "use"]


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
    compute: str | None = None,
) -> Any:
    """One rank's heads, between the exchanges that diffusers makes for Ulysses."""
    trains = _save_ctx and any(ctx.needs_input_grad)
    if not (trains or return_lse):
        out = top_left_attention(query, key, value, mask_tensors(attn_mask), False, scale, compute=compute)
        return out.to(query.dtype)
    more = {"return_lse": True, "out_dtype": torch.float32 if trains else None}  # dq and dk rest on its last bits
    out, lse = top_left_attention(query, key, value, mask_tensors(attn_mask), False, scale, compute=compute, **more)
    if trains:
        ctx.save_for_backward(query, key, value, out, lse, attn_mask)
        ctx.scalars = {} if scale is None else {"scale": scale}
    return (out.to(query.dtype), lse.transpose(1, 2)) if return_lse else out.to(query.dtype)


def _parallel_backward(ctx: Any, grad_out: Tensor) -> list[Tensor]:
    q, k, v, out, lse, mask = ctx.saved_tensors
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": grad_out}
    return attention_gradients(tensors | mask_tensors(mask), {}, ctx.scalars, dict.fromkeys("qkv", q.dtype))


def _ring_keys(k: Tensor, v: Tensor, mask: Tensor | None, config: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """This rank's keys, values and key mask, of one length on every rank."""
    is_uneven = getattr(config, "ring_anything", False)
    if mask is not None:
        key_mask = mask_tensors(mask).get("key_mask")
        if key_mask is None or config.ulysses_degree > 1 or is_uneven:
            refuse(
                "attn_mask", "with ring_degree above 1 it must be a bool mask of keys, on a plain ring of equal shards"
            )
        if key_mask.shape[1] == k.shape[1] * config.ring_degree:
            key_mask = key_mask.chunk(config.ring_degree, dim=1)[config._ring_local_rank]
        return k, v, key_mask
    if not is_uneven:
        return k, v, None
    length = k.shape[1]
    longest = max(dispatch.gather_size_by_comm(length, config._ring_mesh.get_group()))
    k, v = (torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, longest - length)) for tensor in (k, v))
    return k, v, (torch.arange(longest, device=k.device) < length).expand(len(k), -1)


def _ring(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, config: Any, **more: Any) -> Any:
    """diffusers' own ring rounds the output before the backward pass, and applies one rank's mask to every shard."""

    def exchange(tensor: Tensor, scattered: int, gathered: int) -> Tensor:
        if config.ulysses_degree == 1:
            return tensor
        return dispatch.SeqAllToAllDim.apply(config._ulysses_mesh.get_group(), tensor, scattered, gathered)

    q, k, v = (exchange(tensor, 2, 1) for tensor in (q, k, v))
    k, v, key_mask = _ring_keys(k, v, mask, config)
    group = config._ring_mesh.get_group()
    out, lse = ring_attention(q, k, v, group=group, key_mask=key_mask, return_lse=True, **more)
    return exchange(out, 1, 2), exchange(lse.transpose(1, 2)[..., None], 1, 2)[..., 0]


def _attention(
    compute: str | None,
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
    if is_perturbed():
        settings = dropout_p, is_causal, scale, enable_gqa, return_lse, _parallel_config
        return dispatch._native_attention(query, key, value, attn_mask, *settings)
    attn_mask = flat_mask_of_keys(attn_mask, query, key)
    if _parallel_config is None:
        compute = compute_for(compute, (query, key, value, attn_mask), dropout_p)
        more = {"dropout": dropout_p, "return_lse": return_lse, "compute": compute}
        return top_left_attention(query, key, value, mask_tensors(attn_mask), is_causal, scale, **more)

    refuse_given("context parallelism is on", dropout_p=dropout_p != 0, is_causal=is_causal)
    if attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled():
        refuse("the gradient of attn_mask", "context parallelism is on")
    named = {"q": query, "k": key, "v": value}
    autocast(named)
    query, key, value = map(whole_rows, named.values())
    config = _parallel_config.context_parallel_config
    compute = compute_for(compute, (query, key, value), shards=config.ulysses_degree)
    if config.ring_degree > 1:
        out, lse = _ring(query, key, value, attn_mask, config, scale=scale, compute=compute)
        return (out, lse) if return_lse else out
    return dispatch._templated_context_parallel_attention(
        *(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse),
        forward_op=functools.partial(_parallel_forward, compute=compute) if compute else _parallel_forward,
        backward_op=_parallel_backward,
        _parallel_config=_parallel_config,
    )


def _backend(compute: str | None, is_lenient: bool) -> Callable[..., Any]:
    def attend(query: Tensor, key: Tensor, value: Tensor, **more: Any) -> Any:
        if is_lenient and not serves(value, query.shape[-1], value.shape[-1]):
            return dispatch._native_attention(query, key, value, **more)
        return _attention(compute, query, key, value, **more)

    # diffusers passes only what the signature names.
    vars(attend)["__signature__"] = inspect.signature(functools.partial(_attention, compute))
    return attend


_BACKENDS = {
    "attnc": _backend(None, False),
    **{f"attnc_{mode}": _backend(mode, False) for mode in MODES},
    **{name: _backend(compute, True) for compute, name in LENIENT_BACKENDS.items()},
}


def register() -> None:
    """Makes `model.set_attention_backend("attnc")` and `with attention_backend("attnc")` work.

    The backends "attnc_int8", "attnc_fp8" and "attnc_mxfp4" quantise the long calls of inference.
    """
    names = dispatch.AttentionBackendName
    for name, function in _BACKENDS.items():
        if name.upper() not in names.__members__:  # diffusers takes only this enum's members, and has no way to add one
            member = str.__new__(names, name)
            member._name_, member._value_ = name.upper(), name
            type.__setattr__(names, name.upper(), member)
            names._member_map_[name.upper()] = names._value2member_map_[name] = member
            names._member_names_.append(name.upper())
        dispatch._AttentionBackendRegistry.register(names(name), supports_context_parallel=True)(function)


def use(model: Any, *, compute: str | None = None) -> int:
    """Puts a model, or every model of a pipeline, on attnc, and returns how many attention layers it reached.

    A layer that then runs where attnc has no kernel, such as a VAE in f32, warns once and stays with PyTorch. With a
    `compute`, the long calls of inference are quantised.
    """
    register()
    return switch_layers(model, mode_of(compute))


def restore(model: Any) -> None:
    """Undoes `use`."""
    restore_layers(model)
