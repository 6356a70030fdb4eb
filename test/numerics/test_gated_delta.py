"""The gated delta rule and its scan, against the token-by-token recurrence."""

import numpy as np
import pytest
from linear_data import (
    DECODE,
    FUSED,
    LIMIT,
    RULE,
    SPLIT,
    error,
    gate_patterns,
    indices,
    part,
    scan_inputs,
    similar_keys,
    states,
    tokens,
    wearing_tokens,
    with_decay,
)

from harness import attnc, check, check_each, check_tensors, load, save

SCAN = {"op": "gated-delta-scan"}


# ---- Prefill ----


def test_lengths_around_a_chunk(device):
    lengths = [{"seq_q": length} for length in (130, 0, 1, 31, 32, 33, 64, 65)]
    check_each(device, [*lengths, {"seq_q": 40, "batch": 2, "heads": 2}], **RULE, head_dim=128)


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 64, "v_head_dim": 256, "heads": 2, "v_heads": 4, "round": "truncate", "scale": -0.3},
        {"head_dim": 256, "v_head_dim": 64, "operand": ["initial_state:bf16", "final_state:bf16"], **FUSED},
        {
            "head_dim": 64,
            "heads": 2,
            "v_heads": 6,
            "tiled_heads": True,
            "dtype": "fp16",
            "state_v_first": True,
            "qk_l2norm": True,
            "beta_activation": "double-sigmoid",
            "operand": ["initial_state", "from_zero", "A_log", "dt_bias:fp16", "g:fp16", "out:f32"],
            "batch": 2,
        },
    ],
    ids=["grouped", "wide keys", "tiled and fused"],
)
def test_options_in_prefill_and_decode(device, options):
    check(device, **RULE, **options, seq_q=45, layout="padded")
    check(device, **RULE, **options, **DECODE, seq_q=3, layout="bhsd")


def test_offset_views_after_an_aligned_call(device):
    shared = {**RULE, **FUSED, "head_dim": 64, "heads": 2, "operand": ["A_log", "dt_bias:bf16", "initial_state"]}
    layouts = [None, "A_log=offset,dt_bias=offset", "q=offset,k=offset,v=offset", "offset"]
    reports = [check(device, **shared, **DECODE, seq_q=1, layout=layout) for layout in layouts]
    assert [found["plan"]["unaligned"] for found in reports] == [False, False, True, True]
    check_each(device, [{"layout": "offset"}, {"layout": "backwards"}], **shared, seq_q=70)


def test_samples_far_apart(device):
    check(device, **RULE, head_dim=128, batch=2, seq_q=33, layout="far")


@pytest.mark.parametrize("hints", [{}, {"seq_q": 1, **DECODE}], ids=["prefill", "decode"])
def test_packed_sequences_and_spare_rows(device, tmp_path, hints):
    inputs = tokens(150, v_heads=2, key_size=64, value_size=64)
    for name in "qkv":
        inputs[name][:, :3] = inputs[name][:, 148:] = np.nan
    inputs |= {"cu_seqlens": indices(3, 3, 36, 37, 37, 101, 148, dtype="i64")}
    inputs |= {"initial_state": (states(6, 2, 64, 64), "f32")}
    outputs = check_tensors(device, tmp_path, inputs, **RULE, **hints)
    assert not outputs["out"][:, :3].any() and not outputs["out"][:, 148:].any()
    assert np.array_equal(outputs["final_state"][[0, 3]], inputs["initial_state"][0][[0, 3]])

    inputs |= {"cu_seqlens": indices(0, dtype="i64"), "initial_state": (states(0, 2, 64, 64), "f32")}
    assert not check_tensors(device, tmp_path, inputs, **RULE, **hints)["out"].any()


def test_a_batch_without_sequences_is_not_split(any_chip, tmp_path):
    inputs = tokens(128, v_heads=6, key_size=64, value_size=64) | {"cu_seqlens": indices(0)}
    assert not check_tensors(any_chip, tmp_path, inputs, **RULE, **SPLIT)["out"].any()


