"""Which calls take a `compute` that was chosen for a whole model or process. The others run in 16 bits."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._core import Error, Status
from ._launch import Outline, check

MODES = ("int8", "fp8", "mxfp4")
# Near this many queries and keys, the products start to save what the kernels that quantise cost.
FEWEST_TOKENS = 4096
_LARGEST_HEAD = 256
TRAINS = "it records gradients or has dropout"


def mode_of(compute: str | None) -> str | None:
    mode = str(compute).strip().lower()
    if compute is None or mode == "native":
        return None
    if mode not in MODES:
        raise Error(Status.INVALID, f"compute must be native, {', '.join(MODES)} or None, not {compute!r}")
    return mode


@functools.cache
def _refusal(device: torch.device, compute: str | None, simulator: str | None) -> str:
    try:
        check(device, dict.fromkeys("qkv", Outline(torch.bfloat16, (1, 1, 1, 64))), {"compute": compute}, ())
    except Error as error:
        if error.status not in (Status.UNSUPPORTED, Status.NO_DEVICE):
            raise
        return error.message
    return ""


@torch.compiler.assume_constant_result
def why_chip_lacks(device: torch.device, compute: str) -> str:
    """Empty if the chip has the mode, and also if attnc cannot run there at all, which the call itself reports."""
    simulator = os.environ.get("ATTNC_DEVICE")
    return "" if _refusal(device, None, simulator) else _refusal(device, compute, simulator)


def _is_short(length: int) -> bool:
    if torch.compiler.is_exporting():  # a free length must stay free
        return torch.fx.experimental.symbolic_shapes.statically_known_true(length < FEWEST_TOKENS)
    return length < FEWEST_TOKENS


def why_unquantised(compute: str, arguments: Sequence[Any], dropout: float, token_axis: int, shards: int = 1) -> str:
    """Empty if a call whose arguments start with q, k and v is to take `compute`. A chip without it is an error.

    The kernel gets `shards` times as many tokens as these tensors have.
    """
    q, k, v = arguments[:3]
    if lack := why_chip_lacks(q.device, compute):
        raise Error(Status.UNSUPPORTED, lack)
    if q.is_nested or k.is_nested:
        return "its lengths are on the device"
    if min(q.dim(), k.dim(), v.dim()) < 2 or any(_is_short(x.shape[token_axis] * shards) for x in (q, k)):
        return f"it has fewer than {FEWEST_TOKENS} queries or keys"
    if q.shape[-1] > _LARGEST_HEAD or v.shape[-1] > _LARGEST_HEAD:
        return f"its head size is over {_LARGEST_HEAD}"
    if dropout or (torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)):
        return TRAINS
    if torch._C._are_functorch_transforms_active():  # a mapped tensor hides that it needs a gradient
        return "it is under torch.func"
    return ""


@functools.cache
def _warn_once(compute: str) -> None:
    warnings.warn(f"attnc runs a layer in 16 bits and not in {compute}, since {TRAINS}", stacklevel=1)


@torch.compiler.assume_constant_result
def _warn_of_training(compute: str) -> None:
    _warn_once(compute)


def compute_for(
    compute: str | None, arguments: Sequence[Any], dropout: float = 0, token_axis: int = 1, shards: int = 1
) -> str | None:
    """`compute`, or None for 16 bits. It warns of gradients, since a program may just have left out `no_grad`."""
    if compute is None:
        return None
    reason = why_unquantised(compute, arguments, dropout, token_axis, shards)
    if reason == TRAINS:
        _warn_of_training(compute)
    return None if reason else compute
