"""Windows, lengths, mask tensors and the built-in score changes."""

import numpy as np
import pytest

from harness import EXAMPLES, check, check_each, check_tensors, normal_qkv, rounded

SMALL = {"head_dim": 64, "seq_q": 150, "seq_k": 300}


def spoil(tensors, hidden):
    """Puts NaN in the keys and values that `hidden` [B,Sk] marks."""
    return tensors | {name: np.where(hidden[..., None, None], np.nan, tensors[name]) for name in "kv"}


def softmax_attention(tensors, scores_to_add, dtype="bf16"):
    """NumPy's answer, with no code in common with attnc's reference."""
    q, k, v = (rounded(tensors[name], dtype) for name in "qkv")
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1]) + scores_to_add
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)


def assert_close(got, wanted):
    assert np.linalg.norm(got - wanted) <= 6e-3 * np.linalg.norm(wanted)


# ---- Windows ----


def test_windows_of_every_size_share_a_plan(device):
    windows = ["0,0", "1,0", "31,32", "63,64", "127,0", "128,-1", "-1,5", "-1,-1", "1000,1000", "2147483647,2147483647"]
    shapes = [{"seq_q": 270, "seq_k": 70}, {"seq_q": 1, "seq_k": 400}]
    variants = [{"window": window} for window in windows] + [shape | {"window": "40,9"} for shape in shapes]
    _, *rest = check_each(device, variants, **SMALL)
    assert all(found["plan"]["from_cache"] for found in rest)


@pytest.mark.parametrize(("head_dim", "group"), [(64, 8), (128, 3)])
def test_the_plan_for_a_narrow_window(device, tmp_path, head_dim, group):
    """These hints ask for tiles in which a group's heads share a few positions."""
    tensors = normal_qkv(70, 150, heads=group, kv_heads=1, head_dim=head_dim)
    check_tensors(device, tmp_path, tensors, causal=True, window="40,0", batch=8, seq_q=8192, no_hints=False)


def test_sink_tokens(device):
    variants = [{"sink_tokens": count} for count in (1, 4, 64, 130, 500)] + [{"window": "0,0"}, {"seq_q": 330}]
    check_each(device, variants, **SMALL, causal=True, window="50,0", sink_tokens=3)


@pytest.mark.parametrize("sink_tokens", [0, 5])
def test_nan_before_the_window_stays_out(device, tmp_path, sink_tokens):
    keys = np.arange(400)[None]
    tensors = spoil(normal_qkv(140, 400, head_dim=64), (keys >= sink_tokens) & (keys < 260 - 50))
    outputs = check_tensors(device, tmp_path, tensors, causal=True, window="50,0", sink_tokens=sink_tokens)
    distance = np.arange(260, 400)[:, None] - keys
    visible = (distance >= 0) & ((distance <= 50) | (keys < sink_tokens))
    clean = {name: np.nan_to_num(values) for name, values in tensors.items()}
    assert_close(outputs["out"], softmax_attention(clean, np.where(visible, 0, -np.inf)))


# ---- Lengths ----


@pytest.mark.parametrize(("index_type", "causal"), [("i32", True), ("i64", False)])
def test_padding_gives_zeros_and_its_nan_stays_out(device, tmp_path, index_type, causal):
    q_lens, kv_lens = np.array([140, 0, 129, 1, 64]), np.array([200, 77, 0, 131, 33])
    tensors = spoil(normal_qkv(140, 200, batch=5, head_dim=64), np.arange(200) >= kv_lens[:, None])
    padding = np.arange(140) >= q_lens[:, None]
    tensors["q"][padding] = np.nan
    tensors |= {"seqlens_q": (q_lens, index_type), "seqlens_k": (kv_lens, index_type)}
    outputs = check_tensors(device, tmp_path, tensors, causal=causal)
    assert np.all(outputs["out"][padding] == 0) and np.all(outputs["lse"][:, 0][padding] == -np.inf)


# ---- Key masks ----


