"""The torch.library ops that autograd, torch.compile and torch.export see.

An op's `call` is the text of a Python tuple: the names of its tensors and scalars, its keys, and its results' types.
"""

import ast
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._core import Error, Status
from ._launch import DTYPES, common_device, launch

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Call(NamedTuple):
    tensor_names: tuple[str, ...]
    scalar_names: tuple[str, ...]
    options: dict[str, Any]
    results: dict[str, str]


@functools.lru_cache(maxsize=1024)
def _parse(call: str) -> Call:
    return Call(*ast.literal_eval(call))


def _result_shape(name: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> tuple[int, ...]:
    """The C API gives these too, but not for symbolic sizes. Tensors of a wrong rank are left for it to refuse."""
    q, v = (tensors["out_a"].shape,) * 2 if options.get("op") == "merge" else (tensors["q"].shape, tensors["v"].shape)
    if name == "lse":
        return (*q[:-3], *q[-2:-1], *q[-3:-2])
    if name == "final_state":
        sequences = (tensors["cu_seqlens"].numel() - 1,) if "cu_seqlens" in tensors else q[:1]
        sizes = (*v[-1:], *q[-1:]) if options.get("state_v_first") else (*q[-1:], *v[-1:])
        return (*sequences, *v[-2:-1], *sizes)
    return tuple(v) if options.get("op") == "gated-delta" else (*q[:-1], *v[-1:])


def _allocate(tensors: dict[str, Tensor], options: dict[str, Any], results: dict[str, str]) -> dict[str, Tensor]:
    device = common_device(tensors)
    return {
        name: torch.empty(_result_shape(name, tensors, options), dtype=DTYPES[dtype], device=device)
        for name, dtype in results.items()
    }


def _launch_results(
    tensors: dict[str, Tensor], options: dict[str, Any], scalars: dict[str, Any], results: dict[str, str]
) -> list[Tensor]:
    tensors = tensors.copy()
    launch(tensors, options, scalars, tuple(f"{name}:{dtype}" for name, dtype in results.items()))
    return [tensors[name] for name in results]


def _launch_call(tensors: list[Tensor], call: str, scalars: list[Any]) -> list[Tensor]:
    parsed = _parse(call)
    named = dict(zip(parsed.tensor_names, tensors, strict=True))
    return _launch_results(named, parsed.options, dict(zip(parsed.scalar_names, scalars, strict=True)), parsed.results)


@torch.library.custom_op(
    "attnc::compute", mutates_args=(), schema="(Tensor[] inputs, str call, Scalar[] scalars) -> Tensor[]"
)
def compute(inputs: list[Tensor], call: str, scalars: list[Any]) -> list[Tensor]:
    return _launch_call(inputs, call, scalars)


@compute.register_fake
def _compute_fake(inputs: list[Tensor], call: str, scalars: list[Any]) -> list[Tensor]:
    parsed = _parse(call)
    named = dict(zip(parsed.tensor_names, inputs, strict=True))
    return list(_allocate(named, parsed.options, parsed.results).values())


@torch.library.custom_op(
    "attnc::update",
    mutates_args=("written",),
    schema="(Tensor[] inputs, Tensor(a!)[] written, str call, Scalar[] scalars) -> ()",
)
def update(inputs: list[Tensor], written: list[Tensor], call: str, scalars: list[Any]) -> None:
    _launch_call([*inputs, *written], call, scalars)


def _save(ctx: Any, inputs: tuple[list[Tensor], str, list[Any]], output: list[Tensor]) -> None:
    ctx.call = _parse(inputs[1])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[list[Tensor | None], None, None]:
    op = ctx.call.options.get("op", "attention")
    raise Error(Status.UNSUPPORTED, f"attnc has no backward pass for the op {op}: call it under torch.no_grad()")


compute.register_autograd(_differentiate, setup_context=_save)


def needs_gradient(tensors: dict[str, Tensor]) -> str | None:
    """The name of a tensor whose gradient autograd would want."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                return name
    return None


def is_watched(tensors: Iterable[Tensor]) -> bool:
    """Whether any part of PyTorch must see the call. If none does, the dispatcher would only cost time."""
    if torch.compiler.is_compiling():
        return True
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or (records and tensor.requires_grad):
            return True
    private = torch._C
    return (
        private._len_torch_dispatch_stack() > 0 or private._are_functorch_transforms_active() or private._is_tracing()
    )


def apply(
    tensors: dict[str, Tensor],
    options: dict[str, Any],
    scalars: dict[str, Any],
    results: dict[str, str],
    written: list[str],
) -> list[Tensor]:
    """Returns new tensors of the names and types in `results`, and changes those of `tensors` that are `written`."""
    if not is_watched(tensors.values()):
        return _launch_results(tensors, options, scalars, results)
    if not written:
        call = repr((tuple(tensors), tuple(scalars), options, results))
        return torch.ops.attnc.compute.default(list(tensors.values()), call, list(scalars.values()))
    if name := needs_gradient(tensors):
        raise Error(Status.UNSUPPORTED, f"{name} requires a gradient, but {written[0]} is written in place")
    made = _allocate(tensors, options, results)
    inputs = {name: tensor for name, tensor in tensors.items() if name not in written}
    outputs = {name: tensors[name] for name in written} | made
    call = repr(((*inputs, *outputs), tuple(scalars), options, {}))
    torch.ops.attnc.update.default(list(inputs.values()), list(outputs.values()), call, list(scalars.values()))
    return list(made.values())
