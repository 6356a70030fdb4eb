"""Gradients of linear attention where one token holds nearly all of the state, or of its gradient."""

import numpy as np
import pytest
from linear_data import (
    BACK,
    BOTH_GATES,
    by_channel,
    errors,
    indices,
    outputs,
    small,
    states,
    unit,
    with_decay,
    with_dout,
    with_dout_through_a_norm,
    without,
)

from harness import check_tensors, rounded

BOTH_UPDATES = pytest.mark.parametrize("update", ["delta", "add"])


def under_a_norm(inputs, update, dtype="bf16"):
    """The norm sees the outputs of the rounded inputs, and gives the smallest of them the largest dout."""
    inputs = inputs | {name: rounded(inputs[name], dtype) for name in "qkv"}
    dout = with_dout_through_a_norm(inputs, update)["dout"]
    return inputs | {"dout": dout / np.linalg.norm(outputs(inputs, update), axis=-1, keepdims=True)}


def resets(length, places, others):
    """A token at each place erases the state and fills it, and the others hardly write to it."""
    inputs = with_decay(small(length), -1e-3)
    inputs["beta"][0][:] *= others
    inputs["g"][0][:, places], inputs["beta"][0][:, places] = -30, 0.9
    return inputs


@BOTH_UPDATES
@pytest.mark.parametrize(("dtype", "channels"), [("bf16", False), ("bf16", True), ("fp16", False)])
def test_steep_gates_under_a_norm_stay_with_the_chunks(any_chip, tmp_path, update, dtype, channels):
    for g in (-4, -6, -30):
        inputs = by_channel(small(150), g) if channels else with_decay(small(150), g)
        inputs = under_a_norm(inputs, update, dtype)
        assert errors(any_chip, tmp_path, inputs, dtype, **BACK, update=update)["dbeta"] > 2e-5


@BOTH_GATES
@BOTH_UPDATES
def test_a_lone_token_that_lasts_into_the_next_chunk(any_chip, tmp_path, update, channels):
    for period in (2, 11):
        inputs = resets(150, slice(1, None, period), 1e-5)
        inputs = by_channel(inputs, inputs["g"][0][..., None]) if channels else inputs
        errors(any_chip, tmp_path, under_a_norm(inputs, update), **BACK, update=update)


def test_a_lone_token_in_the_initial_state(any_chip, tmp_path):
    inputs, (key, value) = with_dout(resets(70, slice(3, None), 1e-5)), states(2, 64)
    inputs["dout"][:, :3] = without(inputs["dout"][:, :3], value)
    inputs["dout"][:, 3:] *= 1e-4
    errors(any_chip, tmp_path, inputs | {"initial_state": (np.outer(key, value)[None, None], "f32")}, **BACK)


@pytest.mark.parametrize(("place", "channels"), [(128, False), (448, True), (768, False)])
def test_one_row_that_cancels_takes_only_its_chunk_again(any_chip, tmp_path, place, channels):
    """A loud dout starts a chunk, and the key before it has no part along its query."""
    inputs = with_dout(with_decay(small(780, v_heads=2), -0.4))
    inputs = by_channel(inputs, -0.4) if channels else inputs
    inputs["dout"][:, place] *= 1e4
    inputs["beta"][0][:, place] = 0
    inputs["k"][:, place - 1] = unit(without(inputs["k"][:, place - 1], inputs["q"][:, place]))
    inputs |= {"cu_seqlens": indices(0, 64, 780), "A_log": (np.array([-0.5, 0.0]), "f32")}
    inputs |= {"initial_state": (states(2, 2, 64, 64), "f32"), "dfinal_state": (states(2, 2, 64, 64)[::-1], "f32")}
    dv = check_tensors(any_chip, tmp_path, inputs, **BACK, operand="dv:f32")["dv"][0]
    retaken = np.flatnonzero((dv != rounded(dv, "bf16")).any(axis=(1, 2)))  # the chunks carry dv in bf16
    assert place - 1 in retaken
    assert place - 64 <= retaken.min() < retaken.max() < place + 64
