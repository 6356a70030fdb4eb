"""The torch.library ops that autograd, torch.func, torch.compile and torch.export see.

An op's `call` is the text of a Python tuple: the names of its tensors and scalars, its keys, and its results' types.
"""

import ast
import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._core import Error, Status
from ._dtensor import apply_to_shards
from ._launch import CACHE_TENSORS, DTYPES, HALF_TYPES, common_device, launch, output_strides, plans
from ._numbers import plain_values

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_RESIDUAL = "out_residual"


class Call(NamedTuple):
    tensor_names: tuple[str, ...]
    scalar_names: tuple[str, ...]
    options: dict[str, Any]
    results: dict[str, str]


@functools.lru_cache(maxsize=1024)
def parse_call(call: str) -> Call:
    return Call(*ast.literal_eval(call))


def whole_rows(tensor: Tensor) -> Tensor:
    """A copy, if the last stride is not 1."""
    return tensor if tensor.dim() == 0 or tensor.stride(-1) == 1 else tensor.contiguous()


def _bias_gradient_shape(tensors: dict[str, Tensor], options: dict[str, Any]) -> tuple[int, ...]:
    """The kernel sums over a bias's missing axes with atomic additions, unless it must be deterministic."""
    q, k, bias = tensors["q"].shape, tensors["k"].shape, tensors["bias"].shape
    if (options.get("deterministic") or options.get("batch_invariant")) and len(q) == 4:
        return q[0], q[2], q[1], k[1]
    return (1,) * (4 - len(bias)) + tuple(bias)


def _result_shape(name: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> tuple[int, ...]:
    """The C API gives these too, but not for symbolic sizes. Tensors of a wrong rank are left for it to refuse."""
    if name == "dbias" and "bias" not in options.get("tensor", ()):
        return _bias_gradient_shape(tensors, options)
    if name.startswith("d"):
        return tuple(tensors[name[1:]].shape)
    if "x" in tensors and "op" in options:
        return tuple(tensors["x"].shape)
    if options.get("op") == "indexer":
        return (*tensors["q"].shape[:-2], options["top_k"])
    q = tensors["out_a" if options.get("op") == "merge" else "q"].shape
    v = tensors["v"].shape if "v" in tensors else (options["v_head_dim"],) if options.get("v_head_dim") else q
    if name == "lse":
        return (*q[:-3], *q[-2:-1], *q[-3:-2], *((2,) if options.get("lse_terms") == 2 else ()))
    if name in ("final_state", "checkpoints"):
        sequences = (tensors["cu_seqlens"].numel() - 1,) if "cu_seqlens" in tensors else q[:1]
        sequences = tensors["checkpoint_offsets"].shape if name == "checkpoints" else sequences
        sizes = (*v[-1:], *q[-1:]) if options.get("state_v_first") else (*q[-1:], *v[-1:])
        return (*sequences, *v[-2:-1], *sizes)
    return tuple(v) if options.get("op") == "gated-delta" else (*q[:-1], *v[-1:])


def _allocate(tensors: dict[str, Tensor], options: dict[str, Any], results: dict[str, str]) -> dict[str, Tensor]:
    device = common_device(tensors)
    made = {}
    for name, dtype in results.items():
        shape = _result_shape(name, tensors, options)
        strides = output_strides(name, shape, tensors, options)
        made[name] = torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=device)
    return made


def _launch_results(
    tensors: dict[str, Tensor], options: dict[str, Any], scalars: dict[str, Any], results: dict[str, str]
) -> list[Tensor]:
    if options.get("backward"):
        tensors = tensors | _allocate(tensors, options, results)
        if plans.lost_residual and _RESIDUAL not in options.get("tensor", ()):
            tensors.pop(_RESIDUAL, None)
    else:
        tensors = tensors.copy()
    try:
        launch(tensors, options, scalars, tuple(f"{name}:{dtype}" for name, dtype in results.items()))
    except Error as error:
        if error.status != Status.NOT_COMPILED or _RESIDUAL not in results:
            raise
        # A bundle may hold the forward pass without its residual, which the backward pass can do without.
        rest = {name: dtype for name, dtype in results.items() if name != _RESIDUAL}
        tensors |= zip(rest, _launch_results(tensors, options, scalars, rest), strict=True)
        tensors |= _allocate(tensors, options, {_RESIDUAL: results[_RESIDUAL]})
        plans.lost_residual = True
    return [tensors[name] for name in results]


def _launch_call(tensors: list[Tensor], call: str, scalars: list[Any]) -> list[Tensor]:
    parsed = parse_call(call)
    named = dict(zip(parsed.tensor_names, tensors, strict=True))
    return _launch_results(named, parsed.options, dict(zip(parsed.scalar_names, scalars, strict=True)), parsed.results)


@torch.library.custom_op(
    "attnc::compute", mutates_args=(), schema="(Tensor[] inputs, str call, Scalar[] scalars) -> Tensor[]"
)
def compute(inputs: list[Tensor], call: str, scalars: list[Any]) -> list[Tensor]:
    return _launch_call(inputs, call, scalars)


