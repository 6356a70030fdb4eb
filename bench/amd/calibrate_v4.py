"""Compares the timing model with the speeds in AITER's aiter/ops/mha_v4.md, to which nothing in it is fitted.

That page gives them for long sequences on gfx950, without quantising. The only shape that it names is used here.
"""

import argparse

from aiter_v4 import FORMATS, v4_time
from peers import Shape
from simulator import VALU_COSTS, report

PUBLISHED = {"i8fp8": 2315, "fp8": 3050, "mxfp6": 3450, "f6f4": 3700, "mxfp4": 3695, "f4f4": 4000}
SHAPE = Shape(batch=1, heads=5, kv_heads=5, tokens=65536, causal=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", nargs="+", choices=PUBLISHED, default=PUBLISHED)
    parser.add_argument("--profile", action="store_true", help="say where the cycles go")
    options = parser.parse_args()
    print("| Kernel | Q and K | V | Published |", " | ".join(f"Modelled, `{costs}`" for costs in VALU_COSTS), "|")
    print("|---" * (4 + len(VALU_COSTS)) + "|")
    for kernel in options.kernel:
        cells, profiles = [f"`{kernel}`", *FORMATS[kernel], str(PUBLISHED[kernel])], ""
        for costs in VALU_COSTS:
            fitted, charged = map(SHAPE.tflops, v4_time("gfx950", kernel, SHAPE.heads, SHAPE.tokens, costs))
            cells.append(f"{fitted:.0f} to {charged:.0f}, {fitted / PUBLISHED[kernel] - 1:+.0%}")
            profiles += report("profile") * options.profile
        print(f"| {' | '.join(cells)} |\n{profiles}", end="", flush=True)


if __name__ == "__main__":
    main()
