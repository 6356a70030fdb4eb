"""Dense forward attention on seeded normal data: types, shapes, lengths and layouts."""

import numpy as np
import pytest

from harness import EXAMPLES, check, check_each, check_tensors, normal_qkv

# Tiles have 32 to 256 rows and 32 to 176 keys.
EDGES = [1, 2, *(edge + step for edge in (32, 64, 96, 128, 176, 192, 256, 352, 384, 512) for step in (-1, 0, 1))]
CROSSED_EDGES = list(zip(EDGES, reversed(EDGES), strict=True))

both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
both_plans = pytest.mark.parametrize("no_hints", [True, False], ids=["long-plan", "short-plan"])
head_sizes = pytest.mark.parametrize("head_dim", [64, 128, 256])


def lengths(pairs):
    return [{"seq_q": seq_q, "seq_k": seq_k} for seq_q, seq_k in pairs]


@both_masks
@both_plans
@head_sizes
def test_each_tile_edge_on_each_axis(device, head_dim, no_hints, causal):
    check_each(device, lengths(CROSSED_EDGES), head_dim=head_dim, causal=causal, no_hints=no_hints, layout="padded")


@both_masks
def test_each_tile_edge_when_unaligned(device, causal):
    check_each(device, lengths(CROSSED_EDGES), head_dim=128, causal=causal, layout="offset")


@both_plans
def test_diagonal_ends_on_each_tile_edge(device, no_hints):
    pairs = [(length, length) for length in EDGES if length % 64 in (63, 0, 1) and length < 260]
    check_each(device, lengths([*pairs, (513, 513)]), head_dim=128, causal=True, no_hints=no_hints)


@both_masks
def test_every_trip_count_of_a_pipeline(device, causal):
    check_each(device, lengths((40, seq_k) for seq_k in range(64, 1100, 64)), head_dim=128, causal=causal)


@both_masks
@head_sizes
def test_fp16(device, head_dim, causal):
    check_each(device, lengths([(257, 321), (130, 65)]), dtype="fp16", head_dim=head_dim, causal=causal)


@pytest.mark.parametrize(
    ("head_dim", "v_head_dim"), [(64, 128), (64, 256), (128, 64), (128, 256), (256, 64), (256, 128)]
)
def test_values_of_another_size(device, head_dim, v_head_dim):
    check(device, head_dim=head_dim, v_head_dim=v_head_dim, heads=2, seq_q=140, seq_k=270, causal=head_dim > v_head_dim)


@pytest.mark.parametrize(("group", "causal"), [(1, True), (2, False), (3, True), (5, False), (8, True)])
def test_grouped_heads(device, group, causal):
    shapes = [
        {"batch": 2, "kv_heads": 2, "heads": 2 * group, "seq_q": 19, "seq_k": 70},
        {"batch": 1, "kv_heads": 1, "heads": group, "seq_q": 261, "seq_k": 130},
    ]
    check_each(device, shapes, head_dim=128, causal=causal)


@both_masks
def test_work_order_reaches_every_tile(device, causal):
    """Workgroups are dealt out in eights and causal tiles in pairs, so odd counts have a remainder."""
    shapes = [
        {"batch": 3, "heads": 3, "seq_q": 5, "seq_k": 9},
        {"batch": 1, "heads": 17, "seq_q": 3, "seq_k": 3},
        {"batch": 2, "heads": 8, "seq_q": 257, "seq_k": 20},
        {"batch": 1, "heads": 3, "seq_q": 1030, "seq_k": 30},
    ]
    check_each(device, shapes, head_dim=64, causal=causal)


@both_masks
@pytest.mark.parametrize("empty", ["batch", "seq_q", "seq_k"])
def test_nothing_to_attend(device, tmp_path, empty, causal):
    sizes = {"batch": 2, "seq_q": 70, "seq_k": 70} | {empty: 0}
    outputs = check_tensors(device, tmp_path, normal_qkv(**sizes, heads=2), causal=causal)
    assert outputs["out"].shape == (sizes["batch"], sizes["seq_q"], 2, 128)
    assert np.all(outputs["out"] == 0) and np.all(outputs["lse"] == -np.inf)


def test_queries_before_the_first_key_give_zeros(device, tmp_path):
    outputs = check_tensors(device, tmp_path, normal_qkv(600, 45), causal=True)
    assert np.all(outputs["out"][:, :555] == 0) and np.all(outputs["lse"][..., :555] == -np.inf)
    assert np.all(np.isfinite(outputs["lse"][..., 555:]))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_f32_output(device, dtype):
    check(device, dtype=dtype, operand="out:f32", head_dim=128, seq_q=150, seq_k=200, layout="padded")


LAYOUT_PROBLEM = {"batch": 2, "heads": 2, "seq_q": 70, "seq_k": 150}


@both_masks
def test_aligned_layouts(device, causal):
    layouts = ["bhsd", "sbhd", "padded", "q=sbhd,k=padded,v=bhsd,out=bhsd,lse=sbhd", "lse=offset"]
    variants = [{"layout": layout} for layout in layouts]
    reports = check_each(device, variants, **LAYOUT_PROBLEM, head_dim=128, causal=causal)
    assert not any(found["plan"]["unaligned"] for found in reports)


@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (128, True), (256, False)])
def test_unaligned_layouts(device, head_dim, causal):
    variants = [{"layout": layout} for layout in ["offset", "backwards", "q=offset,k=backwards,v=sbhd,out=padded"]]
    reports = check_each(device, variants, **LAYOUT_PROBLEM, head_dim=head_dim, causal=causal)
    assert all(found["plan"]["unaligned"] for found in reports)


@pytest.mark.parametrize("tensor", ["q", "k", "v", "out"])
def test_offsets_past_32_bits(device, tensor):
    shared = {"head_dim": 128, "causal": True, "seq_q": 40, "seq_k": 40}
    length = "seq_q" if tensor in ("q", "out") else "seq_k"
    far = check(device, **shared, batch=2, layout=f"{tensor}=far,lse={'far' if tensor == 'out' else 'bshd'}")
    wide = check(device, **shared | {length: 530}, layout=f"{tensor}=wide")
    wider = check(device, **shared | {length: 140}, layout=f"{tensor}=wider")
    assert [found["plan"]["unaligned"] for found in (far, wide, wider)] == [False, False, True]


@both_masks
def test_same_bits_on_every_launch(device, causal):
    size = {"repeat": 3, "heads": 2, "seq_q": 200} if device.startswith("sim:") else {"repeat": 100, "seq_q": 2048}
    found = check(device, **{"heads": 16} | size, head_dim=64, causal=causal)
    assert found["identical_launches"] == size["repeat"]


def test_real_activations(device):
    found = check(device, input=EXAMPLES / "distilgpt2.safetensors", causal=True)
    assert found["check"]["out"]["rows"] == 900


@pytest.mark.parametrize("name", ["flux", "long", "llama"])
def test_workloads_at_full_size(gpu, name):
    check(gpu, file=EXAMPLES / f"{name}.attn", no_hints=False)
