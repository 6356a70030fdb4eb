"""Models attnc's forward kernel beside AITER's assembly and Triton's best configuration, and prints Markdown tables.

All three run in the same timing model, with 8 samples, 64 query heads, 8 KV heads and head size 128.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from peers import Shape, aiter_ms
from simulator import VALU_COSTS
from triton_search import BEST, triton_ms

ROOT = Path(__file__).resolve().parents[2]
LENGTHS = (1024, 2048, 4096, 8192)
AITER_ROUNDINGS = {"nearest-even": "rtne", "nearest-away": "rtna", "truncate": "rtz"}
# AITER's gfx950 kernels, and Triton's, round only to nearest even.
CASES = {
    "bf16": [("gfx942", rounding) for rounding in AITER_ROUNDINGS] + [("gfx950", "nearest-even")],
    "fp8": [("gfx942", "fp8"), ("gfx950", "fp8")],
}

Times = dict[str, float]


def attnc_ms(command: Path, arch: str, shape: Shape, variant: str, costs: str) -> float:
    fp8 = ["--dtype=fp8"]
    for name in "qkv":  # descales of 1, as AITER gets
        fp8 += [f"--operand={name}_descale:f32:2", f"--fill={name}_descale: 1"]
    words = [str(command), "bench", str(ROOT / "examples/aiter.attn"), "--json", f"--device=sim:{arch}"]
    words += [f"--seq-q={shape.tokens}", f"--causal={str(shape.causal).lower()}", f"--valu-costs={costs}"]
    words += fp8 if variant == "fp8" else [f"--round={variant}"]
    return float(json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)["ms"])


def model(command: Path, arch: str, shape: Shape, variant: str, costs: str) -> Times:
    """`variant` is a rounding of bf16, or fp8."""
    times = {"attnc": attnc_ms(command, arch, shape, variant, costs)}
    if variant == "fp8":
        times["AITER"] = aiter_ms(arch, shape, "forward-fp8", valu_costs=costs)
    else:
        times["AITER"] = aiter_ms(arch, shape, rounding=AITER_ROUNDINGS[variant], valu_costs=costs)
    if variant == "nearest-even":
        with contextlib.redirect_stdout(sys.stderr):
            times["Triton"] = min(triton_ms(arch, shape, config, costs) for config in BEST[arch])
    return times


def ratio_row(label: str, peer: str, rows: list[list[Times]]) -> str:
    """Each cell has a ratio for each set of VALU costs."""
    ratios = [[times[peer] / times["attnc"] for times in cell] for cell in rows]
    ratios.append([geometric_mean(column) for column in zip(*ratios, strict=True)])
    return f"| {label} | " + " | ".join(" / ".join(f"{ratio:.2f}" for ratio in cell) for cell in ratios) + " |"


def draw(path: Path, results: dict[tuple[str, str, bool], list[list[Times]]]) -> None:
    import matplotlib.pyplot as plt  # only the chart needs it

    plt.rcParams["svg.fonttype"] = "none"
    panels = [key for key in results if key[1] == "nearest-even"]
    figure, grid = plt.subplots(1, len(panels), figsize=(12, 3), layout="constrained")
    for axes, key in zip(grid, panels, strict=True):
        arch, _, causal = key
        for name in results[key][0][0]:
            pairs = zip(LENGTHS, results[key], strict=True)
            rates = [Shape(8, 64, 8, tokens, causal).tflops(cell[0][name]) for tokens, cell in pairs]
            axes.plot([str(tokens) for tokens in LENGTHS], rates, marker="o", label=name)
        axes.set(title=f"{arch}, {'causal' if causal else 'full'}", xlabel="tokens", ylim=0)
    grid[0].set_ylabel("TFLOP/s, modelled")
    grid[0].legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attnc", type=Path, default=ROOT / "build/bin/attnc")
    parser.add_argument("--dtype", choices=CASES, default="bf16")
    parser.add_argument("--chart", type=Path, help="write an SVG of the bf16 rates here; needs matplotlib")
    options = parser.parse_args()
    results = {
        (arch, variant, causal): [
            [model(options.attnc, arch, Shape(8, 64, 8, tokens, causal), variant, costs) for costs in VALU_COSTS]
            for tokens in LENGTHS
        ]
        for arch, variant in CASES[options.dtype]
        for causal in (False, True)
    }
    for peer in ("AITER", "Triton") if options.dtype == "bf16" else ("AITER",):
        print(f"\n| Modelled speed over {peer} | {' | '.join(map(str, LENGTHS))} | Geometric mean |")
        print("|---" * (len(LENGTHS) + 2) + "|")
        for (arch, variant, causal), rows in results.items():
            if peer in rows[0][0]:
                print(ratio_row(f"{arch}, {variant}, {'causal' if causal else 'full'}", peer, rows))
    if options.chart:
        draw(options.chart, results)


if __name__ == "__main__":
    main()
