"""The Windows compiler and simulator against those of Linux."""

import json
import zlib

import pytest
from both import awkward_folder, linux, on_drive, windows

import machine_code
from harness import EXAMPLES, normal_qkv, save

TARGETS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "sm_90"]
SMALL = {"head_dim": 64, "heads": 8, "kv_heads": 2, "seq_q": 20, "seq_k": 70}


def outcome(system, words, path):
    """A bundle holds the code and the recipe. A target may refuse the problem."""
    try:
        system("compile", *words, output=path)
    except AssertionError:
        return system("compile", *words, output=path, status=2).replace(b"\\", b"/")
    return path.read_bytes()


@pytest.mark.parametrize("turn", range(2))
@pytest.mark.parametrize("problem", machine_code.PROBLEMS)
def test_the_code_is_that_of_linux(problem, turn, tmp_path):
    """Each problem meets two of the targets."""
    target = TARGETS[(zlib.crc32(problem.encode()) + 3 * turn) % len(TARGETS)]
    words = [*machine_code.PROBLEMS[problem], f"--target={target}"]
    assert outcome(windows, words, tmp_path / "windows.bundle") == outcome(linux, words, tmp_path / "linux.bundle")


def test_a_code_object_goes_through_pipes_unchanged():
    problem = (EXAMPLES / "llama.attn").read_bytes().replace(b"\n", b"\r\n")
    code = windows("compile", "-", target="gfx1201", output="-", stdin=problem)
    assert code == linux("compile", EXAMPLES / "llama.attn", target="gfx1201", output="-")


@pytest.mark.parametrize(("maker", "user"), [(linux, windows), (windows, linux)])
def test_bundles_pass_between_the_systems(maker, user, tmp_path):
    paths = [awkward_folder(tmp_path / name) / "kernels.bundle" for name in "ab"]
    spell = {linux: str, windows: on_drive}
    for path, target in zip(paths, ["gfx1100", "gfx1201"], strict=True):
        maker("compile", head_dim=64, heads=8, kv_heads=2, target=target, output=spell[maker](path))
    only = {"ATTNC_BUNDLES": (";" if user is windows else ":").join(map(spell[user], paths)), "ATTNC_NO_COMPILE": 1}
    for device in ("sim:gfx1100", "sim:gfx1201"):
        assert json.loads(user("run", **SMALL, device=device, check=True, json=True, env=only))["plan"]["from_bundle"]


@pytest.mark.parametrize(("maker", "user"), [(linux, windows), (windows, linux)])
def test_tuning_results_and_cache_entries_pass_between_the_systems(maker, user, tmp_path):
    shared = {"device": "sim:gfx1100", "env": {"ATTNC_CACHE_DIR": tmp_path / "cache"}, **SMALL}
    maker("tune", **shared, budget=1)
    maker("run", **shared)
    plan = json.loads(user("run", **shared, check=True, json=True))["plan"]
    assert plan["tuned"] and plan["from_cache"]


@pytest.mark.parametrize("device", ["sim:gfx942", "sim:gfx1201"])
def test_the_simulator_gives_the_bits_of_linux(device, tmp_path):
    given = save(tmp_path / "in.safetensors", normal_qkv(70, 100, head_dim=64))
    for system, name in ((linux, "linux"), (windows, "windows")):
        system("run", device=device, causal=True, input=given, output=tmp_path / name)
    assert (tmp_path / "windows").read_bytes() == (tmp_path / "linux").read_bytes()
