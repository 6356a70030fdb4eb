"""The ops that only work on rows: merge, quantise and append."""

import numpy as np
import pytest

from harness import FILE_TYPES, check, check_each, check_tensors, fp8_of, fp8_values, normal_qkv, rounded

normal = np.random.default_rng(2).standard_normal
LARGEST = {"fp8-e4m3fn": 448, "fp8-e4m3fnuz": 240}


# ---- Merge ----


def as_parts(a, b):
    return {f"{name}_{part}": (values[name], "f32") for part, values in [("a", a), ("b", b)] for name in ("out", "lse")}


def test_merged_parts_are_attention_over_all_keys(device, tmp_path):
    tensors = normal_qkv(20, 90, batch=2, heads=3, head_dim=64)
    whole, *parts = [
        check_tensors(device, tmp_path, tensors | {name: tensors[name][:, keys] for name in "kv"}, operand="out:f32")
        for keys in (slice(90), slice(31), slice(31, 90))
    ]
    merged = check_tensors(device, tmp_path, as_parts(*parts), op="merge", operand="out:f32")
    assert np.allclose(merged["out"], whole["out"], atol=2e-2) and np.allclose(merged["lse"], whole["lse"], atol=1e-4)


@pytest.mark.parametrize("empty", [-np.inf, np.inf])
def test_an_empty_part_changes_nothing(device, tmp_path, empty):
    """Packed. The first four rows are empty in both parts, and an empty part's output may hold anything."""
    full = {"out": rounded(normal((8, 2, 64)), "f32"), "lse": rounded(1000 * normal((2, 8)), "f32")}
    full["out"][:4], full["lse"][:, :4] = 0, -np.inf
    nothing = {"out": np.full((8, 2, 64), np.nan), "lse": np.full((2, 8), empty)}
    for parts in [(full, nothing), (nothing, full)]:
        merged = check_tensors(device, tmp_path, as_parts(*parts), op="merge", operand="out:f32")
        assert np.array_equal(merged["out"], full["out"]) and np.array_equal(merged["lse"], full["lse"])


def test_merge_of_stacked_parts(device):
    variants = [{"parts": parts, "layout": layout} for parts, layout in [(1, "bshd"), (8, "padded"), (19, "bhsd")]]
    check_each(device, variants, op="merge", operand="out_parts:f32", head_dim=128, batch=2, heads=3, seq_q=5)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "layout"), [("fp16", 72, "sbhd"), ("bf16", 3, "offset"), ("f32", 512, "far")]
)
def test_merge_of_any_shape(device, dtype, head_dim, layout):
    check(device, op="merge", dtype=dtype, head_dim=head_dim, batch=2, heads=3, seq_q=23, layout=layout)


# ---- Quantise ----


def quantise(device, folder, values, descale=None, **options):
    fp8_of(device)
    fixed = {} if descale is None else {"fixed_descale": (descale, "f32")}
    return check_tensors(device, folder, {"x": (values, "f32")} | fixed, op="quantise", **options)


def test_every_value_and_every_tie(device, tmp_path):
    fp8 = fp8_of(device)
    values = np.sort(fp8_values(FILE_TYPES[fp8]))[:254]
    ties = (values[:-1] + values[1:]) / 2
    values = np.resize([*values, *ties, *(ties * 1.0001), *(ties * 0.9999), np.inf, -np.inf, 1e30], (1, 16, 1, 64))
    assert np.array_equal(quantise(device, tmp_path, values, [1])["out"], rounded(values, fp8))


def test_top_of_the_range_and_negative_zero(device, tmp_path):
    """Minus zero's byte is NaN in e4m3fnuz."""
    out = quantise(device, tmp_path, np.resize([128, 160, 224, 1000, -1e-9], (1, 1, 1, 64)), [1])["out"]
    assert list(out.flat[:5]) == [128, 160, 224, LARGEST[fp8_of(device)], 0]


def test_descales_for_each_sample_and_kv_head(device, tmp_path):
    sizes = np.array([[1e-3, 0], [7, 3e4]])
    values = rounded(normal((2, 37, 6, 64)) * np.repeat(sizes, 3, 1)[:, None, :, None], "f32")
    peaks = np.abs(values).reshape(2, 37, 2, -1).max((1, 3))
    values[1, 5, 0, 0] = -np.inf
    found = quantise(device, tmp_path, values, operand="descale:f32:2", kv_heads=2)
    largest = LARGEST[fp8_of(device)]
    assert np.allclose(found["descale"], np.where(peaks, peaks / largest, 1), rtol=1e-6, atol=0)
    assert found["out"][1, 5, 0, 0] == -largest
    values[1, 5, 0, 0] = found["out"][1, 5, 0, 0] = 0
    assert np.allclose(
        found["out"] * np.repeat(found["descale"], 3, 1)[:, None, :, None] / np.maximum(values.max(), 1),
        values / np.maximum(values.max(), 1),
        rtol=1 / 16,
        atol=1e-5,
    )


def test_descales_for_each_packed_sequence(device, tmp_path):
    fp8_of(device)
    values = normal((70, 4, 64)) * np.repeat([1, 100, 1e6], [20, 45, 5])[:, None, None]
    tensors = {"x": values, "cu_seqlens_q": ([0, 20, 20, 65], "i32")}
    found = check_tensors(device, tmp_path, tensors, op="quantise", operand="descale:f32:2", kv_heads=2)
    assert np.all(found["descale"][1] == 1) and np.all(found["descale"][2] < 3) and np.all(found["out"][65:] == 0)


def test_one_descale_for_a_whole_tensor(device):
    fp8_of(device)
    shapes = [{"batch": 3, "seq_q": 50, "layout": "padded"}, {"seq_q": 0}, {"batch": 1100, "seq_q": 1, "heads": 1}]
    check_each(device, shapes, op="quantise", heads=3, head_dim=32)
    check(device, op="quantise", dtype="fp16", heads=3, head_dim=21, seq_q=9, layout="offset")


