"""Attention on FP8 tensors, with descales."""

import numpy as np
import pytest

from harness import EXAMPLES, attnc, check, check_each, check_tensors, fp8_of, load, normal_qkv, save

DESCALES = ["q_descale", "k_descale", "v_descale"]


@pytest.fixture
def fp8(device):
    return fp8_of(device)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_lengths_around_the_tiles(device, fp8, head_dim):
    sizes = [(1, 1), (33, 63), (129, 65), (127, 128), (70, 257), (200, 130)]
    variants = [{"seq_q": q, "seq_k": k} for q, k in sizes]
    check_each(device, variants, dtype="fp8", head_dim=head_dim, heads=3, kv_heads=1, causal=True, operand=DESCALES)


@pytest.mark.parametrize(
    "options",
    [
        {"operand": [f"{name}:f32:2" for name in DESCALES] + ["out:fp16"], "batch": 2},
        {"operand": [*DESCALES, "out:fp8", "out_descale"]},
        {"operand": [*DESCALES, "cu_seqlens_q", "cu_seqlens_k"], "batch": 3, "window": "40,5"},
        {"operand": [*DESCALES, "key_mask", "sinks"], "softcap": 20},
        {"operand": DESCALES, "page_size": 16, "batch": 2, "no_hints": False},
        {"operand": ["k_page_descale", "v_page_descale"], "page_size": 48, "batch": 2, "seq_q": 2, "no_hints": False},
        {"head_dim": 80, "layout": "offset", "scale": -0.1},
    ],
    ids=["per-head", "scaled-output", "packed", "masked", "paged", "per-page", "unaligned"],
)
def test_with_other_features(device, fp8, options):
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 128, "seq_q": 70, "seq_k": 150}
    check(device, dtype="fp8", **shape | options)


@pytest.mark.parametrize(("lead", "first_value"), [(9, 0), (12, 0), (15, -1)])
def test_many_weak_keys_behind_a_strong_one_still_count(device, fp8, tmp_path, lead, first_value):
    """The first key outweighs each other one e^lead times, which leaves them 80%, 17% or 1% together."""
    tensors = normal_qkv(4, 32768, head_dim=64)
    tensors["q"] = np.zeros_like(tensors["q"])
    tensors["q"][..., 0] = 1
    tensors["k"][0, :, 0, 0] /= 4
    tensors["k"][0, 0, 0, 0] = lead
    tensors["v"] = 1 + tensors["v"] / 4
    tensors["v"][0, 0] = first_value
    check_tensors(device, tmp_path, tensors, fp8, scale=1)


def quantised(tensors, fp8):
    """Each tensor scaled to fill its type's range, with its descale."""
    descales = {name: np.abs(tensor).max() / (240 if fp8.endswith("uz") else 448) for name, tensor in tensors.items()}
    stored = {name: tensor / descales[name] for name, tensor in tensors.items()}
    return stored | {f"{name}_descale": ([descale], "f32") for name, descale in descales.items()}


def test_real_activations(device, fp8, tmp_path):
    check_tensors(device, tmp_path, quantised(load(EXAMPLES / "distilgpt2.safetensors"), fp8), fp8, causal=True)


def test_the_type_decides_what_a_byte_means(device, fp8, tmp_path):
    """https://github.com/vllm-project/vllm/issues/45562. One key, whose value has the bytes 0x40, 0x7f and 0."""
    meanings = {"fp8-e4m3fnuz": [1, 240, 0], "fp8-e4m3fn": [2, np.nan, 0]}
    for dtype, values in meanings.items():
        tensors = normal_qkv(1, 1) | {"v": np.resize(values, (1, 1, 1, 128))}
        inputs, outputs = save(tmp_path / "in.safetensors", tensors, dtype), tmp_path / "out.safetensors"
        assert inputs.read_bytes()[-128:-125] == b"\x40\x7f\x00"
        done = attnc("run", device=device, input=inputs, output=outputs, status=0 if dtype == fp8 else 2)
        assert dtype == fp8 or f"has only {fp8}" in done.stderr
    np.testing.assert_allclose(load(outputs)["out"].ravel(), np.resize(meanings[fp8], 128), rtol=0.05)


def test_packed_rows_without_a_sequence_read_no_descale(device, fp8, tmp_path):
    tensors = {name: rows[0] for name, rows in normal_qkv(5, 3, head_dim=32).items()}
    tensors |= {name: ([0], "i32") for name in ("cu_seqlens_q", "cu_seqlens_k")}
    tensors |= {name: (np.ones((0, 1)), "f32") for name in DESCALES}
    assert not check_tensors(device, tmp_path, tensors, fp8)["out"].any()


def test_descales_change_without_a_compile(device, fp8):
    options = {"dtype": "fp8", "head_dim": 128, "seq_q": 20, "operand": DESCALES}
    check(device, **options)
    assert check(device, **options, data_seed=1)["plan"]["from_cache"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "gfx90a", "dtype": "fp8"}, "no FP8"),
        ({"target": "gfx942", "dtype": "fp8-e4m3fn"}, "only fp8-e4m3fnuz"),
        ({"target": "gfx950", "dtype": "fp8-e4m3fnuz"}, "only fp8-e4m3fn"),
        ({"target": "gfx950", "operand": "k_descale"}, "k_descale is given, but k is not FP8"),
        ({"target": "gfx950", "dtype": "fp8", "rotary": "halves"}, "cannot take FP8"),
        ({"target": "gfx950", "operand": "k:fp8"}, "one dtype"),
    ],
)
def test_refusals(options, words):
    assert words in attnc("compile", head_dim=64, emit="attn", status=2, **options).stderr
