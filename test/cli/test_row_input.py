"""What the row-wise steps and ops refuse, and that their checks can fail."""

import numpy as np
import pytest

from harness import attnc, normal_qkv, save


def refusal(*words, **options):
    return attnc(*words, status=2, **options).stderr


@pytest.mark.parametrize(
    ("line", "fragment"),
    [
        ("--rotary-dim 32", "rotary must be halves or interleaved"),
        ("--operand rotary_cos", "rotary must be halves or interleaved"),
        ("--rotary halves --rotary-dim 33", "rotary_dim is 33, but must be even"),
        ("--rotary halves --rotary-dim 128", "from 2 to head_dim"),
        ("--norm-offset 1", "norm_offset is set, but there is no norm"),
        ("--qk-rmsnorm --norm-eps -1", "norm_eps"),
        ("--operand q_prefix_weight", "no tensor 'q_prefix_weight'"),
        ("--dtype f32", "multiplied as bf16 or fp16"),
        ("--operand q:f32 --operand k:fp16", "one dtype"),
        ("--parts 2", "parts is set"),
        ("--op merge --causal", "causal is set, but does not apply to this merge"),
        ("--op merge --window 5,0", "window is set"),
        ("--op merge --scale 0", "scale is set"),
        ("--op merge --schedule waves=2", "no schedule"),
        ("--op quantise --rotary halves", "rotary is set"),
        ("--op quantise --heads 4 --kv-heads 2", "kv-heads is set"),
        ("--op quantise --operand out:fp8-e4m3fn", "gfx942 has only fp8-e4m3fnuz"),
        ("--op quantise", "gfx90a has no FP8"),
        ("--op append --out-gate", "out-gate is set"),
        ("--op append --operand k_descale", "no tensor 'k_descale'"),
    ],
)
def test_bad_problems(line, fragment):
    assert fragment in refusal(
        "compile", *line.split(), head_dim=64, target="gfx90a" if "90a" in fragment else "gfx942"
    )


def tables(positions):
    return {"rotary_cos": np.ones((positions, 32)), "rotary_sin": np.zeros((positions, 32))}


def appended(slots):
    rows, cache = np.ones((len(slots), 1, 64)), np.zeros((2, 4, 1, 64))
    return {"k_new": rows, "v_new": rows, "k": cache.copy(), "v": cache.copy(), "slots": (slots, "i64")}


@pytest.mark.parametrize(
    ("tensors", "fragment"),
    [
        (normal_qkv(4, 9) | tables(8), "a row of its tables for each key"),
        (normal_qkv(9, 4) | tables(9), "without q_positions"),
        (normal_qkv(2, 2) | tables(8) | {"q_positions": ([[0, 8]], "i32")}, "element 1 of q_positions is 8"),
        (appended([0, 8]), "there are 8 slots"),
        (appended([-2]), "element 0 of slots is -2"),
        (appended([-1, 3, -1, 3]), "slots holds 3 twice"),
    ],
)
def test_bad_files(tmp_path, tensors, fragment):
    options = {"op": "append"} if "slots" in tensors else {"rotary": "halves"}
    assert fragment in refusal("run", device="sim:gfx942", input=save(tmp_path / "in.safetensors", tensors), **options)


def test_lengths_must_include_the_new_tokens(tmp_path):
    tensors = normal_qkv(2, 8) | {name: np.ones((1, 2, 1, 128)) for name in ("k_new", "v_new")}
    path = save(tmp_path / "in.safetensors", tensors | {"cache_seqlens": ([0], "i32")})
    assert "which must include them, is 0" in refusal("run", device="sim:gfx942", input=path)


def test_a_check_fails_for_an_append_that_did_not_happen(tmp_path):
    tensors = appended([5])
    attnc("check", op="append", input=save(tmp_path / "before.safetensors", tensors), status=1)
    tensors["k"][1, 1] = tensors["v"][1, 1] = 1
    attnc("check", op="append", input=save(tmp_path / "after.safetensors", tensors))
