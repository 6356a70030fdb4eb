"""Launches on PyTorch tensors: in place, on their device and its current stream. Autograd and tracing see nothing."""

import math
import os
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ._core import Arguments, Context, Error, Option, Plan, Problem, Status, Tensor, option_words
from ._hip import bound_runtime

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "f32": torch.float32,
    "fp8-e4m3fn": torch.float8_e4m3fn,
    "fp8-e4m3fnuz": torch.float8_e4m3fnuz,
    "fp8-e5m2": torch.float8_e5m2,
    "i8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}
HALF_TYPES = (torch.bfloat16, torch.float16)
# Each makes k and v a cache.
CACHE_TENSORS = frozenset(("k_new", "cache_seqlens", "cache_batch_idx", "block_table", "kv_indptr", "key_slots"))
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# For each op, the keys that a tensor's sizes imply, from its last axis to its first.
_QUERY = ("head_dim", "heads", "seq_q", "batch")
_IMPLIED: dict[str, dict[str, tuple[str | None, ...]]] = {
    "attention": {"q": _QUERY, "k": (None, "kv_heads", "seq_k"), "v": ("v_head_dim",)},
    "gated-delta": {"q": _QUERY, "v": ("v_head_dim", "v_heads")},
    "gated-delta-scan": {"k": _QUERY, "u": ("v_head_dim", "v_heads")},
    "causal-conv": {"x": ("channels", "seq_q", "batch"), "weight": ("conv_width",)},
    "gated-norm": {"x": _QUERY},
    "indexer": {"q": _QUERY, "k": (None, None, "seq_k")},
    "merge": {"out_a": _QUERY, "out_parts": _QUERY},
    "quantise": {"x": _QUERY},
    "quantize": {"x": _QUERY},
    "append": {"k_new": ("head_dim", "kv_heads"), "v_new": ("v_head_dim",)},
}
_LAID_OUT_LIKE = {"out": "q", "out_residual": "q", "dq": "q", "dk": "k", "dv": "v"}
_HINTS = ("batch", "seq_q", "seq_k", "page_size")
# With these options no size becomes a hint, so an engine's steps all take the plans of its warm-up.
UNHINTED = dict.fromkeys(("batch", "seq_q", "seq_k"))
_MAX_HINT = 2**30 - 1
_WORKSPACE_ALIGNMENT = 256
_MAX_CALLS = 1024
_NARROW_WINDOW = 256
# The workspaces that hold lists of work, by the call and by whether its plan is the unaligned one.
Lists = dict[tuple["_Call", bool], torch.Tensor]


