"""Quantises inputs for AITER's v4 forward kernels, and launches them. ATTNC_AITER_DIR names a checkout of ROCm/aiter.

The kernels take head size 128, as many KV heads as query heads, and no mask. aiter/ops/mha_v4.md has their formats.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
from aiter_forward import FP8, HEAD_DIM, QUERY_TILE, load, slots
from simulator import Array, Device, Modelled

KEY_TILE, BLOCK = 128, 32
MX_TYPES = {"mxfp8": ml_dtypes.float8_e4m3fn, "mxfp6": ml_dtypes.float6_e2m3fn, "mxfp4": ml_dtypes.float4_e2m1fn}
# The formats of Q and K, and of V. gfx942 has only the first kernel.
FORMATS = {
    "i8fp8": ("int8", "fp8"),
    "fp8": ("fp8", "fp8"),
    "mxfp8": ("mxfp8", "fp8"),
    "f8f6": ("fp8", "mxfp6"),
    "mxfp6": ("mxfp6", "fp8 by channel"),
    "f6f4": ("mxfp6", "mxfp4"),
    "mxfp4": ("mxfp4", "fp8 by channel"),
    "f4f4": ("mxfp4", "mxfp4"),
}
SLACK_BYTES = 1 << 16  # the kernels read the block scales of tokens past the end


class Operand(NamedTuple):
    """Each array starts with the batch and the heads. The third axis of `data` is tokens, unless it is `tiled`."""

    data: Array
    descale: Array
    values: Array  # that the two stand for
    tiled: bool = False


def scaled(x: Array, dtype: type, by_channel: bool = False) -> Operand:
    integer = dtype is np.int8
    largest = np.abs(x).max(2 if by_channel else None, keepdims=True)
    descale = largest / (127 if integer else float(ml_dtypes.finfo(dtype).max))
    data: Array = (np.rint(x / descale) if integer else x / descale).astype(dtype)
    return Operand(data, descale[:, :, 0] if by_channel else descale.reshape(1), data.astype(float) * descale)


def blocks(x: Array, dtype: type) -> tuple[Array, Array, Array]:
    """Small floats, an E8M0 scale for each 32 of them along the last axis, and the values that they stand for."""
    grouped = x.reshape(*x.shape[:-1], -1, BLOCK)
    largest = np.maximum(np.abs(grouped).max(-1, keepdims=True), 1e-12)
    exponents = np.ceil(np.log2(largest / float(ml_dtypes.finfo(dtype).max)))
    small: Array = (grouped / 2**exponents).astype(dtype)
    values = small.astype(float) * 2**exponents
    return small.reshape(x.shape), (exponents[..., 0] + 127).astype(np.uint8), values.reshape(x.shape)


def packed(small: Array) -> Array:
    """The last axis as bytes, with the first value in the lowest bits."""
    codes = np.ascontiguousarray(small).view(np.uint8)[..., None]
    bits = np.unpackbits(codes, axis=-1, count=ml_dtypes.finfo(small.dtype).bits, bitorder="little")
    return np.packbits(bits.reshape(*small.shape[:-1], -1), axis=-1, bitorder="little")


def in_tiles(x: Array) -> Array:
    """[batch, heads, tiles, 128 tokens, width], filled up with zeros."""
    padded = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % KEY_TILE), (0, 0)])
    return padded.reshape(*x.shape[:2], -1, KEY_TILE, x.shape[3])


def mx_rows(x: Array, dtype: type) -> Operand:
    small, scales, values = blocks(x, dtype)
    return Operand(packed(small), scales, values)


def mxfp4_keys(k: Operand) -> Operand:
    """A tile holds the first block of each key, then the second, and so on."""
    tiles = in_tiles(k.data)
    return k._replace(data=tiles.reshape(*tiles.shape[:4], 4, 16).swapaxes(3, 4), tiled=True)


def mxfp6_keys(k: Operand) -> Operand:
    """A tile holds each block's first 16 bytes, then its last 8, a gap, the scales, and those again one place on."""
    tiles = in_tiles(k.data)
    outer = tiles.shape[:3]
    data = tiles.reshape(*outer, 4, 32, 4, 24).swapaxes(4, 5)
    scales = in_tiles(k.descale).reshape(*outer[:2], -1)
    following = np.pad(scales[..., 1:], [(0, 0), (0, 0), (0, 1)])
    parts = [data[..., :16], data[..., 16:], np.zeros((*outer, 4096), np.uint8)]
    parts += [each.reshape(*outer, 4, 32, 4).swapaxes(3, 4) for each in (scales, following)]
    return k._replace(data=np.concatenate([part.reshape(*outer, -1) for part in parts], axis=3), tiled=True)


