"""The wheel that `make windows` left, installed by a Windows Python."""

import shutil
import zipfile

import pytest
from both import on_drive, run

from harness import BUILD, ROOT

PYTHON = ROOT / "build-windows-python/python.exe"

# Equal keys make the output the mean of the values 1 and 3.
WITHOUT_TORCH = """
import array, struct, sys, attnc
assert attnc.__file__.startswith(sys.prefix) and sys.platform == "win32"
context = attnc.Context("sim:gfx1201", cache_dir=sys.prefix + "/kernels")
plan = attnc.Plan(context, attnc.Problem(dtype="fp16", head_dim=64, unaligned=True))
rows = {"q": [0], "k": [0, 0], "v": [1, 3], "out": [9]}
data = {name: array.array("H", b"".join(struct.pack("e", x) * 64 for x in row)) for name, row in rows.items()}
start = {name: values.buffer_info()[0] for name, values in data.items()}
tensors = [attnc.Tensor(name, "fp16", (1, len(row), 1, 64), None, start[name]) for name, row in rows.items()]
with context.registered([range(start[name], start[name] + 128 * len(row)) for name, row in rows.items()]):
    plan.launch(attnc.Arguments(tensors))
print(set(struct.unpack("64e", data["out"])))
"""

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
    assert wheel.name.endswith("-py3-none-win_amd64.whl") and wheel.stat().st_size < 60e6
    archive = zipfile.ZipFile(wheel)
    programs = {name for name in archive.namelist() if archive.open(name).read(2) == b"MZ"}
    assert programs == {"attnc/bin/attnc.exe", *(f"attnc/lib/attnc{rest}.dll" for rest in ("", "-compiler", "-sim"))}
    notices = b"".join(archive.read(name) for name in archive.namelist() if ".dist-info/licenses/" in name).lower()
    for word in (b"llvm exceptions", b"jansson", b"xxhash", b"winpthreads", b"gcc runtime library exception"):
        assert word in notices


def test_the_command_runs_and_gives_its_exit_status(scripts):
    problem = ["--head-dim=128", "--causal", "--seq-q=70", "--device=sim:gfx1100"]
    assert "passed" in python(scripts / "attnc.exe", "run", *problem, "--check")
    assert "head-dim" in python(scripts / "attnc.exe", "run", "--head-dim=x", status=2)


def test_the_package_compiles_and_runs(scripts):
    assert python(scripts / "python.exe", "-c", WITHOUT_TORCH).strip() == "{2.0}"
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
