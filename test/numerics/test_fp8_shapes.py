"""The shapes of AITER's test_mha_fp8.py and test_mha_varlen_fp8.py, on peaked normal data and within attnc's limit."""

import itertools
import os

import pytest

from harness import DEVICES, check, find_device, fp8_of

HEADS = [(8, 1), (40, 8), (32, 8), (5, 1)]
LENGTHS = [(113, 203), (128, 217), (113, 211), (108, 256), (256, 512), (512, 256)]
LENGTHS += [(1024, 1024), (1023, 1024), (1024, 1023), (2048, 2048), (4096, 4096)]
MOST_SIMULATED_PAIRS = float(os.environ.get("ATTNC_TEST_PAIRS", 2e5))


def cases():
    grid = itertools.product(DEVICES, ["dense", "packed"], [1, 8], HEADS, LENGTHS, ["full", "causal"])
    for name, kind, batch, (heads, kv_heads), (seq_q, seq_k), mask in grid:
        is_too_slow = name.startswith("sim:") and batch * heads * seq_q * seq_k > MOST_SIMULATED_PAIRS
        if name != "sim:gfx90a" and not is_too_slow and (kind, seq_q, seq_k) != ("packed", 512, 256):
            yield name, kind, batch, heads, kv_heads, seq_q, seq_k, mask


@pytest.mark.parametrize(("name", "kind", "batch", "heads", "kv_heads", "seq_q", "seq_k", "mask"), list(cases()))
def test_shape(name, kind, batch, heads, kv_heads, seq_q, seq_k, mask):
    device = find_device(name)
    options = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq_q": seq_q, "seq_k": seq_k, "head_dim": 128}
    options |= {"operand": ["q_descale", "k_descale", "v_descale"], "causal": mask == "causal", "no_hints": False}
    if kind == "packed":  # as there, each sequence is up to 20 tokens short
        options["operand"] += ["cu_seqlens_q", "cu_seqlens_k"]
        options["fill"] = [
            f"cu_seqlens_q: i0 * {seq_q - 10} + i0 * 7 % 11",
            f"cu_seqlens_k: i0 * {seq_k - 10} + i0 % 4 * 3",
        ]
    check(device, dtype=fp8_of(device), check_rows="all" if device.startswith("sim:") else 4000, **options)
