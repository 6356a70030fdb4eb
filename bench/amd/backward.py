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


def attnc_ms(command: Path, arch: str, shape: Shape, costs: str) -> float:
    words = [str(command), "bench", str(ROOT / "examples/aiter.attn"), "--backward", "--json", f"--device=sim:{arch}"]
    words += [f"--seq-{side}={shape.tokens}" for side in "qk"] + [f"--valu-costs={costs}"] + ["--causal"] * shape.causal
    return float(json.loads(subprocess.check_output(words))["ms"])


def cell(command: Path, arch: str, shape: Shape) -> str:
    """attnc's TFLOP/s under the first set of VALU costs, and its speed over AITER's under each."""
    ours = {costs: attnc_ms(command, arch, shape, costs) for costs in VALU_COSTS}
    ratios = (aiter_ms(arch, shape, "backward-a32", "rtne", costs) / ms for costs, ms in ours.items())
    return f"{shape.tflops(ours[VALU_COSTS[0]], 'backward'):.0f}: " + " / ".join(f"{ratio:.2f}" for ratio in ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attnc", type=Path, default=ROOT / "build/bin/attnc")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096, 8192])
    options = parser.parse_args()
    print(f"| Modelled | {' | '.join(map(str, options.tokens))} |\n" + "|---" * (len(options.tokens) + 1) + "|")
    for arch in ("gfx942", "gfx950"):
        for causal in (False, True):
            cells = (cell(options.attnc, arch, Shape(8, 64, 8, tokens, causal)) for tokens in options.tokens)
            print(f"| {arch}, {'causal' if causal else 'full'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
