#!/usr/bin/env python3
"""Saves the Q, K and V that one layer of DistilGPT2 computes for a text, as an input for `attnc run`.

    pip install huggingface_hub 'tokenizers<0.23' safetensors numpy ml_dtypes
    python3 take_activations.py distilgpt2.safetensors
    attnc run --input distilgpt2.safetensors --causal --check

DistilGPT2 is by Hugging Face, under the Apache License 2.0: https://huggingface.co/distilbert/distilgpt2
"""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

MODEL = "distilbert/distilgpt2"
TYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}
TEXT = """\
The ferry left the harbour an hour before dawn, carrying eleven passengers, a crate of seedlings and the weekly post.
For the first few miles the water was so still that the lamps on the breakwater lay on it like a row of nails. Then
the wind came round to the north, as the pilot had said it would, and the passengers went below one after another.

The island has no airfield and only one road. That road climbs from the jetty past the school, the shop and the
disused lime kiln, and ends at a gate with nothing behind it but heather. In 1911 the census counted 412 people there;
today there are 63, of whom nine are children. The teacher, who also reads the rain gauge, says that the number matters
less than the ferry. When the ferry runs, the island is a village with a long driveway. When it does not, the island
is an island.

Twice a year an engineer comes to service the turbine. She brings her own bearings, her own grease and, having learned
from experience, her own coffee. The work takes two days if the weather holds and a week if it does not. "Everything
here fails slowly," she told me, "so you can always see it coming, if you bother to look." On the crossing back she
slept, and I counted gannets until the mainland rose out of the haze: first the hills, then the cranes, and last of
all the lamps on the breakwater, which somebody had forgotten to switch off.
"""

Weights = dict[str, np.ndarray]


def linear(x: np.ndarray, weights: Weights, name: str) -> np.ndarray:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(x: np.ndarray, weights: Weights, name: str) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def causal_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(len(q), dtype=bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hij,jhd->ihd", powers / powers.sum(-1, keepdims=True), v)


def project(x: np.ndarray, weights: Weights, layer: int, heads: int) -> np.ndarray:
    """Q, K and V, each [tokens, heads, head size]."""
    joined = linear(layer_norm(x, weights, f"h.{layer}.ln_1"), weights, f"h.{layer}.attn.c_attn")
    return joined.reshape(len(x), 3, heads, -1).swapaxes(0, 1)


def activations(tokens: list[int], weights: Weights, layer: int, heads: int) -> np.ndarray:
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for earlier in range(layer):
        block = f"h.{earlier}"
        attended = causal_attention(*project(x, weights, earlier, heads))
        x = x + linear(attended.reshape(x.shape), weights, f"{block}.attn.c_proj")
        hidden = gelu(linear(layer_norm(x, weights, f"{block}.ln_2"), weights, f"{block}.mlp.c_fc"))
        x = x + linear(hidden, weights, f"{block}.mlp.c_proj")
    return project(x, weights, layer, heads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the safetensors file to write")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to read instead of the built-in text")
    parser.add_argument("--tokens", type=int, default=300, help="how many tokens to keep, at most 1024")
    parser.add_argument("--layer", type=int, default=2, choices=range(6))
    parser.add_argument("--heads", type=int, nargs="+", default=[0, 6, 11], choices=range(12), metavar="HEAD")
    parser.add_argument("--dtype", default="bf16", choices=TYPES)
    args = parser.parse_args()

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    if not 1 <= args.tokens <= config["n_positions"]:
        parser.error(f"--tokens must be from 1 to {config['n_positions']}")
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    text = args.text.read_text(encoding="utf-8-sig") if args.text else " ".join(TEXT.split())
    tokens = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(text).ids[: args.tokens]

    qkv = activations(tokens, weights, args.layer, config["n_head"])[:, None, :, args.heads]
    tensors = {name: np.ascontiguousarray(x, TYPES[args.dtype]) for name, x in zip("qkv", qkv, strict=True)}
    source = f"{MODEL} by Hugging Face (Apache License 2.0), layer {args.layer}, heads {args.heads}"
    save_file(tensors, args.output, metadata={"source": source})
    print(f"{args.output}: q, k and v of shape {list(qkv.shape[1:])} from {source}")


if __name__ == "__main__":
    main()
