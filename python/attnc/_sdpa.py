"""PyTorch's scaled_dot_product_attention, with its layout, broadcasting and masks."""

from typing import Any

import torch
from torch import Tensor

from ._core import Error, Status
from ._functions import attention
from ._launch import Outline, check, launch_through_views
from ._numbers import plain
from ._ops import is_watched
from ._peers import check_types, mask_tensors, refuse_given, top_left_attention


def _four_axes(tensor: Tensor, batch: tuple[int, ...], heads: int | None = None) -> Tensor:
    """[..., H, S, D] as [B, H, S, D], with the leading axes broadcast to `batch`."""
    tensor = tensor[(None,) * (3 - tensor.dim())]
    return tensor.expand(*batch, heads or tensor.shape[-3], -1, -1).flatten(0, -4)


def _check_heads(heads: int, kv_heads: int, enable_gqa: bool) -> None:
    if not enable_gqa and kv_heads not in (1, heads):
        raise Error(Status.INVALID, f"query has {heads} heads and key has {kv_heads}, but enable_gqa is not set")


def _jagged(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    check_types(query, key, value)
    if query.dim() == 3:  # one head
        one = (tensor.unsqueeze(2).transpose(1, 2) for tensor in (query, key, value))
        return _jagged(*one, dropout_p, is_causal, scale, enable_gqa).transpose(1, 2).flatten(2)  # type: ignore[call-arg]
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if q.layout == k.layout == torch.jagged:
        _check_heads(q.shape[2], k.shape[2], enable_gqa)
    more: dict[str, Any] = {}
    if is_causal:  # top-left, which is attnc's own only if the lengths are equal
        is_square = q.layout == k.layout == torch.jagged and q.shape[1] == k.shape[1]
        more = {"causal": True} if is_square else {"mask": "kv_idx <= q_idx"}
    return attention(q, k, v, scale=scale, dropout=dropout_p, **more).transpose(1, 2)


def _masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    compute: str | None,
) -> Tensor:
    more: dict[str, Any] = {"dropout": dropout_p, "compute": compute}
    if hasattr(attn_mask, "variant"):  # torch.nn.attention.bias.CausalBias, a tensor with no data
        if is_causal:
            raise Error(Status.INVALID, "attn_mask must not be a CausalBias when is_causal is set")
        is_causal = attn_mask.variant.name == "UPPER_LEFT"  # type: ignore[union-attr,unused-ignore]
        attn_mask, more = None, more if is_causal else more | {"window": (-1, 0)}

    shape = None
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and q[1] >= k[1]):
        if min(len(q), len(k), len(v)) < 2:
            raise Error(Status.INVALID, "query, key and value must each have at least 2 axes")
        batch = tuple(torch.broadcast_shapes(q[:-3], k[:-3], v[:-3], (1,)))
        heads, kv_heads = (max((*q[-3:-2], *k[-3:-2], *v[-3:-2], 1)), max((*k[-3:-2], *v[-3:-2], 1)))
        shape = (*batch, heads, q[-2], v[-1])[-max(len(q), len(k), len(v)) :]
        query = _four_axes(query, batch, heads)
        key, value = _four_axes(key, batch, kv_heads), _four_axes(value, batch, kv_heads)
        if attn_mask is not None and attn_mask.dim() > 3:
            attn_mask = _four_axes(attn_mask, batch)
        q, k = query.shape, key.shape
    _check_heads(q[1], k[1], enable_gqa)

    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = top_left_attention(query, key, value, mask_tensors(attn_mask), is_causal, scale, **more).transpose(1, 2)
    return out if shape is None else out.reshape(shape)


def _unmasked(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return _masked(query, key, value, None, *options)


def check_sdpa(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float) -> None:
    """Raises if the device offers no kernel for these types and head sizes. The tensors may be fake."""
    check_types(query, key, value)
    named = {"q": query, "k": key, "v": value}
    # `int` makes a symbolic head size a condition of the graph, which another size must not reuse.
    rows = {name: Outline(x.dtype, (1, 1, 1, *map(int, x.shape[-1:]))) for name, x in named.items()}
    if attn_mask is not None:
        rows["mask" if attn_mask.dtype == torch.bool else "bias"] = Outline(attn_mask.dtype, (1, 1, 1, 1))
    check(query.device, rows, {"dropout": dropout_p or None}, ())


@torch.jit.unused
def eager_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    compute: str | None = None,
) -> Tensor:
    if isinstance(query, torch.fx.Proxy):  # torch.fx.symbolic_trace records the call whole, as it does PyTorch's
        arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        return query.tracer.create_proxy("call_function", scaled_dot_product_attention, arguments, {})
    if query.is_nested or key.is_nested or value.is_nested:
        refuse_given("PyTorch takes none with nested tensors either", attn_mask=attn_mask is not None)
        return _jagged(query, key, value, plain("dropout_p", dropout_p), bool(is_causal), scale, enable_gqa)
    tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    function: Any = _unmasked if attn_mask is None else _masked
    options = plain("dropout_p", dropout_p), bool(is_causal), plain("scale", scale), bool(enable_gqa), compute
    if dropout_p or is_watched(tensors) or torch._C._is_any_autocast_enabled():
        return function(*tensors, *options)
    return launch_through_views(function, tensors, options)


def sdpa_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, float, bool, float | None, bool]:
    """Those of a call of PyTorch's function, in order and with its defaults."""
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


# TorchScript sees one op, since a trace would keep only the branches that the example's shapes took.
torch.library.define(
    "attnc::sdpa",
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, float? scale,"
    " bool enable_gqa) -> Tensor",
)
torch.library.impl("attnc::sdpa", "CompositeImplicitAutograd", eager_sdpa)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, for bf16 or fp16 of [..., heads, length, head size]."""
    if torch.jit.is_scripting() or torch.jit.is_tracing():
        return torch.ops.attnc.sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return eager_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
