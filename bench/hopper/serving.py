"""Times FP8 attention, and decode from 16-token pages, against cuDNN in bf16 on contiguous tensors."""

import argparse
from dataclasses import dataclass
from typing import Any

import torch
from timing import ERROR_LIMIT, describe_machine, normal, replayed, time_in_turns, worst_error
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnc.torch

HEAD_SIZE = 128
PAGE_SIZE = 16
FP8_ERROR_LIMIT = 5e-2


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    fp8: str = ""  # the names of the tensors that are


CASES = {
    "long-fp8": Case(1, 16, 16, 16384, 16384, "qkv"),
    "decode": Case(32, 32, 8, 1, 8192),
    "decode-long": Case(1, 32, 8, 1, 131072),
    "decode-fp8": Case(32, 32, 8, 1, 8192, "kv"),
    "decode-long-fp8": Case(1, 32, 8, 1, 131072, "kv"),
}


def in_shuffled_pages(case: Case, k: torch.Tensor, v: torch.Tensor) -> dict[str, torch.Tensor]:
    places = torch.randperm(case.batch * case.keys // PAGE_SIZE, device="cuda")
    pools = (rows.view(-1, PAGE_SIZE, case.kv_heads, HEAD_SIZE)[places.argsort()] for rows in (k, v))
    return dict(zip("kv", pools, strict=True)) | {
        "block_table": places.view(case.batch, -1).int(),
        "cache_seqlens": torch.full((case.batch,), case.keys, dtype=torch.int32, device="cuda"),
    }


def measure(name: str, rounds: int) -> None:
    case = CASES[name]
    q = normal(case.batch, case.queries, case.heads, HEAD_SIZE)
    k, v = (normal(case.batch, case.keys, case.kv_heads, HEAD_SIZE) for _ in range(2))
    for tensor_name, tensor in zip("qkv", (q, k, v), strict=True):
        if tensor_name in case.fp8:
            tensor.copy_(tensor.to(torch.float8_e4m3fn))
    given: dict[str, Any] = {"q": q, "k": k, "v": v} | (in_shuffled_pages(case, k, v) if case.queries == 1 else {})
    for tensor_name in case.fp8:
        given[tensor_name] = given[tensor_name].to(torch.float8_e4m3fn)
        given[f"{tensor_name}_descale"] = torch.ones(1, device="cuda")

    def cudnn() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
            return torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(1, 2)

    runs = {"attnc": replayed(lambda: attnc.torch.run(**given)["out"]), "cudnn": replayed(cudnn)}
    for contender, run in runs.items():
        limit = FP8_ERROR_LIMIT if contender == "attnc" and "q" in case.fp8 else ERROR_LIMIT
        if not (error := worst_error(run(), q, k, v, lambda scores, *_: scores)) <= limit:
            raise SystemExit(f"{contender} is wrong on {name}: its error is {error:.1e}")
    times = time_in_turns(runs, rounds)
    flops, read = 4 * q.numel() * case.keys, given["k"].nbytes + given["v"].nbytes
    rate = (
        f"{read / times['attnc'] / 1e9:.2f} TB/s"
        if case.queries == 1
        else f"{flops / times['attnc'] / 1e9:.0f} TFLOP/s"
    )
    ratio = times["cudnn"] / times["attnc"]
    print(f"{name:16}{times['attnc']:7.3f} ms, {rate}, {ratio:.3f} x cuDNN's {times['cudnn']:.3f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    print(f"Measured on {describe_machine()}")
    for name in options.cases:
        measure(name, options.rounds)


if __name__ == "__main__":
    main()
