"""Times the fused examples on a Hopper GPU, against their steps compiled by torch.compile around cuDNN."""

import argparse
from dataclasses import dataclass

import torch
from timing import ERROR_LIMIT, Run, describe_machine, normal, replayed, time_in_turns
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnc.torch

Tensors = dict[str, torch.Tensor]
EPSILON = 1e-6


@dataclass(frozen=True)
class Block:
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    rotary: str
    rotary_dim: int
    causal: bool = False
    norm_prefix: int = 0
    norm_offset: float = 0
    gated: bool = False


BLOCKS = {
    "flux-block": Block(24, 24, 4608, 128, "interleaved", 128, norm_prefix=512),
    "qwen3-next-block": Block(16, 2, 8192, 256, "halves", 64, causal=True, norm_offset=1, gated=True),
}


def inputs(block: Block) -> Tensors:
    heads = {"q": block.heads, "k": block.kv_heads, "v": block.kv_heads}
    heads |= {"out_gate": block.heads} if block.gated else {}
    tensors = {name: normal(1, block.length, count, block.head_dim) for name, count in heads.items()}
    for kind in ["norm", "prefix"] if block.norm_prefix else ["norm"]:
        tensors |= {f"{side}_{kind}_weight": normal(block.head_dim) / 4 + 1 - block.norm_offset for side in "qk"}
    pairs = block.rotary_dim // 2
    angles = torch.arange(block.length, device="cuda")[:, None] * 1e4 ** -(torch.arange(pairs, device="cuda") / pairs)
    return tensors | {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}


def embed(block: Block, tensors: Tensors, side: str) -> torch.Tensor:
    rows, weight = tensors[side].float(), tensors[f"{side}_norm_weight"].float()
    if block.norm_prefix:
        in_prefix = torch.arange(block.length, device="cuda")[:, None, None] < block.norm_prefix
        weight = torch.where(in_prefix, tensors[f"{side}_prefix_weight"].float(), weight)
    rows = rows * (rows.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * (weight + block.norm_offset)
    cos, sin, turning = tensors["rotary_cos"][:, None], tensors["rotary_sin"][:, None], rows[..., : block.rotary_dim]
    if block.rotary == "halves":
        x, y = turning.chunk(2, -1)
        rows = torch.cat([x * cos - y * sin, y * cos + x * sin, rows[..., block.rotary_dim :]], -1)
    else:
        x, y = turning.unflatten(-1, (-1, 2)).unbind(-1)
        rows = torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(-2)
    return rows.to(torch.bfloat16)


def attend(block: Block, *qkv: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(
            *(rows.transpose(1, 2) for rows in qkv), is_causal=block.causal, enable_gqa=block.heads != block.kv_heads
        ).transpose(1, 2)


def steps(block: Block, tensors: Tensors) -> torch.Tensor:
    out = attend(block, embed(block, tensors, "q"), embed(block, tensors, "k"), tensors["v"])
    return out * tensors["out_gate"].sigmoid() if block.gated else out


def contenders(block: Block, tensors: Tensors) -> dict[str, Run]:
    options = {"rotary": block.rotary, "causal": block.causal, "norm_offset": block.norm_offset}
    options |= {"norm_prefix": block.norm_prefix} if block.norm_prefix else {}
    torch._dynamo.reset()
    compiled = torch.compile(steps, dynamic=False, fullgraph=True)
    q, k, v = (tensors[name] for name in "qkv")
    return {
        "attnc": lambda: attnc.torch.run(**tensors, **options)["out"],
        "compiled": lambda: compiled(block, tensors),
        "attnc without steps": lambda: attnc.torch.attention(q, k, v, causal=block.causal),
        "cudnn without steps": lambda: attend(block, q, k, v),
    }


def measure(name: str, rounds: int) -> None:
    block = BLOCKS[name]
    tensors = inputs(block)
    runs = {contender: replayed(run) for contender, run in contenders(block, tensors).items()}
    eager = steps(block, tensors).float()
    for contender in ("attnc", "compiled"):
        if not (error := ((runs[contender]() - eager).norm() / eager.norm()).item()) <= 2 * ERROR_LIMIT:
            raise SystemExit(f"{contender} is {error:.1e} from the eager steps on {name}")
    times = time_in_turns(runs, rounds)
    figures = ", ".join(f"{contender} {ms:.3f} ms" for contender, ms in times.items())
    print(f"{name:18}{times['compiled'] / times['attnc']:6.3f} x  {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    print(f"Measured on {describe_machine()}")
    for name in BLOCKS:
        measure(name, options.rounds)


if __name__ == "__main__":
    main()
