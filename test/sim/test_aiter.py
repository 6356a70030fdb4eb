"""AITER's hand-written kernels work on hardware, so they must match the reference here, and break no check."""

import itertools
import os

import numpy as np
import pytest
from aiter_backward import backward
from aiter_forward import FP8, ROUNDINGS, forward
from ml_dtypes import bfloat16
from reference import assert_close, attention, gradients, peaked_inputs
from simulator import Device

pytestmark = pytest.mark.skipif("ATTNC_AITER_DIR" not in os.environ, reason="ATTNC_AITER_DIR is not set")

BF16_KINDS = [*(("gfx942", rounding) for rounding in ROUNDINGS), ("gfx950", "rtne")]
FORWARD_KINDS = [*BF16_KINDS, ("gfx942", "fp8"), ("gfx950", "fp8")]
OUTPUT_LIMITS = {"rtne": 6e-3, "rtna": 6e-3, "rtz": 1e-2, "fp8": 5e-2}


@pytest.fixture(autouse=True)
def allow_warnings(monkeypatch):
    monkeypatch.delenv("ATTNC_SIM_STRICT", raising=False)


def forward_inputs(device, kind, sequences, *sizes):
    """The tensors, the keyword arguments that go with their type, and the values that they stand for."""
    if kind != "fp8":
        tensors = peaked_inputs(device, bfloat16, *sizes)
        return tensors, {"rounding": kind}, tensors
    # Q's and K's multiply to 1, because gfx942's causal kernels apply them twice to a workgroup's second tile.
    tensors, scales = peaked_inputs(device, FP8[device.arch], *sizes), (0.5, 2, 3)
    descales = [device.upload(np.full((sequences, sizes[-1]), scale, np.float32)) for scale in scales]
    return tensors, {"descales": descales}, [t.astype(np.float64) * s for t, s in zip(tensors, scales, strict=True)]


def check_forward(out, lse, values, causal, kind):
    expected, expected_lse = attention(*values, causal)
    assert_close(out, expected, OUTPUT_LIMITS[kind])
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=0.02)


@pytest.mark.parametrize(("batch", "queries", "keys", "heads", "kv_heads"), [(2, 333, 401, 2, 1), (1, 640, 640, 8, 2)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("arch", "kind"), FORWARD_KINDS)
def test_forward(arch, kind, causal, batch, queries, keys, heads, kv_heads):
    with Device(arch) as device:
        tensors, options, values = forward_inputs(device, kind, batch, batch, queries, keys, heads, kv_heads)
        check_forward(*forward(device, *tensors, causal=causal, **options), values, causal, kind)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("arch", "kind"), FORWARD_KINDS)
def test_packed_forward(arch, kind, causal):
    query_starts, key_starts = [0, 70, 600, 633], [0, 100, 640, 900]
    with Device(arch) as device:
        tensors, options, (q, k, v) = forward_inputs(device, kind, 3, 1, query_starts[-1], key_starts[-1], 2, 1)
        starts = [device.upload(np.array(s, np.int32)) for s in (query_starts, key_starts)]
        out, lse = forward(device, *tensors, causal=causal, starts=starts, **options)
        for rows, keys in zip(*(itertools.starmap(slice, itertools.pairwise(s)) for s in starts), strict=True):
            check_forward(out[:, rows], lse[..., rows], (q[:, rows], k[:, keys], v[:, keys]), causal, kind)


@pytest.mark.parametrize("tokens", [384, 512])  # gfx942 has separate kernels for multiples of 192
@pytest.mark.parametrize("f32_atomics", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("arch", "rounding"), BF16_KINDS)
def test_backward(arch, rounding, causal, f32_atomics, tokens):
    with Device(arch) as device:
        q, k, v = peaked_inputs(device, bfloat16, 2, tokens, tokens, 2, 1)
        dout = device.upload(np.random.default_rng(1).normal(size=q.shape).astype(bfloat16))
        out, lse = attention(q, k, v, causal)
        out, lse = device.upload(out.astype(bfloat16)), device.upload(lse.astype(np.float32))
        results = backward(device, q, k, v, out, lse, dout, causal=causal, f32_atomics=f32_atomics, rounding=rounding)
        for result, expected in zip(results, gradients(q, k, v, dout, causal), strict=True):
            assert_close(result, expected, 1.2e-2)
