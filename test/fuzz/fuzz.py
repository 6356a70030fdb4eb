"""Runs libFuzzer on each parser in turn, with seeds made from the project. `make fuzz` builds what it needs."""

import argparse
import os
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from harness import EXAMPLES, ROOT, attnc, normal_qkv, save
from sim.kernels import ARCHES, assemble

FINDINGS = Path(__file__).resolve().parent / "findings"
HALT = {"UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1"}
TINY = "head-dim = 8\nseq-q = 3\nbatch = 2\n"

# Between them, these name every op and each kind of batch and cache.
FEATURES = [
    "",
    "causal\nheads = 2\nkv-heads = 1\nwindow = 2,0\nsink-tokens = 1\nsoftcap = 30\nround = truncate",
    "operand = cu_seqlens_q\noperand = key_mask\noperand = bias:f32:3\noperand = alibi_slopes\noperand = sinks",
    "operand = seqlens_k\noperand = mask\nbackward\ndeterministic\ndropout = 0.1\ndropout-seed = 7",
    "page-size = 2\nappend\nqk-rmsnorm\nrotary = halves\nout-gate",
    "operand = kv_indptr\noperand = k:fp8\noperand = v:fp8\noperand = k_descale",
    "operand = cache_batch_idx\noperand = cache_seqlens\nunaligned",
    "tensor = doc:i32:2\nscalar = gain=0.5\nmask = doc[b, q_pos] == doc[b, kv_idx]\nscore = score * gain",
    "op = merge\nparts = 3",
    "op = quantise",
    "op = append\noperand = slots\nrotary = interleaved",
    "op = gated-delta\nv-heads = 2\nqk-l2norm\nbeta-activation = sigmoid\noperand = cu_seqlens\noperand = state_slots",
    "op = gated-delta-scan\ng-base2\nstate-v-first",
]


def compiled(folder: Path, problem: str, target: str, emit: str) -> bytes:
    (folder / "seed.attn").write_text(problem)
    attnc("compile", folder / "seed.attn", target=target, emit=emit, output=folder / "seed")
    return (folder / "seed").read_bytes()


def attn_seeds(folder: Path) -> Iterator[bytes]:
    yield from (path.read_bytes() for path in EXAMPLES.glob("*.attn"))
    yield from (f"{TINY}{lines}\n".encode() for lines in FEATURES)


def expression_seeds(folder: Path) -> Iterator[bytes]:
    for text in attn_seeds(folder):
        yield from re.findall(rb"^(?:mask =|score =|fill = \w+:)(.*)", text, re.MULTILINE)
    recipe = compiled(folder, "head-dim = 64\nseq-q = 1", "sm_90", "recipe")
    yield from re.findall(rb"^(?:workspace|arg [if]\d+) (.*)", recipe, re.MULTILINE)


def safetensors_seeds(folder: Path) -> Iterator[bytes]:
    dense = normal_qkv(2, 3, head_dim=2)
    packed = {name: tensor[0] for name, tensor in dense.items()}
    gates = {"g": (dense["k"][..., 0], "f32"), "beta": dense["k"][..., 0], "q": dense["k"]}
    new = {"k_new": dense["q"], "v_new": dense["q"], "rotary_cos": [[1]] * 3, "rotary_sin": [[0]] * 3}
    pages = {"kv_indptr": ([0, 1], "i32"), "kv_page_indices": ([0], "i32"), "kv_last_page_lens": ([2], "i32")}
    for problem, tensors in [
        ("", dense | {"key_mask": ([[1, 0, 1]], "bool"), "bias": ([0, 1, 2], "f32"), "seqlens_q": ([1], "i64")}),
        ("backward", dense | {"dout": dense["q"]}),
        ("", packed | {"cu_seqlens_q": ([0, 1, 2], "i32"), "cu_seqlens_k": ([0, 0, 3], "i64")}),
        ("append\nrotary halves", dense | new | {"block_table": ([[0]], "i32"), "cache_seqlens": ([3], "i32")}),
        ("", dense | {"cache_seqlens": ([3], "i32"), "cache_batch_idx": ([0], "i32")}),
        ("", dense | pages),
        ("scalar n\nmask doc[kv_idx] < n", dense | {"doc": ([0, 1], "i32"), "n": (1, "i32")}),
        ("op gated-delta", dense | gates | {"cu_seqlens": ([0, 1, 3], "i32")}),
        ("op quantise", {"x": dense["q"]}),
    ]:
        image = save(folder / "seed", tensors).read_bytes()
        start = 8 + struct.unpack_from("<Q", image)[0]
        yield image
        yield b"\0".join([problem.encode(), image[8:start], image[start:]])


