"""attnc on PyTorch tensors: in place, on their device and its current stream."""

import os
from pathlib import Path

from ._functions import append, attention, causal_conv, gated_delta_rule, gated_rms_norm, indexer, merge, run
from ._launch import plans
from ._override import SdpaOverride, override_sdpa
from ._ring import ring_attention, zigzag_shard
from ._saving import save_calls
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "SdpaOverride",
    "append",
    "attention",
    "causal_conv",
    "forbid_compiles",
    "gated_delta_rule",
    "gated_rms_norm",
    "indexer",
    "merge",
    "override_sdpa",
    "ring_attention",
    "run",
    "save_calls",
    "save_problems",
    "scaled_dot_product_attention",
    "zigzag_shard",
]


def forbid_compiles(forbid: bool = True) -> None:
    """From now on, a call that no plan so far, bundle or cache entry serves is an error, and not a pause."""
    plans.no_compile = forbid


def save_problems(folder: str | os.PathLike[str]) -> list[Path]:
    """Writes a `.attn` file for each plan that this process has used, for `attnc compile` to make a bundle of."""
    return plans.save(Path(folder))
