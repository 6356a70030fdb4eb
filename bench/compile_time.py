#!/usr/bin/env python3
"""Times a cold `attnc compile` against Triton's compile call, and a plan from the cache against compiling it.

Each side runs in a fresh process, in turns, and each figure is the median of --runs. attnc is charged the CPU time of
its whole process; Triton only that of its compile call, without start-up and imports. Both compile bf16 attention of
head size 128.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
TRITON_PEER = ROOT / "bench" / "amd" / "triton_amd.py"
PROBLEM = ["--heads=32", "--kv-heads=8", "--head-dim=128"]


def output_of(command: list[str], env: dict[str, str] | None = None) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


def cold_compile(attnc: str, target: str, mask: list[str]) -> tuple[float, float]:
    """CPU seconds and peak resident megabytes of the whole process."""
    with tempfile.TemporaryDirectory() as folder:
        command = [attnc, "compile", *PROBLEM, *mask, f"--target={target}", "-o", f"{folder}/kernel.hsaco"]
        _, status, usage = os.wait4(os.posix_spawn(attnc, command, os.environ), 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def triton_compile(target: str, mask: list[str]) -> float:
    return float(output_of([sys.executable, str(TRITON_PEER), f"--arch={target}", *mask]).split()[-1])


def plan_miss_and_hit(attnc: str, target: str, mask: list[str]) -> tuple[float, float]:
    """Milliseconds that creating the plan takes in two processes that share a new cache."""
    command = [attnc, "run", *PROBLEM, *mask, "--batch=0", "--no-hints", f"--device=sim:{target}", "--json"]
    with tempfile.TemporaryDirectory() as cache:
        miss, hit = (json.loads(output_of(command, os.environ | {"ATTNC_CACHE_DIR": cache}))["plan"] for _ in range(2))
    if miss["from_cache"] or not hit["from_cache"]:
        sys.exit("the second run did not find the first one's kernel in the cache")
    return miss["ms"], hit["ms"]


def compare(attnc: str, target: str, causal: bool, runs: int) -> str:
    mask = ["--causal"] if causal else []
    samples = [
        (*cold_compile(attnc, target, mask), triton_compile(target, mask), *plan_miss_and_hit(attnc, target, mask))
        for _ in range(runs)
    ]
    ours, megabytes, theirs, miss, hit = map(median, zip(*samples, strict=True))
    return (
        f"| {target} {'causal' if causal else 'full'} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.2f} "
        f"| {megabytes:.0f} | {miss:.0f} | {hit:.2f} | {miss / hit:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--attnc", default=str(ROOT / "build" / "bin" / "attnc"))
    parser.add_argument("--targets", nargs="+", default=["gfx942", "gfx950"])
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    print("| Kernel | attnc, s | Triton, s | attnc / Triton | attnc, MB | Miss, ms | Hit, ms | Miss / hit |")
    print("|---|---|---|---|---|---|---|---|")
    for target in args.targets:
        for causal in (False, True):
            print(compare(args.attnc, target, causal, args.runs), flush=True)
    print("\nTargets: attnc / Triton at most 0.5, under 300 MB, and miss / hit at least 50.")


if __name__ == "__main__":
    main()
