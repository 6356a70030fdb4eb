"""AITER's v4 kernels work on hardware, which proves the simulator's integer, scaled and sparse products."""

import math
import os

import numpy as np
import pytest
from aiter_v4 import BLOCK, FORMATS, HEAD_DIM, KEY_TILE, MX_TYPES, forward, quantise
from reference import assert_close, attention
from simulator import Device

pytestmark = pytest.mark.skipif("ATTNC_AITER_DIR" not in os.environ, reason="ATTNC_AITER_DIR is not set")

KERNELS = [("gfx942", "i8fp8"), *(("gfx950", kernel) for kernel in FORMATS)]
BATCH, QUERIES, HEADS = 2, 300, 2
WHOLE, RAGGED = 896, 801


@pytest.fixture(autouse=True)
def allow_warnings(monkeypatch):
    monkeypatch.delenv("ATTNC_SIM_STRICT", raising=False)


def normal_inputs(kernel):
    """Kernels for a V with block scales bound their loads by the number of keys, which cuts a partial tile short."""
    random, keys = np.random.default_rng(0), WHOLE if FORMATS[kernel][1] in MX_TYPES else RAGGED
    return [random.normal(size=(BATCH, tokens, HEADS, HEAD_DIM)) for tokens in (QUERIES, keys, keys)]


def check(arch, kernel, q, k, v, limit):
    operands = quantise(arch, kernel, q, k, v)
    expected, _ = attention(*(each.values.swapaxes(1, 2) for each in operands), causal=False)
    with Device(arch) as device:
        assert_close(forward(device, kernel, operands, HEADS), expected, limit)


@pytest.mark.parametrize(("arch", "kernel"), KERNELS)
def test_normal_data(arch, kernel):
    """Most kernels lose weights far below the first tile's largest, so the scores are spread a little less."""
    q, k, v = normal_inputs(kernel)
    check(arch, kernel, 0.75 * q, k, v, 5e-2)


@pytest.mark.parametrize(("arch", "kernel"), KERNELS)
def test_weights_that_are_powers_of_two(arch, kernel):
    """These are exact in FP8 and in the kernels' approximate exponentials, so bf16's limit holds."""
    random = np.random.default_rng(0)
    q = np.zeros((BATCH, QUERIES, HEADS, HEAD_DIM))
    channels = random.choice(np.flatnonzero(np.arange(HEAD_DIM) % BLOCK), (*q.shape[:3], 2))
    np.put_along_axis(q, channels, random.choice([-1, 1], channels.shape), 3)
    keys = KEY_TILE if kernel == "f4f4" else WHOLE  # f4f4 weighs its first tile more than the others
    k = random.choice([-1.0, 1.0], (BATCH, keys, HEADS, HEAD_DIM))
    if FORMATS[kernel][0] in MX_TYPES:  # the blocks' scales vary, through channels that no query uses
        k[..., ::BLOCK] *= 2 ** random.integers(0, 3, k[..., ::BLOCK].shape)
    v = random.normal(size=k.shape) * 2 ** random.uniform(-2, 2, (BATCH, 1, HEADS, HEAD_DIM))
    check(arch, kernel, q * math.sqrt(HEAD_DIM) * math.log(2), k, v, 6e-3)


@pytest.mark.parametrize(("arch", "kernel"), KERNELS)
def test_a_late_key_that_outweighs_all_others(arch, kernel):
    """The kernels that only test the maximum must then go back and rescale."""
    q, k, v = normal_inputs(kernel)
    q[..., 0] = k[..., 0] = 0
    q[:, ::3, :, 0] = k[:, 500, :, 0] = 16
    check(arch, kernel, q, k, v, 5e-2)
