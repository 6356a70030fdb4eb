"""Finds the configuration of the Triton kernel that is fastest in the timing model, one field at a time."""

import argparse
import dataclasses
import functools
import math

from peers import Shape, add_shape_options, shape_from
from simulator import VALU_COSTS, Device, HipError
from triton_amd import Config, compile_kernel, forward

# Fields that only work well together change together.
CHOICES: list[list[dict[str, int]]] = [
    [{"heads_first": order} for order in (0, 1)],
    [
        {"bm": bm, "warps": warps, "waves_per_eu": waves}
        for bm, warps, waves in ((64, 4, 3), (128, 4, 2), (128, 4, 3), (128, 8, 4), (256, 4, 1), (256, 8, 2))
    ],
    [{"stages": stages, "bn": bn} for stages in (1, 2, 3) for bn in (32, 64, 128)],
    [{"mfma": side, "kpack": kpack} for side in (0, 16) for kpack in (1, 2)],
    [{"async_copy": 1, "stages": stages} for stages in (2, 3, 4)],
]

compiled = functools.cache(compile_kernel)


@functools.cache
def triton_ms(arch: str, shape: Shape, config: Config, valu_costs: str) -> float:
    """Infinite for a configuration that does not compile, fit or run."""
    try:
        kernel, _ = compiled(arch, shape.causal, config)
        with Device(arch) as device:
            tensors = shape.tensors(device)
            ms = device.modelled_ms(lambda: forward(device, kernel, config, *tensors), valu_costs)
    except (HipError, RuntimeError) as error:
        print(f"  {config}: {error}", flush=True)
        return math.inf
    print(f"  {config}: {shape.tflops(ms):.0f}", flush=True)
    return ms


def search(arch: str, shape: Shape, valu_costs: str) -> Config:
    best, previous = Config(), None
    while best != previous:
        previous = best
        for choices in CHOICES:
            candidates = [best, *(dataclasses.replace(best, **choice) for choice in choices)]
            best = min(candidates, key=lambda config: triton_ms(arch, shape, config, valu_costs))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_options(parser)
    options = parser.parse_args()
    shape = shape_from(options)
    for costs in VALU_COSTS:
        best = search(options.arch, shape, costs)
        ms = triton_ms(options.arch, shape, best, costs)
        print(f"Triton, {costs} VALU costs: {ms:.4f} ms, {shape.tflops(ms):.0f} TFLOP/s (modelled) with {best}")


if __name__ == "__main__":
    main()
