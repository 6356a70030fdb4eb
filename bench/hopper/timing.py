"""What the Hopper benchmarks share: one timer for all contenders, and the check of what it times."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from triton.testing import do_bench

Run = Callable[[], Any]  # gives a tensor, or a list with one for each sample
# Gives, for one sample and head, the scores of some queries (a column) against all keys (a row). Hidden ones are -inf.
Rule = Callable[[torch.Tensor, int, torch.Tensor, torch.Tensor], torch.Tensor]

ERROR_LIMIT = 6e-3
CHECKED_ROWS = 128


def describe_machine() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def worst_error(out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rule: Rule) -> float:
    """The relative error against fp64 on random rows of the first head, the last and two others; all are [B,S,H,D]."""
    batch, length, heads, size = q.shape
    keys = torch.arange(k.shape[1], device="cuda")
    errors = [] if out.isfinite().all() else [math.inf]
    for index in [0, batch * heads - 1, *torch.randint(batch * heads, (2,)).tolist()]:
        sample, head = divmod(index, heads)
        kv_head = head // (heads // k.shape[2])
        rows = torch.randint(length, (CHECKED_ROWS,), device="cuda")
        scores = q[sample, rows, head].double() @ k[sample, :, kv_head].double().T / math.sqrt(size)
        expected = rule(scores, sample, rows[:, None], keys[None, :]).softmax(-1) @ v[sample, :, kv_head].double()
        errors.append(((out[sample, rows, head] - expected).norm() / expected.norm()).item())
    return max(errors)


def replayed(run: Run) -> Run:
    """The same work from a graph, so that Python's time between launches is not counted."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    for part in out if isinstance(out, list) else [out]:
        part.fill_(math.nan)

    def replay(_owner_of_its_inputs: Run = run) -> Any:
        graph.replay()
        return out

    return replay


def time_in_turns(runs: dict[str, Run], rounds: int) -> dict[str, float]:
    """Median milliseconds, with the L2 cache flushed before each launch.

    These kernels reach the card's power limit, so the clock depends on what ran just before. Hence the warm-up before
    each turn, and an order that reverses each round.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in reversed(runs) if number % 2 else runs:
            times[name].append(do_bench(runs[name], warmup=50, rep=100, return_mode="median"))
    return {name: statistics.median(values) for name, values in times.items()}
