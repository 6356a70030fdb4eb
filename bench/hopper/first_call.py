"""Times a process's first call on a Hopper GPU: with every cache empty, and again with what that run cached."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch
from forward import CASES, CONTENDERS, inputs
from timing import ERROR_LIMIT, describe_machine, worst_error

CACHES = ["ATTNC_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]


def first_call(name: str, contender: str) -> float:
    """CUDA's start, the imports and FlexAttention's block mask are not counted."""
    case = CASES[name]
    q, k, v = inputs(case)
    run = CONTENDERS[contender](case, q, k, v)
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = run()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not worst_error(out, q, k, v, case.rule) <= ERROR_LIMIT:
        raise SystemExit(f"{contender} is wrong on {name}")
    return seconds


def in_new_process(name: str, contender: str, folder: str) -> float:
    environment = os.environ | {cache: os.path.join(folder, cache) for cache in CACHES}
    command = [sys.executable, __file__, "--case", name, "--only", contender]
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, default="llama")
    parser.add_argument("--only", choices=CONTENDERS, help="print this contender's seconds in this process")
    options = parser.parse_args()
    if options.only:
        print(first_call(options.case, options.only))
        return
    print(f"Measured on {describe_machine()}")
    for contender in ("attnc", "flex"):
        with tempfile.TemporaryDirectory() as folder:
            empty, cached = (in_new_process(options.case, contender, folder) for _ in range(2))
        print(f"{options.case} {contender:6}{empty:7.3f} s with empty caches,{cached:7.3f} s from the caches")


if __name__ == "__main__":
    main()