def dtype_name(name: str, dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise Error(Status.UNSUPPORTED, f"the dtype of {name} is {dtype}, which attnc does not take")
    return _DTYPE_NAMES[dtype]


def _file_text(options: dict[str, Option]) -> str:
    return "".join(f"{key} = {' '.join(word.split())}\n" for key, word in option_words(options))


class _Plans:
    """They last as long as the process, since a captured graph may replay a plan's kernels at any time."""

    def __init__(self) -> None:
        self.no_compile = False
        self.lost_residual = False  # some forward pass left its out_residual unwritten, so none can be trusted
        self.contexts: dict[tuple[str, bool], Context] = {}
        self.by_digest: dict[tuple[str, bytes], Plan] = {}
        self.of_any_size: dict[tuple[str, bytes], Plan] = {}
        self.problems: dict[bytes, dict[str, Option]] = {}

    def context(self, device: str) -> Context:
        place = device, self.no_compile
        if known := self.contexts.get(place):
            return known
        runtime = bound_runtime(torch._C.__file__) if device.startswith("hip:") else None
        return self.contexts.setdefault(place, Context(device, no_compile=place[1], hip_library=runtime))

    def find(self, device: str, options: dict[str, Option], brings_window: bool) -> Plan:
        context = self.context(device)
        problem = Problem(**options)
        digest = context.digest(problem)
        if known := self.by_digest.get((device, digest)):
            return known
        hints: dict[str, Option] = dict.fromkeys(_HINTS)
        if brings_window:
            hints["window"] = (-1, -1)
        unhinted = device, Problem(**(options | hints)).digest(context.target)
        try:
            plan = Plan(context, problem)
        except Error as error:
            if error.status != Status.NOT_COMPILED or unhinted not in self.of_any_size:
                raise
            plan = self.of_any_size[unhinted]
        self.of_any_size.setdefault(unhinted, plan)
        self.problems[digest] = options
        return self.by_digest.setdefault((device, digest), plan)

    def save(self, folder: Path) -> list[Path]:
        folder.mkdir(parents=True, exist_ok=True)
        paths = []
        for digest, options in list(self.problems.items()):
            paths.append(folder / f"{options.get('op', 'attention')}-{digest[:6].hex()}.attn")
            paths[-1].write_text(_file_text(options), encoding="utf-8")
        return paths


plans = _Plans()
# Two threads must not register one tensor with the simulator at once.
_simulator_lock = threading.Lock()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: dict[tuple[Any, ...], _Call] = {}
        self.last: tuple[_Call, list[int], dict[str, float]]
        self.shortcuts: dict[tuple[Any, ...], tuple[Any, ...]] = {}


_thread = _ThreadState()


def common_device(tensors: dict[str, torch.Tensor]) -> torch.device:
    first, device = next((name, tensor.device) for name, tensor in tensors.items())
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise Error(Status.INVALID, f"{name} is on {tensor.device}, but {first} is on {device}")
    return device


def _device_name(first: str, device: torch.device) -> str:
    if device.type == "cuda":
        return f"{'hip' if torch.version.hip else 'cuda'}:{device.index}"
    if device.type != "cpu":
        raise Error(Status.UNSUPPORTED, f"{first} is on {device}, but must be on an AMD or NVIDIA GPU")
    if not (name := os.environ.get("ATTNC_DEVICE", "").strip().lower()).startswith("sim:"):
        raise Error(
            Status.NO_DEVICE,
            f"{first} is on the CPU: move it to a GPU, or set ATTNC_DEVICE=sim:gfx942 to run on the simulator",
        )
    return name


def _implied_options(op: str, tensors: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    types = []
    for name, keys in _IMPLIED.get(op.lower().replace("_", "-"), {}).items():
        if name in tensors:
            options |= {key: size for key, size in zip(keys, reversed(tensors[name].shape), strict=False) if key}
            types.append((name, tensors[name].dtype))
    if types:
        options["dtype"] = dtype_name(*min(types, key=lambda named: named[1] not in HALF_TYPES))
    # The host cannot see the lengths of packed sequences, so their mean is the hint.
    for name, hint in (("cu_seqlens", "seq_q"), ("cu_seqlens_q", "seq_q"), ("cu_seqlens_k", "seq_k")):
        if name in tensors and hint in options:
            options["batch"] = max(tensors[name].numel() - 1, 1)
            options[hint] = -(-options[hint] // options["batch"])
    if op.lower() != "indexer" and "cu_seqlens_q" in tensors and not CACHE_TENSORS.isdisjoint(tensors):
        options.pop("seq_q", None)  # one plan suits every such batch
    if "block_table" in tensors and tensors["block_table"].dim() and "seq_k" in options:
        options["page_size"] = options["seq_k"]
        options["seq_k"] = min(options["seq_k"] * tensors["block_table"].shape[-1], _MAX_HINT)
    elif "kv_page_indices" in tensors and "seq_k" in options:
        options["page_size"], pages = options["seq_k"], tensors["kv_page_indices"].numel()
        options["seq_k"] = min(options["seq_k"] * pages // max(options.get("batch", 1), 1), _MAX_HINT)
    if "q_rope" in tensors and tensors["q_rope"].dim() and "head_dim" in options:
        options["v_head_dim"] = options["head_dim"]
        options["head_dim"] += tensors["q_rope"].shape[-1]
    if "rotary_cos" in tensors and tensors["rotary_cos"].dim():
        options["rotary_dim"] = 2 * tensors["rotary_cos"].shape[-1]
    return options


def _as_list(option: Any) -> list[str]:
    return [option] if isinstance(option, str) else list(option or ())


def _declarations(tensors: dict[str, Any], options: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
    """The key `tensor` names the caller's own tensors. An operand that is named again replaces the earlier one."""
    own = [word.partition(":")[0] for word in _as_list(options.get("tensor"))]
    words = {name: f"{name}:{dtype_name(name, tensor.dtype)}:{tensor.dim()}" for name, tensor in tensors.items()}
    operands = *wanted, *_as_list(options.get("operand")), *(words[name] for name in words if name not in own)
    return {
        "operand": list({word.partition(":")[0]: word for word in operands}.values()),  # a file may name each only once
        "tensor": [words.get(name, name) for name in own],
    }


def _problem_options(
    device_name: str, tensors: dict[str, Any], options: dict[str, Any], wanted: Sequence[str]
) -> dict[str, Option]:
    if options.get("lse_terms") == 2:  # its rank says so, and is that of the first tensor
        wanted = [f"{word}:{next(iter(tensors.values())).dim()}" if word == "lse:f32" else word for word in wanted]
    implied = _implied_options(str(options.get("op", "attention")), tensors)
    whole = implied | options | _declarations(tensors, options, wanted)
    for own in ("keep_layout", "lse_terms"):
        whole.pop(own, None)
    rounding = whole.pop("round_on_gfx942", None)  # AITER's choice holds for that chip alone
    if rounding and plans.context(device_name).target == "gfx942":
        whole["round"] = rounding
    return whole


def problem_text(tensors: dict[str, torch.Tensor], options: dict[str, Any]) -> str:
    """The `.attn` file of such a launch."""
    name = _device_name(next(iter(tensors)), common_device(tensors))
    return _file_text(_problem_options(name, tensors, options, ()))


class Outline(NamedTuple):
    """All of a tensor that a problem depends on."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)


def outline(tensor: torch.Tensor) -> Outline:
    """A symbolic size gives its example's value, which unlike `int` puts no condition on the trace."""
    sizes: Any = tensor.shape
    return Outline(tensor.dtype, tuple([size if type(size) is int else size.node.hint or 1 for size in sizes]))


def check(device: torch.device, tensors: dict[str, Outline], options: dict[str, Any], wanted: Sequence[str]) -> None:
    """Raises unless the device offers the problem of such a launch. It compiles nothing."""
    name = _device_name(next(iter(tensors)), device)
    Problem(**_problem_options(name, tensors, options, wanted)).check(plans.context(name).target)


def output_strides(
    name: str, shape: Sequence[int], tensors: dict[str, torch.Tensor], options: dict[str, Any]
) -> list[int]:
    """Contiguous, or with `keep_layout` in the order in which the matching input's axes lie in memory."""
    order = list(range(len(shape)))
    like = tensors.get(_LAID_OUT_LIKE.get(name, "")) if options.get("keep_layout") else None
    if like is not None and like.dim() == len(shape) > 0:
        dense = torch.empty_like(like, device="meta").stride()  # which settles broadcast axes as PyTorch does
        for axis in range(1, len(shape) - 1):  # torch.compile cannot trace `sorted` over symbolic strides
            place = axis
            while place and dense[order[place - 1]] < dense[axis]:
                place -= 1
            order.insert(place, order.pop(axis))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        largest = max if isinstance(shape[axis], int) else torch.sym_max  # PyTorch 2.11 cannot trace that on numbers
        strides[axis], step = step, step * largest(shape[axis], 1)
    return strides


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
        self.device = common_device(tensors)
        self.device_name = _device_name(next(iter(tensors)), self.device)
        self.on_gpu = self.device.type == "cuda"
        given = [Tensor(name, dtype_name(name, t.dtype), t.shape, t.stride()) for name, t in tensors.items()]
        self.options = _problem_options(self.device_name, tensors, options, wanted)
        self.brings_window = {"window_left", "window_right"} <= scalars.keys()
        plan = plans.find(self.device_name, self.options, self.brings_window)
        wanted = [word.partition(":")[0] for word in wanted]
        taken = plan.tensors(Arguments(given, scalars))
        outputs = [
            Tensor(info.name, info.dtype, info.shape, output_strides(info.name, info.shape, tensors, options))
            for info in taken
            if info.is_output and info.name not in tensors and (info.name in wanted or not info.optional)
        ]
        self.written = [info.name for info in taken if info.is_output and info.name in tensors]
        self.outputs = [(output.name, output.shape, output.strides, DTYPES[output.dtype]) for output in outputs]
        self.arguments = Arguments(given + outputs, scalars)
        self.plans = {False: (plan, plan.workspace(self.arguments))}

    def launch(self, tensors: Collection[torch.Tensor], scalars: dict[str, float], lists: Lists | None = None) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        self.arguments.set_addresses(addresses)
        if scalars:
            self.arguments.set_scalars(scalars)
        _thread.last = self, addresses, scalars
        try:
            self._enqueue(tensors, False, lists)
        except Error as error:
            if error.status != Status.MISALIGNED:
                raise
            self._enqueue(tensors, True, lists)

    def _enqueue(self, tensors: Collection[torch.Tensor], unaligned: bool, lists: Lists | None) -> None:
        if unaligned not in self.plans:
            plan = plans.find(self.device_name, self.options | {"unaligned": True}, self.brings_window)
            self.plans[unaligned] = plan, plan.workspace(self.arguments)
        plan, size = self.plans[unaligned]
        workspace = None
        if lists is not None:
            workspace = lists.get((self, unaligned))
            self.arguments.set_scalars({"reuse_block_lists": int(workspace is not None)})
        if size and workspace is None:
            workspace = torch.empty(size + _WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=self.device)
        address = 0 if workspace is None else workspace.data_ptr() + -workspace.data_ptr() % _WORKSPACE_ALIGNMENT
        if self.on_gpu:
            # The public torch.cuda.current_stream costs several microseconds more.
            plan.launch(self.arguments, address, size, torch._C._cuda_getCurrentRawStream(self.device.index))
        else:
            spans = [range(address, address + size), *map(_host_span, tensors)]
            with _simulator_lock, plan.context.registered(spans):
                plan.launch(self.arguments, address, size)
        if lists is not None and workspace is not None:
            lists[self, unaligned] = workspace


def _is_narrow(options: dict[str, Any], scalars: dict[str, float]) -> bool:
    if options.get("window") != (-1, -1) or "window_right" not in scalars:
        return False
    left, right = scalars["window_left"], 0 if options.get("causal") else scalars["window_right"]
    return isinstance(left, int) and isinstance(right, int) and min(left, right) >= 0 and left + right <= _NARROW_WINDOW


def launch(
    tensors: dict[str, torch.Tensor],
    options: dict[str, Any],
    scalars: dict[str, float],
    wanted: tuple[str, ...] = (),
    lists: Lists | None = None,
) -> None:
    """Adds to `tensors` the outputs that it lacks: the required ones, and those in `wanted`, each NAME or NAME:TYPE.

    Launches whose offsets, lengths, window and mask are equal may pass the same `lists`, at first empty. The first of
    each shape then lists the work for the others.
    """
    if lists is not None:
        scalars = scalars | {"reuse_block_lists": 0}
    if "window_left" in scalars and _is_narrow(options, scalars):  # it gets a schedule of its own
        options = options | {"window": (0, 0)}
    signature: list[Any] = [wanted, repr(options), *scalars]
    for name, tensor in tensors.items():
        signature += name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    if tensor.is_cpu:
        signature.append(os.environ.get("ATTNC_DEVICE"))
    calls, key = _thread.calls, tuple(signature)
    call = calls.get(key)
    if call is None:
        if len(calls) >= _MAX_CALLS:
            calls.clear()
        call = calls[key] = _Call(tensors, options, scalars, wanted)
    for name, shape, strides, dtype in call.outputs:
        tensors[name] = torch.empty_strided(shape, strides, dtype=dtype, device=call.device)
    call.launch(tensors.values(), scalars, lists)
    for name in call.written:  # so that autograd notices if it had saved the old contents
        torch.autograd.graph.increment_version(tensors[name])


def launch_through_views(
    function: Callable[..., torch.Tensor], tensors: list[torch.Tensor], options: tuple[Any, ...]
) -> torch.Tensor:
    """Gives `function(*tensors, *options)`, which makes one launch and returns its only output.

    If the function made nothing but views around the launch, later calls with the same layouts skip it, since each view
    costs the host about a microsecond.
    """
    signature: list[Any] = [options, os.environ.get("ATTNC_DEVICE") if tensors[0].is_cpu else None]
    for tensor in tensors:
        signature += tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    shortcuts, key = _thread.shortcuts, tuple(signature)
    if known := shortcuts.get(key):
        call, scalars, shape, strides, dtype = known
        out = torch.empty_strided(shape, strides, dtype=dtype, device=call.device)
        call.launch([*tensors, out], scalars)
        return out
    out = function(*tensors, *options)
    call, addresses, scalars = _thread.last
    if addresses == [tensor.data_ptr() for tensor in (*tensors, out)]:
        if len(shortcuts) >= _MAX_CALLS:
            shortcuts.clear()
        shortcuts[key] = call, scalars, out.shape, out.stride(), out.dtype
    return out