def test_waves_that_search_several_tiles(device):
    fp8_of(device)
    check(device, op="quantise", operand="descale:f32:2", batch=64, heads=33, head_dim=256, seq_q=17)


# ---- Append ----


def new_tokens(slots, cache, head_dim=64):
    shape = (5, 16, 2, head_dim)
    tensors = {name: normal((len(slots), 2, head_dim)) for name in ("k_new", "v_new")}
    return tensors | {name: (np.full(shape, np.nan), cache) for name in "kv"} | {"slots": (slots, "i64")}


def test_tokens_land_in_their_slots_and_nowhere_else(device, tmp_path):
    tensors = new_tokens([17, -1, 79, 0, -1], "bf16")
    caches = check_tensors(device, tmp_path, tensors, op="append", layout="padded")
    for name in "kv":
        wanted = np.full((80, 2, 64), np.nan)
        wanted[[17, 79, 0]] = rounded(tensors[f"{name}_new"], "bf16")[[0, 2, 3]]
        assert np.array_equal(caches[name].reshape(wanted.shape), wanted, equal_nan=True)


def test_append_rotates_keys_and_quantises(device, tmp_path):
    """Position 1 is a quarter turn."""
    fp8 = fp8_of(device)
    tensors = new_tokens([3, 40], fp8) | {"k_descale": ([0.5], "f32"), "v_descale": ([1 / 256], "f32")}
    tensors |= {"rotary_cos": np.repeat([[1], [0]], 16, 1), "rotary_sin": np.repeat([[0], [1]], 16, 1)}
    caches = check_tensors(device, tmp_path, tensors | {"k_positions": ([1, 0], "i64")}, op="append", rotary="halves")
    k, v = rounded(tensors["k_new"], "bf16"), rounded(tensors["v_new"], "bf16")
    k[0, :, :32] = np.concatenate([-k[0, :, 16:32], k[0, :, :16]], -1)
    assert np.array_equal(caches["k"].reshape(80, 2, 64)[[3, 40]], rounded(2 * k, fp8))
    assert np.array_equal(caches["v"].reshape(80, 2, 64)[[3, 40]], rounded(256 * v, fp8))


def test_append_with_a_norm_and_descales_for_each_page(device):
    operands = [f"k:{fp8_of(device)}", "v:fp8", "k_page_descale", "v_page_descale", "slots:i32"]
    steps = {"qk_rmsnorm": True, "norm_offset": 1, "rotary": "interleaved", "rotary_dim": 64}
    check(device, op="append", operand=operands, **steps, kv_heads=3, head_dim=192, v_head_dim=128, seq_q=50)


def test_append_to_any_layout(device):
    """With `far`, pages lie more than 32 bits apart."""
    layouts = [{"layout": layout} for layout in ("bhsd", "k=far,v=far", "offset", "backwards")]
    check_each(device, layouts, op="append", dtype="fp16", operand="k_new:f32", kv_heads=2, head_dim=40, seq_q=12)


# ---- Append in the same call as attention ----

STEP = {"append": True, "heads": 4, "kv_heads": 2, "head_dim": 64, "batch": 3, "seq_k": 90, "no_hints": False}


def test_decode_steps_match_a_prefill(device, tmp_path):
    """Prefills 17 tokens into pages of NaN, then decodes one."""
    whole = normal_qkv(18, 18, batch=2, heads=4, kv_heads=2, head_dim=64)
    angles = np.arange(18)[:, None] * normal(32)
    steps = {"rotary_cos": np.cos(angles), "rotary_sin": np.sin(angles), "k_norm_weight": 1 + normal(64) / 4}
    options = {"rotary": "halves", "causal": True}
    wanted = check_tensors(device, tmp_path, whole | steps, **options)["out"]
    found = {name: np.full((5, 16, 2, 64), np.nan) for name in "kv"}
    for tokens in (slice(0, 17), slice(17, 18)):
        tensors = {"q": whole["q"][:, tokens], "k_new": whole["k"][:, tokens], "v_new": whole["v"][:, tokens]}
        tensors |= {"block_table": ([[3, 0], [4, 1]], "i32"), "cache_seqlens": ([tokens.stop] * 2, "i32")}
        found = check_tensors(device, tmp_path, tensors | steps | {name: found[name] for name in "kv"}, **options)
        assert np.allclose(found["out"], wanted[:, tokens], atol=2e-2)
    assert np.isnan(found["k"][2]).all() and np.isnan(found["v"][:2, 2:]).all()


@pytest.mark.parametrize(
    "options",
    [
        {"operand": ["cache_batch_idx:i64", "seqlens_q"], "seq_q": 3, "dtype": "fp16"},
        {"operand": ["kv_indptr", "kv_last_page_lens", "cu_seqlens_q", "k_positions"], "page_size": 16, "seq_q": 40},
    ],
    ids=["contiguous", "packed-page-list"],
)
def test_attention_appends_to_each_kind_of_cache(device, options):
    check(device, **STEP | options, rotary="interleaved", causal=True)


def test_attention_quantises_what_it_appends(device):
    operands = [f"k:{fp8_of(device)}", "v:fp8", "k_descale:f32:2", "v_page_descale"]
    check(device, **STEP, operand=operands, page_size=1, seq_q=2, qk_rmsnorm=True, rotary="halves", out_gate=True)


def test_an_append_reaches_only_its_own_sequences(device):
    """The cache's sequences lie more than 32 bits apart."""
    check(device, **STEP | {"batch": 2, "seq_k": 8}, operand="cache_batch_idx", seq_q=3, layout="k=far,v=far")
