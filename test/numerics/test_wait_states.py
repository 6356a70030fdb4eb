"""Problems for which LLVM alone leaves a product's wait states short, as the strict simulator finds."""

from harness import check


def test_a_product_that_ends_a_turn_is_waited_for_in_the_next():
    """Here LLVM counts the jump after the loop's branch as one of the product's wait states."""
    sizes = {"head_dim": 128, "seq_q": 100, "seq_k": 200}
    score = "rsqrt(1 + abs(max(cos(score / 2), -1.5)))"
    check("sim:gfx90a", **sizes, backward=True, round="truncate", window="-1,128", softcap=1, score=score)


def test_a_product_is_waited_for_when_a_short_branch_is_passed_by():
    """Here LLVM counts the way through the rescaling, and not the shorter one round it."""
    sizes = {"batch": 3, "heads": 16, "kv_heads": 1, "head_dim": 120, "v_head_dim": 54, "seq_q": 4, "seq_k": 1344}
    score = "(h <= q_pos ? score : min(table[(q_pos * 1103515245 + q_len) >> 9 & 63], 0.75)) - 0.75 + pi / 2"
    features = {"causal": True, "page_size": 16, "operand": "bias:bf16:3", "tensor": "table:bf16:1"}
    check("sim:gfx90a", **sizes, **features, score=score, no_hints=False)
