"""Head sizes from 1 to 512."""

import pytest

from harness import check

SIZES = [(1, 1), (8, 24), (40, 40), (59, 111), (96, 96), (160, 32), (192, 128), (224, 224), (288, 257), (64, 320)]
SIZES += [(416, 72), (511, 509), (512, 512)]


@pytest.mark.parametrize(("head_dim", "v_head_dim"), SIZES)
def test_head_sizes(device, head_dim, v_head_dim):
    """The gaps after each row hold NaN, and the command also finds a write to them."""
    shape = {"head_dim": head_dim, "v_head_dim": v_head_dim, "seq_q": 70, "seq_k": 100, "heads": 2}
    found = check(device, **shape, causal=head_dim % 64 == 0, layout="padded", no_hints=head_dim != 224)
    assert found["plan"]["unaligned"] == bool(head_dim % 8 or v_head_dim % 8)


def test_wide_values_with_masks_in_a_packed_batch(device):
    check(device, head_dim=72, v_head_dim=384, operand=["cu_seqlens_q", "key_mask"], batch=2, seq_q=70, seq_k=90)
