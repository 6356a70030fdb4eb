"""CPU time and peak memory of the attnc command at a usual size, at ten times that, and past each limit."""

import argparse
import json
import os
import struct
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

BUILD = Path(os.environ.get("ATTNC_BUILD_DIR", Path(__file__).parent.parent / "build")).resolve()
SIMULATE = ["--device=sim:gfx942", "--head-dim=128"]
PARSE = ["--target=gfx942", "--emit=attn", "--head-dim=128"]

Command = list[str]


def file_of(content: bytes) -> str:
    Path("input").write_bytes(content)
    return "input"


def compiling(*flags: str) -> Command:
    return ["compile", "--target=gfx942", "--head-dim=128", "--tensor=t:i32:1", "--scalar=n:i32", *flags]


def tensor_file(rows: int, notes: int = 0) -> str:
    size = rows * 128 * 2
    header: dict[str, object] = {"__metadata__": {str(note): "" for note in range(notes)}}
    for place, name in enumerate("qkv"):
        header[name] = {"dtype": "BF16", "shape": [1, rows, 1, 128], "data_offsets": [place * size, (place + 1) * size]}
    text = json.dumps(header).encode()
    file_of(struct.pack("<Q", len(text)) + text)
    os.truncate("input", 8 + len(text) + 3 * size)
    return "--input=input"


def header_of(text: bytes) -> str:
    return "--input=" + file_of(struct.pack("<Q", len(text)) + text)


def code_object(kernels: int) -> str:
    source = "".join(f"__attribute__((amdgpu_kernel)) void k{i}(void) {{}}" for i in range(kernels))
    target = ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx942", "-nogpulib", "-fvisibility=protected", "-fuse-ld=lld"]
    subprocess.run(["clang-22", "-O1", *target, "-x", "c", "-", "-o", "input"], input=source.encode(), check=True)
    return "input"


# What grows, its usual size, and the command at a size.
GROWING: list[tuple[str, int, Callable[[int], Command]]] = [
    ("lines of a problem file", 10_000, lambda n: ["compile", *PARSE, file_of(b"# a line\r\n" * n)]),
    ("notes in a tensor file's header", 20_000, lambda n: ["compile", *PARSE, tensor_file(1, n)]),
    ("rows of a tensor file", 50_000, lambda n: ["compile", *PARSE, tensor_file(n)]),
    ("kernels of a code object", 300, lambda n: ["inspect", code_object(n)]),
    ("comparisons in a mask", 18, lambda n: compiling("--mask=" + "||".join(f"q_idx-kv_idx=={i}" for i in range(n)))),
    ("bounds in a mask", 18, lambda n: compiling("--mask=" + "&&".join(f"kv_idx<q_pos+h*{i}" for i in range(n)))),
    ("divisions in a mask", 18, lambda n: compiling("--mask=" + "||".join(f"kv_idx/(n+{i})>q_idx" for i in range(n)))),
    ("terms in a score", 18, lambda n: compiling("--score=score" + "".join(f"+.{i}*kv_idx" for i in range(n)))),
    ("nested sines in a score", 18, lambda n: compiling("--score=" + "sin(" * n + "score" + ")" * n)),
    ("nested reads in a mask", 18, lambda n: compiling("--mask=" + "t[" * n + "q_idx+kv_idx" + "]" * n)),
    ("simulated keys", 2048, lambda n: ["run", *SIMULATE, "--check", "--seq-q=128", f"--seq-k={n}"]),
    ("simulated sequences", 100, lambda n: ["run", *SIMULATE, "--operand=cu_seqlens_q", "--seq-q=4", f"--batch={n}"]),
    (
        "simulated tokens of the delta rule",
        256,
        lambda n: ["run", *SIMULATE, "--op=gated-delta", "--check", f"--seq-q={n}"],
    ),
    (
        "simulated keys of a backward pass",
        512,
        lambda n: ["run", *SIMULATE, "--backward", "--check", "--seq-q=64", f"--seq-k={n}"],
    ),
    ("tokens in `bench`", 8192, lambda n: ["bench", *SIMULATE, "--causal", "--heads=2", f"--seq-q={n}"]),
    ("tokens in `inspect`", 131_072, lambda n: ["inspect", "--head-dim=128", "--causal", f"--seq-q={n}"]),
]

REFUSED: list[tuple[str, Callable[[], Command]]] = [
    ("an endless problem file", lambda: ["compile", *PARSE, "/dev/zero"]),
    ("an endless code object", lambda: ["inspect", "/dev/zero"]),
    ("a header past its limit", lambda: ["compile", *PARSE, header_of(b" " * (5 << 20))]),
    ("a header of empty objects", lambda: ["compile", *PARSE, header_of(b"[" + b"{}," * 1_300_000 + b"{}]")]),
    ("100,000 parentheses", lambda: compiling("--mask=" + "(" * 100_000)),
    ("tensors of a terabyte", lambda: ["run", *SIMULATE, "--seq-q=1000000000"]),
]


def measure(command: Command, succeeds: bool) -> str:
    """Through GNU time, since a child of Python would report Python's own peak."""
    timed = ["time", "--quiet", "--format=%U %S %M", "--output=usage", str(BUILD / "bin" / "attnc"), *command]
    done = subprocess.run(
        timed, capture_output=True, text=True, env=os.environ | {"ATTNC_CACHE_DIR": f"{Path.cwd()}/cache"}
    )
    if (done.returncode == 0) != succeeds:
        raise SystemExit(f"attnc {command[0]} gave status {done.returncode}: {done.stderr}")
    user, system, kibibytes = map(float, Path("usage").read_text().split())
    return f"{user + system:.2f} s, {kibibytes / 1024:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose name holds this")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, usual, command_at in GROWING:
            if only in name:
                if command_at(1)[0] in ("run", "bench"):
                    measure(command_at(usual), True)  # fills the cache
                costs = [measure(command_at(size), True) for size in (usual, 10 * usual)]
                print(f"| {usual:,} {name} | {costs[0]} | {costs[1]} |", flush=True)
        for name, command in REFUSED:
            if only in name:
                print(f"| {name} | {measure(command(), False)} |", flush=True)


if __name__ == "__main__":
    main()
