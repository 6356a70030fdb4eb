"""Drives the attnc command for the tests. It needs only NumPy and pytest, so that it runs on a bare GPU machine.

ATTNC_BUILD_DIR     holds bin/ and lib/ (default: build)
ATTNC_TEST_DEVICES  a comma-separated list; "gpu" is the first GPU (default: the three simulators and gpu)
ATTNC_TEST_WRAPPER  a command to run attnc under, such as "compute-sanitizer --error-exitcode 1"
"""

import functools
import json
import os
import shlex
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
BUILD = Path(os.environ.get("ATTNC_BUILD_DIR", ROOT / "build")).resolve()
DEVICES = os.environ.get("ATTNC_TEST_DEVICES", "sim:gfx90a,sim:gfx942,sim:gfx950,gpu").split(",")
WRAPPER = shlex.split(os.environ.get("ATTNC_TEST_WRAPPER", ""))

# A build for Windows runs under Wine.
FOR_WINDOWS = (BUILD / "bin" / "attnc.exe").exists()
COMMAND = ["wine", str(BUILD / "bin" / "attnc.exe")] if FOR_WINDOWS else [str(BUILD / "bin" / "attnc")]
linux_only = pytest.mark.skipif(FOR_WINDOWS, reason="it concerns Linux alone")

# One cache for the whole run: a plan serves every length, so most launches need no compile.
CACHE = tempfile.TemporaryDirectory(prefix="attnc-test-cache-")


# ---- The command ----


def flags(**options):
    """head_dim=64, causal=True and check=False become --head-dim=64 --causal. A list repeats its flag."""
    words = []
    for key, values in options.items():
        flag = "--" + key.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            if value is not None and value is not False:
                words.append(flag if value is True else f"{flag}={value}")
    return words


def attnc(*words, status=0, env=None, cwd=None, **options):
    """Runs the command and insists on its exit status."""
    command = [*WRAPPER, *COMMAND, *map(str, words), *flags(**options)]
    environment = os.environ | {"ATTNC_CACHE_DIR": CACHE.name} | {key: str(value) for key, value in (env or {}).items()}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, cwd=cwd)
    if done.returncode != status:
        pytest.fail(f"{shlex.join(command)}\nexit status {done.returncode}\n{done.stdout}{done.stderr}", pytrace=False)
    return done


def report(*words, **options):
    """What the command prints with --json, among whatever lines a wrapper adds."""
    lines = attnc(*words, json=True, **options).stdout.splitlines()
    (line,) = [line for line in lines if line.startswith(("{", "["))]
    return json.loads(line)


@functools.cache
def gpus():
    return [found["device"] for found in report("devices") if found["supported"] and not found["simulated"]]


def find_device(name):
    """Skips the test if `name` is a GPU that this machine lacks."""
    if name.startswith("sim:") or name in gpus():
        return name
    if name == "gpu" and gpus():
        return gpus()[0]
    pytest.skip("no GPU" if name == "gpu" else f"no device {name}")


# ---- Tensors ----

STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I32": "<i4", "I64": "<i8", "BOOL": "?"}
FILE_TYPES = {"bf16": "BF16", "fp16": "F16", "f32": "F32", "i32": "I32", "i64": "I64", "bool": "BOOL"}
STORAGE |= {"F8_E4M3": "u1", "F8_E4M3FNUZ": "u1", "F8_E5M2": "u1", "I8": "i1"}
FILE_TYPES |= {"fp8-e4m3fn": "F8_E4M3", "fp8-e4m3fnuz": "F8_E4M3FNUZ", "fp8-e5m2": "F8_E5M2", "i8": "I8"}


@functools.cache
def target_of(device):
    if device.startswith("sim:"):
        return device.removeprefix("sim:")
    (target,) = [found["target"] for found in report("devices") if found["device"] == device]
    return target


def fp8_type(device):
    """The device's FP8 type, or None."""
    return {"gfx90a": None, "gfx942": "fp8-e4m3fnuz"}.get(target_of(device), "fp8-e4m3fn")


def fp8_of(device):
    """Skips the test if the device has no FP8."""
    return fp8_type(device) or pytest.skip("gfx90a has no FP8")


