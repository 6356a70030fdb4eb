"""Attention that quantises its own factors, judged against the unquantised inputs."""

import numpy as np
import pytest

from harness import attnc, check, check_each, check_tensors, load, normal_qkv, rounded, save, target_of

MODES = ["int8", "fp8", "mxfp4"]
SHAPE = {"heads": 4, "kv_heads": 2, "head_dim": 128, "seq_q": 70, "seq_k": 300}
PACKED = ["cu_seqlens_q", "cu_seqlens_k"]


def modes_of(device):
    target = target_of(device)
    return MODES if target == "gfx950" else MODES[:1] if target == "gfx90a" or target.startswith("gfx11") else MODES[:2]


@pytest.fixture(params=MODES)
def mode(request, device):
    if request.param not in modes_of(device):
        pytest.skip("the chip has no such type")
    return request.param


@pytest.fixture
def some_mode(request, any_chip):
    """One of the chip's, picked by the test's name."""
    modes = modes_of(any_chip)
    return modes[len(request.node.name) % len(modes)]


def plain_qkv(seq_q, seq_k, **shape):
    """The limits are those for scores with a deviation of 1."""
    tensors = normal_qkv(seq_q, seq_k, **shape)
    return tensors | {"q": tensors["q"] / 3}


def results(device, folder, tensors, **options):
    outputs = folder / "out.safetensors"
    attnc("run", device=device, input=save(folder / "in.safetensors", tensors), output=outputs, **options)
    return load(outputs)


def test_ragged_tails_with_any_scale(device, mode):
    variants = [
        {},
        {"seq_q": 257, "seq_k": 513, "heads": 2},
        {"scale": -0.09},
        {"scale": 0},
        {"seq_k": 1},
        {"seq_k": 0},
    ]
    check_each(device, variants, compute=mode, **SHAPE)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "operand": [*PACKED, "sinks"], "batch": 3},
        {"window": "100,20", "sink_tokens": 4, "operand": ["seqlens_q", "seqlens_k"], "batch": 2, "seq_k": 450},
        {"operand": ["key_mask", "bias"], "softcap": 20, "dtype": "fp16"},
        {"mask": "(q_idx + h) % 3 != kv_idx % 5", "head_dim": 72, "v_head_dim": 40, "layout": "offset"},
        {"q_block_size": 32, "kv_block_size": 48, "kept_blocks": 0.6, "head_dim": 64},
        {"q_block_size": 128, "kept_blocks": 0.7, "seq_q": 200, "seq_k": 600, "heads": 2},
        {"qk_rmsnorm": True, "rotary": "halves", "out_gate": True, "operand": PACKED, "batch": 2, "causal": True},
        {"head_dim": 256, "heads": 2, "operand": ["q:f32", "k:f32", "out:f32"]},
        {"head_dim": 192, "v_head_dim": 128, "seq_q": 1, "seq_k": 1500},
    ],
    ids=["packed", "window", "scored", "odd", "fine-lists", "lists", "fused", "wide", "one-query"],
)
def test_other_features(any_chip, some_mode, options):
    check(any_chip, compute=some_mode, **SHAPE | options)


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100", "gfx1201"])
def test_the_widest_heads_fit(target, tmp_path):
    attnc("compile", target=target, compute="int8", head_dim=256, causal=True, output=tmp_path / "plan")


def test_fp8_inputs(device):
    if "fp8" not in modes_of(device):
        pytest.skip("the chip has no such type")
    check(device, dtype="fp8", compute="fp8", operand=["k_descale", "v_descale:f32:2"], **SHAPE)


def test_means_and_outlying_channels(device, mode, tmp_path):
    """The LSE has each query's product with the keys' mean, which is far larger than the rest of its scores."""
    tensors = plain_qkv(40, 300, heads=2)
    tensors["k"][..., :8] += 24
    for channel, factor in ((9, 64), (50, 1 / 64), (127, 2.0**40)):
        tensors["k"][..., channel] *= factor
        tensors["q"][..., channel] /= factor
        tensors["v"][..., channel] *= factor
    tensors["v"][..., 127] /= 2.0**60
    check_tensors(device, tmp_path, tensors, compute=mode)


