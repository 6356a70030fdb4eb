"""The schedules for a few tokens: fp16 products over an FP8 cache, and Hopper's workgroups of one warp."""

import numpy as np
import pytest

from harness import attnc, check, check_tensors, fp8_of, normal_qkv, target_of

ONE_WARP = "rows=16 waves=1 mma=16 keys=32 resident=4 buffers=2 order=in_sequence"


def test_fp16_products_take_any_bf16_query(device, tmp_path):
    fp8, data = fp8_of(device), normal_qkv(4, 300, heads=4, kv_heads=1)
    data["q"] *= np.array([1e-30, 0, 1, 1e30])[:, None, None]
    data["q"][0, 2, :, ::2] *= 1e-9
    tensors = {"q": data["q"], "k": (data["k"], fp8), "v": (data["v"], fp8)}
    found = check_tensors(device, tmp_path, tensors, no_hints=False, schedule="to_fp16=1")
    exact = check_tensors(device, tmp_path, tensors, no_hints=False, schedule="to_fp16=0")
    assert np.linalg.norm(found["out"] - exact["out"]) < 6e-3 * np.linalg.norm(exact["out"])


def test_to_fp16_needs_an_fp8_cache():
    done = attnc("compile", target="gfx942", head_dim=64, emit="tile", schedule="to_fp16=1", status=2)
    assert "to_fp16 needs a cache of 8 bits" in done.stderr


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("cache", [[], ["k:fp8", "v:fp8"]], ids=["own", "fp8"])
@pytest.mark.parametrize(
    "shape",
    [
        {"head_dim": 128, "page_size": 16, "lengths": "2:3000,2:77,2:0"},
        {"head_dim": 80, "v_head_dim": 48, "lengths": "3:500,3:33", "window": "100,0"},
        {"head_dim": 256, "kv_heads": 8, "seq_q": 5, "seq_k": 700, "unaligned": True},
    ],
    ids=["paged", "window", "unaligned"],
)
def test_one_warp(gpu, dtype, cache, shape):
    if target_of(gpu) != "sm_90":
        pytest.skip("needs Hopper")
    problem = {"heads": 8, "kv_heads": 2, "causal": True, "dtype": dtype, "operand": cache} | shape
    assert check(gpu, no_hints=False, schedule=ONE_WARP, **problem)["check"]["out"]["error"] < 6e-3