def fp8_values(file_type):
    """What each byte stands for."""
    if file_type == "F8_E5M2":
        with np.errstate(invalid="ignore"):
            return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float64)
    fnuz = file_type.endswith("FNUZ")
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10 - fnuz)
    values = np.concatenate([sizes, -sizes])
    values[[0x80] if fnuz else [0x7F, 0xFF]] = np.nan
    return values


def encode_fp8(values, file_type):
    """Rounds to nearest even, and saturates."""
    fnuz = file_type.endswith("FNUZ")
    sizes = fp8_values(file_type)[:128]
    sizes = sizes[np.isfinite(sizes)]
    middles = (sizes[:-1] + sizes[1:]) / 2
    down, up = (np.searchsorted(middles, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(down % 2, up, down)
    codes |= (np.signbit(values) & ((codes > 0) | (not fnuz))) * 0x80
    return np.where(np.isnan(values), 0x7F + fnuz, codes).astype(np.uint8)


def encode(values, file_type):
    if file_type.startswith("F8"):
        return encode_fp8(np.asarray(values, np.float64), file_type)
    if file_type == "I8":
        return np.rint(np.clip(np.nan_to_num(values), -128, 127)).astype(np.int8)
    if file_type != "BF16":
        return np.asarray(values).astype(STORAGE[file_type])
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def decode(stored, file_type):
    if file_type.startswith("F8"):
        return fp8_values(file_type)[stored]
    if file_type == "BF16":
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64) if stored.dtype.kind == "f" else stored


def rounded(values, dtype):
    return decode(encode(values, FILE_TYPES[dtype]), FILE_TYPES[dtype])


def save(path, tensors, dtype="bf16"):
    """Writes a safetensors file. A tensor is an array, stored as `dtype`, or a pair of an array and its own type."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        values, own = tensor if isinstance(tensor, tuple) else (tensor, dtype)
        stored = encode(values, FILE_TYPES[own])
        offsets = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": FILE_TYPES[own], "shape": list(stored.shape), "data_offsets": offsets}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def load(path):
    """Reads a safetensors file, with floats as float64."""
    image = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", image)[0]
    tensors = {}
    for name, entry in json.loads(image[8:start]).items():
        if name != "__metadata__":
            begin, end = entry["data_offsets"]
            stored = np.frombuffer(image[start + begin : start + end], STORAGE[entry["dtype"]])
            tensors[name] = decode(stored, entry["dtype"]).reshape(entry["shape"])
    return tensors


def normal_qkv(seq_q, seq_k, *, batch=1, heads=1, kv_heads=None, head_dim=128, v_head_dim=None, seed=0):
    """Normal data whose softmax rows are peaked."""
    normal = np.random.default_rng(seed).standard_normal
    return {
        "q": 3 * normal((batch, seq_q, heads, head_dim)),
        "k": normal((batch, seq_k, kv_heads or heads, head_dim)),
        "v": normal((batch, seq_k, kv_heads or heads, v_head_dim or head_dim)),
    }


# ---- Checked runs ----


def check(device, file=None, **options):
    """Runs a problem with `--check`, which must pass on every row and without a warning from the simulator.

    Size hints are left out unless `no_hints=False`, so that small problems test the kernel that large ones get.
    """
    found = report("run", *([file] if file else []), device=device, check=True, **{"no_hints": True} | options)
    assert "warnings" not in found, found["warnings"]
    assert found["check"] and all(verdict["passed"] for verdict in found["check"].values())
    if found["simulated"]:
        assert all(verdict["rows_checked"] == verdict["rows"] for verdict in found["check"].values())
    return found


def check_each(device, variants, **shared):
    """Checks `shared | variant` for each variant, side by side. The first runs alone, to fill the cache."""
    first, *rest = [shared | variant for variant in variants]
    reports = [check(device, **first)]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        return reports + list(pool.map(lambda options: check(device, **options), rest))


def check_tensors(device, folder, tensors, dtype="bf16", **options):
    """Checks a run on the given inputs, which stay in `folder` for whoever repeats a failure. Returns the outputs."""
    inputs = save(folder / "inputs.safetensors", tensors, dtype)
    check(device, input=inputs, output=folder / "outputs.safetensors", **options)
    return load(folder / "outputs.safetensors")