def test_constant_and_zero_inputs(device, mode, tmp_path):
    tensors = plain_qkv(40, 300, heads=6)
    tensors["k"][:, :, 0] = 100 * tensors["k"][:, :1, 0]
    for head, name in enumerate("qkv", 1):
        tensors[name][:, :, head] = 0
    tensors["q"][:, :, 4] *= 2.0**-70
    tensors["k"][:, :, 4] *= 2.0**-70
    tensors["q"][:, :, 5] *= 2.0**-70
    tensors["k"][:, :, 5] *= 2.0**70
    found = check_tensors(device, tmp_path, tensors, compute=mode)
    assert not found["out"][:, :, 3].any()
    np.testing.assert_allclose(found["lse"][0, 1:3], np.log(300), atol=1e-3)


@pytest.mark.parametrize("size", [2.0**8, 2.0**20, 2.0**60])
def test_huge_scores_pick_their_key(device, mode, tmp_path, size):
    tensors = plain_qkv(40, 300)
    picks = np.arange(40) * 7
    tensors["q"] = size * tensors["k"][:, picks]
    found = results(device, tmp_path, tensors, compute=mode)
    np.testing.assert_allclose(found["out"], tensors["v"][:, picks], rtol=0.07, atol=0.01)
    scores = size * np.square(tensors["k"][0, picks, 0]).sum(-1) / 128**0.5
    np.testing.assert_allclose(found["lse"][0, 0], scores, rtol=0.1)


@pytest.mark.parametrize("lead", [7, 10])
def test_many_weak_keys_behind_a_strong_one_still_count(device, mode, tmp_path, lead):
    """The first key outweighs each other one e^lead times, which leaves them 88% or 27% together."""
    tensors = plain_qkv(4, 8192)
    tensors["q"] = np.zeros_like(tensors["q"])
    tensors["q"][..., 0] = 1
    tensors["k"][..., 0] = 0
    tensors["k"][0, 0, 0, 0] = lead
    tensors["v"] = 1 + tensors["v"] / 4
    tensors["v"][0, 0] = 0
    found = (results if mode == "mxfp4" else check_tensors)(device, tmp_path, tensors, compute=mode, scale=1)
    # Four bits round such a lead by more than the limits allow for, so the LSE tells what it became. Equal keys all get
    # the same rough weight, which may be 7% off.
    np.testing.assert_allclose(found["out"][0, :, 0].mean(-1), 8191 * np.exp(-found["lse"][0, 0]), rtol=0.07)


@pytest.mark.parametrize("junk", [np.nan, 3e38])
@pytest.mark.parametrize("hider", ["seqlens_k", "key_mask", "window"])
def test_hidden_keys_change_no_bit(any_chip, some_mode, tmp_path, hider, junk):
    tensors, key = plain_qkv(40, 300, head_dim=64), np.arange(300)
    hidden = {"seqlens_k": key >= 170, "key_mask": key % 3 == 1, "window": key < 300 - 40 - 100}[hider]
    tensors |= {"seqlens_k": {"seqlens_k": ([170], "i32")}, "key_mask": {"key_mask": ([~hidden], "bool")}}.get(
        hider, {}
    )
    options = {"compute": some_mode} | ({"window": "100,0"} if hider == "window" else {})
    clean = check_tensors(any_chip, tmp_path, tensors, **options)
    tensors["k"][:, hidden] = tensors["v"][:, hidden] = junk
    np.testing.assert_equal(results(any_chip, tmp_path, tensors, **options), clean)


def test_what_is_not_finite_spoils_just_the_rows_that_see_it(device, mode, tmp_path):
    tensors = plain_qkv(200, 400, heads=5)
    clean = results(device, tmp_path, tensors, compute=mode, causal=True)
    for head, (name, value) in enumerate([("k", np.nan), ("k", -np.inf), ("v", np.nan), ("v", np.inf)]):
        tensors[name][0, 350, head, 5] = value
    tensors["q"][0, 150:, 4, 5] = [np.nan, np.inf] * 25
    found = results(device, tmp_path, tensors, compute=mode, causal=True)
    assert np.isnan(found["out"][0, 150:]).all() and not np.isfinite(found["lse"][0, :, 150:]).any()
    distance = np.linalg.norm(found["out"][0, :150] - clean["out"][0, :150])
    assert distance < (0.3 if mode == "mxfp4" else 0.08) * np.linalg.norm(clean["out"][0, :150])


def test_a_query_without_keys_gives_zeros_whatever_it_holds(device, mode, tmp_path):
    tensors = plain_qkv(40, 30)
    tensors["q"][0, :10, 0, 5] = [np.nan, np.inf] * 5
    found = results(device, tmp_path, tensors, compute=mode, causal=True)
    assert not found["out"][0, :10].any() and (found["lse"][0, 0, :10] == -np.inf).all()