def test_split_sequences_of_unequal_lengths_in_a_pool(device, tmp_path):
    inputs = tokens(800, key_size=64, value_size=64) | {"cu_seqlens": indices(0, 700, 740, 800)}
    inputs["g"][0][:] /= 50  # so that every segment matters to the last
    inputs |= {"state_pool": (states(3, 1, 64, 64), "f32"), "state_slots": indices(2, 0, -1)}
    inputs = save(tmp_path / "inputs.safetensors", inputs)
    check(device, **RULE, **SPLIT, input=inputs)
    kernels = attnc("run", **RULE, **SPLIT, input=inputs, device=device, env={"ATTNC_TIME_KERNELS": 1}).stderr
    assert "gated_delta_join" in kernels


# ---- Hard data ----


def test_gate_extremes(device, tmp_path):
    inputs = tokens(200, heads=6, value_size=64) | {"g": (gate_patterns(200), "f32")}
    check_tensors(device, tmp_path, inputs, **RULE, qk_l2norm=True)


@pytest.mark.parametrize(("dtype", "options"), [("bf16", {}), ("fp16", SPLIT)])
def test_similar_keys(device, tmp_path, dtype, options):
    for noise in (0, 0.01, 0.1):  # one at a time, so that no head hides behind a larger one
        check_tensors(device, tmp_path, similar_keys(320, [noise], 64), dtype, **RULE, **options, qk_l2norm=True)


@pytest.mark.parametrize("noise", [0, 0.01, 0.1])
def test_similar_keys_that_barely_decay_enough_for_one_half(any_chip, tmp_path, noise):
    """0.022 a token halves the state in 32, and 0.011 in 64. The first 100 tokens' chunks keep both halves."""
    g = np.where(np.arange(320) < 100, 0, -0.011 if any_chip.startswith("cuda") else -0.022)
    inputs = with_decay(similar_keys(320, [noise], 64), g[:, None])
    check_tensors(any_chip, tmp_path, inputs, **RULE, schedule="lazy=1", qk_l2norm=True)


@pytest.mark.parametrize(("g", "is_saved"), [(0, False), (-0.1, True)])
def test_only_a_fading_state_does_without_the_low_half(any_chip, tmp_path, g, is_saved):
    inputs = with_decay(tokens(130, key_size=64, value_size=64), g)
    whole, lazy = (check_tensors(any_chip, tmp_path, inputs, **RULE, schedule=f"lazy={lazy}") for lazy in (0, 1))
    assert np.array_equal(whole["final_state"], lazy["final_state"]) != is_saved


@pytest.mark.parametrize(("g", "is_skipped"), [(0, False), (-30, True)])
def test_a_summary_never_reads_erased_chunks(any_chip, tmp_path, g, is_skipped):
    """A NaN outlasts any decay, so it reaches the last segment unless its chunk is skipped."""
    inputs = with_decay(tokens(800, key_size=64, value_size=64), g)
    inputs["v"][:, 0] = np.nan
    files = {"input": save(tmp_path / "inputs.safetensors", inputs), "output": tmp_path / "outputs.safetensors"}
    attnc("run", **RULE, **files, schedule="segment=192", device=any_chip)
    assert np.isfinite(load(files["output"])["final_state"]).all() == is_skipped


def test_a_segment_is_summarised_only_as_far_back_as_it_is_remembered(any_chip, tmp_path):
    """The heads forget at once, within a few chunks, and never but for one token."""
    rare = np.where(np.arange(800) == 300, -np.inf, 0)
    g = np.stack([np.full(800, -30.0), np.full(800, -0.4), rare], axis=-1)
    for head in range(3):
        inputs = with_decay(tokens(800, key_size=64, value_size=64), g[:, [head]])
        inputs["beta"][0][:] /= 20
        check_tensors(any_chip, tmp_path, inputs | {"initial_state": (states(1, 1, 64, 64), "f32")}, **RULE, **SPLIT)


def test_long_keys_that_outgrow_the_decay_are_remembered(any_chip, tmp_path):
    """Each token multiplies the state's part along the one key by -2, and the gate halves it again."""
    inputs = with_decay(tokens(800, key_size=64, value_size=64), -np.log(2))
    inputs["k"][:] = np.eye(64)[0]
    inputs["beta"][0][:] = 3
    check_tensors(any_chip, tmp_path, inputs, **RULE, **SPLIT)


