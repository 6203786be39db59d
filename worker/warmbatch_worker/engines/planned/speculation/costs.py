"""Measures how long a step of a given size takes on this machine."""

import math
import time
from dataclasses import dataclass
from typing import Self

import numpy as np

from warmbatch_worker.engines.planned.backend import ModelBackend
from warmbatch_worker.engines.planned.step import Span, Step
from warmbatch_worker.engines.sampler import GREEDY

_SIZES = (1, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_ROUNDS = 3


@dataclass(frozen=True)
class StepCosts:
    sizes: list[int]
    seconds: list[float]

    @classmethod
    def measure(cls, backend: ModelBackend, max_tokens: int) -> Self:
        """Time a step of each size. Call it while nothing is cached, since it writes to the first two blocks."""
        sizes = [size for size in _SIZES if size <= min(max_tokens, backend.block_count * backend.block_size)]
        rounds = [[_time_step(backend, size) for size in sizes] for _ in range(_ROUNDS)]
        return cls(sizes, np.maximum.accumulate(np.min(rounds, axis=0)).tolist())

    def of(self, tokens: int) -> float:
        """Return the seconds that a step takes. Beyond the largest that was measured, tokens get no cheaper."""
        if tokens > self.sizes[-1]:
            return self.seconds[-1] * tokens / self.sizes[-1]
        return float(np.interp(tokens, self.sizes, self.seconds))


def _time_step(backend: ModelBackend, size: int) -> float:
    began = time.perf_counter()
    outputs = list(range(size))
    blocks = list(range(math.ceil(size / backend.block_size)))
    backend.forward(Step(tokens=[0] * size, spans=[Span(0, size, blocks)], outputs=outputs))
    backend.sampler.draw(backend.logits(outputs), [GREEDY] * size)
    return time.perf_counter() - began
