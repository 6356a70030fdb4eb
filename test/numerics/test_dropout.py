"""Dropout. With equal scores and one-hot rows, `out` and `dv` show each pair's fate."""

import numpy as np
import pytest

from dropout_pattern import kept, philox
from harness import check, check_each, check_tensors

SEED, OFFSET, RATE = 2**64 - 5, 2**40 + 12, 0.3
DROPOUT = {"dropout": RATE, "dropout_seed": SEED, "dropout_offset": OFFSET}


def revealing(batch, heads, length):
    rows = np.broadcast_to(np.eye(length)[None, :, None], (batch, length, heads, length))
    return {"q": 0 * rows, "k": 0 * rows, "v": rows, "dout": rows}


def assert_patterns(outputs, pattern):
    assert np.array_equal(outputs["out"].transpose(0, 2, 1, 3) != 0, pattern)
    assert np.array_equal(outputs["dv"].transpose(0, 2, 3, 1) != 0, pattern)


def test_philox_gives_its_published_answers():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox([2**32 - 1] * 4, [2**32 - 1] * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_pattern_looks_independent(rate):
    """Each statistic is standard normal for independent draws."""
    first, second = (kept(rate, 7, offset, (1, 2, 512, 512))[0] for offset in (0, 1))
    x, other_head, other_offset = ((part - (1 - rate)) / np.sqrt(rate * (1 - rate)) for part in (*first, second[0]))
    lags = np.fft.ifft2(np.abs(np.fft.fft2(x)) ** 2).real.ravel()[1:] / 512
    squares = [x[:-n, :-n] * x[n:, :-n] * x[:-n, n:] * x[n:, n:] for n in (1, 2, 16)]
    assert np.abs(lags).max() < 5.5
    assert all(abs(each.sum()) < 4 * 512 for each in [x, x * other_head, x * other_offset, *squares])
    assert all(abs(x.sum(axis).std() / np.sqrt(512) - 1) < 0.15 for axis in (0, 1))


def test_forward_and_backward_drop_the_documented_pairs(device, tmp_path):
    outputs = check_tensors(device, tmp_path, revealing(2, 2, 128), **DROPOUT)
    assert_patterns(outputs, kept(RATE, SEED, OFFSET, (2, 2, 128, 128)))
    assert np.allclose(outputs["lse"], np.log(128)) and np.allclose(outputs["out"].max(), 1 / 128 / (1 - RATE), 4e-3)


def test_the_state_on_the_device_adds_to_seed_and_offset(any_chip, tmp_path):
    """The size hints and the schedule give both kernels other tiles."""
    tensors = revealing(1, 1, 64) | {"dropout_state": ([9, 2**33], "i64")}
    schedule = "rows=64 keys=64 waves=4" + " mma=16" * any_chip.startswith("sim:")
    outputs = check_tensors(any_chip, tmp_path, tensors, **DROPOUT, no_hints=False, schedule=schedule)
    assert_patterns(outputs, kept(RATE, 4, OFFSET + 2**33, (1, 1, 64, 64)))


@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_at_any_rate(any_chip, deterministic):
    sizes = {"head_dim": 64, "heads": 2, "kv_heads": 1, "batch": 2, "seq_q": 100, "seq_k": 200}
    shared = sizes | DROPOUT | {"operand": ["cu_seqlens_q", "cu_seqlens_k", "sinks", "dsinks"], "softcap": 20}
    variants = [{"dropout": rate} for rate in (0.17, 0.9, 1e-9, 1)]
    _, *rest = check_each(any_chip, variants, **shared, backward=True, causal=True, deterministic=deterministic)
    assert all(found["plan"]["from_cache"] for found in rest)


def test_wide_values_share_one_pattern(any_chip):
    check(any_chip, head_dim=64, v_head_dim=320, seq_q=70, seq_k=100, **DROPOUT)
