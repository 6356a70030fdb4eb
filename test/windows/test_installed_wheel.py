"""The wheel that `make windows` left, installed by a Windows Python."""

import shutil

import pytest
from both import on_drive, run

from harness import BUILD, ROOT
from wheels import MEAN_OF_ONE_AND_THREE, check_small_and_whole

PYTHON = ROOT / "build-windows-python/python.exe"

# A training step on a padded batch.
WITH_TORCH = """
import torch, attnc.torch
torch.manual_seed(0)
q, k, v, dout = torch.randn(4, 2, 2, 50, 64).bfloat16()
mask = (torch.arange(50) < torch.tensor([[50], [31]]))[:, None, None]
def step(attend, dtype):
    leaves = [x.to(dtype).requires_grad_() for x in (q, k, v)]
    out = attend(*leaves, attn_mask=mask)
    return out, *torch.autograd.grad(out, leaves, dout.to(dtype))
exact = step(torch.nn.functional.scaled_dot_product_attention, torch.float64)
for found, expected in zip(step(attnc.torch.scaled_dot_product_attention, torch.bfloat16), exact):
    print(((found - expected).norm() / expected.norm()).item())
"""

# The simulator stands in for two HIP runtimes, of which Windows binds imports to the first.
TWO_RUNTIMES = """
import ctypes, sys, attnc, attnc._hip
first, second = map(ctypes.CDLL, sys.argv[1:])
context = attnc.Context("hip:0", hip_library=attnc._hip.bound_runtime("unused"))
memory = ctypes.create_string_buffer(256)
start = ctypes.addressof(memory)
with context.registered([range(start, start + 256)]):
    print([runtime.hipMemset(memory, 0, ctypes.c_size_t(256)) == 0 for runtime in (first, second)])
"""


@pytest.fixture(scope="module")
def wheel():
    (path,) = (BUILD / "dist").glob("*.whl")
    return path


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel") / "Zoë's 模型"
    python(PYTHON, "-m", "venv", "--without-pip", "--system-site-packages", on_drive(folder))
    python(folder / "Scripts/python.exe", "-m", "pip", "install", "--no-index", "--no-compile", on_drive(wheel))
    return folder / "Scripts"


def python(program, *words, **settings):
    return run("wine", program, *words, input=b"", **settings).decode()


def test_the_wheel_is_small_and_whole(wheel):
    programs = {"attnc/bin/attnc.exe", *(f"attnc/lib/attnc{rest}.dll" for rest in ("", "-compiler", "-sim"))}
    check_small_and_whole(wheel, "win_amd64", b"MZ", programs, [b"winpthreads"])


def test_the_command_runs_and_gives_its_exit_status(scripts):
    problem = ["--head-dim=128", "--causal", "--seq-q=70", "--device=sim:gfx1100"]
    assert "passed" in python(scripts / "attnc.exe", "run", *problem, "--check")
    assert "head-dim" in python(scripts / "attnc.exe", "run", "--head-dim=x", status=2)


def test_the_package_compiles_and_runs(scripts):
    program = MEAN_OF_ONE_AND_THREE + 'assert sys.platform == "win32"'
    printed = python(scripts / "python.exe", "-c", program, "sim:gfx1201", on_drive(scripts.parent / "kernels"))
    assert printed.strip() == "{2.0}"
    assert len(list(scripts.parent.glob("kernels/*.kernel"))) == 1


def test_pytorch_trains_through_it(scripts):
    printed = python(scripts / "python.exe", "-c", WITH_TORCH, env={"ATTNC_DEVICE": "sim:gfx1100"})
    out, *gradients = map(float, printed.split())
    assert 0 < out < 6e-3 and len(gradients) == 3 and all(0 < error < 1.2e-2 for error in gradients)


def test_the_runtime_that_was_loaded_first_is_used(scripts, tmp_path):
    copies = [tmp_path / folder / "amdhip64_7.dll" for folder in ("torch", "driver")]
    for copy in copies:
        copy.parent.mkdir()
        shutil.copy(BUILD / "lib/attnc-sim.dll", copy)
    assert python(scripts / "python.exe", "-c", TWO_RUNTIMES, *map(on_drive, copies)).strip() == "[True, False]"
