"""Puts attnc behind PyTorch's own scaled_dot_product_attention, as a kernel of its op in the dispatcher."""

import collections
import functools
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._compute import mode_of, why_unquantised
from ._core import Error, Status
from ._sdpa import check_sdpa, eager_sdpa, sdpa_arguments

_OP = torch.ops.aten.scaled_dot_product_attention.default
# Autograd's keys catch most calls, the devices' those in inference mode, and the last those under torch.func.
_KEYS = ("AutogradCUDA", "AutogradCPU", "CUDA", "CPU", "FuncTorchDynamicLayerFrontMode")
_CACHE_TAG = re.compile(r"\[attnc\.override_sdpa \w+\]")
# The modules of the tensor subclasses that pass any op on.
_GENERIC_TYPES = ("torch._subclasses.", "torch.distributed.")
# Any other status is a failure, which PyTorch must not hide.
REFUSALS = (Status.INVALID, Status.UNSUPPORTED, Status.NO_DEVICE, Status.NOT_COMPILED)


class Refusal(NamedTuple):
    place: str  # FILE:LINE of the call
    reason: str


def _listed(refusals: collections.Counter[Refusal]) -> list[str]:
    return [f"  {count} at {place}: {reason}" for (place, reason), count in refusals.most_common()]


class SdpaOverride:
    """What `override_sdpa` returns. `served` counts the calls that attnc took, and `refused` those that it left.

    With a `compute`, `unquantised` counts those of the served calls that ran in 16 bits.
    """

    def __init__(self, compute: str | None = None) -> None:
        self.compute = compute
        self.served = 0
        self.unquantised: collections.Counter[Refusal] = collections.Counter()
        self.refused: collections.Counter[Refusal] = collections.Counter()

    def undo(self) -> None:
        """PyTorch gets its calls back once every override is undone."""
        with _lock:
            if self in _overrides:
                _overrides.remove(self)
                if not _overrides:
                    _uninstall()
                _tag_graphs()

    def report(self) -> str:
        lines = [f"attnc served {self.served} calls of SDPA, and left {self.refused.total()} to PyTorch"]
        lines += _listed(self.refused)
        if self.compute:
            lines += f"{self.unquantised.total()} of the served calls ran in 16 bits", *_listed(self.unquantised)
        return "\n".join(lines)

    def __enter__(self) -> "SdpaOverride":
        return self

    def __exit__(self, *failure: object) -> None:
        self.undo()


_lock = threading.Lock()
_overrides: list[SdpaOverride] = []
_libraries: list[torch.library.Library] = []
_theirs = threading.local()  # whether this thread is inside a call that was left to PyTorch


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("attnc", "torch"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _why_only_theirs(tensors: list[Any]) -> str | None:
    """Some calls that attnc could compute mean more to PyTorch."""
    fused = torch.backends.cuda
    if not (fused.flash_sdp_enabled() or fused.mem_efficient_sdp_enabled() or fused.cudnn_sdp_enabled()):
        return "sdpa_kernel allows only the math backend"  # which is how code asks for second derivatives
    for tensor in [tensor for tensor in tensors if type(tensor) is not Tensor]:
        if any(
            getattr(placement, "dim", 0) >= max(tensor.dim() - 2, 1) for placement in getattr(tensor, "placements", ())
        ):
            return "a DTensor is sharded within a head"  # PyTorch's context parallelism reorders such tokens
        kind = type(tensor)
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and not kind.__module__.startswith(_GENERIC_TYPES):
            return f"a {kind.__name__} may know only PyTorch's ops"
    return None


def _try(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    compute: str | None,
) -> Tensor | str:
    """attnc's result, or why PyTorch must compute it."""
    if reason := _why_only_theirs([query, key, value] + ([] if attn_mask is None else [attn_mask])):
        return reason
    try:
        if torch.compiler.is_compiling() or type(query) is not Tensor:  # a traced call would fail only when it runs
            check_sdpa(query, key, value, attn_mask, dropout_p)
        return eager_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, compute)
    except Error as error:
        if error.status not in REFUSALS:
            raise
        return error.message


def _newest_compute() -> str | None:
    return next((override.compute for override in _overrides[-1:]), None)


def _kernel(original: Callable[..., Tensor], keys: Any, *arguments: Any, **keywords: Any) -> Tensor:
    if getattr(_theirs, "is_inside", False):
        return original(keys, *arguments, **keywords)
    given, compute = sdpa_arguments(*arguments, **keywords), _newest_compute()
    reason = compute and why_unquantised(compute, given, dropout=given[4], token_axis=-2)
    result = _try(*given, None if reason else compute)
    refusal = Refusal(_caller(), result) if isinstance(result, str) else None
    with _lock:
        for override in _overrides:
            override.served += refusal is None
            override.refused.update([refusal] if refusal else [])
            if reason and not refusal:
                override.unquantised[Refusal(_caller(), reason)] += 1
    if not isinstance(result, str):
        return result
    _theirs.is_inside = True
    try:
        return original(keys, *arguments, **keywords)
    finally:
        _theirs.is_inside = False


def _install() -> None:
    originals = {key: torch.library.get_kernel(_OP, key) for key in _KEYS}
    _libraries.append(torch.library.Library("aten", "IMPL"))
    for key, original in originals.items():
        _libraries[0].impl(_OP, functools.partial(_kernel, original.call_boxed), key, with_keyset=True)
    _OP._dispatch_cache.clear()  # what tracing has looked up


def _uninstall() -> None:
    _libraries.pop()._destroy()
    _OP._dispatch_cache.clear()


def _tag_graphs() -> None:
    """A graph on disk must not pass for one of another kind."""
    tag = f"[attnc.override_sdpa {_newest_compute()}]" if _overrides else ""
    torch.compiler.config.cache_key_tag = _CACHE_TAG.sub("", torch.compiler.config.cache_key_tag) + tag


def override_sdpa(*, compute: str | None = None) -> SdpaOverride:
    """From now on, torch.nn.functional.scaled_dot_product_attention runs on attnc, in every thread.

    A call that attnc refuses is left to PyTorch. The result can `report` those and `undo` the change, and as a context
    manager undoes it on exit. With a `compute`, long calls of inference are quantised. The newest override's holds.
    """
    mode = mode_of(compute)
    with _lock:
        if not _overrides:
            _install()
        _overrides.append(SdpaOverride(mode))
        _tag_graphs()
        return _overrides[-1]