def test_keys_and_values_of_any_size(device, tmp_path):
    inputs = tokens(70, value_size=64)
    inputs["k"] *= 10.0 ** np.random.default_rng(3).integers(-4, 6, (1, 70, 1, 1))
    inputs["k"][:, 5] = inputs["q"][:, 9] = 0
    inputs["v"] *= 1e12
    check_tensors(device, tmp_path, inputs, **RULE, qk_l2norm=True)


@pytest.mark.parametrize("options", [{}, SPLIT, DECODE], ids=["whole", "split", "decode"])
def test_fp16_holds_states_beyond_its_range(device, tmp_path, options):
    length, wide = 4 if options == DECODE else 200, {"operand": "out:f32"}
    for state_size, value_size in [(1e6, 1), (1e-7, 1e-5), (0, 2e4)]:
        inputs = tokens(length, key_size=64, value_size=64)
        inputs["v"] = np.clip(inputs["v"], -3, 3) * value_size
        inputs["initial_state"] = (state_size * states(1, 1, 64, 64), "f32")
        check_tensors(device, tmp_path, inputs, "fp16", **RULE, **options, **wide)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_nan_reaches_no_earlier_token(any_chip, tmp_path, dtype):
    """Each head has its NaN in another input, at token 20."""
    inputs = tokens(70, heads=5, key_size=64, value_size=64)
    sound = check_tensors(any_chip, tmp_path, inputs, dtype, **RULE, qk_l2norm=True)
    for head, tensor in enumerate(inputs.values()):
        (tensor[0] if isinstance(tensor, tuple) else tensor)[0, 20, head] = np.nan
    files = {"input": save(tmp_path / "inputs.safetensors", inputs, dtype), "output": tmp_path / "outputs.safetensors"}
    attnc("run", **RULE, **files, qk_l2norm=True, no_hints=True, device=any_chip)
    found = load(files["output"])
    assert error(found["out"][:, :20], sound["out"][:, :20]) < 1e-3
    assert np.isnan(found["out"][:, 20]).all() and np.isnan(found["out"][:, 20:, 1:]).all()
    assert error(found["out"][:, 21:, 0], sound["out"][:, 21:, 0]) < 1e-3  # q leaves the state alone
    assert np.isnan(found["final_state"][:, 1:]).all()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_32768_tokens(gpu, tmp_path, dtype):
    for noise in (0, 0.01, 0.1):
        check_tensors(gpu, tmp_path, similar_keys(32768, [noise]), dtype, **RULE, qk_l2norm=True)
    check_tensors(gpu, tmp_path, tokens(32768, heads=6) | {"g": (gate_patterns(32768), "f32")}, dtype, **RULE)


# ---- Prefill, then decode ----


@pytest.mark.parametrize("key_size", [128, 64])
def test_a_transposed_state_goes_from_prefill_to_decode(device, tmp_path, key_size):
    inputs, options = tokens(71, heads=2, v_heads=8, key_size=key_size), {**RULE, "state_v_first": True}
    start = {"initial_state": (states(1, 8, 128, key_size), "f32")}
    whole = check_tensors(device, tmp_path, inputs | start, **options)
    state = check_tensors(device, tmp_path, part(inputs, slice(70)) | start, **options)["final_state"]
    last = check_tensors(device, tmp_path, part(inputs, [70]) | {"initial_state": (state, "f32")}, **options, **DECODE)
    assert error(last["out"], whole["out"][:, 70:]) < LIMIT
    assert error(last["final_state"], whole["final_state"]) < LIMIT


