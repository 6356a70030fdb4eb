"""The gradients of linear attention, against the recurrence in fp64."""

import numpy as np
import pytest
from linear_data import (
    BACK,
    BOTH_GATES,
    FUSED,
    SPLIT,
    error,
    gate_patterns,
    indices,
    similar_keys,
    small,
    states,
    tokens,
    unit,
    wearing_tokens,
    with_decay,
    with_dout,
)

from harness import check, check_each, check_tensors, rounded

KDA = "g:f32:4"


@pytest.mark.parametrize("operand", [[], [KDA]], ids=["head", "channel"])
def test_lengths_around_a_chunk(device, operand):
    lengths = [{"seq_q": length} for length in (130, 0, 1, 32, 65)]
    check_each(device, lengths, **BACK, head_dim=128, operand=[*operand, "initial_state", "dfinal_state"])


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 96, "v_head_dim": 192, "heads": 2, "v_heads": 4, "operand": ["A_log", "dt_bias"], **FUSED},
        {
            "head_dim": 256,
            "v_head_dim": 40,
            "dtype": "fp16",
            "gate_floor": -5,
            "operand": [KDA, "A_log", "dt_bias:fp16"],
        },
        {"head_dim": 192, "v_head_dim": 256, "heads": 2, "v_heads": 4, "tiled_heads": True, "operand": [KDA, "A_log"]},
        {"head_dim": 20, "update": "add", "state_v_first": True, "operand": [KDA, "initial_state:bf16", "from_zero"]},
        {
            "head_dim": 64,
            "update": "add",
            "scale": -0.3,
            "beta_activation": "double-sigmoid",
            "operand": ["beta", "dq:f32"],
        },
    ],
    ids=["OLMo Hybrid", "floored", "tiled", "GLA of odd sizes", "Mamba-2"],
)
def test_members(any_chip, options):
    check(any_chip, **BACK, **options, seq_q=70, batch=2, layout="padded")


@BOTH_GATES
def test_packed_sequences_and_spare_rows(any_chip, tmp_path, channels):
    inputs = with_dout(small(150, v_heads=2), channels)
    for name in ("q", "k", "v", "dout"):
        inputs[name][:, :3] = inputs[name][:, 148:] = np.nan
    inputs |= {"cu_seqlens": indices(3, 3, 36, 37, 37, 101, 148), "A_log": (np.array([-2.0, 0.5]), "f32")}
    inputs |= {"initial_state": (states(6, 2, 64, 64), "f32"), "dfinal_state": (states(6, 2, 64, 64)[::-1], "f32")}
    found = check_tensors(any_chip, tmp_path, inputs, **BACK, qk_l2norm=True)
    assert not any(found[name][:, [0, 2, 148, 149]].any() for name in ("dq", "dk", "dv", "dg", "dbeta"))
    assert np.array_equal(found["dinitial_state"][0], inputs["dfinal_state"][0][0])


def test_the_final_state_can_be_the_only_seed(any_chip, tmp_path):
    found = check_tensors(any_chip, tmp_path, small(70) | {"dfinal_state": (states(1, 1, 64, 64), "f32")}, **BACK)
    assert found["dk"].any() and not found["dq"].any()


@BOTH_GATES
def test_split_sequences_in_both_directions(any_chip, tmp_path, channels):
    inputs = small(800) | {"cu_seqlens": indices(0, 740, 800)}
    inputs["g"][0][:] /= 50
    inputs |= {"initial_state": (states(2, 1, 64, 64), "f32"), "dfinal_state": (states(2, 1, 64, 64)[::-1], "f32")}
    check_tensors(any_chip, tmp_path, with_dout(inputs, channels), **BACK, **SPLIT)
    inputs["g"] = (np.where(np.arange(800) % 300 == 299, -np.inf, -1e-3)[None, :, None], "f32")
    check_tensors(any_chip, tmp_path, with_dout(inputs, channels), **BACK, **SPLIT)


