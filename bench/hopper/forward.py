"""Times forward attention on a Hopper GPU: attnc and its peers, in one process and on the same tensors.

FLOPs count only visible query-key pairs. A result that fails its check stops the run.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from timing import ERROR_LIMIT, Run, describe_machine, normal, replayed, time_in_turns, worst_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnc.torch


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    causal: bool = False

    def visible(self, sample: torch.Tensor | int, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return key <= query if self.causal else (key >= 0) & (query >= 0)

    def rule(self, scores: torch.Tensor, sample: int, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return scores.where(self.visible(sample, query, key), -math.inf)

    def flops(self) -> int:
        index = torch.arange(self.length, device="cuda")
        pairs = sum(int(self.visible(sample, index[:, None], index).sum()) for sample in range(self.batch))
        return 4 * self.heads * self.head_dim * pairs


CASES = {
    "flux": Case(1, 24, 24, 4608, 128),
    "long": Case(1, 16, 16, 16384, 128),
    "llama": Case(1, 32, 8, 8192, 128, causal=True),
    "d64": Case(4, 32, 32, 4096, 64),
    "d64-causal": Case(4, 32, 32, 4096, 64, causal=True),
    "d256": Case(4, 8, 8, 4096, 256),
    "d256-causal": Case(4, 8, 8, 4096, 256, causal=True),
    "s1024": Case(16, 16, 16, 1024, 128),
    "s1024-causal": Case(16, 16, 16, 1024, 128, causal=True),
}
OTHER_SHAPES = [name for name in CASES if name.startswith(("d64", "d256", "s1024"))]

Contender = Callable[[Case, torch.Tensor, torch.Tensor, torch.Tensor], Run]


def ours(case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Run:
    return lambda: attnc.torch.attention(q, k, v, causal=case.causal)


def sdpa(backend: SDPBackend) -> Contender:
    def prepare(case: Case, *qkv: torch.Tensor) -> Run:
        heads_first = [tensor.transpose(1, 2) for tensor in qkv]

        def run() -> torch.Tensor:
            with sdpa_kernel(backend):
                out = torch.nn.functional.scaled_dot_product_attention(
                    *heads_first, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads
                )
            return out.transpose(1, 2)

        return run

    return prepare


def flex(case: Case, *qkv: torch.Tensor) -> Run:
    heads_first = [tensor.transpose(1, 2) for tensor in qkv]
    blocks = None
    if case.causal:
        blocks = create_block_mask(lambda b, h, i, j: case.visible(b, i, j), case.batch, None, case.length, case.length)
    torch._dynamo.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(*heads_first, block_mask=blocks, enable_gqa=True).transpose(1, 2)


CONTENDERS: dict[str, Contender] = {
    "attnc": ours,
    "cudnn": sdpa(SDPBackend.CUDNN_ATTENTION),
    "flash2": sdpa(SDPBackend.FLASH_ATTENTION),
    "flex": flex,
}


def inputs(case: Case) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    q, k, v = (normal(case.batch, case.length, h, case.head_dim) for h in (case.heads, case.kv_heads, case.kv_heads))
    return q, k, v


def measure(name: str, peers: list[str], rounds: int) -> float:
    """Prints a row, and gives attnc's speed as a multiple of the fastest peer's."""
    case = CASES[name]
    q, k, v = inputs(case)
    runs = {contender: replayed(CONTENDERS[contender](case, q, k, v)) for contender in ["attnc", *peers]}
    for contender, run in runs.items():
        if not (error := worst_error(run(), q, k, v, case.rule)) <= ERROR_LIMIT:
            raise SystemExit(f"{contender} is wrong on {name}: its error is {error:.1e}")
    times, flops = time_in_turns(runs, rounds), case.flops()
    ratio = min(times[peer] for peer in peers) / times["attnc"]
    rates = "".join(f"{contender:>8}{flops / ms / 1e9:5.0f}" for contender, ms in times.items())
    print(f"{name:14}{times['attnc']:7.3f} ms {ratio:6.3f} x {rates} TFLOP/s", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="+", choices=list(CONTENDERS)[1:], default=["cudnn"])
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    print(f"Measured on {describe_machine()}")
    ratios = {name: measure(name, options.peers, options.rounds) for name in options.cases}
    if ratios.keys() >= set(OTHER_SHAPES):
        mean = statistics.geometric_mean(ratios[name] for name in OTHER_SHAPES)
        print(f"Head sizes 64 and 256 and length 1024: {mean:.3f} x in the geometric mean")


if __name__ == "__main__":
    main()