@pytest.mark.parametrize("hints", [{}, DECODE], ids=["prefill", "decode"])
class TestPool:
    def step(self, device, folder, pool, slots, hints, length=1, from_zero=(False, False), **options):
        inputs = tokens(length, batch=2, heads=2, key_size=64, value_size=64)
        inputs |= {
            "state_pool": (pool, "f32"),
            "state_slots": indices(*slots),
            "from_zero": (np.array(from_zero), "bool"),
        }
        return check_tensors(device, folder, inputs, **RULE, **hints, **options, layout="state_pool=padded")

    @pytest.mark.parametrize(
        ("slots", "pad_slot", "changed"), [((-1, 3), None, [3]), ((0, 3), 0, [3]), ((0, 3), None, [0, 3])]
    )
    def test_padding_touches_no_slot(self, device, tmp_path, hints, slots, pad_slot, changed):
        pool = states(5, 2, 64, 64)
        outputs = self.step(device, tmp_path, pool, slots, hints, pad_slot=pad_slot)
        assert [slot for slot in range(5) if not np.array_equal(outputs["state_pool"][slot], pool[slot])] == changed
        assert outputs["out"][0].any() == (0 in changed)

    def test_a_new_request_ignores_a_dirty_slot(self, device, tmp_path, hints):
        pool = states(3, 2, 64, 64)
        pool[1:] = np.nan
        dirty = self.step(device, tmp_path, pool, (1, 0), hints, 5, (True, False))
        pool[1] = 0
        clean = self.step(device, tmp_path, pool, (1, 0), hints, 5)
        assert np.array_equal(dirty["out"], clean["out"])
        assert np.array_equal(dirty["state_pool"], clean["state_pool"], equal_nan=True)


def test_a_bf16_pool_writes_to_other_slots(device):
    operands = ["state_pool:bf16", "state_slots:i64", "write_slots:i64", "cu_seqlens"]
    check(device, **RULE, head_dim=64, batch=3, seq_q=2, operand=operands, state_v_first=True, **DECODE)


def test_rejected_draft_tokens_roll_back(device, tmp_path):
    inputs, pool = tokens(5), states(6, 1, 128, 128)

    def decode(rows, pool, slot, *write_slots):
        extra = {"state_pool": (pool, "f32"), "state_slots": indices(slot), "write_slots": indices(write_slots)}
        return check_tensors(device, tmp_path, part(inputs, rows) | extra, **RULE)

    drafts = decode([0, 1, 2, 3], pool, 1, 1, 2, 3, 4)
    resumed = decode([4], drafts["state_pool"], 2, 5)
    straight = decode([0, 1, 4], pool, 1, -1, -1, 5)
    assert np.array_equal(resumed["out"][0, 0], straight["out"][0, 2])
    assert np.array_equal(resumed["state_pool"][5], straight["state_pool"][5])
    assert np.array_equal(straight["state_pool"][:5], pool[:5])


# ---- The scan alone ----


def test_scan_sizes_and_layouts(device):
    shared = {**SCAN, "head_dim": 128, "v_heads": 2, "heads": 1, "state_v_first": True, "g_base2": True}
    check_each(device, [{"seq_q": length} for length in (129, 0, 64)], **shared, operand="initial_state", layout="bhsd")
    check(device, **SCAN, head_dim=256, v_head_dim=64, seq_q=70, batch=2, dtype="fp16", layout="padded")


def test_a_split_packed_scan_ends_in_the_rules_state(any_chip, tmp_path):
    offsets = [0, 70, 70, 800]
    inputs, packing = tokens(802, key_size=64, value_size=64), {"cu_seqlens": indices(*offsets)}
    scan = check_tensors(any_chip, tmp_path, scan_inputs(inputs, offsets) | packing, **SCAN, **SPLIT)
    assert [bool(snapshot.any()) for snapshot in scan["snapshots"][0]] == [False, True, False, *[True] * 11, False]

    rule = save(tmp_path / "rule.safetensors", inputs | packing)
    attnc("run", **RULE, input=rule, device=any_chip, output=tmp_path / "rule-out.safetensors")
    assert error(scan["final_state"], load(tmp_path / "rule-out.safetensors")["final_state"]) < LIMIT


@pytest.mark.parametrize(("key_size", "options"), [(4, {"state_v_first": True}), (17, {}), (17, SPLIT)])
def test_a_scan_that_wears_its_state_away(any_chip, tmp_path, key_size, options):
    offsets, inputs = [0, 10, 10, 200 if key_size == 4 else 620], wearing_tokens(622, key_size)
    inputs["v"][:] = 0
    state = states(3, 1, 64, key_size) if options.get("state_v_first") else states(3, 1, key_size, 64)
    inputs = scan_inputs(inputs, offsets) | {"cu_seqlens": indices(*offsets), "initial_state": (state, "f32")}
    check_tensors(any_chip, tmp_path, inputs, **SCAN, **options)
