"""Times attention in 8 bits against cuDNN in bf16, and gives each result's error beside SageAttention 2's.

The times of `int8` and `fp8` include the quantising. `stored` and `stored-fp8` get inputs that are FP8 already, and the
second also has `compute="fp8"`. Every error is against fp64 on the bf16 inputs, on the same random rows.
"""

import argparse
import math
from typing import Any

import torch
from forward import CONTENDERS, Case, inputs
from sage_method import LARGEST_E4M3, sage_attention
from timing import CHECKED_ROWS, ERROR_LIMIT, Run, describe_machine, replayed, time_in_turns
from torch import Tensor

import attnc.torch

CASES = {
    "16k": Case(1, 16, 16, 16384, 128),
    "16k-causal": Case(1, 16, 16, 16384, 128, causal=True),
    "32k": Case(1, 12, 12, 32768, 128),
    "32k-causal": Case(1, 12, 12, 32768, 128, causal=True),
    "64k": Case(1, 5, 5, 65536, 128),
}
# Rounding the inputs to FP8 costs what `fp8` loses inside the launch, so they share its limit.
LIMITS = {"cudnn": ERROR_LIMIT, "bf16": ERROR_LIMIT, "stored": 7e-2, "stored-fp8": 7e-2, "int8": 5e-2, "fp8": 7e-2}


def in_fp8(*qkv: Tensor) -> dict[str, Any]:
    given = {}
    for name, tensor in zip("qkv", qkv, strict=True):
        descale = given[f"{name}_descale"] = tensor.abs().max().float()[None] / LARGEST_E4M3
        given[name] = (tensor.float() / descale).to(torch.float8_e4m3fn)
    return given


def prepare(mode: str, case: Case, q: Tensor, k: Tensor, v: Tensor) -> Run:
    if mode == "cudnn":
        return CONTENDERS["cudnn"](case, q, k, v)
    given: dict[str, Any] = in_fp8(q, k, v) if mode.startswith("stored") else {"q": q, "k": k, "v": v}
    given["compute"] = {"stored-fp8": "fp8", "int8": "int8", "fp8": "fp8"}.get(mode)
    return lambda: attnc.torch.attention(**given, causal=case.causal)


def errors_of(outs: dict[str, Tensor], case: Case, *qkv: Tensor) -> dict[str, float]:
    """Over random rows of the first head and the last. "sage" is the emulation's."""
    found: dict[str, list[Tensor]] = {name: [] for name in (*outs, "sage", "expected")}
    scale, keys = case.head_dim**-0.5, torch.arange(case.length, device=qkv[0].device)
    for head in (0, -1):
        q, k, v = (tensor[0, :, head] for tensor in qkv)
        rows = torch.randint(case.length, (4 * CHECKED_ROWS,), device=q.device)
        scores = case.rule(q[rows].double() @ k.double().T * scale, 0, rows[:, None], keys[None])
        found["expected"].append(scores.softmax(-1) @ v.double())
        found["sage"].append(sage_attention(q, k, v, scale, case.causal, rows))
        for name, out in outs.items():
            found[name].append(out[0, rows, head])
    expected = torch.cat(found.pop("expected"))
    errors = {name: ((torch.cat(parts) - expected).norm() / expected.norm()).item() for name, parts in found.items()}
    return errors | {name: math.inf for name, out in outs.items() if not out.isfinite().all()}


def measure(name: str, modes: list[str], rounds: int) -> bool:
    """Prints a row for each mode, and tells whether all kept their limits."""
    case = CASES[name]
    torch.manual_seed(0)
    qkv = inputs(case)
    runs = {mode: replayed(prepare(mode, case, *qkv)) for mode in ["cudnn", *modes]}
    errors = errors_of({mode: run() for mode, run in runs.items()}, case, *qkv)
    wrong = [mode for mode in runs if not errors[mode] <= LIMITS[mode]]
    times = time_in_turns({mode: run for mode, run in runs.items() if mode not in wrong}, rounds)
    flops = 4 * qkv[0].numel() * ((case.length + 1) / 2 if case.causal else case.length)
    for mode in runs:
        ms = times.get(mode, math.nan)
        speed = f"{ms:8.3f} ms {flops / ms / 1e9:5.0f} TFLOP/s {times.get('cudnn', math.nan) / ms:6.3f} x"
        print(f"{name:12}{mode:11}{'WRONG' if mode in wrong else speed:>34}  error {errors[mode]:.4f}")
    print(f"{name:12}{'SageAttention 2, emulated':45}  error {errors['sage']:.4f}", flush=True)
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=list(LIMITS)[1:], default=list(LIMITS)[1:])
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    print(f"Measured on {describe_machine()}")
    kept = [measure(name, options.modes, options.rounds) for name in options.cases]
    if not all(kept):
        raise SystemExit("A result is beyond its limit, and was not timed")


if __name__ == "__main__":
    main()
