"""Bundles, from `attnc compile` to a program that has no compiler."""

import os
import shutil
import subprocess

import pytest

from harness import BUILD, EXAMPLES, ROOT, attnc, linux_only, report

LLAMA, FLUX = EXAMPLES / "llama.attn", EXAMPLES / "flux.attn"
SMALL = {"head_dim": 64, "heads": 8, "device": "sim:gfx942", "seq_q": 20, "seq_k": 70, "check": True}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "kernels.bundle"
    attnc("compile", LLAMA, FLUX, LLAMA, head_dim=64, heads=8, target="gfx942, gfx950", output=path)
    return path


def only(bundle, tmp_path):
    return {"ATTNC_BUNDLES": bundle, "ATTNC_NO_COMPILE": 1, "ATTNC_CACHE_DIR": tmp_path / "cache"}


def test_it_holds_each_problem_once_for_each_target(bundle):
    lines = attnc("inspect", bundle).stdout.splitlines()
    found = [(line.split()[0], "causal" in line, "head-dim=64" in line) for line in lines]
    assert found == [(target, causal, True) for causal in (True, False) for target in ("gfx942", "gfx950")]


@pytest.mark.parametrize("problem", [LLAMA, FLUX], ids=lambda path: path.stem)
def test_its_problems_run_at_any_size(bundle, problem, tmp_path):
    assert report("run", problem, **SMALL, env=only(bundle, tmp_path))["plan"]["from_bundle"]


def test_a_problem_that_it_lacks_is_named(bundle, tmp_path):
    message = attnc("run", LLAMA, dtype="fp16", **SMALL, env=only(bundle, tmp_path), status=1).stderr
    assert all(part in message for part in ("neither a bundle nor the cache", "q:fp16", "gfx942", "forbidden"))


@linux_only
def test_a_program_runs_from_it_with_no_compiler_and_nowhere_to_write(tmp_path):
    for name in ("libattnc.so.0", "libattnc-sim.so"):  # the simulator stands in for the GPU's driver
        shutil.copy(BUILD / "lib" / name, tmp_path)
    program = [tmp_path / "embed"]
    sources = [EXAMPLES / "embed.c", f"-I{ROOT}/lib/include", tmp_path / "libattnc.so.0", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(["clang-22", *sources, "-o", *program], check=True)
    path = tmp_path / "embed.bundle"
    attnc("compile", heads=4, head_dim=128, causal=True, operand="out:f32", target="gfx942", output=path)
    nowhere = os.devnull + "/folder"
    environment = {"ATTNC_BUNDLES": str(path), "HOME": nowhere, "TMPDIR": nowhere}
    done = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("query 10 gives 5.0, and query 199 gives 99.5\n", "")
    done = subprocess.run([*program, "sim:gfx950"], env=environment, capture_output=True, text=True)
    assert all(part in done.stderr for part in ("ATTNC_NOT_COMPILED", "for gfx950", "libattnc-compiler.so is neither"))


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ([LLAMA, FLUX, "--target=gfx942"], "needs --target and -o"),
        ([LLAMA, FLUX, "--target=gfx942", "--emit=asm"], "only a bundle holds several"),
        ([LLAMA, "--target=gfx942,gfx9", "-o", "out.bundle"], '"gfx9"'),
        ([LLAMA, "--target=gfx942", "--target=gfx950", "-o", "out.bundle"], "--target is given twice"),
        ([LLAMA, "missing.attn", "--target=gfx942", "-o", "out.bundle"], "missing.attn"),
        ([FLUX, LLAMA, "--heads=12", "--target=gfx942", "-o", "out.bundle"], "llama.attn for gfx942: heads is 12"),
    ],
)
def test_a_refusal_keeps_the_old_file(words, text, tmp_path):
    (tmp_path / "out.bundle").write_text("old")
    assert text in attnc("compile", *words, cwd=tmp_path, status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
