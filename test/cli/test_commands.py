"""Each command on good input."""

import json
import os
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from harness import EXAMPLES, ROOT, attnc, gpus, load, normal_qkv, report

COMMANDS = ["compile", "run", "check", "bench", "tune", "inspect", "cache", "devices", "selftest"]
NAME_LIBRARIES = {"LD_DEBUG": "files", "WINEDEBUG": "-all,+loaddll"}
TINY = {"device": "sim:gfx942", "head_dim": 64, "seq_q": 40}
LLAMA = EXAMPLES / "llama.attn"


@pytest.fixture
def own_cache(tmp_path):
    return {"ATTNC_CACHE_DIR": tmp_path / "cache"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_manual_cover_each_flag(command):
    assert f"\n  {command} " in attnc("--help").stdout
    text = attnc(command, "--help").stdout
    assert text.startswith(f"Usage: attnc {command}") and text == attnc("help", command).stdout
    manual = (ROOT / "docs" / "reference" / "command-line.md").read_text()
    for flag in re.findall(r"^  (--[a-z-]+)", text.partition("\nProblem flags")[0], re.MULTILINE):
        assert f"`{flag}" in manual


def test_version():
    assert re.fullmatch(r"attnc \d+\.\d+\.\d+\n", attnc("--version").stdout)


# ---- compile and inspect ----


@pytest.mark.parametrize(
    ("target", "stage", "mark"),
    [
        ("gfx942", "attn", "attn."),
        ("gfx942", "tile", "tile."),
        ("gfx942", "llvm", "amdgpu_kernel"),
        ("gfx942", "asm", "v_mfma"),
        ("gfx942", "recipe", "grid"),
        ("sm_90", "asm", "wgmma"),
        ("sm_90", None, "wgmma"),
    ],
)
def test_compile_shows_each_stage(target, stage, mark):
    assert mark in attnc("compile", LLAMA, target=target, emit=stage).stdout


def test_flags_replace_the_keys_of_a_file_wherever_they_stand():
    flags_first = attnc("compile", "--causal", "false", "--head_dim", "64", LLAMA, target="gfx942", emit="attn").stdout
    sizes = {"heads": 32, "kv_heads": 8, "head_dim": 64, "seq_q": 8192, "seq_k": 8192}
    flags_only = attnc("compile", **sizes, target="gfx942", emit="attn").stdout
    assert flags_first == flags_only != attnc("compile", LLAMA, target="gfx942", emit="attn").stdout


def test_quantize_is_quantise():
    texts = {
        attnc("compile", op=op, head_dim=64, target="gfx942", emit="attn").stdout for op in ("quantise", "quantize")
    }
    assert len(texts) == 1


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.attn")), ids=lambda path: path.stem)
def test_examples_are_valid(example):
    assert attnc("compile", example, target="gfx950", emit="attn").stdout


def test_inspect_takes_a_code_object_or_its_problem(tmp_path):
    attnc("compile", LLAMA, target="gfx950", cwd=tmp_path)
    (path,) = tmp_path.iterdir()
    assert path.name == "llama.gfx950.hsaco" and path.read_bytes().startswith(b"\x7fELF")
    text = attnc("inspect", path).stdout
    assert attnc("inspect", LLAMA, target="gfx950").stdout.startswith(text)
    assert all(word in text.lower() for word in ("gfx950", "registers", "lds", "occupancy", "mfma"))


def test_inspect_takes_ptx_or_its_problem(tmp_path):
    attnc("compile", LLAMA, target="sm_90", output=tmp_path / "k.ptx")
    ptx = (tmp_path / "k.ptx").read_text()
    shared = re.search(r"^shared (\d+)", attnc("compile", LLAMA, target="sm_90", emit="recipe").stdout, re.MULTILINE)[1]
    for text in attnc("inspect", tmp_path / "k.ptx", lds=shared).stdout, attnc("inspect", LLAMA, target="sm_90").stdout:
        assert text.startswith("attention_forward (sm_90a), up to ") and f" {shared} bytes" in text
        assert f" {ptx.count('wgmma.mma_async')} wgmma, {ptx.count('cp.async.bulk.tensor')} TMA" in text
    assert "is compiled code" in attnc("run", tmp_path / "k.ptx", status=2).stderr


# ---- run, cache and devices ----


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_files_go_to_and_from_the_safetensors_library(tmp_path, dtype):
    tensors = normal_qkv(33, 1, batch=2, heads=3, head_dim=64)
    inputs = {name: x.astype(dtype) for name, x in tensors.items()}
    safetensors.numpy.save_file(inputs, tmp_path / "in", metadata={"note": "any text"})
    attnc("run", device="sim:gfx942", input=tmp_path / "in", output=tmp_path / "out")
    outputs = safetensors.numpy.load_file(tmp_path / "out")
    assert outputs["out"].dtype == dtype and np.array_equal(outputs["out"], np.repeat(inputs["v"], 33, axis=1))
    scores = np.einsum("bihd,bjhd->bhi", inputs["q"].astype(float), inputs["k"].astype(float)) / 8
    assert outputs["lse"].dtype == np.float32 and np.allclose(outputs["lse"], scores, atol=1e-3)
    assert report("check", input=[tmp_path / "in", tmp_path / "out"])["check"]["out"]["error"] == 0


def test_random_data_follows_its_seed_and_no_layout(tmp_path):
    def outputs(**options):
        attnc("run", **TINY, heads=2, output=tmp_path / "out", **options)
        return load(tmp_path / "out")["out"]

    assert np.array_equal(outputs(), outputs(layout="sbhd"))
    assert not np.array_equal(outputs(), outputs(data_seed=1))
    assert outputs().std() > 0.5  # flat softmax rows would give 1 / sqrt(40)


def test_auto_says_which_device_it_took():
    text = attnc("run", head_dim=64, seq_q=40, check=True).stdout
    assert (gpus()[0] if gpus() else "sim:gfx942") in text and "out passed" in text
    assert ("no GPU was found" in text) != bool(gpus())


def test_cache_is_filled_used_listed_and_cleared(own_cache):
    assert attnc("cache", env=own_cache).stdout.startswith("0 entries")
    assert not report("run", **TINY, env=own_cache)["plan"]["from_cache"]
    hit = attnc("run", **TINY, batch=2, env=own_cache | NAME_LIBRARIES)
    assert "from the cache" in hit.stdout
    assert "attnc-sim." in hit.stderr and "attnc-compiler." not in hit.stderr
    listing = attnc("cache", "list", env=own_cache).stdout
    assert "head-dim=64" in listing and "gfx942" in listing and "\n1 entry" in listing
    assert attnc("cache", "clear", env=own_cache).stdout.startswith("removed 1 entry")
    assert not report("run", **TINY, env=own_cache)["plan"]["from_cache"]


def test_compile_does_not_open_the_simulator():
    loaded = attnc("compile", LLAMA, target="gfx942", emit="attn", env=NAME_LIBRARIES).stderr
    assert "attnc-compiler." in loaded and "attnc-sim." not in loaded


def test_devices():
    simulated = {found["device"] for found in report("devices") if found["simulated"]}
    chips = ["90a", "942", "950", "1100", "1101", "1102", "1103", "1150", "1151", "1200", "1201"]
    assert simulated == {f"sim:gfx{chip}" for chip in chips}
    assert all(name in attnc("devices").stdout for name in simulated)


# ---- bench and selftest ----


@pytest.mark.parametrize(
    ("causal", "seq_k", "pairs"), [(False, 500, 300 * 500), (True, 500, 300 * 200 + 300 * 301 // 2), (True, 10, 55)]
)
def test_bench_counts_visible_pairs(causal, seq_k, pairs):
    found = report("bench", **TINY | {"seq_q": 300}, seq_k=seq_k, batch=2, heads=3, causal=causal)
    assert found["modelled"] is True and found["ms"] > 0
    assert found["tflops"] * found["ms"] * 1e9 == pytest.approx(2 * 3 * pairs * 4 * 64)


def test_bench_labels_the_model_and_explains_it(tmp_path):
    trace = tmp_path / "trace.json"
    text = attnc("bench", **TINY, profile=True, annotate=True, trace=trace).stdout
    assert "ms, modelled" in text and "measured" not in text and "v_mfma" in text
    assert json.loads(trace.read_text()) and os.listdir(tmp_path) == ["trace.json"]


def test_bench_gives_the_time_without_the_dispatch_delay_and_with_a_charged_clock():
    problem = {"device": "sim:gfx950", "head_dim": 128, "heads": 256, "seq_q": 256, "seq_k": 2048}
    usual, undelayed = (report("bench", **problem, no_dispatch_delay=off) for off in (False, True))
    assert (usual["dispatch_delay"], undelayed["dispatch_delay"]) == (True, False)
    assert undelayed["ms"] < usual["ms"] <= usual["charged_ms"]
    assert usual["charged_ms"] * usual["charged_tflops"] == pytest.approx(usual["ms"] * usual["tflops"])


def test_bench_gives_the_delta_rule_keys_that_keep_its_state_bounded():
    """Long keys reflect the state, which takes more work."""
    rule = {"op": "gated-delta", "head_dim": 64, "seq_q": 64, "device": "sim:gfx942"}
    usual, short, long = (report("bench", **rule, fill=fill)["ms"] for fill in (None, "k: 0.1", "k: 1.0"))
    assert usual == short != long


def test_bench_takes_either_set_of_valu_costs():
    usual, other = (report("bench", **TINY, seq_k=1000, valu_costs=costs) for costs in (None, "microbenchmark"))
    assert (usual["valu_costs"], other["valu_costs"]) == ("llvm", "microbenchmark") and usual["ms"] != other["ms"]


@pytest.mark.parametrize("problem", [{"head_dim": 64}, {"op": "merge", "head_dim": 64}])
def test_an_empty_schedule_changes_nothing(problem):
    plain, empty = (attnc("compile", **problem, target="gfx942", emit="asm", schedule=text) for text in (None, ""))
    assert empty.stdout == plain.stdout and "s_endpgm" in plain.stdout


@pytest.mark.parametrize("chip", ["gfx950", "gfx1201"])
def test_selftest(chip):
    text = attnc("selftest", device=f"sim:{chip}", quick=True).stdout
    assert chip in text and text.count(" passed ") >= 28 and "skipped" not in text
