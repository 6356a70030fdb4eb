"""attnc on PyTorch tensors: in place, on their device and its current stream."""

import os
import threading
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch

from ._core import Arguments, Context, Error, Option, Plan, Problem, Status, Tensor

__all__ = ["attention", "run"]

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "f32": torch.float32,
    "fp8-e4m3fn": torch.float8_e4m3fn,
    "fp8-e4m3fnuz": torch.float8_e4m3fnuz,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_OPTION_TYPES = (int, float, str, tuple, list)
# The keys that a tensor's sizes imply, from its last axis to its first.
_MATRICES = {
    "q": ("head_dim", "heads", "seq_q", "batch"),
    "k": (None, "kv_heads", "seq_k"),
    "v": ("v_head_dim", "kv_heads"),
    "x": ("head_dim", "heads"),
    "k_new": ("head_dim",),
    "out_a": ("head_dim",),
    "out_parts": ("head_dim",),
}
_WORKSPACE_ALIGNMENT = 256
_MAX_CALLS = 1024

# Contexts and plans last as long as the process, since a captured graph may replay a plan's kernels at any time.
_contexts: dict[str, Context] = {}
_plans: dict[tuple[str, bytes], Plan] = {}
# Two threads must not register one tensor with the simulator at once.
_simulator_lock = threading.Lock()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: dict[tuple[Any, ...], _Call] = {}


_thread = _ThreadState()


def _dtype_name(name: str, dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise Error(Status.UNSUPPORTED, f"the dtype of {name} is {dtype}, which attnc does not take")
    return _DTYPE_NAMES[dtype]


def _context_for(tensors: dict[str, torch.Tensor]) -> Context:
    first, device = next((name, tensor.device) for name, tensor in tensors.items())
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise Error(Status.INVALID, f"{name} is on {tensor.device}, but {first} is on {device}")
    if device.type == "cuda":
        name = f"{'hip' if torch.version.hip else 'cuda'}:{device.index}"
    elif device.type != "cpu":
        raise Error(Status.UNSUPPORTED, f"{first} is on {device}, but must be on an AMD or NVIDIA GPU")
    elif not (name := os.environ.get("ATTNC_DEVICE", "").strip().lower()).startswith("sim:"):
        raise Error(
            Status.NO_DEVICE,
            f"{first} is on the CPU: move it to a GPU, or set ATTNC_DEVICE=sim:gfx942 to run on the simulator",
        )
    return _contexts.get(name) or _contexts.setdefault(name, Context(name))


def _implied_options(tensors: dict[str, torch.Tensor]) -> dict[str, Option]:
    options: dict[str, Option] = {}
    for name, keys in _MATRICES.items():
        if name in tensors:
            sizes = zip(keys, reversed(tensors[name].shape), strict=False)
            options |= {key: size for key, size in sizes if key and key not in options}
    if "rotary_cos" in tensors and tensors["rotary_cos"].ndim:
        options["rotary_dim"] = 2 * tensors["rotary_cos"].shape[-1]
    for name in tensors.keys() & {"q", "out_a", "out_parts"}:
        options["dtype"] = _dtype_name(name, tensors[name].dtype)
    return options


def _host_span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel()))


