"""Each token's LoRA adapter on the CPU. A token pays for its own adapter only, and one without pays nothing."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, Buffer, padded
from warmbatch_worker.engines.planned.cpu.kernels.lora import add_lora
from warmbatch_worker.engines.planned.cpu.kernels.matmul import TILE_ROWS, Array
from warmbatch_worker.engines.planned.cpu.kernels.simd import LANES
from warmbatch_worker.engines.planned.cpu.linear import Linear, Weight
from warmbatch_worker.engines.planned.lora import LoraWeights

_RUN_TOKENS = 2 * TILE_ROWS  # Their inputs stay in the first-level cache.


class AdapterRuns:
    """The runs of neighbouring tokens in a step that have the same adapter."""

    def __init__(self) -> None:
        self.low = Buffer()
        self.find(np.zeros(0, np.int64))

    def find(self, adapters: Array) -> None:
        runs = []
        start = 0
        for number, same in groupby(adapters.tolist() if adapters.any() else ()):
            end = start + len(list(same))
            runs += [(at, min(end, at + _RUN_TOKENS), number) for at in range(start, end, _RUN_TOKENS) if number]
            start = end
        self.table = np.array(runs, np.int64).reshape(-1, 3)


# A layer's adapters, and where its outputs begin among those that it was joined with.
Part = tuple[dict[int, LoraWeights], int]


def linear_with(
    weight: Weight, bias: Tensor | None, arithmetic: Arithmetic, parts: list[Part], runs: AdapterRuns
) -> Linear:
    if any(own for own, _ in parts):
        return _AdaptedLinear(weight, bias, arithmetic, parts, runs)
    return Linear(weight, bias, arithmetic)


class _AdaptedLinear(Linear):
    def __init__(
        self, weight: Weight, bias: Tensor | None, arithmetic: Arithmetic, parts: list[Part], runs: AdapterRuns
    ):
        super().__init__(weight, bias, arithmetic)
        count = 1 + max(number for own, _ in parts for number in own)
        self._runs = runs
        self._ranks = np.zeros((count, 2), np.int64)  # An adapter's first row of `downs`, and rank.
        # For each panel: its row of `ups`, its first rank, and how many ranks reach it.
        self._reaches = np.zeros((count, self.width // LANES, 3), np.int64)
        downs: list[Tensor] = []
        ups: list[Tensor] = []
        for number in range(count):
            if not (own := [(adapters[number], start) for adapters, start in parts if number in adapters]):
                continue
            up = torch.cat([torch.nn.functional.pad(p.up, (0, 0, at, self.width - at - len(p.up))) for p, at in own], 1)
            self._ranks[number] = sum(map(len, downs)), up.shape[1]
            downs += [each.down for each, _ in own]
            filled = sum(map(len, ups))
            for column, panel in enumerate(up.split(LANES)):  # Most panels belong to one of the joined layers.
                if used := panel.any(0).nonzero()[:, 0].tolist():
                    ups.append(panel[:, used[0] : used[-1] + 1].T)
                    self._reaches[number, column] = filled, used[0], len(ups[-1])
                    filled += len(ups[-1])
        self._downs = padded(torch.cat(downs))
        self._ups = padded(torch.cat([*ups, torch.zeros(1, LANES)]))
        self._most_ranks = int(self._ranks[:, 1].max())

    def _multiply(self, inputs: Array, out: Array, accumulate: bool) -> None:
        super()._multiply(inputs, out, accumulate)
        if len(runs := self._runs.table):
            low = self._runs.low.take(len(inputs), self._most_ranks)
            add_lora(inputs, runs, self._downs, self._ranks, self._ups, self._reaches, low, out)
