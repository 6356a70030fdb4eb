"""Products with a rounded state that are far smaller than their terms, or that read a state while it is worn."""

import numpy as np
import pytest
from linear_data import (
    BACK,
    BOTH_GATES,
    RULE,
    SPLIT,
    by_channel,
    errors,
    indices,
    states,
    tokens,
    unit,
    wearing_tokens,
    with_decay,
    with_dout,
    with_dout_through_a_norm,
    without,
)


def outputs_are_retaken(device, folder, inputs, dtype="bf16", **options):
    """Checks the results. Only the recurrence gives an f32 output an error near that type's."""
    return errors(device, folder, inputs, dtype, **RULE, **options, operand="out:f32")["out"] < 5e-5


def unseen_means(length, mean, heads=1):
    """Keys and values have a common part, and the queries have none along that of the keys."""
    inputs = with_decay(tokens(length, heads=heads, key_size=64, value_size=64), -0.01)
    key, value = np.random.default_rng(5).standard_normal((2, 64))
    inputs["k"] = unit(inputs["k"] + mean * unit(key))
    return inputs | {"q": without(inputs["q"], key), "v": inputs["v"] + 3 * value}


def refilled(key_size, worn):
    """The initial state wears away until 40 tokens after `worn`, and values then fill it again."""
    inputs = wearing_tokens(worn + 100, key_size) | {"initial_state": (states(1, 1, key_size, 64), "f32")}
    inputs["v"][:, : worn + 40] = 0
    return inputs


def only_between(rows, first, end):
    rows[:, :first] = rows[:, end:] = 0


def shifted(length, mean):
    inputs = with_decay(tokens(length, key_size=64, value_size=64), -1e-3)
    key, value = np.random.default_rng(5).standard_normal((2, 64))
    inputs["q"], inputs["k"] = unit(inputs["q"] + key), unit(inputs["k"] + unit(key))
    return inputs | {"v": inputs["v"] + mean * value}


@pytest.mark.parametrize(
    ("update", "mean", "dtype", "channels"),
    [("add", 2, "bf16", False), ("add", 10, "fp16", True), ("delta", 30, "bf16", True), ("delta", 200, "fp16", False)],
)
def test_queries_with_no_part_along_most_of_the_state(any_chip, tmp_path, update, mean, dtype, channels):
    inputs = unseen_means(200, mean)
    assert outputs_are_retaken(
        any_chip, tmp_path, by_channel(inputs, -0.01) if channels else inputs, dtype, update=update
    )


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["whole", "split"])
def test_outputs_that_cancel_in_a_pool(any_chip, tmp_path, options):
    """The scan has by then overwritten the state that the sequence started from."""
    inputs = unseen_means(620, 3, heads=2) | {"cu_seqlens": indices(0, 610, 620), "state_slots": indices(1, 0)}
    inputs["state_pool"] = (states(2, 2, 64, 64), "f32")
    assert errors(any_chip, tmp_path, inputs, **RULE, **options, update="add")["out"] < 2e-3


def test_only_outputs_that_matter_in_the_launch_are_taken_again(any_chip, tmp_path):
    inputs, ordinary = unseen_means(200, 3, heads=2), tokens(200, key_size=64, value_size=64)
    inputs["q"][:, :, :1], inputs["k"][:, :, :1] = 1e-6 * ordinary["q"], ordinary["k"]
    assert outputs_are_retaken(any_chip, tmp_path, inputs, update="add")
    inputs["q"][:, :, :1] = 1e4 * ordinary["q"]
    assert not outputs_are_retaken(any_chip, tmp_path, inputs, update="add")


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["whole", "split"])
def test_results_that_read_a_state_before_it_is_refilled(any_chip, tmp_path, options):
    inputs = with_dout(refilled(17, 600))
    only_between(inputs["dout"], 620, 621)
    assert errors(any_chip, tmp_path, inputs, **BACK, **options)["dg"] < 5e-5
    del inputs["dout"]
    only_between(inputs["q"], 600, 640)
    assert outputs_are_retaken(any_chip, tmp_path, inputs, **options)


def test_a_scan_whose_state_predicts_u(any_chip, tmp_path):
    inputs, state = tokens(100, key_size=64, value_size=64), states(1, 1, 64, 64)
    inputs = {"k": inputs["k"], "w": inputs["k"], "u": inputs["k"] @ state[0, 0], "g": (0 * inputs["g"][0], "f32")}
    errors(any_chip, tmp_path, inputs | {"initial_state": (state, "f32")}, op="gated-delta-scan")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_means_that_pile_up_under_a_norm_stay_with_the_chunks(any_chip, tmp_path, dtype):
    inputs = with_dout_through_a_norm(shifted(600, 2), "add")
    only_between(inputs["dout"], 400, 600)
    found = errors(any_chip, tmp_path, inputs, dtype, **BACK, update="add")
    assert found["dbeta"] > 5e-5


@BOTH_GATES
@pytest.mark.parametrize("update", ["delta", "add"])
def test_values_that_are_nearly_all_mean_under_a_norm(any_chip, tmp_path, update, channels):
    inputs = with_dout_through_a_norm(shifted(200, 50), update)
    errors(any_chip, tmp_path, by_channel(inputs, -1e-3) if channels else inputs, **BACK, update=update)


def test_keys_with_no_part_along_most_of_the_state_gradient(any_chip, tmp_path):
    inputs = with_dout(unseen_means(200, 30))
    errors(any_chip, tmp_path, inputs | {"dout": inputs["dout"] + 1}, **BACK, update="add")


@pytest.mark.parametrize("update", ["delta", "add"])
def test_a_masked_and_uneven_loss_stays_with_the_chunks(any_chip, tmp_path, update):
    inputs = with_dout(with_decay(tokens(400, key_size=64, value_size=64), -0.1))
    inputs["dout"] *= np.exp(2 * np.random.default_rng(8).standard_normal((1, 400, 1, 1)))
    inputs["g"][0][:, [64, 130, 255]] = -np.inf
    only_between(inputs["dout"], 300, 340)
    assert errors(any_chip, tmp_path, inputs, **BACK, update=update)["dbeta"] > 5e-4


def test_quiet_rows_beside_a_loud_one_are_not_worn(any_chip, tmp_path):
    inputs = with_decay(tokens(600, key_size=64, value_size=64), -1e-3)
    inputs["v"][..., 5] *= 10
    assert not outputs_are_retaken(any_chip, tmp_path, inputs, **SPLIT)
