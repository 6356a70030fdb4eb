"""Models attnc's 8- and 4-bit attention beside its own bf16 and AITER's v4 kernels, and prints Markdown tables.

All run in the same timing model, with head size 128 and no mask. A cell runs from the fitted clock to the charged one.
`--compute` includes quantising, which AITER's kernels and `--dtype fp8` leave out.
"""

import argparse
import functools
import subprocess
from pathlib import Path
from typing import NamedTuple

from aiter_v4 import v4_time
from comparison import ROOT, attnc_time, speed_up
from peers import Shape
from simulator import VALU_COSTS, Modelled

SHAPES = [Shape(1, heads, heads, tokens, False) for heads, tokens in ((32, 16384), (5, 65536))]
BF16, FP8, ROUGH_FP8 = "--dtype bf16", "--dtype fp8", "--dtype fp8 --compute fp8"
REFUSED = 2  # the command's exit status for a problem that it does not take


class Row(NamedTuple):
    """A kernel is named by attnc's flags, or as AITER's v4 names it."""

    arch: str
    ours: str
    other: str
    target: float | None = None


ROWS = [
    Row("gfx950", FP8, "fp8"),
    Row("gfx950", ROUGH_FP8, "fp8", 1.0),
    Row("gfx950", ROUGH_FP8, BF16, 1.85),
    Row("gfx950", "--compute fp8", "fp8"),
    Row("gfx950", "--compute fp8", BF16),
    Row("gfx950", "--compute int8", "i8fp8"),
    Row("gfx950", "--compute mxfp4", "mxfp4", 1.0),
    Row("gfx950", "--compute mxfp4", "f4f4", 1.0),
    Row("gfx942", "--compute int8", BF16, 1.5),
    Row("gfx942", "--compute int8", "i8fp8"),
    Row("gfx1201", "--compute int8", BF16, 1.5),
]


def is_ours(kernel: str) -> bool:
    return kernel.startswith("--")


def label(kernel: str) -> str:
    return f"{'attnc' if is_ours(kernel) else 'AITER'} `{kernel}`"


def one_time(command: Path, arch: str, kernel: str, shape: Shape, costs: str) -> Modelled:
    if not is_ours(kernel):
        return v4_time(arch, kernel, shape.heads, shape.tokens, costs)
    words = [*kernel.split(), f"--heads={shape.heads}", "--head-dim=128", f"--seq-q={shape.tokens}"]
    for name in "qkv" if kernel.startswith(FP8) else "":  # AITER's kernel takes descales too
        words += [f"--operand={name}_descale:f32:1", f"--fill={name}_descale: 1"]
    return attnc_time(command, arch, *words, f"--valu-costs={costs}")


@functools.cache
def times(command: Path, arch: str, kernel: str) -> list[list[Modelled]] | None:
    """For each shape and each set of VALU costs, or None if attnc refuses the problem."""
    try:
        return [[one_time(command, arch, kernel, shape, costs) for costs in VALU_COSTS] for shape in SHAPES]
    except subprocess.CalledProcessError as error:
        if error.returncode != REFUSED:
            raise
        return None


def rate_cells(found: list[list[Modelled]] | None) -> list[str]:
    if not found:
        return ["refused"] * len(SHAPES) * len(VALU_COSTS)
    pairs = zip(SHAPES, found, strict=True)
    return [" to ".join(f"{shape.tflops(ms):.0f}" for ms in time) for shape, each in pairs for time in each]


def ratio_cells(command: Path, row: Row) -> list[str]:
    ours, other = (times(command, row.arch, kernel) for kernel in (row.ours, row.other))
    if not ours or not other:
        return ["refused"] * len(SHAPES)
    return [speed_up(list(zip(*pair, strict=True))) for pair in zip(ours, other, strict=True)]


def print_row(*cells: str, is_header: bool = False) -> None:
    print(f"| {' | '.join(cells)} |" + f"\n{'|---' * len(cells)}|" * is_header, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attnc", type=Path, default=ROOT / "build/bin/attnc")
    parser.add_argument("--arch", nargs="+", choices=sorted({row.arch for row in ROWS}), help="only these chips")
    options = parser.parse_args()
    rows = [row for row in ROWS if not options.arch or row.arch in options.arch]
    shapes = [f"{shape.heads} x {shape.tokens}" for shape in SHAPES]
    columns = [f"{shape}, `{costs}`" for shape in shapes for costs in VALU_COSTS]
    print_row("Chip", "Modelled TFLOP/s", *columns, is_header=True)
    for arch, kernel in dict.fromkeys((row.arch, kernel) for row in rows for kernel in (row.ours, row.other)):
        print_row(arch, label(kernel), *rate_cells(times(options.attnc, arch, kernel)))
    print()
    print_row("Chip", "Modelled speed of", "Over", *shapes, "Target", is_header=True)
    for row in rows:
        print_row(row.arch, label(row.ours), label(row.other), *ratio_cells(options.attnc, row), str(row.target or ""))


if __name__ == "__main__":
    main()