@BOTH_GATES
def test_gates_of_any_steepness(any_chip, tmp_path, channels):
    patterns = gate_patterns(140)
    for g in [*(patterns[..., [head]] for head in (0, 1, 3, 4, 5)), *(np.full((1, 140, 1), g) for g in (-5.0, -50))]:
        check_tensors(any_chip, tmp_path, with_dout(small(140) | {"g": (g, "f32")}, channels), **BACK)


@pytest.mark.parametrize(("g", "out", "dg"), [(-5, 0.50169, 0.0016959), (-20, 0.5, 5.153e-10)])
def test_steep_gates_keep_their_small_gradients(any_chip, tmp_path, g, out, dg):
    first = np.zeros((1, 128, 1, 64))
    first[..., 0] = 1
    inputs = {"q": first, "k": first, "v": first, "dout": first, "beta": (np.full((1, 128, 1), 0.5), "f32")}
    found = check_tensors(any_chip, tmp_path, inputs | {"g": (np.full(first.shape, g), "f32")}, **BACK, scale=1)
    assert found["dv"][0, 60, 0, 0] == pytest.approx(out, rel=5e-3)
    assert found["dg"][0, 60, 0, 0] == pytest.approx(dg, rel=2e-2) and not found["dg"][..., 1:].any()


@BOTH_GATES
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_similar_keys(any_chip, tmp_path, channels, dtype):
    """dg cancels to far less than its terms, and the norm removes nearly all of dq and dk."""
    for noise, g, state in ((0.02, -0.05, 0), (0.1, -0.05, 0), (0.1, -1, 0), (0.1, -1e-3, 1), (0.5, -1e-3, 1)):
        inputs = with_decay(similar_keys(150, [noise], 64), g)
        inputs["initial_state"] = (state * states(1, 1, 128, 64), "f32")
        check_tensors(any_chip, tmp_path, with_dout(inputs, channels), dtype, **BACK, qk_l2norm=True)


def test_queries_along_their_own_keys(any_chip, tmp_path):
    """In packed sequences, and for only one head of a group."""
    inputs = with_decay(small(150, v_heads=2), -1) | {"cu_seqlens": indices(0, 3, 3, 100, 150)}
    inputs["beta"][0][..., 0], inputs["beta"][0][..., 1] = 0.97, 0.01
    inputs["q"] = inputs["k"] + inputs["q"] * np.where(np.arange(150) < 100, 1e-3, 0.05)[:, None, None]
    check_tensors(any_chip, tmp_path, with_dout(inputs, True), **BACK, qk_l2norm=True)


@BOTH_GATES
def test_similar_keys_at_the_ends_of_bf16s_range(any_chip, tmp_path, channels):
    for q, k, v, dout in ((1e15, 1e15, 1e30, 1e-30), (1e-2, 1e8, 1e-25, 1e25)):
        inputs = with_dout(with_decay(similar_keys(70, [0.1], 64), -0.05), channels, size=dout)
        inputs |= {"q": q * inputs["q"], "k": k * inputs["k"], "v": v * inputs["v"]}
        inputs["initial_state"] = (np.zeros((1, 1, 128, 64)), "f32")
        check_tensors(any_chip, tmp_path, inputs, **BACK, qk_l2norm=True)


@BOTH_GATES
def test_a_gradient_that_the_delta_term_wears_away(any_chip, tmp_path, channels):
    """It comes from dfinal_state, or from the last tokens' dout. A packed neighbour has none."""
    inputs = with_dout(wearing_tokens(620, 17), channels) | {"cu_seqlens": indices(0, 610, 620)}
    inputs |= {"initial_state": (states(2, 1, 17, 64), "f32"), "dfinal_state": (states(2, 1, 17, 64), "f32")}
    inputs["dout"][:, :560] = inputs["dout"][:, 610:] = inputs["dfinal_state"][0][1] = 0
    check_tensors(any_chip, tmp_path, inputs | {"dout": 0 * inputs["dout"]}, **BACK)
    check_tensors(any_chip, tmp_path, inputs, **BACK, **({} if channels else SPLIT))


@BOTH_GATES
def test_a_first_gate_that_erases_the_initial_state(any_chip, tmp_path, channels):
    inputs = small(40, v_heads=2) | {"initial_state": (states(1, 2, 64, 64), "f32")}
    inputs["g"][0][0, 0] = -50, -np.inf
    found = check_tensors(any_chip, tmp_path, with_dout(inputs, channels), **BACK)["dinitial_state"]
    assert found[0, 0].any() and not found[0, 1].any()


