"""KV caches, contiguous and paged, and decode."""

import numpy as np
import pytest

from harness import DEVICES, attnc, check, check_each, check_tensors, normal_qkv, save

DECODE = {"heads": 8, "kv_heads": 2, "head_dim": 128, "batch": 2, "seq_q": 1, "seq_k": 700, "no_hints": False}
FP8_CACHE = ["k:fp8", "v:fp8"]


@pytest.mark.parametrize("no_hints", [False, True], ids=["decode", "prefill"])
def test_one_plan_serves_every_page_size(device, no_hints):
    variants = [{"page_size": size} for size in (1, 16, 48, 544)]
    reports = check_each(device, variants, **DECODE | {"no_hints": no_hints, "seq_q": 3}, causal=True)
    assert all(report["plan"]["from_cache"] for report in reports[1:])


@pytest.mark.parametrize("device", [name for name in DEVICES if name == "sim:gfx950"])
def test_a_block_has_more_paged_rows_than_a_wave_has_lanes(device):
    check(device, **DECODE | {"head_dim": 40, "seq_k": 300}, page_size=16, operand="key_mask", schedule="keys=128")


def test_decode_at_lengths_around_its_blocks_and_splits(any_chip):
    lengths = [0, 1, 31, 32, 33, 127, 128, 129, 255, 257, 2049]
    check_each(any_chip, [{"seq_k": length} for length in lengths], **DECODE)


def test_a_few_rows_merge_any_number_of_splits(any_chip):
    """Past eight splits, lanes share a row's parts. 132 splits take them a second round."""
    shared = DECODE | {"heads": 3, "kv_heads": 1, "batch": 1, "head_dim": 32, "v_head_dim": 40, "out_gate": True}
    variants = [{"seq_k": length} for length in (1100, 2400, 34000)] + [{"seq_k": 5000, "fill": "cache_seqlens: 70"}]
    check_each(any_chip, variants, **shared, operand="cache_seqlens")


@pytest.mark.parametrize(("group", "tokens"), [(1, 16), (5, 4), (7, 1), (24, 2), (130, 1)])
def test_a_groups_heads_share_a_tile(any_chip, group, tokens):
    check(
        any_chip, **DECODE | {"heads": group, "kv_heads": 1, "seq_q": tokens, "seq_k": 300, "head_dim": 64}, causal=True
    )


@pytest.mark.parametrize(
    "options",
    [
        {"operand": ["cache_seqlens", "cache_batch_idx:i64", "sinks", "alibi_slopes"], "dtype": "fp16"},
        {"operand": ["kv_indptr", "kv_last_page_lens"], "page_size": 16, "window": "100,0", "sink_tokens": 4},
        {"operand": ["kv_indptr", "cu_seqlens_q"], "page_size": 1, "seq_q": 4, "causal": True, "softcap": 20},
        {"operand": ["block_table:i64", "key_mask", "seqlens_q"], "seq_q": 3, "head_dim": 256},
        {"page_size": 16, "mask": "(kv_idx + h) % 3 != 0", "head_dim": 72, "v_head_dim": 320, "layout": "offset"},
        {"page_size": 16, "qk_rmsnorm": True, "rotary": "halves", "out_gate": True, "seq_q": 2, "causal": True},
    ],
    ids=["contiguous", "page-list", "packed", "key-mask", "odd", "fused"],
)
def test_decode_with_other_features(any_chip, options):
    check(any_chip, **DECODE | options)


@pytest.mark.parametrize(
    "options",
    [
        {"operand": [*FP8_CACHE, "k_descale", "v_descale:f32:2"]},
        {"operand": [*FP8_CACHE, "k_page_descale", "v_page_descale"], "dtype": "fp16"},
        {"operand": [*FP8_CACHE, "k_descale", "v_descale"], "seq_q": 140, "seq_k": 200, "no_hints": True},
    ],
    ids=["decode", "per-page", "prefill"],
)
def test_an_fp8_cache_under_wider_queries(device, options):
    """Widening is exact, so the result must be as good as the queries' type."""
    if device == "sim:gfx90a":
        pytest.skip("gfx90a has no FP8")
    report = check(device, **DECODE | options, page_size=16, causal=True)
    assert report["check"]["out"]["error"] < (1e-3 if options.get("dtype") else 6e-3)


