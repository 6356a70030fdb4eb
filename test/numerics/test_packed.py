"""Packed batches: sequences that lie between the offsets of cu_seqlens."""

import numpy as np
import pytest

from harness import check, check_tensors, normal_qkv


def packed(q_offsets, kv_offsets, *, total_q=None, total_k=None, index_type="i32", **shape):
    tensors = normal_qkv(total_q or q_offsets[-1], total_k or kv_offsets[-1], **{"head_dim": 64} | shape)
    offsets = {"cu_seqlens_q": (q_offsets, index_type), "cu_seqlens_k": (kv_offsets, index_type)}
    return {name: values[0] for name, values in tensors.items()} | offsets


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(int)


@pytest.mark.parametrize(("index_type", "causal"), [("i32", True), ("i64", False)])
def test_sequences_on_each_tile_edge(any_chip, tmp_path, index_type, causal):
    q_offsets = offsets_of([127, 1, 128, 0, 0, 129, 257, 63, 5, 0])
    kv_offsets = offsets_of([64, 300, 1, 9, 0, 129, 31, 65, 0, 2])
    check_tensors(any_chip, tmp_path, packed(q_offsets, kv_offsets, index_type=index_type), causal=causal)


def test_each_sequence_is_as_if_alone(any_chip, tmp_path):
    tensors = packed([0, 70, 200], [0, 90, 260])
    alone = {"q": tensors["q"][None, 70:], "k": tensors["k"][None, 90:], "v": tensors["v"][None, 90:]}
    together = check_tensors(any_chip, tmp_path, tensors, causal=True)
    np.testing.assert_array_equal(together["out"][70:], check_tensors(any_chip, tmp_path, alone, causal=True)["out"][0])


def test_a_sequence_without_keys(any_chip, tmp_path):
    outputs = check_tensors(any_chip, tmp_path, packed([0, 4, 8], [0, 0, 8], heads=2), dtype="fp16")
    assert np.all(outputs["out"][:4] == 0) and np.all(outputs["lse"][:, :4] == -np.inf)
    assert np.all(np.isfinite(outputs["lse"][:, 4:]))


def test_empty_sequences_among_single_queries(any_chip, tmp_path):
    tensors = packed(offsets_of([0, 1, 0, 1]), offsets_of([0, 3, 0, 5]), heads=9, kv_heads=3)
    assert check_tensors(any_chip, tmp_path, tensors, causal=True, scale=1)["out"].shape == (2, 9, 64)


@pytest.mark.parametrize(
    ("offsets", "spare"), [([0, 144, 432, 944], np.r_[944:946]), ([200, 300], np.r_[:200, 300:946])]
)
def test_rows_outside_the_offsets_give_zeros(any_chip, tmp_path, offsets, spare):
    tensors = packed(offsets, offsets, total_q=946, total_k=946)
    for name in "qkv":
        tensors[name][spare] = np.nan
    outputs = check_tensors(any_chip, tmp_path, tensors, causal=True)
    assert np.all(outputs["out"][spare] == 0) and np.all(outputs["lse"][:, spare] == -np.inf)


def test_gaps_between_sequences(any_chip, tmp_path):
    offsets, lengths = [0, 100, 400, 450], [37, 140, 0]
    gaps = np.r_[37:100, 240:450]
    tensors = packed(offsets, offsets) | {"seqlens_q": (lengths, "i32"), "seqlens_k": (lengths, "i32")}
    for name in "qkv":
        tensors[name][gaps] = np.nan
    outputs = check_tensors(any_chip, tmp_path, tensors)
    assert np.all(outputs["out"][gaps] == 0) and np.all(outputs["lse"][:, gaps] == -np.inf)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"seq_q": 0}, {"seq_k": 0}, {"batch": 67, "seq_q": 3, "seq_k": 5}])
def test_no_rows_or_many_sequences(any_chip, sizes):
    check(any_chip, head_dim=64, operand="cu_seqlens_q", causal=True, **{"batch": 2, "seq_q": 9, "seq_k": 9} | sizes)


def test_with_masks_and_score_changes(any_chip):
    operands = ["cu_seqlens_q", "seqlens_k", "key_mask", "bias", "alibi_slopes:f32:2", "sinks"]
    shape = {"batch": 3, "heads": 2, "kv_heads": 1, "seq_q": 100, "seq_k": 150, "head_dim": 64}
    check(
        any_chip, **shape, operand=operands, window="70,3", mask="(kv_idx + b) % 5 != 0 || q_len < 90", layout="offset"
    )
