"""Linear attention where one token holds nearly all of the state, or of its gradient."""

import numpy as np
import pytest
from linear_data import (
    BACK,
    BOTH_GATES,
    RULE,
    by_channel,
    error,
    errors,
    indices,
    outputs,
    scan_inputs,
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


def hide(inputs, writer, reader):
    """The reader's query has no part along the writer's key, and the reader writes nothing itself."""
    inputs["beta"][0][:, reader] = 0
    inputs["k"][:, writer] = unit(without(inputs["k"][:, writer], inputs["q"][:, reader]))


@pytest.mark.parametrize(("places", "channels"), [((128, 768), False), ((448,), True)])
def test_rows_that_cancel_take_only_their_chunks_again(any_chip, tmp_path, places, channels):
    """A loud dout starts a chunk, and does not reach the token before it."""
    inputs = with_dout(with_decay(small(780, v_heads=2), -0.4))
    inputs = by_channel(inputs, -0.4) if channels else inputs
    for place in places:
        inputs["dout"][:, place] *= 1e4
        hide(inputs, place - 1, place)
    inputs |= {"cu_seqlens": indices(0, 64, 780), "A_log": (np.array([-0.5, 0.0]), "f32")}
    inputs |= {"initial_state": (states(2, 2, 64, 64), "f32"), "dfinal_state": (states(2, 2, 64, 64)[::-1], "f32")}
    dv = check_tensors(any_chip, tmp_path, inputs, **BACK, operand="dv:f32")["dv"][0]
    retaken = np.flatnonzero((dv != rounded(dv, "bf16")).any(axis=(1, 2)))  # the chunks carry dv in bf16
    assert {place - 1 for place in places} <= set(retaken)
    assert np.abs(retaken[:, None] - np.array(places) + 0.5).min(axis=1).max() < 64


@BOTH_GATES
def test_a_loud_dout_with_no_part_along_a_lone_token(any_chip, tmp_path, channels):
    """The gate between the two then has no gradient, within a chunk or at its border."""
    for place, g in ((100, -1), (128, -1), (128, -6)):
        inputs = with_dout(resets(1000, place - 2, 1))
        inputs["k"][:, place - 1] = unit(inputs["k"][:, place - 1] + inputs["k"][:, place - 2])
        inputs["g"][0][:, place - 1 : place + 2] = np.array([-0.1, g, -30])[:, None]
        inputs["beta"][0][:, place - 1] = 0.9
        inputs |= {name: rounded(inputs[name], "bf16") for name in "qkv"}
        written, _ = np.linalg.qr(inputs["v"][0, place - 2 : place, 0].T)
        inputs["dout"] *= 1e-6 * np.exp(g)
        inputs["dout"][0, place, 0] = states(64) - written @ written.T @ states(64)
        errors(any_chip, tmp_path, by_channel(inputs, inputs["g"][0][..., None]) if channels else inputs, **BACK)


def test_rows_of_dq_that_cancel_in_their_group(any_chip, tmp_path):
    inputs = with_dout(with_decay(small(600, v_heads=2), -0.4))
    for name in ("v", "dout"):
        inputs[name][:, :, 1] = inputs[name][:, :, 0]
    inputs["beta"][0][..., 1] = 1.003 * inputs["beta"][0][..., 0]
    inputs["dout"][:, 300] *= np.array([300, -300])[:, None]
    errors(any_chip, tmp_path, inputs, **BACK)


def loud_values(places):
    inputs = with_decay(small(780), -0.4)
    for place in places:
        inputs["v"][:, place - 1] *= 1e4
        inputs["beta"][0][:, place - 1] = 0.9
        hide(inputs, place - 1, place)
    return inputs


@BOTH_GATES
def test_outputs_that_do_not_see_a_loud_value(any_chip, tmp_path, channels):
    """The final state takes the initial one's place. The outputs far from those tokens keep their chunks' errors."""
    inputs = loud_values([64, 100, 768])
    reference = outputs(inputs | {name: rounded(inputs[name], "bf16") for name in "qkv"}, "delta") / 8
    inputs = by_channel(inputs, -0.4) if channels else inputs
    inputs |= {"state_pool": (states(1, 1, 64, 64), "f32"), "state_slots": indices(0)}
    out = check_tensors(any_chip, tmp_path, inputs, **RULE, operand="out:f32")["out"]
    assert error(out[:, 256:640], reference[:, 256:640]) > 1e-4


def test_a_scan_that_does_not_recall_a_loud_value(any_chip, tmp_path):
    inputs = loud_values([128])
    inputs["beta"][0][:, 128] = 0.9
    inputs["k"][:, 128] = unit(without(inputs["k"][:, 128], inputs["k"][:, 127]))
    errors(any_chip, tmp_path, scan_inputs(inputs, [0, 780]), op="gated-delta-scan")


@pytest.mark.parametrize("backward", [False, True], ids=["states", "gradient"])
def test_a_lone_token_in_one_of_many_states(any_chip, tmp_path, backward):
    """Each of that state's rows is one number times the token's, and some of those numbers are small."""
    inputs = with_decay(small(130, heads=64), -1e-3) | {"initial_state": (0 * states(1, 64, 64, 64), "f32")}
    if backward:
        inputs = with_dout(inputs)
        inputs["dout"][:, 129, 0] *= 1e5
    else:
        inputs["v"][:, 0, 0] *= 1e5
        inputs["checkpoint_offsets"] = indices([100, -1])
    errors(any_chip, tmp_path, inputs, **(BACK if backward else RULE))
