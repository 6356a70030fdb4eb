"""Times linear attention on a Hopper GPU against its peers, in one process and on the same tensors.

The peers are flash-linear-attention and, for the gated delta rule's prefill alone, FlashInfer. All are replayed from a
graph. A result that fails its check against the recurrence stops the run. With empty caches (ATTNC_CACHE_DIR,
CUDA_CACHE_PATH and TRITON_CACHE_DIR in a new folder), the first case shows the cost of compiling.
"""

import argparse
import importlib
import time
from collections.abc import Callable

import torch
from timing import Run, describe_machine, normal, replayed, time_in_turns

import attnc.fla

# Batch, tokens, key heads, value heads, and a factor of the gates. attnc is slowest on a state that never fades.
CASES = {
    "gdr": (1, 8192, 16, 32, 1 / 8),
    "gdr-lasting": (1, 8192, 16, 32, 0),
    "gdr-tp8": (1, 32768, 2, 8, 1 / 8),
    "gdr-tp8-lasting": (1, 32768, 2, 8, 0),
    "gdr-many": (8, 1024, 16, 32, 1 / 8),
    "gdr-train": (1, 8192, 16, 32, 1 / 8),
    "gdr-aligned-train": (1, 8192, 16, 32, 1 / 8),
    "gdr-cancelling-train": (1, 8192, 16, 32, 1 / 8),
    "gdr-decode": (128, 1, 16, 32, 1 / 8),
    "kda": (1, 8192, 32, 32, 1 / 8),
    "kda-steep": (1, 8192, 32, 32, 4),
    "kda-train": (1, 8192, 32, 32, 1 / 8),
    "kda-decode": (128, 1, 32, 32, 1 / 8),
}
# In these, all queries and keys are one vector plus this much noise, which makes their gradients cancel.
KEY_NOISE = {"gdr-aligned-train": 0.2, "gdr-cancelling-train": 0.01}
HEAD_SIZE = 128
ERROR_LIMIT = 1.2e-2

Tensors = dict[str, torch.Tensor]


def inputs(case: str) -> Tensors:
    batch, length, heads, v_heads, decay = CASES[case]
    gates = (batch, length, v_heads)
    tensors = {
        "q": normal(batch, length, heads, HEAD_SIZE),
        "k": normal(batch, length, heads, HEAD_SIZE),
        "v": normal(*gates, HEAD_SIZE),
        "g": torch.nn.functional.logsigmoid(normal(*gates, *[HEAD_SIZE] * case.startswith("kda")).float()) * decay,
        "beta": normal(*gates).sigmoid(),
    }
    if case in KEY_NOISE:
        common = normal(1, 1, heads, HEAD_SIZE)
        tensors |= {name: common + KEY_NOISE[case] * tensors[name] for name in ("q", "k")}
    if length == 1:
        tensors["initial_state"] = normal(batch, v_heads, HEAD_SIZE, HEAD_SIZE).float()
    return {name: tensor.requires_grad_(case.endswith("train")) for name, tensor in tensors.items()}


def recurrence(tensors: Tensors) -> torch.Tensor:
    """The output of the last sample's last head, in fp64."""
    q, k, v, g, beta = (tensors[name][-1, :, -1].detach().double().cpu() for name in ("q", "k", "v", "g", "beta"))
    q, k = (rows / (rows.square().sum(-1, keepdim=True) + 1e-6).sqrt() for rows in (q, k))
    state, out = torch.zeros(HEAD_SIZE, HEAD_SIZE, dtype=torch.float64), torch.empty_like(v)
    if "initial_state" in tensors:
        state += tensors["initial_state"][-1, -1].cpu()
    for token in range(len(v)):
        state *= g[token].exp().reshape(-1, 1)
        state += k[token].outer(beta[token] * (v[token] - k[token] @ state))
        out[token] = q[token] @ state * HEAD_SIZE**-0.5
    return out


def rule_of(contender: str, tensors: Tensors) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    family = "kda" if tensors["g"].dim() == 4 else "gated_delta_rule"
    module = attnc.fla if contender == "attnc" else importlib.import_module(f"fla.ops.{family}")
    rule: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    rule = getattr(module, f"{'fused_recurrent' if tensors['q'].shape[1] == 1 else 'chunk'}_{family}")
    return rule


def flashinfer_step(tensors: Tensors) -> Run:
    """It takes packed tokens, the decays themselves and an f32 beta. Making those is not timed."""
    rule = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    q, k, v, g, beta = (tensors[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta"))
    batch, length, heads = tensors["g"].shape
    given = q, k, v, g.exp(), beta.float()
    options = {
        "cu_seqlens": length * torch.arange(batch + 1, device=v.device),
        "max_seqlen": length,
        "output": torch.empty_like(v),
        "output_state": g.new_empty(batch, heads, HEAD_SIZE, HEAD_SIZE),
    }
    return lambda: rule(*given, **options, output_final_state=True, use_qk_l2norm_in_kernel=True)[0].view_as(
        tensors["v"]
    )


def takes(contender: str, case: str) -> bool:
    return contender != "flashinfer" or (case.startswith("gdr") and not case.endswith(("train", "decode")))


def step(contender: str, tensors: Tensors) -> Run:
    """Forward, and backward too if the tensors are trained."""
    if contender == "flashinfer":
        return flashinfer_step(tensors)
    rule, dout = rule_of(contender, tensors), normal(*tensors["v"].shape)

    def run() -> torch.Tensor:
        out = rule(**tensors, output_final_state=True, use_qk_l2norm_in_kernel=True)[0]
        if out.requires_grad:
            torch.autograd.grad(out, list(tensors.values()), dout)
        return out.detach()

    return run


def first_seconds(run: Run) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_megabytes(run: Run) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return float(torch.cuda.max_memory_allocated() - before) / 1e6


def measure(case: str, names: list[str], rounds: int) -> None:
    tensors = inputs(case)
    expected, runs, notes = recurrence(tensors), {}, {}
    for name in names:
        run = step(name, tensors)
        notes[name] = f"first call {first_seconds(run):.2f} s, peak {peak_megabytes(run):.0f} MB"
        runs[name] = replayed(run)
        error = (runs[name]()[-1, :, -1].double().cpu() - expected).norm() / expected.norm()
        if not error <= ERROR_LIMIT:
            raise SystemExit(f"{name} is wrong on {case}: its error is {error:.1e}")
    if CASES[case][1] == 1:
        copy = torch.empty_like(tensors["initial_state"])
        runs["copy"], notes["copy"] = replayed(lambda: copy.copy_(tensors["initial_state"])), "of the states alone"
    times = time_in_turns(runs, rounds)
    for name, ms in times.items():
        print(f"{case:22}{name:11}{ms:7.3f} ms,{ms / times['attnc']:6.2f} x attnc's; {notes[name]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=["fla", "flashinfer"], default=["fla"])
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    print(f"Measured on {describe_machine()}")
    for case in options.cases:
        measure(case, [name for name in ("attnc", *options.peers) if takes(name, case)], options.rounds)


if __name__ == "__main__":
    main()
