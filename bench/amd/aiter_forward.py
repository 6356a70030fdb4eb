"""Launches AITER's hand-written forward kernels for head size 128. ATTNC_AITER_DIR names a checkout of ROCm/aiter."""

import csv
import os
import struct
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
from simulator import Array, Device, address

HEAD_DIM = 128
QUERY_TILE = 256
ROUNDINGS = ("rtne", "rtna", "rtz")
FP8 = {"gfx942": ml_dtypes.float8_e4m3fnuz, "gfx950": ml_dtypes.float8_e4m3fn}


def checkout() -> Path:
    if "ATTNC_AITER_DIR" not in os.environ:
        raise SystemExit("set ATTNC_AITER_DIR to a checkout of ROCm/aiter")
    return Path(os.environ["ATTNC_AITER_DIR"])


def load(arch: str, family: str, name: str) -> tuple[bytes, str]:
    """The code object `name` of a family such as fmha_v3_fwd, and its kernel's symbol from the family's tables."""
    folder = checkout() / "hsa" / arch / family
    rows = [row for table in folder.glob("*.csv") for row in csv.DictReader(table.read_text().splitlines())]
    symbols = {Path(row["co_name"]).name: row["knl_name"] for row in rows}
    if (folder / "MI300").is_dir():
        folder /= "MI300"
    return (folder / f"{name}.co").read_bytes(), symbols[f"{name}.co"]


def slots(values: Sequence[Array | float | None]) -> bytes:
    """AITER gives each argument 16 bytes."""

    def slot(value: Array | float | None) -> bytes:
        if isinstance(value, float):
            return struct.pack("<f12x", value)
        return struct.pack("<Q8x", address(value) if isinstance(value, np.ndarray) else value or 0)

    return b"".join(map(slot, values))


def forward(
    device: Device,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    rounding: str = "rtna",
    descales: Sequence[Array] = (),
    starts: Sequence[Array] = (),
    write_lse: bool = True,
) -> tuple[Array, Array]:
    """Returns the output and the LSE, [batch, heads, queries].

    q, k and v are [batch, tokens, heads, 128] on the device. FP8 takes three `descales`, each [batch, KV heads].
    Packed sequences have a batch of 1, and the cumulative query and key lengths in `starts`.
    Only gfx942's bf16 kernels have a choice of rounding.
    """
    batch, queries, heads, _ = q.shape
    out = device.empty(q.shape, ml_dtypes.bfloat16)
    lse = device.empty((batch, heads, queries), np.float32)
    name = "fwd_hd128_" + ("fp8" if descales else "bf16") + "_causal" * causal
    name += f"_{rounding}" * (device.arch == "gfx942" and not descales) + "_group" * bool(starts)

    def row_head_batch(tensor: Array) -> list[int]:
        return [tensor.strides[1], tensor.strides[2], 0 if starts else tensor.strides[0]]

    longest_q, longest_k = [int(np.diff(s).max()) for s in starts] or [queries, k.shape[1]]
    tuning = 3 if causal and (heads % 8 or longest_q > 16384) else 5
    arguments = slots(
        [
            *(out, q, k, v, lse, HEAD_DIM**-0.5, longest_q),
            *(q.strides[1], QUERY_TILE * q.strides[1], *row_head_batch(q)[1:], heads // k.shape[2]),
            *(*row_head_batch(k), tuning, int(write_lse), longest_k, HEAD_DIM, HEAD_DIM, heads),
            *(*row_head_batch(v), *row_head_batch(out)),
            *(*(starts or [None] * 2), lse.strides[1], *(starts or [None] * 2)),
            *(descales or [None] * 3),
            *([stride for descale in descales for stride in descale.strides] or [0] * 6),
        ]
    )
    # A causal workgroup takes one tile from each end of the sequence.
    tiles = -(-longest_q // (QUERY_TILE * (2 if causal else 1)))
    grid = (heads, len(starts[0]) - 1, tiles) if starts else (tiles, heads, batch)
    device.launch(*load(device.arch, "fmha_v3_fwd", name), grid, 512, arguments)
    return out, lse
