"""Descales for each token or block, and caches of int8 and e5m2."""

import numpy as np
import pytest

from harness import attnc, check, check_each, check_tensors, fp8_of, fp8_type, load, normal_qkv, rounded, save

SHAPE = {"heads": 4, "kv_heads": 2, "head_dim": 64, "batch": 2, "seq_q": 70, "seq_k": 150}
DECODE = SHAPE | {"head_dim": 128, "seq_q": 1, "seq_k": 300, "no_hints": False}
TOKENS = ["q_token_descale", "k_token_descale", "v_token_descale"]
BLOCKS = ["q_block_descale", "k_block_descale", "v_block_descale"]
BLOCK_SIZES = {"q_descale_block": 32, "kv_descale_block": 24}
PACKED = ["cu_seqlens_q", "cu_seqlens_k"]
INT8, E5M2 = ["k:i8", "v:i8"], ["k:fp8-e5m2", "v:fp8-e5m2"]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def with_fp8(chip):
    return chip if fp8_type(chip) else "sim:gfx942"


# ---- FP8 q, k and v ----


@pytest.mark.parametrize(
    "options",
    [{"operand": TOKENS, "causal": True}, {"operand": [*BLOCKS, *PACKED], "window": "50,3"} | BLOCK_SIZES],
    ids=["tokens", "packed-blocks"],
)
def test_fp8_factors(device, options):
    check(device, dtype=fp8_of(device), **SHAPE | options)


@pytest.mark.parametrize(
    "options",
    [
        {"operand": [*TOKENS, *PACKED, "seqlens_k", "sinks"], "softcap": 20},
        {"operand": [*BLOCKS[:2], "v_descale", "seqlens_q"], "scale": -0.1, "layout": "offset"} | BLOCK_SIZES,
        {"operand": [TOKENS[0], *BLOCKS[1:]], "q_block_size": 32, "kept_blocks": 0.6, "kv_descale_block": 64},
        DECODE | {"operand": [BLOCKS[0], *TOKENS[1:]], "page_size": 16, "seq_q": 3, "q_descale_block": 2},
    ],
    ids=["packed-tokens", "blocks", "block-sparse", "paged"],
)
def test_fp8_factors_with_other_features(any_chip, options):
    check(with_fp8(any_chip), dtype="fp8", **SHAPE | options)