@pytest.mark.parametrize("options", [{}, {"layout": "offset"}, {"causal": True}], ids=["plain", "unaligned", "causal"])
def test_holes_anywhere_in_a_key_mask(device, tmp_path, options):
    keys = np.arange(700)
    scattered = np.random.default_rng(0).random(700) < 0.5
    key_mask = np.stack([scattered, (keys < 40) | (keys >= 512), keys == 699, keys < 0, keys >= 0, keys // 64 % 3 == 1])
    tensors = spoil(normal_qkv(40, 700, batch=6, head_dim=64), ~key_mask)
    outputs = check_tensors(device, tmp_path, tensors | {"key_mask": (key_mask, "bool")}, **options)
    assert np.all(outputs["out"][3] == 0) and np.all(outputs["lse"][3] == -np.inf)


def test_lists_longer_than_one_round_of_packing(device):
    fill = "key_mask: i1 / 128 % 3 != i0 && i1 % 1000 != 7"
    check(device, head_dim=64, operand="key_mask", fill=fill, batch=2, seq_q=3, seq_k=9000)


def test_text_padding_before_image_tokens(device, tmp_path):
    key_mask = (np.arange(24) < np.array([[8], [3]])) | (np.arange(24) >= 8)
    tensors = normal_qkv(24, 24, batch=2, heads=4, head_dim=16)
    outputs = check_tensors(device, tmp_path, tensors | {"key_mask": (key_mask, "bool")})
    assert_close(outputs["out"], softmax_attention(tensors, np.where(key_mask, 0, -np.inf)[:, None, None]))


# ---- Mask and bias tensors ----


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_broadcast_on_each_axis(device, tmp_path, name):
    random = np.random.default_rng(1)
    tensors = normal_qkv(140, 200, batch=2, heads=2, head_dim=64)
    for shape in [(2, 2, 140, 200), (2, 1, 1, 200), (1, 2, 140, 1), (1, 1, 140, 200), (1, 1, 1, 1)]:
        visible = random.random(shape) < 0.7
        visible[..., 130:, :150] = visible[..., :130, 64:192] = False
        given = (visible, "bool") if name == "mask" else np.where(visible, random.standard_normal(shape), -np.inf)
        check_tensors(device, tmp_path, tensors | {name: given})


@pytest.mark.parametrize("bias", ["bias", "bias:f32"])
def test_aligned_rows_read_in_strips_up_to_a_ragged_end(device, bias):
    check_each(device, [{"seq_k": 256}, {"seq_k": 272}], head_dim=64, seq_q=140, operand=["mask", bias])


def test_masks_of_lower_rank_and_other_strides(device):
    check(device, **SMALL, heads=2, operand=["mask:bool:2", "bias:f32:3"], layout="mask=sbhd,bias=offset", causal=True)


def test_rows_that_a_mask_empties(device, tmp_path):
    corner = np.zeros((1, 1, 8, 8), bool)
    corner[..., :4, :4] = True
    tensors = normal_qkv(8, 8, head_dim=8)
    outputs = check_tensors(device, tmp_path, tensors | {"mask": (corner, "bool")}, dtype="fp16")
    assert_close(outputs["out"][:, :4], softmax_attention({name: x[:, :4] for name, x in tensors.items()}, 0, "fp16"))
    assert np.all(outputs["out"][:, 4:] == 0)


@pytest.mark.parametrize(("dtype", "lowest"), [("bf16", -3.3895313892515355e38), ("f32", np.finfo(np.float32).min)])
def test_a_row_of_the_lowest_finite_bias_gives_the_mean(device, tmp_path, dtype, lowest):
    bias = np.zeros((1, 1, 128, 128))
    bias[..., 5, :] = bias[..., 6, :100] = lowest
    tensors = normal_qkv(128, 128, head_dim=64)
    outputs = check_tensors(device, tmp_path, tensors | {"bias": (bias, dtype)})
    assert_close(outputs["out"][0, 5, 0], rounded(tensors["v"], "bf16")[0, :, 0].mean(0))


def test_ones_and_zeros_are_added_as_floats_and_mask_as_bools(device, tmp_path):
    token = (np.arange(16) < 2) | (np.arange(16) > 7)
    pairs = np.outer(token, token)[None, None]
    tensors = normal_qkv(16, 16)
    assert_close(check_tensors(device, tmp_path, tensors | {"bias": pairs})["out"], softmax_attention(tensors, pairs))
    masked = check_tensors(device, tmp_path, tensors | {"mask": (pairs, "bool")})["out"]
    assert_close(masked[:, token], softmax_attention({name: x[:, token] for name, x in tensors.items()}, 0))
    assert np.all(masked[:, ~token] == 0)


def test_a_bias_whose_samples_lie_past_32_bits(device):
    check(device, dtype="fp16", head_dim=64, seq_q=40, seq_k=70, batch=2, operand="bias", layout="bias=far")


@pytest.mark.parametrize("empty", ["batch", "seq_q", "seq_k"])
def test_nothing_to_mask(device, empty):
    check(device, head_dim=64, operand="mask", **{"batch": 2, "seq_q": 70, "seq_k": 70} | {empty: 0})


# ---- Score changes ----


def test_softcap_from_tight_to_huge(device):
    variants = [{"softcap": cap} for cap in (0.5, 5, 50, 1e3, 1e6, 1e30)] + [{"softcap": 5, "scale": -0.2}]
    _, *rest = check_each(device, variants, **SMALL, dtype="fp16", causal=True)
    assert all(found["plan"]["from_cache"] for found in rest)


def test_alibi_counts_from_the_last_key(device, tmp_path):
    slopes = np.array([[0.5, 0.01], [0.0, 0.1]])
    tensors = normal_qkv(70, 130, batch=2, heads=2, head_dim=64)
    outputs = check_tensors(device, tmp_path, tensors | {"alibi_slopes": (slopes, "f32")})
    distance = np.abs(np.arange(60, 130)[:, None] - np.arange(130))
    assert_close(outputs["out"], softmax_attention(tensors, -slopes[..., None, None] * distance))


def test_sink_logits_join_the_denominator(device, tmp_path):
    sinks = np.array([-np.inf, 0.0, 8.0, 30.0])
    tensors = normal_qkv(70, 50, heads=4, kv_heads=2, head_dim=64)
    outputs = check_tensors(device, tmp_path, tensors | {"sinks": (sinks, "f32")}, causal=True)
    assert np.all(outputs["out"][:, :20] == 0)
    np.testing.assert_allclose(outputs["lse"][0, :, 0], sinks, rtol=1e-6)


@pytest.mark.parametrize("no_hints", [True, False], ids=["long-plan", "short-plan"])
def test_everything_at_once(device, no_hints):
    operands = ["seqlens_q", "seqlens_k", "key_mask", "mask:bool:2", "bias", "alibi_slopes", "sinks"]
    rules = {"mask": "(q_idx + kv_idx + h) % 7 != 0", "score": "score * 0.5", "window": "90,20", "sink_tokens": 3}
    check(device, **SMALL, **rules, operand=operands, softcap=9, batch=2, heads=2, kv_heads=1, no_hints=no_hints)


@pytest.mark.parametrize("name", ["window", "softcap", "padded"])
def test_workloads_at_full_size(gpu, name):
    check(gpu, file=EXAMPLES / f"{name}.attn", no_hints=False)
