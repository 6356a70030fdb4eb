"""Descales for each token or block on PyTorch tensors: frameworks' layouts, and what the command refuses in a file."""

import importlib

import pytest

torch = pytest.importorskip("torch")
ours = importlib.import_module("attnc.torch")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8 = torch.float8_e4m3fn if DEVICE == "cuda" and not torch.version.hip else torch.float8_e4m3fnuz


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, torch.bfloat16)


def indices(values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


def error(found, q, k, v):
    """Of one sequence's output [Sq, H, D], against real values."""
    q, k, v = (rows.double().transpose(0, 1) for rows in (q, k, v))
    wanted = ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1)
    return (found - wanted).norm() / wanted.norm()


def test_a_cache_with_each_descale_behind_its_row():
    """As vLLM's int8_per_token_head lays it out: [pages, heads, page size, K and its descale, V and its descale]."""
    pool = torch.zeros(3, 2, 16, 2, 68, dtype=torch.int8, device=DEVICE).transpose(1, 2)
    k, v = pool[..., :64].unbind(3)
    descales = dict(
        zip(("k_token_descale", "v_token_descale"), pool.view(torch.float32)[..., 16].unbind(3), strict=True)
    )
    q, (k_new, v_new) = normal(1, 1, 2, 64), normal(2, 40, 2, 64)
    ours.append(k, v, k_new, v_new, torch.arange(40, device=DEVICE), **descales)
    assert torch.allclose(descales["v_token_descale"].flatten(0, 1)[:40], v_new.float().abs().amax(-1) / 127)
    out = ours.attention(q, k, v, block_table=indices([[0, 1, 2]]), cache_seqlens=indices([40]), **descales)
    assert error(out[0], q[0], k_new, v_new) < 2e-2


def test_a_compiled_step_writes_its_descales():
    def step(q, k, v, new, descales):
        of_k, of_v = descales.unbind()
        return ours.attention(
            q, k, v, k_new=new, v_new=new, k_token_descale=of_k, v_token_descale=of_v, cache_seqlens=lengths
        )

    q, new, lengths = normal(1, 1, 2, 64), normal(1, 1, 2, 64) * 3, indices([1])
    k, v = (torch.zeros(1, 8, 2, 64, device=DEVICE).to(torch.float8_e5m2) for _ in "kv")
    descales = torch.zeros(2, 1, 8, 2, device=DEVICE)
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(q, k, v, new, descales)
    assert torch.allclose(descales[:, :, :1], new.float().abs().amax(-1) / 57344) and not descales[:, :, 1:].any()
    assert error(out[0], q[0], new[0], new[0]) < 0.1


@pytest.mark.parametrize("name", ["k_token_descale", "k_descale", None])
def test_a_lost_page_of_int8_gives_nan_to_just_its_queries(name):
    q, (k, v) = normal(2, 1, 1, 64), (normal(2, 4, 16, 1, 64) * 2).to(torch.int8)
    descales = {name: torch.ones((1,) if name == "k_descale" else (4, 16, 1), device=DEVICE)} if name else {}
    out = ours.attention(q, k, v, block_table=indices([[0, 9], [2, 9]]), cache_seqlens=indices([17, 16]), **descales)
    assert out[0].isnan().all() and error(out[1], q[1], k[2], v[2]) < 6e-3


def test_a_packed_sequence_without_its_blocks_gives_nan():
    """The descales are [blocks, heads], as SageAttention packs them."""
    q, k, v = normal(3, 40, 2, 64).to(FP8)
    descales = (1 + normal(3, 2).float().abs()) / 2
    offsets = {"cu_seqlens_q": indices([0, 20, 40]), "cu_seqlens_k": indices([0, 20, 40])}
    blocks = {"q_block_descale": descales.T, "k_block_descale": descales.T, "q_descale_block": 16}
    for short in "qk":
        starts = {f"cu_blocks_{side}": indices([0, 2, 3] if side == short else [0, 2, 4]) for side in "qk"}
        whole = {f"{'k' if short == 'q' else 'q'}_block_descale": descales[[0, 1, 2, 2]].T}
        out = ours.attention(q, k, v, **offsets, **starts, **blocks | whole, kv_descale_block=16)
        assert out.isnan().all(-1).all(-1).nonzero().flatten().tolist() == list(range(36 if short == "q" else 20, 40))
        real = descales.repeat_interleave(16, 0)[:20, :, None]
        assert error(out[:20], q[:20].float() * real, k[:20].float() * real, v[:20]) < 5e-2


def test_int8_queries_and_keys_give_the_type_of_v():
    """Quantised by blocks of [batch, heads, length, head size], as SageAttention does it."""
    q, k, v = normal(3, 1, 2, 128, 64).half()
    stored, more = [], {"q_descale_block": 128, "kv_descale_block": 64}
    for name, rows, size in (("q", q, 128), ("k", k, 64)):
        blocks = rows.float().unflatten(2, (-1, size))
        more[f"{name}_block_descale"] = descales = blocks.abs().amax((3, 4)) / 127
        stored.append((blocks / descales[..., None, None]).round().to(torch.int8).flatten(2, 3).transpose(1, 2))
    out = ours.attention(*stored, v.transpose(1, 2), **more)
    assert out.dtype == torch.float16 and error(out[0], *(rows[0].transpose(0, 1) for rows in (q, k, v))) < 2e-2