def test_each_block_takes_the_descale_at_its_place(any_chip, tmp_path):
    """Blocks [batch, heads, blocks] must mean what tokens [batch, length, heads] do, with a ragged last block."""
    chip, tensors = with_fp8(any_chip), normal_qkv(40, 70, batch=2, heads=2, kv_heads=1, head_dim=32)
    blocks = {name: 2 ** normal(2, rows.shape[2], -(-rows.shape[1] // 16)) for name, rows in tensors.items()}
    real = {
        name: rounded(rows, fp8_type(chip)) * np.repeat(blocks[name], 16, 2)[..., : rows.shape[1]].mT[..., None]
        for name, rows in tensors.items()
    }
    tensors |= {f"{name}_block_descale": (descales, "f32") for name, descales in blocks.items()}
    found = check_tensors(chip, tmp_path, tensors, fp8_type(chip), q_descale_block=16, kv_descale_block=16)["out"]
    scores = np.einsum("bqhd,bkd->bqhk", real["q"], real["k"][:, :, 0]) / 32**0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    wanted = np.einsum("bqhk,bkd->bqhd", weights / weights.sum(-1, keepdims=True), real["v"][:, :, 0])
    assert np.linalg.norm(found - wanted) < 5e-2 * np.linalg.norm(wanted)


# ---- int8 q and k ----

INT8_QK = ["q:i8", "k:i8"]


@pytest.mark.parametrize("v", ["fp16", "fp8"])
def test_int8_queries_and_keys(device, v):
    """The integer product is exact, so the result is held to the limits of v's type."""
    operands = [*INT8_QK, *BLOCKS[:2], *([f"v:{fp8_of(device)}", "v_descale"] if v == "fp8" else [])]
    sizes = {"q_descale_block": 128, "kv_descale_block": 64, "head_dim": 128, "seq_q": 140, "batch": 1}
    check(device, **SHAPE | sizes, dtype="fp16", operand=operands, causal=True)


@pytest.mark.parametrize(
    "options",
    [
        {"operand": [*INT8_QK, *TOKENS[:2], *PACKED], "head_dim": 80, "softcap": 20, "layout": "offset"},
        {"operand": [*INT8_QK, "q_descale", "k_descale", "key_mask"], "head_dim": 256, "seq_q": 1, "no_hints": False},
    ],
    ids=["packed", "one-query"],
)
def test_int8_queries_with_other_features(any_chip, options):
    check(any_chip, **SHAPE | options)


# ---- Caches under wider queries, which are held to those queries' limits ----


@pytest.mark.parametrize(
    "options",
    [
        {"operand": [*INT8, *TOKENS[1:]]},
        {"operand": [*E5M2, "k_descale", "v_descale:f32:2"]},
        {"operand": [*INT8, *TOKENS[1:]], "head_dim": 64, "seq_q": 140, "seq_k": 200, "batch": 1, "no_hints": True},
    ],
    ids=["int8", "e5m2", "int8-prefill"],
)
def test_paged_caches(device, options):
    check_each(device, [{"page_size": 16}, {"page_size": 7}], **DECODE | options, causal=True)


@pytest.mark.parametrize(
    "options",
    [
        {"operand": [*INT8, "k_descale:f32:2", "v_descale", "kv_indptr"], "page_size": 16, "dtype": "fp16"},
        {"operand": [*E5M2, *TOKENS[1:], "cache_batch_idx"], "window": "100,0", "sink_tokens": 4, "head_dim": 72},
        {"operand": [*INT8, *BLOCKS[1:], "cache_batch_idx", "key_mask"], "kv_descale_block": 48},
        {"operand": ["k:i8", TOKENS[1]], "v_in_k": True, "head_dim": 96, "v_head_dim": 64, "page_size": 16},
        {"operand": [*INT8, "k_descale", "v_descale"], "gather": 40, "page_size": 16},
    ],
    ids=["page-list", "contiguous", "blocks", "latent", "gathered"],
)
def test_caches_with_other_features(any_chip, options):
    check(any_chip, **DECODE | options)


def int8_pool(lengths):
    """Pages of 16 tokens in order, whose unused slots have descales of NaN and infinity."""
    tensors = normal_qkv(1, 64, batch=len(lengths), heads=4, kv_heads=2)
    is_used = (np.arange(64) < np.array(lengths)[:, None]).reshape(-1, 16, 1)
    for name, unused in (("k", np.nan), ("v", [np.nan, np.inf])):
        tensors[name] = (40 * tensors[name].reshape(-1, 16, 2, 128), "i8")
        descales = 2 ** normal(4 * len(lengths), 16, 2) / 80
        tensors[f"{name}_token_descale"] = (np.where(is_used, descales, unused), "f32")
    table = np.arange(4 * len(lengths)).reshape(-1, 4)
    return tensors | {"block_table": (table, "i32"), "cache_seqlens": (lengths, "i32")}


def test_zero_negative_and_unused_descales(device, tmp_path):
    tensors = int8_pool([37, 0, 64, 1])
    of_k, of_v = (tensors[name][0].reshape(4, 64, 2) for name in TOKENS[1:])
    of_k[:, ::3] *= -1
    of_v[:, 1::4] *= -1
    of_k[2, 10:20] = of_v[2, 15:50] = of_v[0, 2] = of_v[3, 0] = 0
    tensors["k"][0][0, 0, 0] = tensors["v"][0][0, 1, 1] = -128
    outputs = check_tensors(device, tmp_path, tensors, no_hints=False)
    assert np.isfinite(outputs["out"]).all() and not outputs["out"][[1, 3]].any()


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_descales_far_from_one(device, tmp_path, size):
    """The weights may be fp16, whatever the queries are."""
    tensors = int8_pool([50, 64])
    tensors["v_token_descale"][0][...] *= size
    tensors["k_token_descale"][0][...] *= size
    tensors["q"] /= size
    check_tensors(device, tmp_path, tensors, no_hints=False)


def test_nan_in_the_descales_of_hidden_keys_changes_nothing(any_chip, tmp_path):
    tensors, is_seen = int8_pool([64, 64]), normal(2, 64) > 0
    for name in TOKENS[1:]:
        tensors[name][0].reshape(2, 64, 2)[~is_seen] = np.nan
    check_tensors(any_chip, tmp_path, tensors | {"key_mask": (is_seen, "bool")}, no_hints=False)


# ---- Append ----


def new_rows(dtype, rows):
    """Each token goes to the slot after its own index."""
    pool = (np.zeros((2, 8, 1, rows.shape[-1])), dtype)
    return {"k_new": rows, "v_new": -rows, "k": pool, "v": pool, "slots": (1 + np.arange(len(rows)), "i64")}


@pytest.mark.parametrize("dtype", ["i8", "fp8"])
def test_append_finds_each_rows_descale(device, tmp_path, dtype):
    dtype = fp8_of(device) if dtype == "fp8" else dtype
    largest = {"i8": 127, "fp8-e4m3fn": 448, "fp8-e4m3fnuz": 240}[dtype]
    rows = rounded(normal(5, 1, 40) * np.array([1, 1e-9, 0, 1e20, 1])[:, None, None], "bf16")
    tensors = new_rows(dtype, rows) | dict.fromkeys(TOKENS[1:], (np.full((2, 8, 1), 7), "f32"))
    found = check_tensors(device, tmp_path, tensors, op="append")
    descales, peaks = found["v_token_descale"].ravel(), np.abs(rows).max((1, 2))
    np.testing.assert_allclose(descales[1:6], np.maximum(peaks / largest, 2.0**-60), rtol=1e-6)
    assert (np.delete(descales, range(1, 6)) == 7).all()
    error = np.abs(found["v"].reshape(16, 40)[1:6] * descales[1:6, None] + rows[:, 0]).max(1)
    assert (error <= peaks * (0.501 / 127 if dtype == "i8" else 1 / 16)).all()


def test_a_nan_in_a_row_of_int8_goes_to_its_descale(any_chip, tmp_path):
    rows = normal(3, 1, 40)
    rows[1, 0, 33], rows[2, 0, 5] = np.nan, np.inf
    tensors = new_rows("i8", rows) | dict.fromkeys(TOKENS[1:], (np.ones((2, 8, 1)), "f32"))
    outputs = tmp_path / "out.safetensors"
    attnc("run", device=any_chip, op="append", input=save(tmp_path / "in.safetensors", tensors), output=outputs)
    found = load(outputs)
    assert np.flatnonzero(~np.isfinite(found["k_token_descale"])).tolist() == [2] and found["k"][0, 3, 0, 5] == 127


def test_e5m2_rounds_to_nearest_even_and_saturates(device, tmp_path):
    """Every fp16 whose last bits make a tie or a near miss, subnormals included."""
    bits = (np.arange(0x7C, dtype=np.uint16)[:, None] << 8) + np.array([0, 0x7F, 0x80, 0x81], np.uint16)
    rows = np.append(bits.view(np.float16), [np.inf] * 16).astype(np.float64).reshape(8, 1, 64)
    tensors = new_rows("fp8-e5m2", rows) | dict.fromkeys(["k_descale", "v_descale"], ([1], "f32"))
    found = check_tensors(device, tmp_path, tensors, "fp16", op="append")
    for name, sign in (("k", 1), ("v", -1)):
        assert np.array_equal(found[name].reshape(16, 1, 64)[1:9], rounded(sign * rows, "fp8-e5m2"))


@pytest.mark.parametrize(
    "options",
    [
        {"operand": [*INT8, *TOKENS[1:], "cu_seqlens_q"], "page_size": 16, "qk_rmsnorm": True, "rotary": "halves"},
        {"operand": [*E5M2, TOKENS[1], "v_descale", "cache_batch_idx", "k_new:f32"]},
        {"operand": [*INT8, "k_page_descale", "v_descale"], "page_size": 4},
    ],
    ids=["paged", "contiguous", "given"],
)
def test_attention_quantises_what_it_appends(any_chip, options):
    check(any_chip, **SHAPE | {"seq_q": 3, "no_hints": False} | options, append=True, causal=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"operand": TOKENS[1]}, "k_token_descale is given, but k is not FP8 or int8"),
        ({"operand": [*INT8, TOKENS[1], "k_descale"]}, "k_token_descale and k_descale are both given"),
        ({"operand": [*INT8, BLOCKS[2]]}, "kv_descale_block is 0, but with k_block_descale or v_block_descale"),
        ({"q_descale_block": 64}, "q_descale_block is 64, but there is no q_block_descale"),
        ({"operand": [*INT8, BLOCKS[1]], "page_size": 16}, "no tensor 'k_block_descale'"),
        ({"operand": [*INT8, BLOCKS[1]], "append": True}, "k_block_descale is not offered with append"),
        ({"operand": [*INT8, TOKENS[2]], "gather": 8}, "v_token_descale is not offered with gathered keys"),
        ({"operand": INT8, "backward": True}, "i8"),
        ({"operand": E5M2, "dtype": "fp8"}, "one dtype"),
        ({"operand": "q:i8"}, "k must then be i8"),
        ({"operand": ["q:i8", *INT8]}, "v FP8 or 16 bits"),
        ({"operand": INT8_QK, "page_size": 16}, "not offered with a KV cache"),
        ({"operand": TOKENS[0], "dtype": "fp8", "compute": "fp8"}, "q_token_descale is not offered with compute"),
        ({"dtype": "fp8-e5m2"}, "the dtype of q is fp8-e5m2"),
        ({"op": "append", "kv_descale_block": 16}, "kv-descale-block is set"),
    ],
)
def test_refusals(options, words):
    assert words in attnc("compile", target="gfx950", head_dim=64, emit="attn", status=2, **options).stderr


def test_descales_for_other_blocks_are_refused(tmp_path):
    tensors = {name: (rows, "i8") if name != "q" else rows for name, rows in normal_qkv(3, 70, head_dim=32).items()}
    packed = {name: (rows[0], "i8") for name, rows in normal_qkv(3, 70, head_dim=32).items()} | {"q": tensors["q"][0]}
    packed |= {"cu_seqlens_q": ([0, 3], "i32"), "cu_seqlens_k": ([0, 70], "i32"), "cu_blocks_k": ([0, 2], "i32")}
    for given, shape, words in ((tensors, (1, 1, 2), "makes 3 blocks of 32"), (packed, (1, 3), "needs 3 of the 3")):
        inputs = save(tmp_path / "in.safetensors", given | {"k_block_descale": (np.ones(shape), "f32")})
        assert words in attnc("run", device="sim:gfx942", input=inputs, kv_descale_block=32, status=2).stderr
