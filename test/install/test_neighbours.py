"""attnc in one process with other copies of LLVM: each must produce the very bytes that it does alone."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, ROOT


def run(cache, *steps):
    """What the others printed, and attnc's cache entries."""
    folders = os.pathsep.join(str(ROOT / folder) for folder in ("python", "bench/amd"))
    settings = {"PYTHONPATH": folders, "ATTNC_LIBRARY_DIR": str(BUILD / "lib"), "ATTNC_CACHE_DIR": str(cache)}
    command = [sys.executable, Path(__file__).with_name("neighbour.py"), *steps]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, {path.name: path.read_bytes() for path in cache.glob("*.kernel")}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    _, entries = run(tmp_path_factory.mktemp("cache"), "attnc", "attnc")
    assert len(entries) == 2
    return entries


@pytest.mark.parametrize("other", ["triton", "llvm", "torch"])
def test_either_may_be_loaded_first(other, alone, tmp_path):
    if other != "llvm" and not importlib.util.find_spec(other):
        pytest.skip(f"no {other}")
    first = run(tmp_path / "first", other, "attnc", "attnc")
    assert first[1] == alone and ("s_endpgm" in first[0] or other != "triton")
    assert run(tmp_path / "between", "attnc", other, "attnc") == first


@pytest.mark.parametrize(("name", "prefixes"), [("compiler", ("attnc_compiler_",)), ("sim", ("attnc_sim_", "hip"))])
def test_nothing_of_llvm_is_exported_or_imported(name, prefixes):
    def symbols(which):
        command = ["llvm-nm-22", "--dynamic", which, "--just-symbol-name", BUILD / "lib" / f"libattnc-{name}.so"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()

    exported = symbols("--defined-only")
    assert exported and all(symbol.startswith(prefixes) for symbol in exported)
    imported = {symbol for symbol in symbols("--undefined-only") if "llvm" in symbol.lower() or "mlir" in symbol}
    assert imported <= {"_ZTHN4llvm8parallel11threadIndexE"}  # a weak hook that no LLVM defines
