"""What a PyTorch user sees on a GPU: the host's time for a call, and whole steps of Flux-sized blocks with a mask."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from timing import Run, describe_machine, normal, time_in_turns
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnc.torch

HEADS, HEAD_DIM, TEXT, IMAGE, BLOCKS = 24, 128, 512, 4096, 2
TEXT_LENGTHS = (40, 120, 300, 512)
WIDTH = HEADS * HEAD_DIM
# Between two backends, after all the blocks.
AGREEMENT = 3e-2

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def host_microseconds(call: Run) -> float:
    """The calls of a round are too few to fill the device's queue, so the host never waits."""
    rounds = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        rounds.append((time.perf_counter() - start) * 1e4)
    return statistics.median(rounds)


def host_cost() -> None:
    q, k, v = normal(3, 1, 128, 8, 128)
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    calls: dict[str, Run] = {
        "PyTorch's SDPA": lambda: functional.scaled_dot_product_attention(*heads_first, is_causal=True),
        "attnc's SDPA": lambda: attnc.torch.scaled_dot_product_attention(*heads_first, is_causal=True),
        "attnc's attention": lambda: attnc.torch.attention(q, k, v, causal=True),
    }
    for name, call in calls.items():
        print(f"{name:20}{host_microseconds(call):6.1f} us of host time", flush=True)


class Block(torch.nn.Module):
    """The layers of Flux's single-stream block, without its modulation and rotary embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.into, self.out_of = torch.nn.Linear(WIDTH, 7 * WIDTH), torch.nn.Linear(5 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, attend: Attention) -> torch.Tensor:
        *qkv, hidden = self.into(functional.layer_norm(x, (WIDTH,))).split([WIDTH, WIDTH, WIDTH, 4 * WIDTH], -1)
        q, k, v = (tensor.unflatten(-1, (HEADS, HEAD_DIM)).transpose(1, 2) for tensor in qkv)
        out = attend(functional.rms_norm(q, (HEAD_DIM,)), functional.rms_norm(k, (HEAD_DIM,)), v)
        return x + self.out_of(torch.cat([out.transpose(1, 2).flatten(2), functional.gelu(hidden)], -1))


def backends(keep: torch.Tensor) -> dict[str, Attention]:
    """PyTorch's flash kernel takes no mask. FlexAttention's block lists are built once, outside the timing."""
    mask = keep[:, None, None]

    def stock(backend: SDPBackend) -> Attention:
        return sdpa_kernel(backend)(lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, mask))

    blocks = create_block_mask(lambda b, h, i, j: keep[b, j], len(keep), None, TEXT + IMAGE, TEXT + IMAGE)
    flex = torch.compile(flex_attention, dynamic=False)
    return {
        "attnc": lambda q, k, v: attnc.torch.scaled_dot_product_attention(q, k, v, mask),
        "cudnn": stock(SDPBackend.CUDNN_ATTENTION),
        "efficient": stock(SDPBackend.EFFICIENT_ATTENTION),
        "flex": lambda q, k, v: flex(q, k, v, block_mask=blocks),
    }


def step(model: torch.nn.ModuleList, x: torch.Tensor, attend: Attention, train: bool) -> Run:
    """A step gives the output, or in training the gradient of the first projection of q, k and v."""

    def run() -> torch.Tensor:
        with torch.set_grad_enabled(train):
            out = x
            for block in model:
                out = block(out, attend)
            return torch.autograd.grad(out, list(model.parameters()), x)[0][: 3 * WIDTH] if train else out - x

    return run


def whole_steps(train: bool, rounds: int) -> None:
    position = torch.arange(TEXT + IMAGE, device="cuda")
    keep = (position < torch.tensor(TEXT_LENGTHS, device="cuda")[:, None]) | (position >= TEXT)
    model = torch.nn.ModuleList(Block() for _ in range(BLOCKS)).to("cuda", torch.bfloat16)
    x = normal(len(keep), TEXT + IMAGE, WIDTH)
    runs = {name: step(model, x, attend, train) for name, attend in backends(keep).items()}
    expected = runs["efficient"]().float()
    for name, run in runs.items():
        if not (error := (run() - expected).norm() / expected.norm()) <= AGREEMENT:
            raise SystemExit(f"{name} differs from the memory-efficient backend by {error:.1e}")
    times = "".join(f"{name:>11}{ms:7.2f}" for name, ms in time_in_turns(runs, rounds).items())
    print(f"{'training' if train else 'forward':9}{times} ms for {BLOCKS} blocks", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["host", "forward", "training"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    print(f"Measured on {describe_machine()}")
    for part in options.parts:
        if part == "host":
            host_cost()
        else:
            whole_steps(part == "training", options.rounds)


if __name__ == "__main__":
    main()