def recipe_seeds(folder: Path) -> Iterator[bytes]:
    for lines in ["head-dim 64", "head-dim 64\nseq-q 1", "op gated-delta\nhead-dim 64", "op merge\nhead-dim 8"]:
        for target in ["gfx942", "sm_90"]:
            yield lines.encode() + b"\0" + compiled(folder, lines, target, "recipe")


def bundle_seeds(folder: Path) -> Iterator[bytes]:
    for targets in ["gfx942", "gfx942,sm_90"]:
        yield compiled(folder, "op merge\nhead-dim 8", targets, "bundle")


def code_object_seeds(folder: Path) -> Iterator[bytes]:
    """Decoding is slow, so each small kernel holds a few of the kinds of instruction that real ones use."""
    yield compiled(folder, "op merge\nhead-dim 8", "gfx942", "object")
    for target in ARCHES:
        listing = compiled(folder, "head-dim 64\nbackward", target, "asm").decode()
        lines = re.findall(r"^\t((?:v|s|ds|buffer|global)_[^;.\n]*)(?:;|$)", listing, re.MULTILINE)
        kinds = list({line.split()[0]: line for line in lines}.values())
        for first in range(4):
            yield assemble(target, ";".join(["top:", *kinds[first::4], "s_cbranch_scc1 top"]), threads=256)


TARGETS = {
    "attn": attn_seeds,
    "expression": expression_seeds,
    "safetensors": safetensors_seeds,
    "recipe": recipe_seeds,
    "bundle": bundle_seeds,
    "code_object": code_object_seeds,
}


def dictionary() -> str:
    """The words that the frontend's source has in quotes: keys, values, tensors, functions and keywords."""
    sources = [*(ROOT / "lib").glob("*.c"), ROOT / "tools" / "attnc" / "safetensors.c"]
    words = {word for path in sources for word in re.findall(r'"[\w.=|&<>!-]{2,24}"', path.read_text())}
    return "\n".join(sorted(words)) + "\n"


def fuzz(name: str, build: Path, seconds: int) -> bool:
    folder = build / "fuzzing" / name
    for part in ["corpus", "seeds"]:
        (folder / part).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(TARGETS[name](folder)):
        (folder / "seeds" / str(index)).write_bytes(seed)
    (folder / "dictionary").write_text(dictionary())
    known = [FINDINGS / name] if (FINDINGS / name).is_dir() else []
    limits = [f"-max_total_time={seconds}", "-timeout=25", "-malloc_limit_mb=512", "-print_final_stats=1"]
    command = [build / "test" / "fuzz" / f"fuzz-{name}", "corpus", "seeds", *known, "-dict=dictionary", *limits]
    with (folder / "log").open("w") as log:
        status = subprocess.run(command, cwd=folder, stderr=log, env=os.environ | HALT).returncode
    lines = (folder / "log").read_text(errors="replace").splitlines()
    shown = lines[-60:] if status else [line for line in lines if "\tDONE " in line]
    print(f"{name}: {'FAILED; the input is in ' + str(folder) if status else 'passed'}", *shown, sep="\n", flush=True)
    return status == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder that holds the fuzzers")
    parser.add_argument("targets", nargs="*", help=f"some of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    arguments = parser.parse_args()
    if set(arguments.targets) - set(TARGETS):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    passed = [fuzz(name, arguments.build.resolve(), arguments.seconds) for name in arguments.targets or TARGETS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
