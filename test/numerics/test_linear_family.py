"""Gates for each channel, the update without its delta term, any head size and checkpoints."""

import numpy as np
import pytest
from linear_data import (
    DECODE,
    FUSED,
    RULE,
    SPLIT,
    by_channel,
    error,
    gate_patterns,
    indices,
    part,
    similar_keys,
    states,
    tokens,
    wearing_tokens,
)

from harness import attnc, check, check_each, check_tensors, load, save

KDA = "g:f32:4"


def run(device, folder, inputs, dtype="bf16", **options):
    files = {"input": save(folder / "inputs.safetensors", inputs, dtype), "output": folder / "outputs.safetensors"}
    attnc("run", **RULE, **files, **options, no_hints=True, device=device)
    return load(files["output"])


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 128, "operand": [KDA, "A_log", "dt_bias", "initial_state"], **FUSED},
        {"head_dim": 96, "v_head_dim": 192, "heads": 1, "v_heads": 2, "operand": ["initial_state:fp16"]},
        {"head_dim": 256, "v_head_dim": 40, "dtype": "fp16", "gate_floor": -5, "operand": ["g:fp16:4", "dt_bias"]},
        {"head_dim": 20, "v_head_dim": 71, "update": "add", "state_v_first": True, "operand": [KDA, "state_pool"]},
        {"head_dim": 128, "v_head_dim": 64, "update": "add", "operand": ["beta", "final_state:fp16"]},
    ],
    ids=["KDA", "OLMo Hybrid", "floored", "GLA of odd sizes", "Mamba-2"],
)
def test_members_in_prefill_and_decode(device, options):
    check(device, **RULE, **options, seq_q=77, layout="padded")
    check(device, **RULE, **options, **DECODE, seq_q=3, batch=2)


def test_the_scan_alone_takes_any_head_size(any_chip):
    check(any_chip, op="gated-delta-scan", head_dim=96, v_head_dim=72, seq_q=70, operand="initial_state")
    check(any_chip, op="gated-delta-scan", head_dim=17, v_head_dim=64, seq_q=70, layout="padded")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_channel_gates_of_any_steepness(device, tmp_path, dtype):
    """Each head is judged alone, so that none hides behind a larger one. The last has gates of every size at once."""
    mixed = -(10.0 ** np.random.default_rng(4).uniform(-4, 3, (1, 140, 1, 64)))
    patterns = gate_patterns(140)
    for g in [*(patterns[..., [head], None] for head in range(6)), np.float64(-5), np.float64(0.05), mixed]:
        inputs = by_channel(tokens(140, key_size=64, value_size=64), g)
        check_tensors(device, tmp_path, inputs, dtype, **RULE, operand="out:f32")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_channel_gates_on_similar_keys(device, tmp_path, dtype):
    slow = -0.002 * np.random.default_rng(5).random((1, 320, 1, 128))
    for noise in (0, 0.1):
        check_tensors(device, tmp_path, by_channel(similar_keys(320, [noise], 64), slow), dtype, **RULE, qk_l2norm=True)


def test_fp16_holds_large_states_with_channel_gates(device, tmp_path):
    inputs = by_channel(tokens(100, key_size=64, value_size=64), -np.linspace(0, 3, 64))
    inputs["initial_state"] = (1e6 * states(1, 1, 64, 64), "f32")
    check_tensors(device, tmp_path, inputs, "fp16", **RULE, operand="out:f32")


