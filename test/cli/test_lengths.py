"""The key `lengths`, and what `attnc bench` counts as FLOPs and bytes."""

import numpy as np
import pytest

from harness import attnc, check, load, report

SMALL = {"device": "sim:gfx942", "heads": 2, "kv_heads": 1, "head_dim": 64}
ROW = 64 * 2  # bytes
PAGE_LIST = ["kv_indptr", "kv_last_page_lens"]


@pytest.mark.parametrize(
    ("options", "tensors"),
    [
        ({"lengths": "2x5,0,70:90"}, ["q bf16 [80,2,64]", "k bf16 [100,1,64]", "cu_seqlens_k i32 [5]"]),
        ({"lengths": "5,70", "operand": ["seqlens_q", "seqlens_k"]}, ["q bf16 [2,70,2,64]"]),
        ({"lengths": "1:100,1:0,1:17", "page_size": 16}, ["q bf16 [3,1,2,64]", "k bf16 [12,16,1,64]"]),
        ({"lengths": "1:40,20:33", "page_size": 16, "seq_k": 4096}, ["k bf16 [9,16,1,64]", "block_table i32 [2,256]"]),
        ({"lengths": "1:100,1:0,1:32", "operand": PAGE_LIST}, ["kv_page_indices i32 [9]"]),
        ({"lengths": "2:9,2:50", "operand": "cache_seqlens"}, ["k bf16 [2,50,1,64]"]),
    ],
)
def test_each_form_of_batch_takes_a_list(options, tensors):
    found = check(**SMALL, causal=True, **options)
    assert all(tensor in found["problem"] for tensor in tensors)


@pytest.mark.parametrize("cache", [{}, {"page_size": 16}, {"operand": PAGE_LIST}], ids=["packed", "table", "list"])
def test_each_query_sees_its_own_keys(cache, tmp_path):
    # With a scale of 0, a query's LSE is the log of the number of its keys.
    path = tmp_path / "out.safetensors"
    attnc("run", **SMALL, **cache, scale=0, causal=True, lengths="2x1:33, 3 : 20, 2,", output=path)
    assert np.exp(load(path)["lse"][0]) == pytest.approx([33, 33, 18, 19, 20, 1, 2], rel=1e-3)


@pytest.mark.parametrize("operand", ["bias", "mask"])
def test_a_random_operand_covers_whole_listed_pages(operand):
    found = check(**SMALL, seq_q=4, seq_k=20, page_size=64, operand=[operand, "kv_indptr"])
    assert f"{operand} " in found["problem"]


def test_the_gated_delta_rule_takes_a_list():
    assert "cu_seqlens i32 [4]" in check("sim:gfx942", op="gated-delta", head_dim=64, lengths="2x3,70")["problem"]


def test_the_order_of_keys_does_not_matter_and_the_flag_replaces_a_files_sizes(tmp_path):
    problems = []
    for text in ("lengths = 2x1:40\npage-size = 16", "page-size = 16\nlengths = 2x1:40"):
        (tmp_path / "a.attn").write_text(text)
        problems.append(report("bench", tmp_path / "a.attn", **SMALL)["problem"])
    (tmp_path / "a.attn").write_text("page-size = 16\nbatch = 7\nseq-q = 5\nseq-k = 9")
    problems.append(report("bench", tmp_path / "a.attn", **SMALL, lengths="2x1:40")["problem"])
    assert len(set(problems)) == 1 and "q bf16 [2,1,2,64]" in problems[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"lengths": text}, "[COUNTx]QUERIES[:KEYS]") for text in ("", "1,,2", "0x5", "3:", "-1", "1:2:3", "2x3x4")],
        ({"lengths": "2000000x1"}, "more than 1048576 sequences"),
        ({"lengths": "3x5", "batch": 2}, "batch is 2, but lengths has 3 sequences"),
        ({"lengths": "1:500", "page_size": 16, "seq_k": 64}, "seq-k is 64, but lengths has a sequence of 500"),
        ({"lengths": "1:500", "page_size": 16, "seq_q": 2}, "seq-q is 2, but lengths has 1 queries"),
        ({"lengths": "5,6", "operand": "seqlens_q"}, "needs the operand seqlens_k"),
        ({"lengths": "1:20", "operand": "kv_indptr"}, "needs the operand kv_last_page_lens"),
        ({"lengths": "5,6", "fill": "cu_seqlens_q: i0"}, "lengths gives that tensor"),
        ({"lengths": "5:6,6:5", "op": "gated-delta"}, "one length a sequence"),
        ({"lengths": "5", "op": "merge"}, "not merge"),
        ({"lengths": "5", "input": "in.safetensors"}, "--input gives all the data"),
    ],
)
def test_a_list_that_makes_no_sense_is_refused(options, message):
    assert message in attnc("bench", device="sim:gfx942", head_dim=64, **options, status=2).stderr


@pytest.mark.parametrize(
    ("options", "pairs", "keys", "pages"),
    [({}, 1000 + 40 + 39, 1040, 63 + 3), ({"window": "9,0"}, 30, 10 + 11, 2 + 2)],
)
def test_bench_counts_the_keys_that_are_read(options, pairs, keys, pages):
    found = report("bench", **SMALL, causal=True, page_size=16, seq_k=65536, lengths="1:1000,2:40", **options)
    queries, lengths = 3 * 2, 4 * (2 + 3)
    assert found["flops"] == 2 * pairs * 4 * 64
    assert found["bytes"] == queries * (2 * ROW + 4) + keys * 2 * ROW + 4 * pages + lengths
    assert found["tb_per_s"] * found["ms"] * 1e9 == pytest.approx(found["bytes"])


def test_bench_can_leave_out_the_lists():
    batch = SMALL | {"page_size": 16, "lengths": "1:4000,70:200,30x1:50", "profile": True}
    whole, reusing = (report("bench", **batch, reuse_lists=reuse) for reuse in (False, True))
    assert "plan_work" in whole["profile"] and "plan_work" not in reusing["profile"] and reusing["ms"] < whole["ms"]
    assert "needs a problem with lists" in attnc("bench", **SMALL, reuse_lists=True, status=2).stderr


def test_bench_leaves_out_keys_that_a_mask_hides_from_every_query():
    whole = report("bench", **SMALL, seq_q=40, seq_k=100)["bytes"]
    assert report("bench", **SMALL, seq_q=40, seq_k=100, mask="kv_idx == q_idx")["bytes"] == whole - 60 * 2 * ROW
