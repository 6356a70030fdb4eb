"""Launches the three kernels of AITER's bf16 backward pass for head size 128, as its own host code picks them."""

import math

import ml_dtypes
import numpy as np
from aiter_forward import HEAD_DIM, load, slots
from simulator import Array, Device

KEY_TILE = {"gfx942": 192, "gfx950": 256}
DELTA_TILE, CONVERT_TILE = 128, 64


def head_batch_row(tensor: Array) -> list[int]:
    return [tensor.strides[2], tensor.strides[0], tensor.strides[1]]


def backward(
    device: Device,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    dout: Array,
    *,
    causal: bool,
    f32_atomics: bool,
    rounding: str = "rtna",
    clear: bool = True,
) -> tuple[Array, Array, Array]:
    """Returns dQ, dK and dV, all shaped like q: the caller sums dK and dV over each KV head's query heads.

    Tensors are [batch, tokens, heads, 128] with equal lengths, a multiple of 64. Timing needs no `clear`ed sums.
    """
    batch, tokens, heads, _ = q.shape
    mi300, key_tile = device.arch == "gfx942", KEY_TILE[device.arch]
    dq, dk, dv = (device.empty(q.shape, ml_dtypes.bfloat16) for _ in range(3))
    delta = device.empty(lse.shape, np.float32)
    sums = dq
    if f32_atomics or not mi300:
        sums = device.empty((batch, heads, tokens, HEAD_DIM), np.float32 if f32_atomics else q.dtype).swapaxes(1, 2)
    if clear:
        sums[...] = 0

    def launch(name: str, tiles: int, arguments: list[Array | float | None]) -> None:
        device.launch(
            *load(device.arch, "fmha_v3_bwd", f"bwd_hd128_{name}"), (tiles, heads, batch), 256, slots(arguments)
        )

    sizes = [tokens, HEAD_DIM, None, None]
    strides = [*head_batch_row(out), *head_batch_row(dout), *head_batch_row(delta.swapaxes(1, 2))]
    launch("odo_bf16", math.ceil(tokens / DELTA_TILE), [out, dout, delta, *strides, *sizes])

    suffix = f"_{rounding}" * mi300
    padded = not mi300 or (f32_atomics and tokens % key_tile != 0)
    launch(
        "bf16" + "_causal" * causal + ("_a32" if f32_atomics else "_a16") + suffix + "_psskddv" * padded,
        math.ceil(tokens / key_tile / (2 if causal else 1)),
        [
            *(sums, dk, dv, q, k, v, dout, lse, delta, HEAD_DIM**-0.5, math.log2(math.e), tokens),
            *(key_tile * k.strides[1], *head_batch_row(q), heads // k.shape[2], *head_batch_row(k), dk.strides[1]),
            *(tokens, HEAD_DIM, HEAD_DIM, heads, *head_batch_row(v), *head_batch_row(dout), *head_batch_row(dk)[:2]),
            *(*head_batch_row(dv), lse.strides[1], None, None, None, None, tokens, 0, 0),
        ],
    )
    if sums is not dq:
        name = f"dq_convert_bf16{suffix}" if f32_atomics else "dq_shuffle"
        launch(name, tokens // CONVERT_TILE, [sums, dq, *head_batch_row(sums), *head_batch_row(dq), *sizes])
    return dq, dk, dv
