"""KV caches on PyTorch tensors: what the command refuses in a file, and what needs a graph."""

import importlib

import pytest

torch = pytest.importorskip("torch")
ours = importlib.import_module("attnc.torch")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, torch.bfloat16)


def indices(values):
    return torch.tensor(values, device=DEVICE)


def test_pages_and_lengths_out_of_range_are_clamped():
    """The pools lie between pages of NaN. Cut to 32 bits, the huge page would be page 1."""
    q, pools = normal(2, 1, 4, 64), normal(2, 6, 16, 1, 64)
    pools[:, 0] = pools[:, 5] = torch.nan
    k, v = pools[:, 1:5]
    wild = ours.attention(q, k, v, block_table=indices([[-1, 4], [2**32 + 1, 2]]), cache_seqlens=indices([99, 2**33]))
    tame = ours.attention(q, k, v, block_table=indices([[0, 3], [3, 2]]), cache_seqlens=indices([32, 32]))
    assert torch.equal(wild, tame)


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
def test_a_graph_captured_at_length_one_counts_every_key():
    q, (k, v) = normal(1, 1, 4, 64), normal(2, 320, 16, 1, 64)
    cache = {"block_table": indices([list(range(320))]), "cache_seqlens": indices([1])}
    ours.attention(q, k, v, **cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours.attention(q, k, v, **cache)
    cache["cache_seqlens"].fill_(5000)
    graph.replay()
    keys, values = (pool.flatten(0, 2)[:5000].double() for pool in (k, v))
    wanted = (q[0, 0].double() @ keys.T / 8).softmax(-1) @ values
    assert (out[0, 0] - wanted).norm() < 6e-3 * wanted.norm()