def paged(lengths, page_size, seq_q=1, max_pages=None):
    """A pool whose unused slots and pages are NaN, and a table padded with nonsense."""
    tensors = normal_qkv(seq_q, 1, batch=len(lengths), heads=2, kv_heads=1, head_dim=64)
    counts = [-(-length // page_size) for length in lengths]
    rng = np.random.default_rng(1)
    pages = iter(rng.permutation(sum(counts) + 2))
    table = np.full((len(lengths), max_pages or max(counts)), -7)
    pools = {name: np.full((sum(counts) + 2, page_size, 1, 64), np.nan) for name in "kv"}
    for sequence, length in enumerate(lengths):
        for entry in range(counts[sequence]):
            table[sequence, entry] = page = next(pages)
            used = min(page_size, length - entry * page_size)
            for pool in pools.values():
                pool[page, :used] = rng.standard_normal((used, 1, 64))
    return tensors | pools | {"block_table": (table, "i32"), "cache_seqlens": (lengths, "i32")}


@pytest.mark.parametrize("no_hints", [False, True])
def test_nan_in_unused_slots_changes_nothing(device, tmp_path, no_hints):
    outputs = check_tensors(device, tmp_path, paged([32, 0, 97, 48], 16), no_hints=no_hints)
    assert np.isfinite(outputs["out"]).all() and not outputs["out"][1].any()


def test_nan_in_a_contiguous_cache_changes_nothing(any_chip, tmp_path):
    lengths = [32, 64, 96, 48]
    tensors = normal_qkv(1, 128, batch=4, heads=8, head_dim=64)
    for sequence, length in enumerate(lengths):
        tensors["k"][sequence, length:] = tensors["v"][sequence, length:] = np.nan
    outputs = check_tensors(any_chip, tmp_path, tensors | {"cache_seqlens": (lengths, "i32")}, no_hints=False)
    assert np.isfinite(outputs["out"]).all()


def test_lengths_far_below_the_room_and_up_to_it(any_chip, tmp_path):
    """The launch depends on the table's shape alone, as in a captured graph."""
    for length in (1, 5000):
        check_tensors(any_chip, tmp_path, paged([length, 1], 16, max_pages=320), no_hints=False)


def test_a_page_lists_lengths_under_a_mask_that_all_samples_share(any_chip, tmp_path):
    """The first sequence is the shortest, so its blocks must not stand for the others'."""
    tensors = paged([16, 160], 16)
    table = tensors.pop("block_table")[0]
    del tensors["cache_seqlens"]
    tensors |= {"kv_indptr": ([0, 1, 11], "i32"), "kv_page_indices": (table[table >= 0], "i32")}
    check_tensors(any_chip, tmp_path, tensors, mask="kv_idx % 3 != 0")


def test_prefill_and_decode_in_one_call(any_chip, tmp_path):
    tensors = paged([200, 333, 0, 70], 16)
    tensors["q"] = normal_qkv(155, 1, heads=2, head_dim=64)["q"][0]
    check_tensors(any_chip, tmp_path, tensors | {"cu_seqlens_q": ([0, 150, 151, 151, 155], "i32")}, causal=True)


@pytest.mark.parametrize("no_hints", [False, True], ids=["decode", "prefill"])
def test_pages_beyond_4_gib(device, no_hints):
    """The layout puts pages 8 GiB apart, and the simulator touches only those that are used."""
    if not device.startswith("sim:"):
        pytest.skip("needs sparse memory")
    check(device, **DECODE | {"seq_k": 40, "batch": 1, "no_hints": no_hints}, page_size=16, layout="k=far,v=far")


@pytest.mark.parametrize(
    ("name", "index", "value", "words"),
    [
        ("block_table", (0, 1), 5, "block_table puts key 16 of sequence 0 at 5"),
        ("block_table", (1, 0), -1, "block_table puts key 0 of sequence 1 at -1"),
        ("cache_seqlens", 1, 33, "cache_seqlens[1] is 33, but must be from 0 to 32"),
    ],
)
def test_the_command_refuses_what_lies_outside_the_pool(tmp_path, name, index, value, words):
    tensors = paged([20, 5], 16)
    tensors[name][0][index] = value
    done = attnc("run", device="sim:gfx942", input=save(tmp_path / "in.safetensors", tensors), status=2)
    assert words in done.stderr
