"""Two gloo ranks on the simulator. Each runs this file as a program, and checks its own shard."""

import importlib.util
import os
import subprocess
import sys

import pytest
from oracle import GRADIENT_LIMIT, assert_close, assert_lse, expected, leaves, normal, torch

import attnc.torch

RANKS = 2


def shard(tensor, axis=1):
    return tensor.chunk(RANKS, axis)[torch.distributed.get_rank()]


def check_ring():
    q, (k, v) = normal(2, 80, 2, 64), normal(2, 2, 80, 1, 64)
    key_mask = normal(2, 80) > 0
    key_mask[1, 40:] = False  # one rank has no key for this sample
    for causal, mask in [(False, None), (True, None), (False, key_mask)]:
        options = {"causal": causal, "scale": 0.2, "key_mask": None if mask is None else shard(mask)}
        ours, exact = leaves(*map(shard, (q, k, v))), leaves(q.double(), k.double(), v.double())
        out, lse = attnc.torch.ring_attention(*ours, return_lse=True, **options)
        want = expected(*exact, causal, 0.2, keep=True if mask is None else mask[:, None, None])
        assert_close(out, shard(want[0]))
        assert_lse(lse, shard(want[1], 2))
        dout, dlse = normal(*q.shape, seed=1), normal(2, 2, 80).float()
        torch.autograd.backward((out, lse), (shard(dout), shard(dlse, 2)))
        torch.autograd.backward(want, (dout.double(), dlse.double()))
        for mine, whole in zip(ours, exact, strict=True):
            assert_close(mine.grad, shard(whole.grad), GRADIENT_LIMIT)


def check_diffusers():
    from diffusers import ContextParallelConfig
    from test_diffusers import flux, qwen_image, step

    torch.accelerator.device_count = lambda: 1  # diffusers divides by it, even for a mesh of CPUs
    for make in (flux, qwen_image):
        for degree in ("ring_degree", "ulysses_degree"):
            model, arguments = make()
            alone = step(model, arguments, "attnc")
            model.enable_parallelism(config=ContextParallelConfig(**{degree: RANKS}))
            out, gradients = step(model, arguments, "attnc")
            torch.distributed.all_reduce(gradients)
            assert_close(out, alone[0].double())
            assert_close(gradients, alone[1], 2 * GRADIENT_LIMIT)  # both sides round


@pytest.mark.parametrize("check", ["check_ring", "check_diffusers"])
def test_two_ranks(check, tmp_path):
    if check == "check_diffusers" and not importlib.util.find_spec("diffusers"):
        pytest.skip("needs diffusers")
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, check, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank)], env=os.environ | settings) for rank in range(RANKS)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[3]), world_size=RANKS)
    globals()[sys.argv[1]]()
    torch.distributed.destroy_process_group()
