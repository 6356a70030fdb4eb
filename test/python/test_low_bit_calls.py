"""`compute` in attnc.torch. The kernels themselves are tested in test/numerics."""

import pytest
from oracle import BACKEND, DEVICE, error, expected, expected_packed, integers, leaves, normal, torch

import attnc
import attnc.torch
import harness

LIMITS = {"int8": 5e-2, "fp8": 7e-2, "mxfp4": 0.25}


def inputs(seq_q=70, seq_k=150):
    """The scores have a deviation of 1, for which the limits hold."""
    return normal(1, seq_q, 2, 64) / 2.25, *normal(2, 1, seq_k, 1, 64)


def assert_quantised(out, right, compute="int8"):
    """The lower bound is beyond what 16 bits lose."""
    assert 6e-3 < error(out, right) <= LIMITS[compute]


@pytest.mark.parametrize("compute", LIMITS)
def test_each_mode(compute, monkeypatch):
    if compute == "mxfp4" and DEVICE != "cpu":
        pytest.skip("only gfx950 has MXFP4")
    monkeypatch.setenv("ATTNC_DEVICE", "sim:gfx950")
    q, k, v = inputs()
    out, lse = attnc.torch.attention(q, k + 4, v, causal=True, compute=compute, return_lse=True)
    right, right_lse = expected(q, k + 4, v, causal=True)
    assert_quantised(out, right, compute)
    assert (lse - right_lse).abs().max() <= 2 * LIMITS[compute]


def test_packed_sequences():
    q, k, v = (x[0] for x in inputs())
    offsets = integers(0, 30, 70), integers(0, 101, 150)
    out = attnc.torch.attention(q, k, v, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], compute="int8")
    assert_quantised(out, expected_packed(q, k, v, *offsets)[0])


def test_block_lists():
    q, k, v = inputs(128, 192)
    lists = integers(0, 2, 1, -1).view(1, 1, 2, 2)
    keep = integers(1, 0, 1, 0, 1, 0).bool().view(2, 3).repeat_interleave(64, 0).repeat_interleave(64, 1)
    out = attnc.torch.attention(q, k, v, kv_block_indices=lists, q_block_size=64, compute="int8")
    assert_quantised(out, expected(q, k, v, keep=keep)[0])


def test_norm_rotary_and_key_mask_under_torch_compile():
    q, k, v = inputs(90, 90)
    weight, angles = torch.ones(64, device=DEVICE), normal(90, 32, dtype=torch.float32)
    keep = torch.arange(90, device=DEVICE)[None] % 5 > 0
    more = {"q_norm_weight": weight, "k_norm_weight": weight, "key_mask": keep}
    more |= {"rotary": "interleaved", "rotary_cos": angles.cos(), "rotary_sin": angles.sin()}

    def attend(q, k, v):
        return attnc.torch.attention(q, k, v, compute="int8", **more)

    def turned(x):
        pairs = torch.view_as_complex(torch.nn.functional.rms_norm(x.float(), (64,)).unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * (1j * angles[:, None]).exp()).flatten(-2)

    out = torch.compile(attend, fullgraph=True, backend=BACKEND)(q, k, v)
    assert_quantised(out, expected(turned(q), turned(k), v, keep=keep)[0])
    assert torch.equal(out, attend(q, k, v))


def test_gradients_are_refused_by_the_forward_call():
    q, k, v = leaves(*inputs())
    with pytest.raises(attnc.Error, match="q, k, v require gradients, but backward is not offered with compute"):
        attnc.torch.attention(q, k, v, compute="int8")
    with torch.no_grad():
        assert_quantised(attnc.torch.attention(q, k, v, compute="int8"), expected(q, k, v)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute": "int4"}, "compute.*int4"),
        ({"compute": "int8", "dropout": 0.1}, "dropout is not offered with compute"),
        ({"compute": "int8", "batch_invariant": True}, "compute is int8, which does not go with batch_invariant"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.torch.attention(*inputs(), **options)


def test_saved_calls_run_in_the_command(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    q, k, v = inputs()
    own = {"score": "score * gain + hint[kv_idx] * steps", "scalars": {"gain": 0.5, "steps": 2}}
    own |= {"tensors": {"hint": normal(150).float()}, "scale": 0.2, "window": (40, 3), "softcap": 5.0}
    with attnc.torch.save_calls(tmp_path / "calls", [1, 2]) as saved, attnc.torch.override_sdpa():
        attnc.torch.attention(*leaves(q, k, v)).sum().backward()
        outs = [attnc.torch.attention(q, k, v, out=torch.empty_like(q), **own)]
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        outs.append(torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2))
    assert saved.count == 3 and len(list((tmp_path / "calls").iterdir())) == 4
    for number, out in enumerate(outs, 1):
        stem, result = tmp_path / "calls" / f"call-{number}", tmp_path / "out.safetensors"
        files.save_file({"out": out.cpu().contiguous()}, result)
        harness.attnc("check", f"{stem}.attn", input=[f"{stem}.safetensors", result])
