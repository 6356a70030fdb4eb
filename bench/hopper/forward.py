"""Times forward attention on a Hopper GPU: attnc and its peers, in one process and on the same tensors.

FLOPs count only visible query-key pairs. A result that fails its check stops the run.
"""

import argparse
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable

import torch
from timing import ERROR_LIMIT, Run, describe_machine, normal, replayed, time_in_turns, worst_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnc.torch

TEXT_TOKENS = 512


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    causal: bool = False
    window: int = 0  # how many keys a query sees, with its own
    softcap: float = 0
    text_lengths: tuple[int, ...] = ()  # of each sample's first TEXT_TOKENS keys, the rest of which are padding
    biased: bool = False  # by one matrix for all samples and heads

    @functools.cached_property
    def bias(self) -> torch.Tensor | None:
        return normal(1, 1, self.length, self.length) if self.biased else None

    @functools.cached_property
    def key_mask(self) -> torch.Tensor | None:
        if not self.text_lengths:
            return None
        key = torch.arange(self.length, device="cuda")
        return (key < torch.tensor(self.text_lengths, device="cuda")[:, None]) | (key >= TEXT_TOKENS)

    def cap(self, scores: torch.Tensor) -> torch.Tensor:
        return self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores

    def visible(self, sample: torch.Tensor | int, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        seen = key <= query if self.causal else (key >= 0) & (query >= 0)
        if self.window:
            seen = seen & (query - key < self.window)
        return seen if self.key_mask is None else seen & self.key_mask[sample, key]

    def rule(self, scores: torch.Tensor, sample: int, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        scores = scores if self.bias is None else scores + self.bias[0, 0, query, key]
        return self.cap(scores).where(self.visible(sample, query, key), -math.inf)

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
    "window": Case(1, 64, 8, 8192, 64, causal=True, window=128),
    "softcap": Case(1, 16, 8, 8192, 256, causal=True, window=4096, softcap=50),
    "padded": Case(4, 24, 24, 4608, 128, text_lengths=(40, 120, 300, 512)),
    "bias": Case(1, 24, 24, 4608, 128, biased=True),
}
OTHER_SHAPES = [name for name in CASES if name.startswith(("d64", "d256", "s1024"))]

Contender = Callable[[Case, torch.Tensor, torch.Tensor, torch.Tensor], Run]


def ours(case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Run:
    window = (case.window - 1, 0) if case.window else None
    return lambda: attnc.torch.attention(
        q, k, v, causal=case.causal, window=window, softcap=case.softcap or None, key_mask=case.key_mask, bias=case.bias
    )


def sdpa(backend: SDPBackend) -> Contender:
    def prepare(case: Case, *qkv: torch.Tensor) -> Run:
        heads_first = [tensor.transpose(1, 2) for tensor in qkv]
        mask = case.bias if case.key_mask is None else case.key_mask[:, None, None, :]

        def run() -> torch.Tensor:
            with sdpa_kernel(backend):
                out = torch.nn.functional.scaled_dot_product_attention(
                    *heads_first, attn_mask=mask, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads
                )
            return out.transpose(1, 2)

        return run

    return prepare


def split(case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Run:
    """An unmasked cuDNN call for each sample. Compacting the keys and joining the results are not timed."""
    if case.key_mask is None:
        raise SystemExit("split needs a case with padding")
    plain = dataclasses.replace(case, text_lengths=())
    calls = [
        CONTENDERS["cudnn"](plain, q[sample, None], k[sample, kept][None], v[sample, kept][None])
        for sample, kept in enumerate(case.key_mask)
    ]
    return lambda: [call() for call in calls]


def flash4(case: Case, *qkv: torch.Tensor) -> Run:
    """From the package flash-attn-4."""
    from flash_attn.cute import flash_attn_func

    window = (case.window - 1, 0) if case.window else (None, None)
    return lambda: flash_attn_func(*qkv, causal=case.causal, window_size=window, softcap=case.softcap)[0]


def flex(case: Case, *qkv: torch.Tensor) -> Run:
    heads_first = [tensor.transpose(1, 2) for tensor in qkv]
    blocks = None
    if case.key_mask is not None or case.causal:
        blocks = create_block_mask(lambda b, h, i, j: case.visible(b, i, j), case.batch, None, case.length, case.length)
    torch._dynamo.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    score = (lambda scores, b, h, i, j: case.cap(scores)) if case.softcap else None
    return lambda: compiled(*heads_first, score_mod=score, block_mask=blocks, enable_gqa=True).transpose(1, 2)


CONTENDERS: dict[str, Contender] = {
    "attnc": ours,
    "cudnn": sdpa(SDPBackend.CUDNN_ATTENTION),
    "flash2": sdpa(SDPBackend.FLASH_ATTENTION),
    "flash4": flash4,
    "flex": flex,
    "split": split,
}


def usual_peers(case: Case) -> list[str]:
    """PyTorch's fastest kernels that can compute the case."""
    if case.window or case.softcap:
        return ["flex"]
    return ["cudnn", "flex", "split"] if case.text_lengths else ["cudnn"]


def inputs(case: Case) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    q, k, v = (normal(case.batch, case.length, h, case.head_dim) for h in (case.heads, case.kv_heads, case.kv_heads))
    return q, k, v


def measure(name: str, peers: list[str], rounds: int) -> float:
    """Prints a row, and gives attnc's speed as a multiple of the fastest peer's."""
    case = CASES[name]
    q, k, v = inputs(case)
    runs = {contender: replayed(CONTENDERS[contender](case, q, k, v)) for contender in ["attnc", *peers]}
    for contender, run in runs.items():
        out = run()
        if (
            not (error := worst_error(torch.cat(out) if isinstance(out, list) else out, q, k, v, case.rule))
            <= ERROR_LIMIT
        ):
            raise SystemExit(f"{contender} is wrong on {name}: its error is {error:.1e}")
    times, flops = time_in_turns(runs, rounds), case.flops()
    ratio = min(times[peer] for peer in peers) / times["attnc"]
    rates = "".join(f"{contender:>8}{flops / ms / 1e9:5.0f}" for contender, ms in times.items())
    print(f"{name:14}{times['attnc']:7.3f} ms {ratio:6.3f} x {rates} TFLOP/s", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="+", choices=list(CONTENDERS)[1:], help="default: the fastest for each case")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    print(f"Measured on {describe_machine()}")
    ratios = {name: measure(name, options.peers or usual_peers(CASES[name]), options.rounds) for name in options.cases}
    if ratios.keys() >= set(OTHER_SHAPES):
        mean = statistics.geometric_mean(ratios[name] for name in OTHER_SHAPES)
        print(f"Head sizes 64 and 256 and length 1024: {mean:.3f} x in the geometric mean")


if __name__ == "__main__":
    main()
