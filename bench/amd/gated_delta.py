#!/usr/bin/env python3
"""Sets the gated delta rule's modelled times on gfx950 against the state-scan times that AMD measured on hardware.

The published ones are from aiter/ops/flydsl/chunk_gdn_h_tuned.csv in ROCm/aiter at e4048607, read as microseconds.
"""

import argparse
import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Key heads, value heads, sequences, tokens in each, and the published microseconds.
SHAPES = [(16, 32, 1, 2500, 69), (16, 32, 1, 60000, 2025), (4, 16, 4, 8192, 367)]
SCAN = ["--op=gated-delta-scan", "--g-base2", "--layout=w=bhsd,u=bhsd,v_new=bhsd"]  # as AITER lays them out
RULE = ["--op=gated-delta", "--qk-l2norm"]


def microseconds(attnc: str, *words: str) -> float:
    command = [attnc, "bench", *words, "--device=sim:gfx950", "--json"]
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["ms"]) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--attnc", default=str(ROOT / "build" / "bin" / "attnc"))
    attnc = parser.parse_args().attnc

    print("| Heads | Tokens | Published scan, µs | Scan, modelled µs | Whole rule, modelled µs |\n" + "|---" * 5 + "|")
    for heads, v_heads, batch, length, published in SHAPES:
        shape = [f"--heads={heads}", f"--v-heads={v_heads}", f"--batch={batch}", f"--seq-q={length}", "--head-dim=128"]
        shape += [
            "--state-v-first",
            "--operand=initial_state",
            "--operand=cu_seqlens",
            f"--fill=cu_seqlens:i0*{length}",
        ]
        scan, rule = (microseconds(attnc, *shape, *op) for op in (SCAN, RULE))
        print(f"| {heads}/{v_heads} | {batch} x {length} | {published} | {scan:.0f} | {rule:.0f} |", flush=True)
    print("\nTargets: the scan at most the published time, and the whole rule at most twice that.\n")
    for name in ("gdr", "gdr-tp8", "gdr-decode"):
        print(f"{name}: {microseconds(attnc, str(ROOT / 'examples' / f'{name}.attn')):.0f} µs, modelled")


if __name__ == "__main__":
    main()