class _Call:
    """All of a call but its addresses and scalar values, worked out once for each set of shapes and options."""

    def __init__(
        self,
        tensors: dict[str, torch.Tensor],
        options: dict[str, Any],
        scalars: dict[str, float],
        wanted: Sequence[str],
    ) -> None:
        self.context = _context_for(tensors)
        self.device = next(iter(tensors.values())).device
        self.on_gpu = self.device.type == "cuda"
        given = [Tensor(name, _dtype_name(name, t.dtype), t.shape, t.stride()) for name, t in tensors.items()]
        self.options = _implied_options(tensors) | options
        # An operand that is named again replaces the earlier one.
        own = options.get("operand") or []
        self.options["operand"] = [
            *wanted,
            *([own] if isinstance(own, str) else own),
            *(f"{tensor.name}:{tensor.dtype}:{len(tensor.shape)}" for tensor in given),
        ]
        self.plans: dict[bool, tuple[Plan, int]] = {}
        plan = self._find_plan(unaligned=False)
        outputs = [
            Tensor(info.name, info.dtype, info.shape)
            for info in plan.tensors(Arguments(given, scalars))
            if info.is_output and info.name not in tensors and (info.name in wanted or not info.optional)
        ]
        self.outputs = [(output.name, output.shape, _DTYPES[output.dtype]) for output in outputs]
        self.arguments = Arguments(given + outputs, scalars)

    def _find_plan(self, unaligned: bool) -> Plan:
        problem = Problem(**(self.options | {"unaligned": True} if unaligned else self.options))
        key = self.context.device, problem.digest(self.context.target)
        return _plans.get(key) or _plans.setdefault(key, Plan(self.context, problem))

    def launch(self, tensors: dict[str, torch.Tensor], unaligned: bool) -> None:
        if unaligned not in self.plans:
            plan = self._find_plan(unaligned)
            self.plans[unaligned] = plan, plan.workspace(self.arguments)
        plan, size = self.plans[unaligned]
        address = 0
        if size:
            workspace = torch.empty(size + _WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=self.device)
            address = workspace.data_ptr() + -workspace.data_ptr() % _WORKSPACE_ALIGNMENT
        if self.on_gpu:
            # The public torch.cuda.current_stream costs several microseconds more.
            plan.launch(self.arguments, address, size, torch._C._cuda_getCurrentRawStream(self.device.index))
            return
        spans = [range(address, address + size), *map(_host_span, tensors.values())]
        with _simulator_lock, self.context.registered(spans):
            plan.launch(self.arguments, address, size)


def _run(named: dict[str, Any], scalars: dict[str, float], wanted: tuple[str, ...]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    options: dict[str, Any] = {}
    signature: list[Any] = [wanted, *scalars]
    for name, value in named.items():
        if isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                raise Error(Status.UNSUPPORTED, f"{name} requires a gradient, which attnc.torch does not record")
            tensors[name] = value
            place = os.environ.get("ATTNC_DEVICE") if value.is_cpu else value.device
            signature.append((name, value.shape, value.stride(), value.dtype, place))
        elif value is not None:
            if name in _MATRICES or not isinstance(value, _OPTION_TYPES):
                raise Error(
                    Status.INVALID, f"{name} must be a tensor or a key's value, but is a {type(value).__name__}"
                )
            options[name] = value
            signature.append((name, repr(value) if isinstance(value, list) else value))
    calls, key = _thread.calls, tuple(signature)
    call = calls.get(key)
    if call is None:
        if not tensors:
            raise Error(Status.INVALID, "no tensor is given")
        if len(calls) >= _MAX_CALLS:
            calls.clear()
        call = calls[key] = _Call(tensors, options, scalars, wanted)
    for name, shape, dtype in call.outputs:
        tensors[name] = torch.empty(shape, dtype=dtype, device=call.device)
    call.arguments.set_addresses([tensor.data_ptr() for tensor in tensors.values()])
    if scalars:
        call.arguments.set_scalars(scalars)
    try:
        call.launch(tensors, False)
    except Error as error:
        if error.status != Status.MISALIGNED:
            raise
        call.launch(tensors, True)
    return tensors


def run(
    *, outputs: Sequence[str] = (), scalars: dict[str, float] | None = None, **named: torch.Tensor | Option
) -> dict[str, torch.Tensor]:
    """Runs any op, and returns all its tensors by name.

    A tensor among `named` is the op's tensor of that name, and any other value sets the `.attn` key of that name. An
    output that is not given is allocated: an optional one only if `outputs` names it. `scalars` are launch arguments,
    whose values need no new plan.
    """
    return _run(named, scalars or {}, tuple(outputs))


@overload
def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, return_lse: Literal[False] = False, **more: Any
) -> torch.Tensor: ...


@overload
def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, return_lse: Literal[True], **more: Any
) -> tuple[torch.Tensor, torch.Tensor]: ...


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    **more: Any,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Softmax attention of q [B, Sq, H, D] over k [B, Sk, Hk, D] and v [B, Sk, Hk, Dv].

    Returns out [B, Sq, H, Dv] and, if asked, the log-sum-exp [B, H, Sq]. The causal mask is anchored bottom-right.
    `more` is as for `run`: `out=buffer` writes in place, and `operand="out:f32"` picks the result's type.
    """
    scalars = more.pop("scalars", None) or {}
    if scale is not None:
        scalars = {**scalars, "scale": scale}
    tensors = _run({"q": q, "k": k, "v": v, "causal": causal, **more}, scalars, ("lse",) if return_lse else ())
    return (tensors["out"], tensors["lse"]) if return_lse else tensors["out"]
