"""Where results go: no command loses a file."""

import os
import resource
import signal
import subprocess

import pytest

from harness import COMMAND, EXAMPLES, attnc, linux_only, normal_qkv, save

LLAMA = EXAMPLES / "llama.attn"
GRAPH = [*COMMAND, "compile", LLAMA, "--target=gfx942", "--emit=attn"]


def contents(folder):
    return {path: (path.is_symlink(), path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    for name in ("problem", "a.attn", "b.attn"):
        (tmp_path / name).write_text("head-dim = 64\n")
    save(tmp_path / "in", normal_qkv(4, 4, head_dim=64))
    (tmp_path / "soft").symlink_to("problem")
    (tmp_path / "hard").hardlink_to(tmp_path / "problem")
    (tmp_path / "here").symlink_to(".")
    (tmp_path / "problem.gfx942.hsaco").symlink_to("in")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "compile problem --target gfx942 --emit attn -o problem",
        "compile a.attn --target gfx942 --emit attn -o a.attn",
        "compile problem --target gfx942 --output=./here/problem",
        "compile problem --target gfx942 -o soft",
        "compile soft --target gfx942 -o problem",
        "compile problem --target gfx942 -o hard",
        "compile a.attn problem --target gfx942 -o problem",
        "compile --target gfx942 -o a.attn b.attn",
        "compile --input in --target gfx942 -o in",
        "compile problem --input in --target gfx942",
        pytest.param("compile - --target gfx942 -o problem", marks=linux_only),  # Wine cannot tell what file that is
        "run --device sim:gfx942 --input in --output in",
        "run problem --device sim:gfx942 -o soft",
        "bench problem --device sim:gfx942 --trace problem",
        "bench --input in --device sim:gfx942 --trace here/in",
    ],
)
def test_an_output_does_not_replace_an_input(folder, line):
    before = contents(folder)
    with open(folder / "problem") as problem:
        done = subprocess.run([*COMMAND, *line.split()], cwd=folder, stdin=problem, capture_output=True, text=True)
    assert done.returncode == 2 and "would replace" in done.stderr and contents(folder) == before


def test_a_bundle_in_use_is_an_input_to_a_run_but_not_to_a_compile(tmp_path):
    bundle = tmp_path / "k.bundle"
    in_use = {"env": {"ATTNC_BUNDLES": bundle}, "op": "merge", "head_dim": 64, "output": bundle}
    for _ in range(2):
        attnc("compile", target="gfx942", **in_use)
    before = bundle.read_bytes()
    assert "would replace the input" in attnc("run", device="sim:gfx942", **in_use, status=2).stderr
    assert bundle.read_bytes() == before


def test_an_earlier_result_is_replaced_whatever_its_name(tmp_path):
    for head_dim in (64, 96):
        attnc("compile", head_dim=head_dim, target="gfx942", emit="attn", output=tmp_path / "graph.attn")
    assert "96" in (tmp_path / "graph.attn").read_text()


def test_a_write_protected_file_stays(tmp_path):
    path = tmp_path / "kept"
    path.write_text("kept")
    path.chmod(0o444)
    as_anyone = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    done = subprocess.run([*as_anyone, *GRAPH, "-o", path], capture_output=True, text=True)
    assert done.returncode == 2 and "Permission denied" in done.stderr and path.read_text() == "kept"


@pytest.mark.parametrize(
    ("words", "status"),
    [pytest.param(["-o", "/dev/fd/1"], 2, marks=linux_only), (["-o", "-"], 0), (["--emit=bundle", "-o", "-"], 0)],
)
def test_a_file_that_standard_output_is_appended_to_keeps_its_start(tmp_path, words, status):
    log = tmp_path / "log"
    log.write_text("earlier")
    with log.open("a") as appended:
        assert subprocess.run([*GRAPH, *words], stdout=appended, stderr=subprocess.DEVNULL).returncode == status
    assert log.read_bytes().startswith(b"earlier") and (log.stat().st_size > 100) == (status == 0)


@linux_only
def test_an_open_file_without_a_name_is_written_through(tmp_path):
    with open(tmp_path / "gone", "w+") as file:
        os.unlink(file.name)
        subprocess.run([*GRAPH, "-o", "/dev/fd/1"], stdout=file, check=True)
        assert "attn." in file.read() and not contents(tmp_path)


@linux_only
def test_output_is_written_whole_or_not_at_all(tmp_path):
    def fill_the_disk_early():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    path = tmp_path / "kernel.mlir"
    path.write_text("an earlier result")
    command = [*COMMAND, "compile", LLAMA, "--target=gfx942", "--emit=tile", "-o", path]
    done = subprocess.run(command, preexec_fn=fill_the_disk_early, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot write" in done.stderr
    assert path.read_text() == "an earlier result" and list(tmp_path.iterdir()) == [path]
    with open("/dev/full", "w") as full:
        assert subprocess.run(command[:-2], stdout=full, stderr=subprocess.DEVNULL).returncode == 1


@linux_only
@pytest.mark.parametrize("exists", [True, False])
def test_output_goes_through_a_link(tmp_path, exists):
    if exists:
        (tmp_path / "real").touch()
    (tmp_path / "link").symlink_to("real")
    attnc("compile", LLAMA, "-o", tmp_path / "link", target="gfx942", emit="attn")
    assert (tmp_path / "link").is_symlink() and "attn." in (tmp_path / "real").read_text()
