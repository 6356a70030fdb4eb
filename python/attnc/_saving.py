"""Saving the inputs of a model's calls of attention, for `attnc check`."""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ._launch import problem_text
from ._ops import Call, parse_call

_OUTPUTS = ("out", "lse", "out_residual")


def _save(stem: Path, call: Call, given: list[Tensor], values: list[Any]) -> None:
    from safetensors.torch import save_file

    named = zip(call.tensor_names, given, strict=True)
    own = call.options.get("tensor", ())
    tensors = {name: tensor.detach() for name, tensor in named if name in own or name not in _OUTPUTS}
    # A launch's values become keys, but the command reads the caller's own scalars from the tensors' file.
    keys = dict(zip(call.scalar_names, values, strict=True))
    scalars = {name: keys.pop(name) for name in (word.partition(":")[0] for word in call.options.get("scalar", ()))}
    if "window_left" in keys:
        keys["window"] = keys.pop("window_left"), keys.pop("window_right")
    text = problem_text(tensors, call.options | keys | {"compute": None})
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    stem.parent.mkdir(parents=True, exist_ok=True)
    save_file(copies | {name: torch.tensor([value]) for name, value in scalars.items()}, f"{stem}.safetensors")
    stem.with_suffix(".attn").write_text(text, encoding="utf-8")


class SavedCalls(TorchDispatchMode):
    """What `save_calls` returns. `count` is the number of calls so far, saved or not."""

    def __init__(self, folder: Path, numbers: Container[int]) -> None:
        super().__init__()
        self.folder, self.numbers, self.count = folder, numbers, 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.ops.attnc.compute.default, torch.ops.attnc.update.default):
            *lists, text, values = arguments
            call = parse_call(text)
            if "op" not in call.options and not call.options.get("backward"):
                if self.count in self.numbers:
                    _save(self.folder / f"call-{self.count}", call, [x for part in lists for x in part], values)
                self.count += 1
        return function(*arguments, **(keywords or {}))


def save_calls(folder: str | os.PathLike[str], numbers: Container[int] = (0,)) -> SavedCalls:
    """A context manager in which this thread's calls of attnc's forward attention are numbered from 0.

    Each one in `numbers` leaves its inputs in call-N.safetensors and its problem in call-N.attn. That needs the package
    safetensors.
    """
    return SavedCalls(Path(folder), numbers)