def test_a_gradient_below_the_range_of_f32_is_zero(any_chip, tmp_path):
    inputs = with_dout(small(70), channels=False)
    inputs |= {"initial_state": (states(1, 1, 64, 64), "f32"), "dfinal_state": (states(1, 1, 64, 64), "f32")}
    inputs["g"][0][:] = -3
    found = check_tensors(any_chip, tmp_path, inputs | {"dout": 0 * inputs["dout"]}, **BACK)
    assert not found["dinitial_state"].any()


@BOTH_GATES
def test_padding_by_a_zero_beta_or_a_zero_key(any_chip, tmp_path, channels):
    inputs = with_dout(small(70), channels, size=1e-6)
    inputs["beta"][0][:, 10:40] = 0
    inputs["k"][:, 50] = inputs["q"][:, 55] = 0
    found = check_tensors(any_chip, tmp_path, inputs, **BACK, qk_l2norm=True)
    assert found["dbeta"][:, 10:40].all() and not found["dv"][:, 10:40].any() and not found["dk"][:, 10:40].any()


def gate_gradients(inputs):
    """dg of one head for each channel, with unit keys and a scale of 1."""
    q, k, v, dout = (rounded(inputs[name], "fp16")[0, :, 0] for name in ("q", "k", "v", "dout"))
    decays, beta = np.exp(inputs["g"][0]).reshape(len(q), -1, 1), inputs["beta"][0][0, :, 0]
    state, decayed = np.zeros((k.shape[1], v.shape[1])), []
    for t in range(len(q)):
        decayed.append(decays[t] * state)
        state = decayed[t] + beta[t] * np.outer(k[t], v[t] - k[t] @ decayed[t])
    dstate, dg = np.zeros_like(state), np.zeros_like(k)
    for t in reversed(range(len(q))):
        dstate = dstate + np.outer(q[t], dout[t])
        dstate -= beta[t] * np.outer(k[t], k[t] @ dstate)
        dg[t] = (dstate * decayed[t]).sum(1)
        dstate *= decays[t]
    return dg


@BOTH_GATES
def test_fp16_keeps_dg_of_weak_gates_within_its_limit_without_a_floor(device, tmp_path, channels):
    inputs = similar_keys(200, [0.2], 64)
    inputs["k"], inputs["g"][0][:] = unit(inputs["k"]), -1e-3
    inputs = with_dout(inputs, channels)
    found = check_tensors(device, tmp_path, inputs, "fp16", **BACK, scale=1)["dg"][0, :, 0]
    expected = gate_gradients(inputs)
    assert error(found, expected if channels else expected.sum(1)) < 1e-2


@BOTH_GATES
def test_fp16_takes_tiny_betas_gradients_and_decays(device, tmp_path, channels):
    inputs = small(70) | {"initial_state": (states(1, 1, 64, 64), "f32")}
    inputs["beta"][0][:, 10:40] = 0
    for g in (-0.01, -30):
        inputs["g"] = (np.full((1, 70, 1), g), "f32")
        wide = ["dq:f32", "dk:f32", "dv:f32"]
        check_tensors(device, tmp_path, with_dout(inputs, channels, size=1e-6), "fp16", **BACK, operand=wide)


def test_fp16_takes_states_beyond_its_range(device, tmp_path):
    inputs = with_dout(small(70)) | {"initial_state": (1e6 * states(1, 1, 64, 64), "f32")}
    check_tensors(device, tmp_path, inputs, "fp16", **BACK, operand=["dq:f32", "dk:f32"])


@BOTH_GATES
def test_8192_tokens_give_the_same_bits_twice(gpu, tmp_path, channels):
    inputs = with_dout(tokens(8192, heads=2, v_heads=4), channels) | {"A_log": (np.arange(4.0) - 5, "f32")}
    first, second = (check_tensors(gpu, tmp_path, inputs, **BACK, qk_l2norm=True) for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)
