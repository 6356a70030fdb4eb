"""Gloo ranks on the simulator, or sharing a GPU. Each runs this file as a program, and checks its own shard."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

import pytest
from oracle import DEVICE, GRADIENT_LIMIT, assert_close, assert_lse, error, expected, integers, leaves, normal, torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import attnc.torch
from attnc import _compute, _ops


def shard(tensor, axis=1):
    return tensor.tensor_split(torch.distributed.get_world_size(), axis)[torch.distributed.get_rank()]


def compare_ring(length, causal, mask=None, centre=0, zigzag=False):
    """Gives the FLOPs of both passes on this rank."""

    def cut(tensor, axis=1):
        return attnc.torch.zigzag_shard(tensor, dim=axis) if zigzag else shard(tensor, axis)

    q, (k, v) = normal(2, length, 2, 64) / (1 + centre), normal(2, 2, length, 1, 64) + centre
    dout, dlse = normal(*q.shape, seed=1), normal(2, 2, length).float()
    options = {"causal": causal, "zigzag": zigzag, "scale": 0.2, "key_mask": None if mask is None else cut(mask)}
    ours, exact = leaves(*map(cut, (q, k, v))), leaves(q.double(), k.double(), v.double())
    with FlopCounterMode(display=False) as counter:
        out, lse = attnc.torch.ring_attention(*ours, return_lse=True, **options)
        torch.autograd.backward((out, lse), (cut(dout), cut(dlse, 2)))
    want = expected(*exact, causal, 0.2, keep=True if mask is None else mask[:, None, None])
    assert_close(out, cut(want[0]))
    assert_lse(lse, cut(want[1], 2))
    torch.autograd.backward(want, (dout.double(), dlse.double()))
    for mine, whole in zip(ours, exact, strict=True):
        assert_close(mine.grad, cut(whole.grad), GRADIENT_LIMIT)
    return counter.get_total_flops()


def check_ring():
    key_mask = normal(2, 80) > 0
    key_mask[1, 40:] = False  # some ranks have no key for this sample
    key_mask[:, 0] = True
    compare_ring(80, False)
    compare_ring(80, False, key_mask, centre=8)
    compare_ring(80, True, key_mask, centre=8)


def check_balanced_ring():
    """Its own shard counts whole, since the counter knows no masks, and each of the others half."""
    size = torch.distributed.get_world_size()
    whole_shard = 14 * 2 * 2 * 64 * 20**2
    for length, zigzag in [(20, True), (20, False), (19, False)]:
        assert compare_ring(size * length, True, zigzag=zigzag) == whole_shard * (size + 1) // 2
    with pytest.raises(attnc.Error, match=f"multiple of 2 x {size} ranks"):
        attnc.torch.zigzag_shard(normal(1, 7))


def compare_dtensors(mesh, placements, function, *tensors, local_shape):
    """Each tensor has q's placements if it has q's rank, and else is a plain one."""
    spread = [distribute_tensor(x, mesh, placements, src_data_rank=None) if x.dim() == 4 else x for x in tensors]
    ours, alone = leaves(*spread), leaves(*tensors)
    with mock.patch.object(_ops, "launch", wraps=_ops.launch) as launch:
        out = function(*ours).full_tensor()
    assert launch.call_args.args[0]["q"].shape == local_shape
    with torch.compiler.set_stance("force_eager"):
        want = function(*alone)
    assert_close(out, want.double())
    found, wanted = (torch.autograd.grad(*pair, normal(*out.shape)) for pair in ((out, ours), (want, alone)))
    for mine, whole in zip(found, wanted, strict=True):
        assert_close(mine.full_tensor() if mine.dim() == 4 else mine, whole.double(), GRADIENT_LIMIT)


def check_dtensors():
    """https://github.com/modelscope/DiffSynth-Studio/issues/477. A call on whole tensors is the reference."""
    attention, sdpa = attnc.torch.attention, attnc.torch.scaled_dot_product_attention
    line, square = (torch.distributed.init_device_mesh("cpu", shape) for shape in ((4,), (2, 2)))
    q, (k, v), ends = normal(2, 20, 4, 64), normal(2, 2, 20, 2, 64), integers(7, 15)
    both, heads_first = [Shard(0), Shard(2)], [x.transpose(1, 2) for x in (q, k, v)]

    def with_shared_tensors(q, k, v, bias, sinks, weight):
        return attention(q, k, v, bias=bias, sinks=sinks, q_norm_weight=weight)

    def with_indices(q, k, v):
        return attention(q, k, v, mask="kv_idx < ends[b] + h", tensors={"ends": ends})

    def grouped(*qkv):
        return sdpa(*qkv, is_causal=True, enable_gqa=True)

    def linear(q, k, v, g):
        return attnc.torch.gated_delta_rule(q, k, v, -g[..., 0].abs(), update="add")

    shared = normal(4, 1, 20).float(), normal(4).float() + 3, 1 + normal(64) / 8
    compare_dtensors(square, both, with_shared_tensors, q, k, v, *shared, local_shape=(1, 20, 2, 64))
    compare_dtensors(square, both, linear, k, k, q, normal(2, 20, 4, 1), local_shape=(1, 20, 1, 64))
    compare_dtensors(square, [Shard(0), Shard(1)], grouped, *heads_first, local_shape=(1, 20, 2, 64))
    compiled = torch.compile(with_indices, fullgraph=True, backend="eager")
    compare_dtensors(square, both, compiled, q, k, v, local_shape=(1, 20, 2, 64))
    compare_dtensors(square, [Shard(2)] * 2, attention, q, q, q, local_shape=(2, 20, 1, 64))
    compare_dtensors(line, [Shard(2)], attention, q, k[:, :, :1], v[:, :, :1], local_shape=(2, 20, 1, 64))
    for axis in (1, 2):  # tokens, and more parts than there are KV heads
        compare_dtensors(line, [Shard(axis)], attention, q, k, v, local_shape=q.shape)

    with attnc.torch.override_sdpa() as override:
        for axis in (1, 2):
            spread = distribute_tensor(heads_first[0], line, [Shard(axis)], src_data_rank=None)
            torch.nn.functional.scaled_dot_product_attention(spread, spread, spread)
    assert override.served == 1 and "sharded within a head" in override.report()

    torch.manual_seed(0)
    same = distribute_tensor(q[:, :, :1].repeat(1, 1, 4, 1), line, [Shard(2)], src_data_rank=None)
    out = attention(same, same, same, dropout=0.5).full_tensor()
    assert not torch.equal(out[:, :, 0], out[:, :, 1])
    with pytest.raises(attnc.Error, match="out is written in place, so it must be placed as"):
        attention(same, same, same, out=torch.empty_like(q))


