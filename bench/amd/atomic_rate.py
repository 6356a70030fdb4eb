"""Reads the rate of atomic adds on gfx950 from the times that AMD measured while tuning AITER's MoE kernels.

Their second product sends one bf16 row for each token and expert, either by packed atomic adds or through a buffer
that is then summed. The tables are independent of the attention table that calibrate.py checks the model against.
"""

import csv
from collections.abc import Iterator

from aiter_forward import checkout

FEWEST_TOKENS = 2048  # below this, reading the experts' weights takes most of the time
SHOWN = 12


def terabytes_per_second(mode: str) -> Iterator[float]:
    for path in (checkout() / "aiter/configs").rglob("*_tuned_fmoe*.csv"):
        for row in csv.DictReader(path.read_text().splitlines()):
            if f"_{mode}" in (row.get("kernelName2") or "") and row["cu_num"] == "256":
                tokens, microseconds = int(row["token"]), float(row["us2"])
                if tokens >= FEWEST_TOKENS and microseconds > 0:
                    yield 2 * tokens * int(row["topk"]) * int(row["model_dim"]) / microseconds / 1e6


def main() -> None:
    for mode in ("atomic", "reduce"):
        rates = sorted(terabytes_per_second(mode), reverse=True)
        print(f"{mode}: the best of {len(rates)} rows, in TB/s:", *(f"{rate:.3f}" for rate in rates[:SHOWN]))


if __name__ == "__main__":
    main()