@compute.register_fake
def _compute_fake(inputs: list[Tensor], call: str, scalars: list[Any]) -> list[Tensor]:
    parsed = parse_call(call)
    named = dict(zip(parsed.tensor_names, inputs, strict=True))
    return list(_allocate(named, parsed.options, parsed.results).values())


@torch.library.custom_op(
    "attnc::update",
    mutates_args=("written",),
    schema="(Tensor[] inputs, Tensor(a!)[] written, str call, Scalar[] scalars) -> ()",
)
def update(inputs: list[Tensor], written: list[Tensor], call: str, scalars: list[Any]) -> None:
    _launch_call([*inputs, *written], call, scalars)


def needs_gradient(tensors: dict[str, Tensor]) -> str | None:
    """The name of a tensor whose gradient autograd would want."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                return name
    return None


def is_watched(tensors: Iterable[Tensor]) -> bool:
    """Whether any part of PyTorch must see the call. If none does, the dispatcher would only cost time."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return True
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or tensor.is_neg() or (records and tensor.requires_grad):
            return True
    private = torch._C
    return (
        private._len_torch_dispatch_stack() > 0 or private._are_functorch_transforms_active() or private._is_tracing()
    )


def _saved_results(
    tensors: dict[str, Tensor], options: dict[str, Any], scalars: dict[str, Any], results: dict[str, str]
) -> dict[str, str]:
    """What the backward pass will need of a call that records gradients, besides `out`."""
    if "op" in options or "out" not in results or not needs_gradient(tensors):
        return {}
    is_rounded = results["out"] in ("bf16", "fp16") and str(options.get("delta_from", "auto")).lower() == "auto"
    trains = tensors["k"].dtype in HALF_TYPES and not any(name in CACHE_TENSORS for name in tensors)
    trains = trains and ("v" in tensors or "key_indices" in tensors) and "q_rope" not in tensors
    trains = trains and str(options.get("compute", "native")).lower() == "native"
    if is_rounded and trains and _RESIDUAL not in tensors and _RESIDUAL not in scalars:
        return {"lse": "f32", _RESIDUAL: "bf16"}
    return {"lse": "f32"}


def apply(
    tensors: dict[str, Tensor],
    options: dict[str, Any],
    scalars: dict[str, Any],
    results: dict[str, str],
    written: list[str],
) -> list[Tensor]:
    """Returns new tensors of the names and types in `results`, and changes those of `tensors` that are `written`."""
    options, scalars = plain_values(options), plain_values(scalars)
    if not is_watched(tensors.values()):
        return _launch_results(tensors, options, scalars, results)
    for name, tensor in tensors.items():
        if tensor.is_nested:
            raise Error(Status.UNSUPPORTED, f"{name} is a nested tensor, which only attention's q, k and v may be")
        if hasattr(tensor, "device_mesh"):
            return apply_to_shards(apply, name, tensors, options, scalars, results, written)
    # A custom op would drop the tangent. torch.func hides it here, but asks for a derivative later.
    if forward_ad._current_level >= 0 and (written or not torch._C._are_functorch_transforms_active()):
        for name, tensor in tensors.items():
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise Error(Status.UNSUPPORTED, f"{name} has a tangent, but attnc has no forward-mode derivative")
    if torch.jit.is_tracing():
        call = repr((tuple(tensors), options, results, written))
        return torch.ops.attnc.traced.default(list(tensors.values()), call, json.dumps(scalars))
    if not written:
        saved = _saved_results(tensors, options, scalars, results)
        call = repr((tuple(tensors), tuple(scalars), options, results | saved))
        return torch.ops.attnc.compute.default(list(tensors.values()), call, list(scalars.values()))[: len(results)]
    if learner := needs_gradient(tensors):
        raise Error(Status.UNSUPPORTED, f"{learner} requires a gradient, but {written[0]} is written in place")
    made = _allocate(tensors, options, results)
    inputs = {name: tensor for name, tensor in tensors.items() if name not in written}
    outputs = {name: tensors[name] for name in written} | made
    call = repr(((*inputs, *outputs), tuple(scalars), options, {}))
    torch.ops.attnc.update.default(list(inputs.values()), list(outputs.values()), call, list(scalars.values()))
    return list(made.values())


def _apply_traced(tensors: list[Tensor], call: str, scalars: str) -> list[Tensor]:
    names, options, results, written = ast.literal_eval(call)
    return apply(dict(zip(names, tensors, strict=True)), options, json.loads(scalars), results, written)


# torch.jit.trace cannot record a list of scalars, so it sees this op in place of the other two.
torch.library.define("attnc::traced", "(Tensor(a!)[] tensors, str call, str scalars) -> Tensor[]")
torch.library.impl("attnc::traced", "CompositeImplicitAutograd", _apply_traced)
