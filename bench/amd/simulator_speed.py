"""Compares the simulator's CPU time on one 1024 x 1024 head of size 128, all checks on, with NumPy's in f32.

It runs Triton's kernel, and AITER's too if ATTNC_AITER_DIR is set. Run it with OPENBLAS_NUM_THREADS=1.
"""

import functools
import os
import time
import timeit
from collections.abc import Callable

import aiter_forward
import ml_dtypes
import numpy as np
import triton_amd
from simulator import Array, Device

TARGET = 100


def cpu_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=5))


def attention(q: Array, k: Array, v: Array) -> Array:
    scores = q @ k.T * np.float32(q.shape[1] ** -0.5)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights @ v / weights.sum(1, keepdims=True)


def main() -> None:
    if os.environ.get("OPENBLAS_NUM_THREADS") != "1":
        raise SystemExit("set OPENBLAS_NUM_THREADS=1, so that NumPy uses one thread")
    values = np.random.default_rng(0).standard_normal((3, 1024, 128), np.float32)
    baseline = cpu_seconds(lambda: attention(*values))
    print(f"NumPy: {baseline * 1e3:.1f} ms. Target: at most {TARGET} times that.")
    for arch in ("gfx90a", "gfx942", "gfx950"):
        with Device(arch) as device:
            q, k, v = (device.upload(x.astype(ml_dtypes.bfloat16).reshape(1, 1024, 1, 128)) for x in values)
            config = triton_amd.Config()
            kernel, _ = triton_amd.compile_kernel(arch, False, config)
            runs: dict[str, Callable[[], object]] = {
                "Triton": functools.partial(triton_amd.forward, device, kernel, config, q, k, v)
            }
            if "ATTNC_AITER_DIR" in os.environ and arch != "gfx90a":
                runs["AITER"] = functools.partial(aiter_forward.forward, device, q, k, v, causal=False)
            for name, run in runs.items():
                seconds = cpu_seconds(run)
                print(f"{arch} {name}: {seconds * 1e3:.0f} ms, {seconds / baseline:.0f} times NumPy")


if __name__ == "__main__":
    main()
