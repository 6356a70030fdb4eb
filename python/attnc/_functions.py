"""attnc's own functions on PyTorch tensors, which attnc.torch exports. torch.compile traces this file's Python."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from . import _flops, _transforms  # noqa: F401 (they register with PyTorch)
from ._core import Error, Option, Status
from ._launch import CACHE_TENSORS, HALF_TYPES, dtype_name, launch
from ._nested import repack, unpack
from ._numbers import plain, plain_values
from ._ops import apply, needs_gradient

_OPTION_TYPES = (int, float, str, tuple, list)
_OUTPUTS = ("out", "lse", "final_state", "state_pool", "checkpoints")
_APPENDED = ("k", "v", "k_token_descale", "v_token_descale")


def _split(tensors: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Moves the tensors of `more` to `tensors`, and returns the keys among the rest."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise Error(Status.INVALID, f"{name} must be a tensor, but is a {type(tensor).__name__}")
    options = {}
    for name, value in more.items():
        if value is None:
            continue
        if isinstance(value, Tensor) and (
            value.dim() or name in ("mask", "bias", "A_log", "dt_bias") or name.endswith("_descale")
        ):
            tensors[name] = value
        elif isinstance(value, _OPTION_TYPES) or getattr(value, "ndim", None) == 0:
            options[name] = plain(name, value)
        else:
            raise Error(Status.INVALID, f"{name} must be a tensor or a key's value, but is a {type(value).__name__}")
    return options


def autocast(tensors: dict[str, Tensor]) -> None:
    """Casts q, k and v as autocast asks. A cache is never copied: q and the new tokens take its type instead."""
    if not torch._C._is_any_autocast_enabled():
        return
    device = tensors["q"].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return
    names, dtype = ["q", "q_rope", "k", "v"], torch.get_autocast_dtype(device)
    if any(name in CACHE_TENSORS for name in tensors):
        names = ["q", "q_rope", "k_new", "v_new"]
        dtype = tensors["k"].dtype if tensors["k"].dtype in HALF_TYPES else dtype
    for name in names:
        if name in tensors and tensors[name].dtype in (torch.float32, *HALF_TYPES):
            tensors[name] = tensors[name].to(dtype)


def _results(
    tensors: dict[str, Tensor],
    options: dict[str, Any],
    scalars: dict[str, Any],
    types: dict[str, torch.dtype | None],
    usual: torch.dtype,
) -> list[Tensor]:
    """The outputs in `types`, whether given or new. Where no type is asked for, `out` is `usual` and others are f32."""
    if "operand" in options:
        raise Error(Status.INVALID, "operand is for attnc.torch.run; here the tensors and out_dtype give the types")
    results = {}
    for name, dtype in types.items():
        if name not in tensors:
            results[name] = dtype_name(name, dtype or (usual if name == "out" else torch.float32))
        elif dtype not in (None, tensors[name].dtype):
            raise Error(Status.INVALID, f"{name} is {tensors[name].dtype}, but {dtype} is asked for")
    written = [name for name in (*_OUTPUTS, *(_APPENDED if "k_new" in tensors else ())) if name in tensors]
    made = iter(apply(tensors, options, scalars, results, written))
    return [next(made) if name in results else tensors[name] for name in types]


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | None = None, *, return_lse: Literal[False] = False, **more: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | None = None, *, return_lse: Literal[True], **more: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor | None = None, *, return_lse: bool, **more: Any) -> Any: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    sink_tokens: int = 0,
    softcap: float = 0.0,
    norm_prefix: int | None = None,
    dropout: float = 0.0,
    compute: str | None = None,
    tensors: dict[str, Tensor] | None = None,
    scalars: dict[str, float] | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    lse_terms: int = 1,
    _casts: bool = True,
    **more: Any,
) -> Any:
    """Softmax attention of q [B, Sq, H, D] over k [B, Sk, Hk, D] and v [B, Sk, Hk, Dv].

    Returns out [B, Sq, H, Dv] and, if asked, the log-sum-exp [B, H, Sq]. `causal` and `window`, which is (left, right),
    are anchored bottom-right. A tensor in `more` is the op's tensor of that name, such as `key_mask`, `bias` or `out`,
    and any other value sets that `.attn` key, such as the expressions `mask` and `score`. `tensors` and `scalars` are
    the caller's own names for those expressions. No number among the named arguments needs a plan of its own.

    With `lse_terms=2` the log-sum-exp is [B, H, Sq, 2]: two terms whose sum `merge` can use at any size of score.
    With `v_in_k=True` there is no v, and a key's first `v_head_dim` columns are its value.
    Sq and Sk may each be the jagged axis of a nested tensor.
    `compute` may be "int8", "fp8" or "mxfp4", which trade accuracy for speed and have no gradients.
    """
    named: dict[str, Any] = {"q": q, "k": k, "v": v, **tensors} if tensors else {"q": q, "k": k, "v": v}
    if v is None and more.get("v_in_k"):
        del named["v"]
    options = _split(named, more)
    if is_nested := q.is_nested or k.is_nested:
        unpack(named)
    numbers = dict(plain_values(scalars)) if scalars else {}
    if tensors:
        options["tensor"] = list(tensors)
    if scalars:
        options["scalar"] = [f"{name}:{'i32' if isinstance(x, int) else 'f32'}" for name, x in numbers.items()]
    if causal:
        options["causal"] = True
    if compute is not None:
        options["compute"] = compute
    if lse_terms != 1:
        if lse_terms != 2:
            raise Error(Status.INVALID, f"lse_terms is {lse_terms}, but must be 1 or 2")
        options["lse_terms"] = 2
    if scale is not None:
        numbers["scale"] = scale
    # Each key only turns its feature on. The launch brings the value.
    if window is not None:
        window = plain("window", window)
        if isinstance(window, (int, float, str)):
            raise Error(Status.INVALID, f"window is {window!r}, but must be (left, right)")
        if len(window) != 2:
            raise Error(Status.INVALID, f"window has {len(window)} numbers, but must be (left, right)")
        options["window"] = (-1, -1)
        numbers["window_left"], numbers["window_right"] = window
    if sink_tokens:
        options["sink_tokens"], numbers["sink_tokens"] = 1, sink_tokens
    if softcap:
        options["softcap"], numbers["softcap"] = 1, softcap
    if norm_prefix is not None:
        options["norm_prefix"], numbers["norm_prefix"] = 1, norm_prefix
    if dropout:
        options["dropout"], numbers["dropout"] = 0.5, dropout
        if "dropout_state" not in named and "dropout_seed" not in options:
            # Drawn on the device, so that seeds, checkpointing and replayed graphs act as on PyTorch's own dropout.
            named["dropout_state"] = torch.randint(2**62, (2,), device=q.device)
    if _casts:  # not for a drop-in whose peer ignores autocast
        autocast(named)
    leader = named["v" if named["q"].dtype == torch.int8 and "v" in named else "q"]
    usual = torch.bfloat16 if leader.element_size() == 1 else leader.dtype
    types = {"out": out_dtype, "lse": None} if return_lse else {"out": out_dtype}
    results = _results(named, options, numbers, types, usual)
    if is_nested:
        results = [repack(result, q, axis) for axis, result in enumerate(results)]
    return tuple(results) if return_lse else results[0]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    gate_floor: float | None = None,
    out_dtype: torch.dtype | None = None,
    return_state: bool = False,
    _casts: bool = True,
    **more: Any,
) -> Any:
    """Linear attention over q and k [B, T, H, K], v [B, T, HV, V], and g and beta [B, T, HV].

    Returns out [B, T, HV, V] and, if asked, the final state [B, HV, K, V] in f32. A g of [B, T, HV, K] has a gate for
    each channel, and `update="add"` leaves out the delta term and needs no beta. `more` is as for `attention`: for
    example `initial_state`, `cu_seqlens`, `qk_l2norm=True`, or a `state_pool` and `state_slots`.

    With `checkpoint_offsets` [B, C] and no `checkpoint_slots`, the states there come last, as [B, C, HV, K, V].
    """
    named: dict[str, Any] = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    if beta is None and str(more.get("update")).lower() == "add":
        del named["beta"]
    options = _split(named, more) | {"op": "gated-delta"}
    numbers = {} if scale is None else {"scale": scale}
    if gate_floor is not None and plain("gate_floor", gate_floor):
        options["gate_floor"], numbers["gate_floor"] = -1, gate_floor
    if _casts:
        autocast(named)
    types = {"out": out_dtype, "final_state": None} if return_state else {"out": out_dtype}
    if "checkpoint_offsets" in named:
        _refuse_gradients(named, "checkpoint_offsets")
        types |= {} if "checkpoint_slots" in named else {"checkpoints": None}
    results = _results(named, options, numbers, types, named["v"].dtype)
    return tuple(results) if len(results) > 1 else results[0]


def _refuse_gradients(tensors: dict[str, Tensor], feature: str) -> None:
    if name := needs_gradient(tensors):
        raise Error(Status.UNSUPPORTED, f"{name} requires a gradient, but attnc has no backward pass with {feature}")


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = "silu", **more: Any
) -> Tensor:
    """Convolves each channel of x [B, T, C] with its row of weight [C, W] over the tokens so far, and applies SiLU.

    `more` is as for `attention`: for example `cu_seqlens`, or a `state_pool` of past inputs with its `state_slots`
    and, for drafts, `accepted`. It has no gradient.
    """
    named = {"x": x, "weight": weight}
    options = _split(named, more | {"bias": bias}) | {"op": "causal-conv", "activation": activation or "none"}
    _refuse_gradients(named, "causal_conv")
    return _results(named, options, {}, {"out": None}, x.dtype)[0]


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-6, activation: str | None = "silu", **more: Any
) -> Tensor:
    """The RMS norm of each head of x [B, T, H, D] or [T, H, D], times weight [D] and the SiLU of gate.

    `more` is as for `attention`: for example `out=x`. It has no gradient.
    """
    named = {"x": x, "gate": gate, "weight": weight}
    options = _split(named, more) | {"op": "gated-norm", "activation": activation or "none"}
    _refuse_gradients(named, "gated_rms_norm")
    return _results(named, options, {"norm_eps": eps}, {"out": None}, x.dtype)[0]


def indexer(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    *,
    return_slots: bool = False,
    return_logits: bool = False,
    **more: Any,
) -> Any:
    """Picks the `top_k` keys of each query for sparse attention, from q [B, Sq, H, D], k [B, Sk, 1, D] and weights.

    A key's logit is the sum over the heads of weights [B, Sq, H] x max(0, q . k). Returns the positions [B, Sq, top_k]
    of the best keys in rising order, with -1 in unused places; and, if asked, their slots in a paged pool, and then the
    logits [B, Sq, Sk]. With a `top_k` of 0 it returns the logits alone. `more` is as for `attention`: for example
    `causal=True`, `k_scales`, `cu_seqlens_q`, `block_table`, or an output such as `key_indices`.
    """
    named = {"q": q, "k": k, "weights": weights}
    options = _split(named, more | {"top_k": top_k}) | {"op": "indexer"}
    if return_logits and "logits" not in named and q.dim() > 2 and k.dim() > 2:
        pages = named["block_table"].shape[-1] if "block_table" in named else 1
        named["logits"] = q.new_empty((*q.shape[:-2], k.shape[-3] * pages), dtype=torch.float32)
    if "logits" not in named:  # lists have no gradient
        named = {name: tensor.detach() if tensor.requires_grad else tensor for name, tensor in named.items()}
    wanted = {"key_indices": bool(top_k), "key_slots": return_slots, "logits": return_logits}
    results = {name: "i32" for name in ("key_indices", "key_slots") if wanted[name] and name not in named}
    made = apply(named, options, {}, results, [name for name in wanted if name in named])
    named |= zip(results, made, strict=True)
    found = tuple(named[name] for name in wanted if wanted[name])
    return found[0] if len(found) == 1 else found


def merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, out_dtype: torch.dtype | None = None, **more: Any
) -> tuple[Tensor, Tensor]:
    """Joins the results of `attention` over two sets of keys into its output and log-sum-exp over both.

    The log-sum-exp has as many terms as `lse_a`. `more` is as for `attention`: for example `out=out_a, lse=lse_a`.
    """
    named = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    options = _split(named, more | {"op": "merge"})
    if lse_a.dim() == out_a.dim():
        options["lse_terms"] = 2
    out, lse = _results(named, options, {}, {"out": out_dtype, "lse": None}, out_a.dtype)
    return out, lse


def append(k: Tensor, v: Tensor | None, k_new: Tensor, v_new: Tensor | None, slots: Tensor, **more: Any) -> None:
    """Writes tokens [total, Hk, D] to caches [pages, page, Hk, D]. A slot is page x page size + row, or -1 to skip.

    `more` is as for `attention`: for example `rotary` with its tables and `k_positions`, or a quantised cache's
    descales, of which `k_token_descale` and `v_token_descale` are written too.
    With `v_in_k=True`, v and v_new are None.
    """
    named: dict[str, Any] = {"k_new": k_new, "v_new": v_new, "slots": slots, "k": k, "v": v}
    if v is None and v_new is None and more.get("v_in_k"):
        del named["v"], named["v_new"]
    apply(named, _split(named, more) | {"op": "append"}, {}, {}, [name for name in _APPENDED if name in named])


def run(
    *, outputs: Sequence[str] = (), scalars: dict[str, float] | None = None, **named: Tensor | Option
) -> dict[str, Tensor]:
    """Runs any op, and returns all its tensors by name. It has no gradient, and torch.compile cannot trace it.

    A tensor among `named` is the op's tensor of that name, and any other value sets the `.attn` key of that name. An
    output that is not given is allocated: an optional one only if `outputs` names it. `scalars` are launch arguments,
    whose values need no new plan.
    """
    tensors: dict[str, Tensor] = {}
    options = _split(tensors, named)
    if not tensors:
        raise Error(Status.INVALID, "no tensor is given")
    if name := needs_gradient(tensors):
        raise Error(Status.UNSUPPORTED, f"{name} requires a gradient, which attnc.torch.run does not record")
    for name, tensor in tensors.items():
        if tensor.is_neg():
            raise Error(Status.UNSUPPORTED, f"{name} is a negated view: pass {name}.resolve_neg()")
    launch(tensors, options, plain_values(scalars or {}), tuple(outputs))
    return tensors