def test_a_split_sequence_remembers_through_its_slowest_channels(any_chip, tmp_path):
    """Each channel is erased now and then, but the keys carry the state from one to another."""
    g = np.where((np.arange(800)[:, None] // 8 + np.arange(64)) % 16, 0, -50.0)[None, :, None]
    for update in ("delta", "add"):
        check_tensors(
            any_chip, tmp_path, by_channel(tokens(800, key_size=64, value_size=64), g), **RULE, **SPLIT, update=update
        )


@pytest.mark.parametrize("update", ["delta", "add"])
def test_a_nan_reaches_no_earlier_token(device, tmp_path, update):
    """Each head has its NaN in another input, at token 20."""
    inputs = by_channel(tokens(70, heads=5, key_size=64, value_size=64), -0.1)
    sound = run(device, tmp_path, inputs, update=update)["out"]
    for head, tensor in enumerate(inputs.values()):
        (tensor[0] if isinstance(tensor, tuple) else tensor)[0, 20, head] = np.nan
    out = run(device, tmp_path, inputs, update=update)["out"]
    assert error(out[:, :20], sound[:, :20]) < 5e-3
    assert np.isnan(out[:, 20]).all() and np.isnan(out[:, 20:, 1:]).all()


# ---- Checkpoints ----


def test_a_checkpoint_is_the_state_of_a_shorter_prefill(any_chip, tmp_path):
    inputs = tokens(128, key_size=64, value_size=64) | {"initial_state": (states(1, 1, 64, 64), "f32")}
    offsets = {"checkpoint_offsets": indices([0, 37, -1, 64, 64, 128])}
    found = check_tensors(any_chip, tmp_path, inputs | offsets, **RULE)
    start = inputs.pop("initial_state")
    shorter = check_tensors(any_chip, tmp_path, part(inputs, slice(37)) | {"initial_state": start}, **RULE)
    assert error(found["checkpoints"][:, 1], shorter["final_state"]) < 5e-3
    assert np.array_equal(found["checkpoints"][:, 0], start[0]) and not found["checkpoints"][:, 2].any()
    assert np.array_equal(found["checkpoints"][:, 5], found["final_state"])


def test_checkpoints_of_split_sequences_go_to_a_pool(any_chip, tmp_path):
    inputs = by_channel(tokens(800, key_size=64, value_size=64), -0.002) | {"cu_seqlens": indices(0, 704, 740, 800)}
    inputs |= {"state_pool": (states(9, 1, 64, 64), "f32"), "state_slots": indices(2, 0, -1)}
    inputs["checkpoint_offsets"] = indices([100, 544, 704], [5, 36, -1], [1, 2, 3], dtype="i64")
    inputs["checkpoint_slots"] = indices([3, 4, 5], [-1, 6, 7], [8, 8, 8])
    pool = check_tensors(any_chip, tmp_path, inputs, **RULE, **SPLIT)["state_pool"]
    assert np.array_equal(pool[7:], inputs["state_pool"][0][7:])


@pytest.mark.parametrize(("key_size", "length", "dtype"), [(4, 70, "fp16"), (17, 610, "bf16"), (64, 1700, "bf16")])
def test_a_state_that_the_delta_term_wears_away(any_chip, tmp_path, key_size, length, dtype):
    """It is the initial one, or what the first tokens wrote, and the later values are zero or far smaller."""
    inputs = wearing_tokens(length, key_size)
    loud = np.arange(length)[:, None, None] < 20
    for v, state, options in ((0, 1, {}), (1e-6, 1, {}), (loud, 0, SPLIT if key_size == 17 else {})):
        given = {"v": v * inputs["v"], "initial_state": (state * states(1, 1, key_size, 64), "f32")}
        check_tensors(any_chip, tmp_path, inputs | given, dtype, **RULE, **options, operand="out:f32")


@pytest.mark.parametrize(("key_size", "length", "asking"), [(2, 70, 0), (17, 610, 570)])
def test_outputs_that_read_a_worn_state(any_chip, tmp_path, key_size, length, asking):
    inputs = wearing_tokens(length, key_size) | {"initial_state": (states(1, 1, key_size, 64), "f32")}
    inputs["v"][:] = inputs["q"][:, :asking] = 0
    check_tensors(any_chip, tmp_path, inputs, **RULE)


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["whole", "split"])
def test_worn_states_and_checkpoints_in_a_pool(any_chip, tmp_path, options):
    """Each sequence overwrites the state that it starts from."""
    inputs = by_channel(wearing_tokens(620, 17), -1e-3) | {"cu_seqlens": indices(0, 610, 620)}
    inputs |= {"v": 0 * inputs["v"], "state_pool": (states(2, 1, 17, 64), "f32"), "state_slots": indices(1, -1)}
    inputs["state_pool"][0][0] = 0
    inputs["checkpoint_offsets"] = indices([500, 607], [-1, -1])
    check_tensors(any_chip, tmp_path, inputs, **RULE, **options)


def test_a_state_that_only_decays_is_not_taken_again(any_chip, tmp_path):
    """The recurrence is many times slower, and would show in an error near f32's."""
    inputs = tokens(300, key_size=96, value_size=64) | {"initial_state": (1e3 * states(1, 1, 96, 64), "f32")}
    for g in (inputs["g"], by_channel(dict(inputs), -0.05)["g"]):
        found = check(any_chip, input=save(tmp_path / "inputs.safetensors", inputs | {"g": g}), **RULE)
        assert found["check"]["final_state"]["error"] > 1e-4


def test_checkpoints_of_a_short_prefill(any_chip):
    sizes = [{"seq_q": 3, **DECODE}, {"seq_q": 0}]
    check_each(any_chip, sizes, **RULE, head_dim=40, v_head_dim=96, batch=2, operand="checkpoint_offsets")
