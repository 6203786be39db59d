"""The rate of our linear layers against oneDNN's prepacked one, taking turns, for the layers of a 135M and an 8B model.

Each side goes through several copies of a small layer, so that its weights come from memory as they do in a model.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch

from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, padded, zeros
from warmbatch_worker.engines.planned.cpu.linear import Linear

LAYERS = ((576, 3072), (1536, 576), (4096, 14336), (14336, 4096))  # Inputs and outputs.
ROWS = (16, 256, 1056)
LEAST_WEIGHTS = 2**25


def gflops(calls: list[Callable[[], object]], operations: int) -> float:
    began = time.perf_counter()
    for call in calls:
        call()
    return len(calls) * operations / (time.perf_counter() - began) / 1e9


def compare(inputs: int, outputs: int, dtype: torch.dtype, rounds: int) -> list[str]:
    arithmetic = Arithmetic.on_torchs_threads(dtype)
    weight = torch.randn(outputs, inputs).bfloat16().to(dtype)
    copies = range(max(1, LEAST_WEIGHTS // weight.numel()))
    floats = [Linear(weight, None, arithmetic) for _ in copies]
    integers = [Linear(weight, None, replace(arithmetic, rounds_to_int8=True)) for _ in copies]
    cells = []
    for rows in ROWS:
        states = torch.randn(rows, inputs).to(dtype)
        arrays = padded(states, arithmetic.inputs), zeros((rows, outputs), np.float32)
        packed = [torch.ops.mkldnn._reorder_linear_weight(weight, rows) for _ in copies]
        sides = (
            [partial(torch.ops.mkldnn._linear_pointwise, states, each, None, "none", [], "") for each in packed],
            [partial(layer.write, *arrays) for layer in floats],
            [partial(layer.write, *arrays) for layer in integers],
        )
        rates = [[gflops(calls, 2 * rows * weight.numel()) for calls in sides] for _ in range(1 + rounds)][1:]
        theirs, ours, in_int8 = map(median, zip(*rates, strict=True))
        cells.append(f"{theirs:.0f}; {ours / theirs:.0%}; {in_int8 / theirs:.0%}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"| oneDNN's GFLOP/s; ours; ours in int8 | {' | '.join(f'{rows:,} rows' for rows in ROWS)} |")
    print("|---" * (1 + len(ROWS)) + "|")
    for inputs, outputs in LAYERS:
        cells = compare(inputs, outputs, getattr(torch, options.dtype), options.rounds)
        print(f"| {inputs:,} to {outputs:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