def check_diffusers():
    from diffusers import ContextParallelConfig
    from test_diffusers import flux, qwen_image, step

    torch.accelerator.device_count = lambda: 1  # diffusers divides by it, even for a mesh of CPUs
    for make in (flux, qwen_image):
        for degree in ("ring_degree", "ulysses_degree"):
            model, arguments = make()
            alone = step(model, arguments, "attnc")
            model.enable_parallelism(config=ContextParallelConfig(**{degree: 2}))
            out, gradients = step(model, arguments, "attnc")
            torch.distributed.all_reduce(gradients)
            assert_close(out, alone[0].double())
            assert_close(gradients, alone[1], 2 * GRADIENT_LIMIT)  # both sides round


def check_quantised_diffusers():
    from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig

    import attnc.diffusers

    q, k, v = normal(3, 1, 80, 2, 64) / 1.5
    for degree in ("ring_degree", "ulysses_degree"):
        config = ContextParallelConfig(**{degree: 2})
        mesh = torch.distributed.init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
        config.setup(torch.distributed.get_rank(), 2, torch.device("cpu"), mesh)
        with mock.patch.object(_compute, "FEWEST_TOKENS", 80 // config.ring_degree):
            out = attnc.diffusers._attention("int8", *map(shard, (q, k, v)), _parallel_config=ParallelConfig(config))
        assert 6e-3 < error(out, shard(expected(q, k, v)[0])) < 5e-2
    with pytest.raises(attnc.Error, match="q requires a gradient, but backward is not offered with compute"):
        attnc.torch.ring_attention(*leaves(q, k, v), compute="int8")


def check_diffusers_rings():
    """A ring of unequal shards, and one inside Ulysses, on keys and values that are off centre."""
    from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig

    import attnc.diffusers

    for length, settings in [(45, {"ring_degree": 4, "ring_anything": True}), (48, {"ulysses_degree": 2})]:
        config = ContextParallelConfig(**{"ring_degree": 2} | settings)
        mesh = torch.distributed.init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
        config.setup(torch.distributed.get_rank(), 4, torch.device("cpu"), mesh)
        q, k, v, dout = normal(4, 1, length, 2, 64)
        q, k, v = q / 8, k + 4, v + 8
        ours, exact = leaves(*map(shard, (q, k, v))), leaves(q.double(), k.double(), v.double())
        out, lse = attnc.diffusers._attention(None, *ours, return_lse=True, _parallel_config=ParallelConfig(config))
        want = expected(*exact)
        assert_close(out, shard(want[0]))
        assert_lse(lse, shard(want[1].transpose(1, 2)))
        out.backward(shard(dout))
        want[0].backward(dout.double())
        for mine, whole in zip(ours, exact, strict=True):
            assert_close(mine.grad, shard(whole.grad), GRADIENT_LIMIT)


def through_the_host(moves, start=torch.distributed.batch_isend_irecv):
    """Gloo sends no GPU's tensors, and NCCL lets no ranks share a GPU."""
    staged = [torch.distributed.P2POp(move.op, move.tensor.cpu(), move.peer, move.group) for move in moves]
    for request in start(staged):
        request.wait()
    for move, copy in zip(moves, staged, strict=True):
        move.tensor.copy_(copy.tensor)
    return []


# Starting a rank takes seconds, so the checks share them.
@pytest.mark.parametrize(
    ("check", "count", "on_gpu"),
    [
        ("ring,balanced_ring,diffusers,quantised_diffusers", 2, False),
        ("balanced_ring,dtensors,diffusers_rings", 4, False),
        pytest.param("ring,balanced_ring", 4, True, marks=pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")),
    ],
)
def test_ranks(check, count, on_gpu, tmp_path):
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    settings |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, check, (tmp_path / "store").as_uri(), str(count)]
    ranks = [subprocess.Popen([*command, str(rank)], env=os.environ | settings) for rank in range(count)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", sys.argv[2], world_size=int(sys.argv[3]), rank=int(sys.argv[4]))
    if DEVICE == "cuda":
        torch.distributed.batch_isend_irecv = through_the_host
    for name in sys.argv[1].split(","):
        if "diffusers" not in name or importlib.util.find_spec("diffusers"):
            globals()[f"check_{name}"]()
    torch.distributed.destroy_process_group()
