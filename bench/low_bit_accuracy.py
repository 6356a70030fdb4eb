"""Gives the error of each `compute` on the activations of pretrained models, beside SageAttention 2's in emulation.

    PYTHONPATH=python python3 bench/low_bit_accuracy.py --text TEXT --image IMAGE --speech A.wav B.wav

It runs attnc's kernels on the simulator, and prints the table of docs/reference/low-bit-accuracy.md.
"""

import argparse
import os
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
import transformers
from hopper.sage_method import sage_attention
from torch import Tensor

import attnc.torch

TOKENS, IMAGE_SIDE, SAMPLE_RATE = 1024, 448, 16000
HEADS, QUERIES = 3, 256
# A column's chip and mode. gfx1100 has no FP8, so there the second product has 16 bits.
COLUMNS = {
    "bf16": ("gfx950", None),
    "`int8`": ("gfx950", "int8"),
    "`int8`, gfx1100": ("gfx1100", "int8"),
    "`fp8`": ("gfx950", "fp8"),
    "`mxfp4`": ("gfx950", "mxfp4"),
}


class Layer(NamedTuple):
    """Its tensors are [tokens, heads, head size] in bf16."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool


def spread_over(count: int, wanted: int) -> list[int]:
    return sorted({round(i * (count - 1) / (wanted - 1)) for i in range(wanted)})


class Recorder(torch.overrides.TorchFunctionMode):
    """Keeps a few heads of each call of SDPA."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            assert keywords.get("attn_mask") is None
            heads = torch.tensor(spread_over(arguments[0].shape[1], HEADS))
            q, k, v = (x[0, heads * x.shape[1] // arguments[0].shape[1]].transpose(0, 1).bfloat16() for x in arguments)
            self.layers.append(Layer(q, k, v, keywords["scale"] or q.shape[-1] ** -0.5, keywords["is_causal"]))
        return function(*arguments, **(keywords or {}))


def load(name: str) -> Any:
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")


def read_text(name: str, options: argparse.Namespace) -> None:
    text = " ".join(options.text.read_text(encoding="utf-8-sig").split())
    load(name)(torch.tensor([transformers.AutoTokenizer.from_pretrained(name).encode(text)[:TOKENS]]))


def see_image(name: str, options: argparse.Namespace) -> None:
    pixels = np.array(PIL.Image.open(options.image).convert("RGB").resize((IMAGE_SIDE, IMAGE_SIDE))) / 255
    pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)  # ImageNet's means and deviations
    load(name)(torch.tensor(pixels).float().permute(2, 0, 1)[None])


def samples_of(path: Path) -> np.ndarray:
    with wave.open(str(path)) as sound:
        if (sound.getframerate(), sound.getnchannels(), sound.getsampwidth()) != (SAMPLE_RATE, 1, 2):
            raise SystemExit(f"{path} must have one channel of 16 bits at {SAMPLE_RATE} Hz")
        return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 2**15


def hear_speech(name: str, options: argparse.Namespace) -> None:
    samples = np.concatenate([samples_of(path) for path in options.speech])
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    load(name).encoder(extract(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features)


MODELS: dict[str, tuple[str, Callable[[str, argparse.Namespace], None]]] = {
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", read_text),
    "DistilGPT2": ("distilbert/distilgpt2", read_text),
    "DINOv2": ("facebook/dinov2-small", see_image),
    "Whisper": ("openai/whisper-tiny", hear_speech),
}


def layers_of(model: str, options: argparse.Namespace) -> Iterator[tuple[int, Layer]]:
    name, run = MODELS[model]
    with torch.no_grad(), Recorder() as recorder:
        run(name, options)
    return ((number, recorder.layers[number]) for number in spread_over(len(recorder.layers), options.layers))


def figures_of(layer: Layer) -> list[float]:
    """The deviation of a row's scores, and then the errors. Only some queries run, but each over all its keys."""
    q, k, v, scale, causal = layer
    rows, keys = torch.tensor(spread_over(len(q), QUERIES)), torch.arange(len(k))
    seen = keys <= rows[:, None] if causal else torch.ones(len(rows), len(k), dtype=torch.bool)
    scores = torch.einsum("qhd,khd->hqk", q[rows].double(), k.double()) * scale
    expected = torch.einsum("hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), v.double())
    visible = scores.where(seen, torch.nan)
    deviation = (visible - visible.nanmean(-1, keepdim=True)).square().nanmean().sqrt()
    heads = zip(q.unbind(1), k.unbind(1), v.unbind(1), strict=True)
    outs = [torch.stack([sage_attention(*head, scale, causal, rows) for head in heads], 1)]
    for chip, compute in COLUMNS.values():
        os.environ["ATTNC_DEVICE"] = f"sim:{chip}"
        mask: dict[str, Any] = {"mask": "kv_idx <= last[q_idx]", "tensors": {"last": rows}} if causal else {}
        outs.append(attnc.torch.attention(q[None, rows], k[None], v[None], scale=scale, compute=compute, **mask)[0])
    return [float(deviation), *(float((out - expected).norm() / expected.norm()) for out in outs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="a file of UTF-8")
    parser.add_argument("--image", type=Path, required=True)
    parser.add_argument("--speech", type=Path, nargs="+", required=True, help="WAV files, which are joined")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, default=4, choices=range(2, 31), metavar="N", help="of each model")
    options = parser.parse_args()
    titles = ["Model", "Layer", "Scores' deviation", "SageAttention 2, emulated", *COLUMNS]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    table = []
    for model in options.models:
        for number, layer in layers_of(model, options):
            deviation, *errors = figures_of(layer)
            table.append(errors)
            print(f"| {model} | {number} | {deviation:.1f} |", *(f"{error:.2%} |" for error in errors), flush=True)
    print("| Geometric mean | | |", *(f"{error:.2%} |" for error in np.exp(np.log(table).mean(0))))


if __name__ == "__main__":
    main()
