"""Models attnc's backward pass beside AITER's assembly with f32 atomics, and prints a Markdown table.

Both run in the same timing model, on bf16 with 8 samples, 64 query heads, 8 KV heads and head size 128, rounding to
nearest even. AITER's time leaves out clearing its sums, and adding up dK and dV over each group of heads.
"""

import argparse
import json
import subprocess
from pathlib import Path

from peers import Shape, aiter_ms
from simulator import VALU_COSTS

ROOT = Path(__file__).resolve().parents[2]


def row(command: Path, arch: str, shape: Shape, costs: str) -> str:
    words = [str(command), "bench", str(ROOT / "examples/aiter.attn"), "--backward", "--json", f"--device=sim:{arch}"]
    words += [f"--seq-{side}={shape.tokens}" for side in "qk"] + [f"--valu-costs={costs}"] + ["--causal"] * shape.causal
    fast, deterministic = (
        float(json.loads(subprocess.check_output(words + mode))["ms"]) for mode in ([], ["--deterministic"])
    )
    peer = aiter_ms(arch, shape, "backward-a32", "rtne", costs)
    cells = [arch, "causal" if shape.causal else "full", str(shape.tokens), f"{shape.tflops(fast, 'backward'):.0f}"]
    return "| " + " | ".join([*cells, f"{peer / fast:.2f}", f"{deterministic / fast:.2f}"]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attnc", type=Path, default=ROOT / "build/bin/attnc")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096, 8192])
    parser.add_argument("--valu-costs", choices=VALU_COSTS, default="llvm")
    options = parser.parse_args()
    print("| Chip | Mask | Tokens | TFLOP/s, modelled | Speed over AITER | Deterministic time over fast |")
    print("|---" * 6 + "|")
    for arch in ("gfx942", "gfx950"):
        for causal in (False, True):
            for tokens in options.tokens:
                print(row(options.attnc, arch, Shape(8, 64, 8, tokens, causal), options.valu_costs), flush=True)


if __name__ == "__main__":
    main()
