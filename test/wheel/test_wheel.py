"""What `make wheel` left in dist/, and the last commit by its git URL, each installed into a fresh environment."""

import subprocess
import venv
from pathlib import Path

import pytest

from wheels import MEAN_OF_ONE_AND_THREE, check_small_and_whole

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def wheel():
    (path,) = (ROOT / "dist").glob("*.whl")
    return path


def test_the_wheel_is_small_and_whole(wheel):
    libraries = {f"attnc/lib/libattnc{rest}" for rest in (".so.0", "-compiler.so", "-sim.so")}
    programs = {"attnc/bin/attnc", *libraries}
    archive = check_small_and_whole(wheel, "manylinux_2_35_x86_64", b"\x7fELF", programs, [b"zstd", b"zlib"])
    assert "attnc/py.typed" in archive.namelist()
    (entry_points,) = (archive.read(name) for name in archive.namelist() if name.endswith("/entry_points.txt"))
    assert b"attnc.vllm:register" in entry_points and "attnc/vllm/attention.py" in archive.namelist()
    assert b"attnc.sglang:register" in entry_points


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_compiles_and_runs(source, wheel, tmp_path):
    venv.create(tmp_path, with_pip=True)
    programs = tmp_path / "bin"
    subprocess.run([programs / "pip", "install", wheel if source == "wheel" else f"git+{ROOT.as_uri()}"], check=True)
    alone = {"cwd": tmp_path, "env": {"HOME": str(tmp_path), "PATH": ""}, "text": True}
    problem = ["--head-dim=128", "--causal", "--seq-q=70", "--device=sim:gfx942"]
    assert "passed" in subprocess.check_output([programs / "attnc", "run", *problem, "--check"], **alone)
    program = [programs / "python", "-c", MEAN_OF_ONE_AND_THREE, "sim:gfx950"]
    assert subprocess.check_output(program, **alone) == "{2.0}\n"
