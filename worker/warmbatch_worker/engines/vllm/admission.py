"""Decides which samples vLLM may run together.

While any row is constrained, vllm-gaudi puts a step's logits in one order and the rows' sampling settings in another,
so a row may be drawn with its neighbour's temperature. There, constrained rows run only beside rows that sample alike.
"""

from collections.abc import Iterable

from warmbatch_worker.engines.base import Sample
from warmbatch_worker.request import Sampling


class Admission:
    def __init__(self, *, mixes_up_rows: bool) -> None:
        self._mixes_up_rows = mixes_up_rows
        self.waiting: list[Sample] = []
        self._running: dict[Sample, bool] = {}  # With whether each is constrained.

    def admit(self) -> list[Sample]:
        """Return the waiting samples that may start now, in their order."""
        if not self.waiting:
            return []
        is_constrained = any(self._running.values())
        kinds = _first_two_kinds(sample.rules.sampling for sample in self._running)
        admitted, held = [], []
        for sample in self.waiting:
            with_it = _first_two_kinds([*kinds, sample.rules.sampling])
            if self._mixes_up_rows and (is_constrained or sample.guide) and len(with_it) > 1:
                held.append(sample)
                continue
            admitted.append(sample)
            self._running[sample] = bool(sample.guide)
            kinds, is_constrained = with_it, is_constrained or bool(sample.guide)
        self.waiting = held
        return admitted

    def remove(self, samples: set[Sample]) -> None:
        self.waiting = [sample for sample in self.waiting if sample not in samples]
        for sample in samples:
            self._running.pop(sample, None)


def _first_two_kinds(samplings: Iterable[Sampling]) -> list[Sampling]:
    kinds: list[Sampling] = []
    for sampling in samplings:
        if sampling not in kinds:
            kinds.append(sampling)
        if len(kinds) == 2:
            break
    return kinds
