"""Inputs for linear attention."""

from itertools import pairwise

import numpy as np
import pytest

from harness import check, rounded, save

RULE = {"op": "gated-delta"}
DECODE = {"no_hints": False}  # a hint of 1 to 8 tokens picks the decode kernel
SPLIT = {"schedule": "segment=64"}  # splits sequences that are short enough to simulate
FUSED = {"qk_l2norm": True, "beta_activation": "sigmoid"}
BACK = {**RULE, "backward": True}
BOTH_GATES = pytest.mark.parametrize("channels", [False, True], ids=["head", "channel"])
LIMIT = 1.2e-2


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def tokens(length, *, batch=1, heads=1, v_heads=None, key_size=128, value_size=128, seed=0):
    random = np.random.default_rng(seed)
    gates = (batch, length, v_heads or heads)
    return {
        "q": random.standard_normal((batch, length, heads, key_size)),
        "k": unit(random.standard_normal((batch, length, heads, key_size))),
        "v": random.standard_normal((*gates, value_size)),
        "g": (-0.05 * random.random(gates), "f32"),
        "beta": (random.random(gates), "f32"),
    }


def small(length, **sizes):
    return tokens(length, key_size=64, value_size=64, **sizes)


def part(inputs, rows):
    """Some of the tokens."""
    return {name: (x[0][:, rows], x[1]) if isinstance(x, tuple) else x[:, rows] for name, x in inputs.items()}


def by_channel(inputs, g):
    return inputs | {"g": (np.broadcast_to(g, (*inputs["v"].shape[:3], inputs["k"].shape[3])).copy(), "f32")}


def with_dout(inputs, channels=False, size=1):
    g = inputs["g"][0]
    if channels:
        inputs["g"] = (
            g[..., None] * np.random.default_rng(6).uniform(0.5, 1.5, (*g.shape, inputs["k"].shape[3])),
            "f32",
        )
    return inputs | {"dout": size * np.random.default_rng(7).standard_normal(inputs["v"].shape)}


def states(*shape):
    return rounded(np.random.default_rng(1).standard_normal(shape), "f32")


def indices(*values, dtype="i32"):
    return np.array(values), dtype


def error(result, reference):
    return np.linalg.norm(result - reference) / np.linalg.norm(reference)


def errors(device, folder, inputs, dtype="bf16", **options):
    found = check(device, input=save(folder / "inputs.safetensors", inputs, dtype), **options)
    return {name: verdict["error"] for name, verdict in found["check"].items()}


def gate_patterns(length):
    strong_then_none = np.where(np.arange(length) % 64 < 28, -100.0, 0)
    every_other = np.where(np.arange(length) % 2, -0.5, 0)
    steady = [np.full(length, g) for g in (0.0, -27, -100, -np.inf)]
    return np.stack([*steady, every_other, strong_then_none], axis=-1)[None]


def similar_keys(length, noises, value_size=128):
    """A head for each amount of noise on one key, with queries like the keys, beta near 1 and no decay."""
    inputs = tokens(length, heads=len(noises), value_size=value_size)
    random = np.random.default_rng(2)
    common = random.standard_normal((1, 1, len(noises), 128))
    for name in "qk":
        inputs[name] = common + np.array(noises)[:, None] * random.standard_normal(inputs[name].shape)
    inputs["g"][0][:] = 0
    inputs["beta"][0][:] = random.uniform(0.9, 1, inputs["beta"][0].shape)
    inputs["beta"][0][:, : length // 2] = 1
    return inputs


def with_decay(inputs, g):
    inputs["g"][0][:] = g
    return inputs


def wearing_tokens(length, key_size):
    """The state hardly decays, and loses a factor of e to the delta term in about three times `key_size` tokens."""
    inputs = with_decay(tokens(length, key_size=key_size, value_size=64), -1e-4)
    inputs["beta"][0][:] += 0.5
    return inputs


def without(rows, direction):
    return rows - (rows * unit(direction)).sum(-1, keepdims=True) * unit(direction)


def outputs(inputs, update):
    """Of one head, and not scaled."""
    given = (inputs[name] for name in ("q", "k", "v", "g", "beta"))
    q, k, v, g, beta = (x[0][0, :, 0] if isinstance(x, tuple) else x[0, :, 0] for x in given)
    state, out = np.zeros((k.shape[1], v.shape[1])), np.zeros_like(v)
    for t in range(len(q)):
        state *= np.exp(g[t]).reshape(-1, 1)
        state += beta[t] * np.outer(k[t], v[t] - (k[t] @ state if update == "delta" else 0))
        out[t] = q[t] @ state
    return out[None, :, None]


def with_dout_through_a_norm(inputs, update):
    """An RMS norm of the outputs leaves dout no part along them."""
    return inputs | {"dout": without(with_dout(inputs)["dout"], outputs(inputs, update))}


def scan_inputs(inputs, offsets):
    """The stages before the scan, in fp64, for one head."""
    k, v, g, beta = (rounded(x[0] if isinstance(x, tuple) else x, "bf16")[0, :, 0] for x in list(inputs.values())[1:])
    w, u, summed = np.zeros_like(k), np.zeros_like(v), np.zeros_like(g)
    for begin, end in pairwise(offsets):
        for rows in (slice(first, min(first + 64, end)) for first in range(begin, end, 64)):
            summed[rows] = np.cumsum(g[rows])
            overlaps = beta[rows, None] * (k[rows] @ k[rows].T) * np.exp(summed[rows, None] - summed[rows])
            solve = np.linalg.inv(np.eye(len(overlaps)) + np.tril(overlaps, -1)) * beta[rows]
            w[rows], u[rows] = solve @ (np.exp(summed[rows, None]) * k[rows]), solve @ v[rows]
    return {"k": inputs["k"], "w": w[None, :, None], "u": u[None, :, None], "g": (summed[None, :, None], "f32")}
