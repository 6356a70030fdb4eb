"""Gradients of linear attention that cancel too much for 16-bit products, and are taken again by the recurrence."""

import numpy as np
import pytest
from linear_data import (
    BACK,
    BOTH_GATES,
    FUSED,
    SPLIT,
    gate_patterns,
    indices,
    similar_keys,
    states,
    tokens,
    unit,
    wearing_tokens,
    with_decay,
    with_dout,
)

from harness import check, check_tensors, save


def is_retaken(device, folder, inputs, dtype="bf16", **options):
    """Checks the gradients. Only the recurrence gives dg an error near f32's."""
    found = check(device, input=save(folder / "inputs.safetensors", inputs, dtype), **BACK, **options)
    return found["check"]["dg"]["error"] < 5e-5


def repeated_tokens(length, **sizes):
    """Nearly the same key and value throughout, so that the state soon holds all that v brings."""
    inputs = with_decay(tokens(length, **sizes), -1e-3)
    inputs["k"] = unit(inputs["k"][:, :1] + 0.003 * inputs["k"])
    inputs["v"] = inputs["v"][:, :1] + 0.003 * inputs["v"]
    inputs["beta"][0][:] = 0.5 + inputs["beta"][0] / 2
    return inputs


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("update", ["delta", "add"])
def test_a_norm_that_removes_nearly_all_of_dq_and_dk(any_chip, tmp_path, update, dtype):
    for noise in (0.002, 0.02, 0.09):
        inputs = with_dout(with_decay(similar_keys(100, [noise], 64), -0.05))
        check_tensors(any_chip, tmp_path, inputs, dtype, **BACK, qk_l2norm=True, update=update)


@BOTH_GATES
def test_each_token_overwrites_the_last(any_chip, tmp_path, channels):
    """Under the gradient of a plain sum, nearly nothing is left of dg."""
    inputs = with_dout(with_decay(similar_keys(100, [0.001], 64), -0.02), channels)
    inputs |= {"q": unit(inputs["q"]), "k": unit(inputs["k"])}
    inputs["beta"][0][:] = inputs["dout"][:] = 1
    check_tensors(any_chip, tmp_path, inputs, **BACK)


def test_similar_keys_whose_solve_rounds_alike(any_chip, tmp_path):
    inputs = with_dout(similar_keys(150, [0.035], 64), channels=True)
    check_tensors(any_chip, tmp_path, inputs | {"q": unit(inputs["q"]), "k": unit(inputs["k"])}, **BACK)


@pytest.mark.parametrize(("key_size", "value_size", "channels"), [(128, 128, False), (200, 130, True)])
def test_repeated_tokens(any_chip, tmp_path, key_size, value_size, channels):
    inputs = with_dout(repeated_tokens(100, key_size=key_size, value_size=value_size), channels)
    inputs["dout"][:, :40] = 0
    assert is_retaken(any_chip, tmp_path, inputs, qk_l2norm=True)


def test_values_that_the_state_has_learnt_to_predict(any_chip, tmp_path):
    inputs = with_dout(with_decay(tokens(500, key_size=16, value_size=64), -1e-5))
    inputs["v"] = inputs["k"] @ np.random.default_rng(3).standard_normal((16, 64))
    inputs["dout"][:, :450] = 0
    assert is_retaken(any_chip, tmp_path, inputs)


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["whole", "split"])
def test_gradients_that_read_a_worn_state(any_chip, tmp_path, options):
    inputs = with_dout(wearing_tokens(600, 16))
    inputs["v"][:, 20:] = inputs["dout"][:, :560] = 0
    assert is_retaken(any_chip, tmp_path, inputs, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 1, "v_head_dim": 192, "heads": 2, "v_heads": 4, "operand": ["A_log", "dt_bias", "dfinal_state"]},
        {
            "head_dim": 8,
            "v_head_dim": 20,
            "heads": 2,
            "v_heads": 4,
            "tiled_heads": True,
            "state_v_first": True,
            "dtype": "fp16",
            "gate_floor": -5,
            "operand": ["g:f32:4", "A_log", "dt_bias", "initial_state:bf16", "dfinal_state", "from_zero", "cu_seqlens"],
            **FUSED,
        },
    ],
    ids=["one channel", "all options"],
)
def test_few_channels_always_take_the_recurrence(any_chip, options):
    found = check(any_chip, **BACK, **options, seq_q=70, batch=2, layout="padded")
    assert found["check"]["dg"]["error"] < 5e-5


@BOTH_GATES
def test_the_recurrence_takes_gates_of_any_steepness(any_chip, tmp_path, channels):
    patterns = 2 * gate_patterns(100)
    for g in [*(patterns[..., [head]] for head in (1, 3, 4, 5)), np.full((1, 100, 1), -10.0)]:
        inputs = tokens(100, key_size=8, value_size=16) | {"g": (g, "f32")}
        inputs |= {"initial_state": (states(1, 1, 8, 16), "f32"), "dfinal_state": (states(1, 1, 8, 16), "f32")}
        check_tensors(any_chip, tmp_path, with_dout(inputs, channels), **BACK)


def test_only_what_matters_beside_the_launch_is_taken_again(any_chip, tmp_path):
    """Of three packed sequences, the second cancels in one member of a group. It matters once its dout is loud."""
    inputs = with_dout(tokens(230, v_heads=2, key_size=64, value_size=64)) | {"cu_seqlens": indices(2, 70, 200, 228)}
    hard = repeated_tokens(130, key_size=64, value_size=64)
    inputs["k"][:, 70:200], inputs["v"][:, 70:200, 1:] = hard["k"], hard["v"]
    inputs["g"][0][:, 70:200], inputs["beta"][0][:, 70:200] = hard["g"][0], hard["beta"][0]
    inputs["dout"][:, 70:200, 0] = inputs["dout"][:, 70:110] = 0
    assert not is_retaken(any_chip, tmp_path, inputs)
    inputs["dout"][:, 70:200] *= 1e4
    assert is_retaken(any_chip, tmp_path, inputs)


@BOTH_GATES
def test_moderately_similar_keys_stay_with_the_chunks(any_chip, tmp_path, channels):
    inputs = with_dout(with_decay(similar_keys(150, [0.12], 64), -0.05), channels)
    assert not is_retaken(any_chip, tmp_path, inputs, qk_l2norm=True)


def test_4096_repeated_tokens_give_the_same_bits_twice(gpu, tmp_path):
    inputs = with_dout(repeated_tokens(4096, heads=2, v_heads=4))
    first, second = (check_tensors(gpu, tmp_path, inputs, **BACK, qk_l2norm=True) for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)