def mx_values(v: Array, dtype: type) -> Operand:
    """A block is 32 keys of one channel, in the order in which the first product leaves their weights."""
    place = np.arange(KEY_TILE)
    order = place // 32 * 32 + place % 16 // 4 * 8 + place // 16 % 2 * 4 + place % 4
    small, scales, values = blocks(in_tiles(v)[:, :, :, order].swapaxes(3, 4), dtype)
    outer = small.shape[:3]
    values = values[..., order.argsort()].swapaxes(3, 4).reshape(*outer[:2], -1, HEAD_DIM)[:, :, : v.shape[2]]
    # The tile goes by 32 channels and 32 keys. FP6 has the keys innermost, and FP4 the channels.
    squares = np.moveaxis(small.reshape(*outer, 4, BLOCK, 4, BLOCK), 4, 5 if dtype is MX_TYPES["mxfp6"] else 6)
    scales = scales.reshape(*outer, 4, BLOCK, 4).swapaxes(3, 5).reshape(*outer[:2], -1)
    return Operand(packed(squares), scales, values, tiled=True)


def quantise(arch: str, kernel: str, q: Array, k: Array, v: Array) -> list[Operand]:
    """Takes [batch, tokens, heads, 128]. AITER also rotates Q and K first, which the kernels do not depend on."""
    q, k, v = (x.astype(np.float32).swapaxes(1, 2) for x in (q, k, v))
    qk_format, v_format = FORMATS[kernel]
    if v_format in MX_TYPES:
        value = mx_values(v, MX_TYPES[v_format])
    else:
        value = scaled(v, FP8[arch], by_channel=v_format != "fp8")
    if qk_format not in MX_TYPES:
        return [*(scaled(x, np.int8 if qk_format == "int8" else FP8[arch]) for x in (q, k)), value]
    # With block scales, Q carries the softmax's scale, in base 2.
    factor = math.log2(math.e) / math.sqrt(HEAD_DIM)
    query, key = (mx_rows(x, MX_TYPES[qk_format]) for x in (q * factor, k))
    key = mxfp4_keys(key) if qk_format == "mxfp4" else mxfp6_keys(key) if qk_format == "mxfp6" else key
    return [query._replace(values=query.values / factor), key, value]


def place(device: Device, array: Array, heads: int, by_token: bool) -> Array:
    """The array on the device. One with a single head is repeated for each."""
    if array.ndim > 1:
        array = np.broadcast_to(array, (len(array), heads, *array.shape[2:]))
    array = array.swapaxes(1, 2) if by_token else array
    memory = device.empty([array.nbytes + SLACK_BYTES], np.uint8)
    memory[array.nbytes :] = 0
    placed = memory[: array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed.swapaxes(1, 2) if by_token else placed


def mended(image: bytes) -> bytes:
    """f4f4 starts with `s_waitcnt vmcnt(4)` where it needs 3, so other waves may read V's first scales too soon."""
    return image.replace(bytes.fromhex("c101febe740f8cbf00008abf"), bytes.fromhex("c101febe730f8cbf00008abf"))


def forward(device: Device, kernel: str, operands: Sequence[Operand], heads: int) -> Array:
    """Returns the output, [batch, queries, heads, 128]."""
    (batch, _, queries, _), keys = operands[0].values.shape, operands[1].values.shape[2]
    tensors = [place(device, each.data, heads, not each.tiled) for each in operands]
    descales = [place(device, each.descale, heads, each.descale.ndim == 4) for each in operands]
    out = device.empty((batch, queries, heads, HEAD_DIM), ml_dtypes.bfloat16)
    q, k, v = (
        [tensor.strides[2] // (KEY_TILE if each.tiled else 1), tensor.strides[1], tensor.strides[0]]
        for tensor, each in zip(tensors, operands, strict=True)
    )
    arguments = slots(
        [
            *(out, *tensors, None, HEAD_DIM**-0.5, queries, q[0], QUERY_TILE * q[0], *q[1:], 1),
            *(*k, 5, 0, keys, HEAD_DIM, HEAD_DIM, heads, *v, *out.strides[1:3], out.strides[0], *[None] * 5),
            *descales,
            *(stride for descale in descales for stride in (descale.strides[:2] if descale.ndim > 1 else (0, 0))),
        ]
    )
    grid = (-(-queries // QUERY_TILE), heads, batch)
    image, symbol = load(device.arch, "fmha_v4_fwd", f"fwd_hd128_{kernel}")
    device.launch(mended(image) if kernel == "f4f4" else image, symbol, grid, 512, arguments)
    return out


def v4_time(arch: str, kernel: str, heads: int, tokens: int, valu_costs: str) -> Modelled:
    """On normal data, since a score far above the first tile's takes a slower path. Every head has the same values."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, tokens, 1, HEAD_DIM), np.float32)
    operands = quantise(arch, kernel, q, k, v)
    with Device(arch) as device:
        return device.modelled(lambda: forward(device, kernel, operands, heads), valu_costs)
