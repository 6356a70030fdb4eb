"""Finds the attention layers of a diffusers model or pipeline, and puts each on attnc."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from diffusers.models import attention_processor as stock
from diffusers.models.attention_dispatch import AttentionBackendName
from torch import Tensor

from ._compute import compute_for
from ._core import Error, Status
from ._processors import FUSED, LENIENT_BACKENDS, serves
from ._sdpa import eager_sdpa, scaled_dot_product_attention, sdpa_arguments

_WITHOUT_SDPA = (stock.AttnProcessor, stock.SlicedAttnProcessor, stock.XFormersAttnProcessor)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@functools.cache
def _names_used(kind: type) -> frozenset[str]:
    """The globals and attributes that a call of this class reads, with the methods and functions that it names."""
    names: set[str] = set()
    seen, waiting = set(), [vars(base).get(name) for base in kind.__mro__ for name in ("forward", "__call__")]
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if inspect.isfunction(function) and function not in seen and not function.__module__.startswith("torch."):
            seen.add(function)
            for name in _names_in(function.__code__):
                names.add(name)
                waiting += getattr(kind, name, None), function.__globals__.get(name)
    return frozenset(names)


def _processor_for(layer: Any) -> Any:
    processor = getattr(layer, "processor", None)
    if type(processor) in FUSED:
        fused: Any = FUSED[type(processor)]()
        vars(fused).update(vars(processor))
        return fused
    if type(processor) in _WITHOUT_SDPA and layer.scale_qk and layer.norm_q is None and layer.norm_k is None:
        return stock.AttnProcessor2_0()
    return processor


def _is_reachable(layer: Any) -> bool:
    processor = _processor_for(layer)
    kind: type = type(layer if processor is None else processor)
    names = _names_used(kind)
    if "ALL_ATTENTION_FUNCTIONS" in names:  # a layer of transformers'
        return getattr(getattr(layer, "config", None), "_attn_implementation", None) in ("sdpa", "attnc")
    if getattr(processor, "_attention_backend", None) == AttentionBackendName.FLEX:  # its masks may be no tensors
        return False
    return not names.isdisjoint(("scaled_dot_product_attention", "dispatch_attention_fn"))


def _sdpa(theirs: Callable[..., Tensor], compute: str | None, *arguments: Any, **keywords: Any) -> Tensor:
    given = sdpa_arguments(*arguments, **keywords)
    query, _, value, _, dropout = given[:5]
    if not serves(query, query.shape[-1], value.shape[-1]):
        return theirs(*arguments, **keywords)
    compute = compute_for(compute, given, dropout, token_axis=-2)
    return eager_sdpa(*given, compute) if compute else scaled_dot_product_attention(*given)


class _SdpaOnAttnc(torch.overrides.TorchFunctionMode):
    def __init__(self, compute: str | None) -> None:
        super().__init__()
        self.compute = compute

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            return _sdpa(function, self.compute, *arguments, **(keywords or {}))
        return function(*arguments, **(keywords or {}))


class _OnAttnc:
    """A layer's `forward`, so it outlasts a change of processor, and a checkpointed layer runs the same twice.

    One of diffusers' hooks would not do: in a deep copy, those still run the original's weights.
    """

    def __init__(self, layer: Any, compute: str | None) -> None:
        self.compute = compute
        self.layer, self.__wrapped__, self.had_forward = layer, layer.forward, "forward" in vars(layer)
        self.before, self.after = getattr(layer, "processor", None), _processor_for(layer)
        self.backend = getattr(self.after, "_attention_backend", None)
        layer.forward = layer._on_attnc = self
        if self.after is not self.before:
            layer.processor = self.after
        if hasattr(self.after, "_attention_backend"):
            self.after._attention_backend = AttentionBackendName(LENIENT_BACKENDS[compute])

    def undo(self) -> None:
        layer, self.layer = self.layer, None  # a later wrapper may still call this one
        del layer._on_attnc
        if layer.forward is self and self.had_forward:
            layer.forward = self.__wrapped__
        elif layer.forward is self:
            del layer.forward
        if getattr(self.after, "_attention_backend", None) in LENIENT_BACKENDS.values():
            self.after._attention_backend = self.backend
        if self.after is not self.before and layer.processor is self.after:
            vars(self.before).update(vars(self.after))
            layer.processor = self.before

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        processor = getattr(self.layer, "processor", None)
        if self.layer is None or getattr(processor, "_attention_backend", None) is not None:
            return self.__wrapped__(*arguments, **keywords)
        with _SdpaOnAttnc(self.compute):
            return self.__wrapped__(*arguments, **keywords)


def _modules(model: Any) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module) and not hasattr(model, "components"):
        raise Error(Status.INVALID, f"model must be a module or a pipeline, but is a {type(model).__name__}")
    parts = [model] if isinstance(model, torch.nn.Module) else model.components.values()
    return list(dict.fromkeys(layer for part in parts if isinstance(part, torch.nn.Module) for layer in part.modules()))


def restore_layers(model: Any) -> None:
    for layer in reversed(_modules(model)):  # layers may share a processor
        if "_on_attnc" in vars(layer):
            vars(layer)["_on_attnc"].undo()


def switch_layers(model: Any, compute: str | None) -> int:
    restore_layers(model)
    modules = _modules(model)
    processors = {id(layer.processor) for layer in modules if hasattr(layer, "processor")}
    layers = [layer for layer in modules if id(layer) not in processors and _is_reachable(layer)]
    return len([_OnAttnc(layer, compute) for layer in layers])