def test_the_first_causal_queries_keep_their_lse(device, mode, tmp_path):
    """A single score's rounding would put about one head in a hundred past the limit."""
    tensors = {name: rounded(rows, "bf16") for name, rows in plain_qkv(32, 32, heads=8).items()}
    found = check_tensors(device, tmp_path, tensors, compute=mode, causal=True)
    scores = (tensors["q"][0, 0] * tensors["k"][0, 0]).sum(-1) / 128**0.5
    np.testing.assert_allclose(found["lse"][0, :, 0], scores, atol=1e-4)


def assert_exact_lse(found):
    """Rounded scores miss the limit only once in thousands of rows, but use over a tenth of it in many."""
    assert found["check"]["lse"]["error"] < 0.05


def test_a_short_sequence_has_an_exact_lse(device, mode):
    for found in check_each(device, [{"seq_k": 3}, {"seq_k": 127, "scale": -0.09}], compute=mode, **SHAPE):
        assert_exact_lse(found)


FEW_KEYS = {
    "window": {"window": "1,0", "sink_tokens": 1, "operand": ["sinks", "lse:f32:4"]},
    "documents": {"mask": "q_pos / 3 == kv_idx / 3", "dtype": "fp16", "head_dim": 72},
    "bias": {"score": "score - 4.0 * abs(q_pos - kv_idx)", "head_dim": 64},
    "lengths": {"operand": ["seqlens_q", "seqlens_k"], "fill": "seqlens_k: 2 + 3 * i0", "batch": 2},
    "fused": {"qk_rmsnorm": True, "rotary": "halves", "operand": PACKED, "batch": 3, "seq_q": 300, "window": "2,0"},
    "lists": {"q_block_size": 32, "kv_block_size": 16, "kept_blocks": 0.1, "head_dim": 64},
    "small-head": {"head_dim": 16, "seq_k": 900},
    "split": {"mask": "kv_idx % 400 == 7", "seq_q": 5, "seq_k": 2100, "schedule": "split=1 pack=1"},
}


@pytest.mark.parametrize("case", FEW_KEYS)
def test_rows_that_are_left_few_keys_have_an_exact_lse(any_chip, some_mode, case):
    assert_exact_lse(check(any_chip, compute=some_mode, **SHAPE | FEW_KEYS[case]))


@pytest.mark.parametrize("hider", ["mask", "bias"])
def test_one_row_with_one_key_among_full_rows(any_chip, some_mode, tmp_path, hider):
    """Its key is in the last block, long after the other rows have enough."""
    tensors = {name: rounded(rows, "bf16") for name, rows in plain_qkv(200, 300).items()}
    seen = np.ones((1, 1, 200, 300), bool)
    seen[..., 117, :299] = False
    tensors[hider] = (seen, "bool") if hider == "mask" else np.where(seen, 0, -30.0)
    found = check_tensors(any_chip, tmp_path, tensors, compute=some_mode)["lse"][0, 0]
    assert found[117] == pytest.approx(tensors["q"][0, 117, 0] @ tensors["k"][0, 299, 0] / 128**0.5, abs=1e-4)


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("gfx90a", {"compute": "fp8"}, "compute is fp8, but gfx90a has no matrix instruction"),
        ("gfx1100", {"compute": "fp8"}, "compute is fp8, but gfx1100 has no matrix instruction"),
        ("sm_90", {"compute": "mxfp4"}, "compute is mxfp4, but sm_90 has no matrix instruction"),
        ("gfx950", {"backward": True}, "backward is not offered with compute"),
        ("gfx950", {"dropout": 0.1}, "dropout is not offered with compute"),
        ("gfx950", {"page_size": 16}, "does not go with a KV cache"),
        ("gfx950", {"batch_invariant": True}, "does not go with batch_invariant"),
        ("gfx950", {"dtype": "fp8"}, "needs q, k and v of one 16-bit type"),
        ("gfx950", {"head_dim": 512}, "needs head sizes of at most 256"),
        ("gfx950", {"op": "gated-delta"}, "compute is set, but does not apply"),
    ],
)
def test_refusals(target, options, cause):
    assert cause in attnc("compile", target=target, status=2, **{"compute": "int8", "head_dim": 128} | options).stderr
